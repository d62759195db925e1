// The last stage of an op: its family's rule allocates the outputs, and a kernel fills them.
#pragma once

#include "engine/op.h"

namespace tp {

struct Plan {
  // As an aggregate, it would have all its inline storage cleared for each op.
  Plan(const Definition& definition, const Arguments& args, Tensor* destination)
      : definition(definition), args(args), destination(destination) {}

  const Definition& definition;
  Arguments args;  // as the kernel will get them; a rule may normalise them
  // The tensor that the caller wants the result in. A rule may make it an output; if it does not,
  // the result is copied there.
  Tensor* destination;

  SmallVector<Ref<Tensor>, 3> outs;  // null for one that is not wanted
  bool returns_tuple = false;
  bool is_filled = false;     // the rule left nothing for a kernel to do
  uint64_t dropped_dims = 0;  // of size 1, removed from the outputs once the kernel has run
  Device* device = nullptr;
  DType compute = DType::Float32;

  // Finds the one device that the tensor arguments are on. A 0-d host tensor goes with any.
  Device& common_device();
  i64 flags() const { return to_integer(definition.option.get()); }
};

Ref<> execute(const Definition& definition, const Arguments& args, Tensor* destination = nullptr);

// Fails unless a result of this shape and dtype may be written into `destination`.
void check_destination(const Tensor& destination, Ints shape, DType dtype);

// Copies across dtypes, layouts and devices, below dispatch. `from` broadcasts.
void copy_into(Tensor& to, Tensor& from);

// Runs the device's kernel. False if there is none, or it declines.
bool launch(Plan& plan);

// Families register themselves under the name that Python asks for.
struct FamilyRegistration {
  FamilyRegistration(const char* name, Family family);
};
const Family& find_family(std::string_view name);

#define TP_FAMILY(name, ...) static FamilyRegistration family_##name(#name, {__VA_ARGS__})

}  // namespace tp
