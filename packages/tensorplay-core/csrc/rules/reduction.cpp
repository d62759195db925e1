// The reduction family: (input, dim, keepdim[, dtype]). Kernels get `dim` as a sorted tuple, and an
// output that still has the reduced dimensions, with size 1.
#include "rules/rules.h"

namespace tp {
namespace {

// Mirrored by tensorplay._families.
enum Flags {
  kWidensIntegers = 1,
  kNeedsInexact = 2,
  kBoolResult = 4,
  kIndexResult = 8,
  kNoIdentity = 16,      // so it cannot reduce nothing
  kEmptyMeansNone = 32,  // dim=() reduces no dimension, rather than all
};

uint64_t reduced_dims(const Plan& plan, const Tensor& input) {
  const Shape dims = plan.args.is_none(1)         ? Shape()
                     : PyLong_Check(plan.args[1]) ? Shape{plan.args.integer(1)}
                                                  : plan.args.ints(1);
  const bool all = plan.args.is_none(1) || (dims.empty() && !(plan.flags() & kEmptyMeansNone));
  uint64_t mask = all ? ~uint64_t(0) : 0;
  for (i64 dim : dims) {
    const uint64_t bit = uint64_t(1) << wrap_dim(dim, input.shape);
    if (mask & bit)
      fail(ErrorKind::Runtime, "dim ", dim, " appears multiple times in ", Ints(dims));
    mask |= bit;
  }
  return mask;
}

void reduction_rule(Plan& plan) {
  const i64 flags = plan.flags();
  const Tensor& input = plan.args.tensor(0);
  const uint64_t mask = reduced_dims(plan, input);
  Shape shape = input.shape, dims;
  for (int dim = 0; dim < input.ndim(); ++dim) {
    if (!(mask >> dim & 1)) continue;
    if (!shape[dim] && flags & kNoIdentity) {
      // PyTorch blames the dim if one was given, and the input otherwise.
      const bool whole = mask == ~uint64_t(0) && !(flags & kIndexResult);
      fail(whole ? ErrorKind::Runtime : ErrorKind::Index, "expected reduction dim ", dim,
           " to have non-zero size, but the shape is ", Ints(input.shape));
    }
    shape[dim] = 1, dims.push_back(dim);
  }
  Device& device = plan.common_device();
  if (!plan.args.is_none(3)) {
    plan.compute = to_dtype(plan.args[3]);
  } else if (flags & kWidensIntegers && !is_inexact(input.dtype)) {
    plan.compute = DType::Int64;
  }
  if (flags & kNeedsInexact && !is_inexact(plan.compute)) {
    fail(ErrorKind::Runtime, "the dtype must be floating point or complex, but got ", plan.compute);
  }
  // PyTorch keeps uint8, which was its mask type before bool.
  const DType truth = input.dtype == DType::UInt8 ? DType::UInt8 : DType::Bool;
  const DType dtype = flags & kBoolResult    ? truth
                      : flags & kIndexResult ? DType::Int64
                                             : plan.compute;
  if (plan.args.at(2) != Py_True) plan.dropped_dims = mask;
  plan.args.set(1, to_python(dims));
  plan.outs.push_back(empty_tensor(shape, dtype, device));
}

void cast_input(Plan& plan) {
  if (plan.args.tensor(0).dtype == plan.compute) return;
  plan.args.set(0, call_method(plan.args[0], "to", dtype_object(plan.compute)));
}
TP_FAMILY(reduction, reduction_rule, cast_input);

}  // namespace
}  // namespace tp
