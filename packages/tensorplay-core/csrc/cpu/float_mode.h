// Whether a thread's arithmetic treats subnormal numbers as zero.
#pragma once

#include <cstdint>

namespace tp::cpu {

#if defined(__x86_64__)
inline constexpr uint64_t kFlushBits = 0x8040;  // for results, and for operands
inline uint64_t float_mode() { return __builtin_ia32_stmxcsr(); }
inline void set_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr(unsigned(mode)); }
#elif defined(__aarch64__)
inline constexpr uint64_t kFlushBits = 1 << 24;
inline uint64_t float_mode() {
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
inline void set_float_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
inline constexpr uint64_t kFlushBits = 0;
inline uint64_t float_mode() { return 0; }
inline void set_float_mode(uint64_t) {}
#endif

inline bool flushes_denormals() { return float_mode() & kFlushBits; }

inline void set_flushes_denormals(bool wanted) {
  const uint64_t mode = float_mode(), changed = wanted ? mode | kFlushBits : mode & ~kFlushBits;
  if (changed != mode) set_float_mode(changed);
}

}  // namespace tp::cpu
