#include "autograd/record.h"

#include "engine/state.h"

namespace tp {
namespace {

using Source = Formula::Source;

// Applies `describe` to a tensor, or to each tensor of a tuple. Anything else gives None.
template <class Describe>
Ref<> map_tensors(PyObject* value, const Describe& describe) {
  if (const Tensor* tensor = as<Tensor>(value)) return describe(*tensor);
  if (!PyTuple_Check(value)) return none();
  return make_tuple(PyTuple_GET_SIZE(value), [&](size_t i) -> Ref<> {
    const Tensor* tensor = as<Tensor>(PyTuple_GET_ITEM(value, i));
    return tensor ? describe(*tensor) : none();
  });
}

// A bit for each slot that a formula which is going to run asks for.
uint64_t needed_slots(const Node& node) {
  uint32_t inputs = 0;
  for (const Node::Input& input : node.inputs)
    inputs |= uint32_t(bool(input.edge.node)) << input.parameter;
  uint64_t slots = 0;
  for (const Formula& formula : node.definition->formulas) {
    if (!(formula.inputs & inputs)) continue;
    for (const Formula::Request& request : formula.requests) {
      if (request.slot >= 0) slots |= uint64_t(1) << request.slot % 64;
    }
  }
  return slots;
}

Ref<> surviving_write(PyObject* value, Tensor* written) {
  Tensor* tensor = written ? as<Tensor>(value) : nullptr;
  if (!tensor || tensor->shared_version() != written->shared_version()) return value;
  return call(TP_PYTHON("_ops.copies", clone), value);
}

}  // namespace

void observe(Node& node) {
  if (const Ref<> observer = thread_state.settings[kNodeObserver]) call(observer, &node);
}

void check_differentiable_write(Tensor& tensor) {
  const Tensor& root = tensor.base ? *tensor.base : tensor;
  if (tensor.base && tensor.viewed_without_grad) {
    fail(
        ErrorKind::Runtime,
        "this view was created in no_grad mode, or inside a custom Function, and is being modified "
        "inplace with grad mode enabled; do both in one mode, or clone() the view");
  }
  if (root.requires_grad && !root.history.node) {
    fail(ErrorKind::Runtime, tensor.base ? "a view of " : "",
         "a leaf Variable that requires grad is being used in an in-place operation; "
         "update it under no_grad()");
  }
}

Ref<Node> begin_recording(const Definition& definition, const Arguments& args, i64 level,
                          Tensor* written) {
  Ref<Node> node = new_node();
  node->definition = &definition, node->is_sealed = true;
  int position = 0;
  size_t previous = args.size();
  for_each_tensor(definition, args, [&](Tensor& tensor, size_t index) {
    position = std::exchange(previous, index) == index ? position + 1 : 0;
    if (!(definition.differentiable_inputs >> index & 1) || !is_inexact(tensor.dtype)) return;
    node->inputs.push_back({tensor.level == level ? edge_of(tensor) : Edge{}, int(index),
                            PyTuple_Check(args[index]) ? position : -1});
  });
  node->saved.resize(definition.saves.size());
  const uint64_t needed = needed_slots(*node);
  for (size_t slot = 0; slot < definition.saves.size(); ++slot) {
    if (!(needed >> slot % 64 & 1)) continue;
    if (definition.saves[slot].source >= Source::Out) continue;
    PyObject* value = args[definition.saves[slot].parameter];
    switch (definition.saves[slot].source) {
      case Source::Argument: save(*node, slot, surviving_write(value, written).get()); break;
      case Source::Shape:
        node->saved[slot].value =
            map_tensors(value, [](const Tensor& tensor) { return to_python(tensor.shape); });
        break;
      case Source::Strides:
        node->saved[slot].value =
            map_tensors(value, [](const Tensor& tensor) { return to_python(tensor.strides); });
        break;
      case Source::DType:
        node->saved[slot].value = map_tensors(
            value, [](const Tensor& tensor) -> Ref<> { return dtype_object(tensor.dtype); });
        break;
      default: break;
    }
  }
  observe(*node);
  return node;
}

void set_history(Tensor& tensor, Node& node, size_t index, bool in_place) {
  node.outputs[index] = {tensor.shape, tensor.dtype, &tensor.device()};
  const Edge previous = std::exchange(tensor.history, {&node, int(index)});
  tensor.requires_grad = true;
  tensor.linked_version = tensor.version();
  if (tensor.retains_grad) {
    call(TP_PYTHON("autograd._hooks", move_retained), &tensor, or_none(previous.node), &node,
         to_python(i64(index)));
  }
  if (in_place && tensor.base) record_write_to_base(tensor);
}

void finish_recording(Node& node, PyObject* result, bool in_place) {
  const Definition& definition = *node.definition;
  const auto results =
      PyTuple_Check(result) ? items_of(result) : std::span<PyObject* const>(&result, 1);
  node.outputs.resize(std::min(results.size(), definition.differentiable_outputs));
  for (size_t i = 0; i < node.outputs.size(); ++i) {
    Tensor* tensor = as<Tensor>(results[i]);
    if (tensor && is_inexact(tensor->dtype)) set_history(*tensor, node, i, in_place);
  }
  for (size_t slot = 0; slot < node.saved.size() && slot < definition.saves.size(); ++slot) {
    const Source source = definition.saves[slot].source;
    if (source < Source::Out || results.empty() || !(needed_slots(node) >> slot % 64 & 1)) continue;
    const size_t index = std::min<size_t>(definition.saves[slot].parameter, results.size() - 1);
    save(node, slot, source == Source::Out ? results[index] : result, !index);
  }
}

}  // namespace tp
