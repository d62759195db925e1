// Families for ops with one obvious output, and the door to rules written in Python.
#include "cpu/pointwise.h"
#include "engine/state.h"
#include "rules/rules.h"

namespace tp {

bool can_write_directly(Plan& plan, Ints shape, DType dtype, bool elementwise) {
  Tensor* destination = plan.destination;
  if (!destination) return false;
  if (repeats_elements(*destination)) {
    fail(ErrorKind::Runtime,
         "unsupported operation: more than one element of the written-to tensor ",
         "refers to a single memory location (shape ", Ints(destination->shape), ", strides ",
         Ints(destination->strides), "); clone() it first");
  }
  bool direct = destination->dtype == dtype && &destination->device() == plan.device &&
                std::ranges::equal(destination->shape, shape);
  for_each_tensor(plan.definition, plan.args, [&](Tensor& tensor, size_t index) {
    if (&tensor == destination && (elementwise || !index)) return;
    const Overlap overlap = overlap_of(*destination, tensor);
    if (overlap == Overlap::Partial || (overlap == Overlap::Same && !elementwise)) {
      fail(ErrorKind::Runtime, "unsupported operation: some elements of the input tensor and the ",
           "written-to tensor refer to a single memory location; clone() the input first");
    }
    direct &= overlap != Overlap::Possible;
  });
  return direct;
}

Ref<> call_rule(const Plan& plan) {
  BelowDispatch below;
  return call_with(plan.definition.option.get(), plan.args.all());
}

namespace {

// The rule returns None, one output or a list of them. An output is None if it is not wanted, a
// tensor to take the shape and dtype of, or (shape, dtype) and perhaps the strides, or a tensor
// whose order of dims to follow.
void python_rule(Plan& plan) {
  Device& device = plan.common_device();
  const auto allocate = [&](PyObject* output) -> Ref<Tensor> {
    if (output == Py_None) return nullptr;
    if (const Tensor* model = as<Tensor>(output))
      return empty_tensor(model->shape, model->dtype, device);
    if (!PyTuple_Check(output) || PyTuple_GET_SIZE(output) < 2) {
      fail(ErrorKind::Type, "its shape rule returned a ", Py_TYPE(output)->tp_name);
    }
    const auto parts = items_of(output);
    if (parts.size() == 2) return empty_tensor(to_shape(parts[0]), to_dtype(parts[1]), device);
    const Shape shape = to_shape(parts[0]);
    const Tensor* model = as<Tensor>(parts[2]);
    if (model && model->shape.size() != shape.size()) {
      fail(ErrorKind::Runtime, "shape ", Ints(shape), " cannot be laid out as ",
           Ints(model->shape));
    }
    const Shape strides = model ? dense_strides_like(shape, model->strides) : to_shape(parts[2]);
    return empty_tensor(shape, strides, to_dtype(parts[1]), device);
  };
  const Ref<> answer = call_rule(plan);
  plan.returns_tuple = PyList_Check(answer.get());
  if (plan.returns_tuple) {
    const Ref<> outputs = own(PyList_AsTuple(answer.get()));
    for (PyObject* output : items_of(outputs.get())) plan.outs.push_back(allocate(output));
  } else if (answer.get() != Py_None) {
    plan.outs.push_back(allocate(answer.get()));
  }
}
TP_FAMILY(python, python_rule);

// Every element is set without reading the first argument, which only gives the layout.
void overwrite_rule(Plan& plan) {
  const Tensor& input = plan.args.tensor(0);
  plan.common_device();
  plan.device = &input.device();
  for_each_tensor(plan.definition, plan.args, [&](Tensor& tensor, size_t index) {
    if (plan.definition.parameters[index].kind != Kind::HostTensor &&
        !broadcasts_to(tensor.shape, input.shape)) {
      fail(ErrorKind::Runtime, "shape ", Ints(tensor.shape), " does not broadcast to ",
           Ints(input.shape));
    }
  });
  plan.outs.push_back(can_write_directly(plan, input.shape, input.dtype, true)
                          ? plan.destination
                          : empty_like(input, input.dtype, input.device()));
}
TP_FAMILY(overwrite, overwrite_rule);

void fill_rule(Plan& plan) {
  Tensor& input = plan.args.tensor(0);
  // PyTorch lets a lone float16 or bfloat16 overflow.
  const bool may_overflow =
      input.numel == 1 && is_floating(input.dtype) && size_of(input.dtype) == 2;
  cpu::check_fits(to_number(plan.args.at(1)), may_overflow ? DType::Float64 : input.dtype);
  // Writing one value many times to one place is harmless.
  if (plan.destination && plan.destination == &input) {
    plan.common_device();
    plan.outs.push_back(&input);
  } else {
    overwrite_rule(plan);
  }
}
TP_FAMILY(fill, fill_rule);

// The kernel changes some elements of an output that starts as a copy of the first argument.
void update_rule(Plan& plan) {
  Tensor& input = plan.args.tensor(0);
  plan.common_device();
  plan.device = &input.device();
  const bool direct = can_write_directly(plan, input.shape, input.dtype, false);
  plan.outs.push_back(direct ? plan.destination : empty_like(input, input.dtype, input.device()));
  if (!direct) copy_into(*plan.outs[0], input);
}
TP_FAMILY(update, update_rule);

}  // namespace
}  // namespace tp
