// Allocation and copying. These rules leave no work for a kernel of the op's own.
#include "rules/rules.h"

namespace tp {
namespace {

// (size, stride, dtype, device). With the flag, a tensor comes first and gives the defaults.
void allocate_rule(Plan& plan) {
  const Arguments& args = plan.args;
  const Tensor* model = plan.flags() ? &args.tensor(0) : nullptr;
  const size_t at = model != nullptr;
  const Shape shape = args.ints(at);
  const DType dtype = !args.is_none(at + 2) ? to_dtype(args[at + 2])
                      : model               ? model->dtype
                                            : default_dtype;
  Device& device =
      model && args.is_none(at + 3) ? model->device() : resolve_device(args.at(at + 3));
  plan.outs.push_back(args.is_none(at + 1) ? empty_tensor(shape, dtype, device)
                                           : empty_tensor(shape, args.ints(at + 1), dtype, device));
  plan.is_filled = true;
}
TP_FAMILY(allocate, allocate_rule);

// (input, stride, dtype, device); each None keeps the input's. The flag says to copy the values.
void convert_rule(Plan& plan) {
  const Arguments& args = plan.args;
  Tensor& input = args.tensor(0);
  const DType dtype = args.is_none(2) ? input.dtype : to_dtype(args[2]);
  Device& device = args.is_none(3) ? input.device() : resolve_device(args[3]);
  if (!args.is_none(1) &&
      (checked_span(input.shape, args.ints(1)), !is_dense(input.shape, args.ints(1)))) {
    fail(ErrorKind::Runtime, "strides ", Ints(args.ints(1)), " are not dense for shape ",
         Ints(input.shape));
  }
  plan.outs.push_back(args.is_none(1) ? empty_like(input, dtype, device)
                                      : empty_tensor(input.shape, args.ints(1), dtype, device));
  if (plan.flags()) copy_into(*plan.outs[0], input);
  plan.is_filled = true;
}
TP_FAMILY(convert, convert_rule);

// (input, src), on any two devices.
void copy_rule(Plan& plan) {
  Tensor &input = plan.args.tensor(0), &source = plan.args.tensor(1);
  plan.device = &input.device();
  const bool direct = can_write_directly(plan, input.shape, input.dtype, true);
  plan.outs.push_back(direct ? plan.destination : empty_like(input, input.dtype, input.device()));
  if (!direct || overlap_of(input, source) != Overlap::Same || input.dtype != source.dtype) {
    copy_into(*plan.outs[0], source);
  }
  plan.is_filled = true;
}
TP_FAMILY(copy, copy_rule);

void detach_rule(Plan& plan) {
  plan.outs.push_back(detached(plan.args.tensor(0)));
  plan.is_filled = true;
}
TP_FAMILY(detach, detach_rule);

// (tensors, dim)
void concatenate_rule(Plan& plan) {
  if (!PyTuple_Check(plan.args.at(0)) || !PyTuple_GET_SIZE(plan.args[0])) {
    fail(ErrorKind::Value, "expected a non-empty list of tensors");
  }
  const auto tensors = items_of(plan.args[0]);
  // As in PyTorch, a tensor of shape (0,) may stand beside tensors of any shape.
  const auto is_placeholder = [](PyObject* item) { return expect<Tensor>(item).shape == Shape{0}; };
  const auto found = std::ranges::find_if_not(tensors, is_placeholder);
  const Tensor& first = expect<Tensor>(found == tensors.end() ? tensors[0] : *found);
  const int dim = found == tensors.end() ? 0 : wrap_dim(plan.args.integer(1), first.shape);
  Shape shape = first.shape;
  DType dtype = first.dtype;
  i64 length = 0;
  bool channels_last = first.ndim() == 4 || first.ndim() == 5;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Tensor& tensor = expect<Tensor>(tensors[i]);
    dtype = promote_types(dtype, tensor.dtype);
    if (!tensor.ndim() || !first.ndim()) {
      fail(ErrorKind::Runtime, "zero-dimensional tensor (at position ", i,
           ") cannot be concatenated");
    }
    if (is_placeholder(tensors[i])) continue;
    if (tensor.ndim() == first.ndim()) shape[dim] = tensor.shape[dim];
    if (shape != tensor.shape) {
      fail(ErrorKind::Runtime, "Sizes of tensors must match except in dimension ", dim,
           ", but tensor ", i, " has shape ", Ints(tensor.shape), " and the first has ",
           Ints(first.shape));
    }
    if (__builtin_add_overflow(length, shape[dim], &length))
      fail(ErrorKind::Runtime, "the size overflows");
    channels_last =
        channels_last && !tensor.contiguous && tensor.strides[1] == 1 &&
        std::is_sorted(tensor.strides.begin() + 2, tensor.strides.end(), std::greater());
  }
  shape[dim] = length;
  plan.args.set(1, to_python(i64(dim)));
  Device& device = plan.common_device();
  checked_numel(shape);
  Shape order = contiguous_strides(Shape(shape.size(), 2));
  if (channels_last) {
    for (i64& weight : order) weight *= 2;
    order[1] = 1;
  }
  plan.outs.push_back(channels_last
                          ? empty_tensor(shape, dense_strides_like(shape, order), dtype, device)
                          : empty_tensor(shape, dtype, device));
}
TP_FAMILY(concatenate, concatenate_rule);

}  // namespace
}  // namespace tp
