// The table of CPU kernels, and the choice of instruction set.
//
// Files in cpu/ are compiled once. Files in cpu/simd/ are compiled once per instruction set, with
// TP_ISA naming it: their code lives in `namespace tp::cpu::TP_ISA`, and they have no globals that
// need a constructor, because those would run on every machine.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "kernel/call.h"

#ifndef TP_ISA
#define TP_ISA baseline
#endif

namespace tp::cpu {

enum class Isa { baseline, neon, avx2, avx512 };

const char* name_of(Isa isa);
using tp::name_of;

// What this build and this processor can run, lowest first.
std::vector<Isa> available_isas();

// The highest available, unless TENSORPLAY_ISA names another. Throws if that one cannot run.
Isa active_isa();

struct KernelRegistration {
  KernelRegistration(const char* op, Isa isa, KernelFunction kernel);
};

// By op name: the kernel built for the active instruction set, or else the one built once.
std::map<std::string, KernelFunction> active_kernels();

}  // namespace tp::cpu

// TP_KERNEL(tanh) { ...; return true; } defines the CPU kernel of the op of that name.
#define TP_KERNEL(op)                                                                             \
  static bool kernel_##op(const ::tp::Call& call);                                                \
  static ::tp::cpu::KernelRegistration registered_##op(#op, ::tp::cpu::Isa::TP_ISA, kernel_##op); \
  static bool kernel_##op(const ::tp::Call& call)
