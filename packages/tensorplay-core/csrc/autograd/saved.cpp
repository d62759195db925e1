// Keeping values for the backward pass, and noticing when they have been overwritten.
#include "autograd/node.h"
#include "engine/state.h"

namespace tp {
namespace {

Saved save_tensor(Node& node, Tensor& tensor, int output_index) {
  if (tensor.is_inference) {
    fail(ErrorKind::Runtime,
         "an inference tensor cannot be saved for the backward pass; clone() it first");
  }
  if (tensor.history.node.get() == &node) output_index = tensor.history.index;
  if (size_t(output_index) >= node.outputs.size() || !node.outputs[output_index].device)
    output_index = -1;
  Saved saved{as_object(&tensor), tensor.version(), output_index};
  if (output_index >= 0) saved.value = detached(tensor);
  if (const Ref<> hooks = thread_state.settings[kSavedTensorHooks]) {
    if (output_index < 0) saved.history = edge_of(tensor);
    SettingScope no_hooks(kSavedTensorHooks, nullptr);
    SwitchScope no_grad(kNoGrad);
    saved.unpack_hook = own(PySequence_GetItem(hooks.get(), 1));
    saved.value = call(own(PySequence_GetItem(hooks.get(), 0)), saved.value);
  }
  return saved;
}

Ref<> attached(Tensor& tensor, Edge history) {
  if (!history.node) return as_object(&tensor);
  Ref<Tensor> alias = detached(tensor);
  alias->history = std::move(history), alias->requires_grad = true;
  return alias;
}

}  // namespace

void save(Node& node, size_t slot, PyObject* value, bool own_outputs) {
  const auto save_one = [&](size_t at, PyObject* item, int position) {
    Tensor* tensor = as<Tensor>(item);
    Saved saved = tensor ? save_tensor(node, *tensor, own_outputs ? position : -1) : Saved{item};
    node.saved[at] = std::move(saved);
  };
  if (!PyTuple_Check(value) || std::ranges::none_of(items_of(value), as<Tensor>)) {
    return save_one(slot, value, 0);
  }
  const int first = node.saved.size(), count = PyTuple_GET_SIZE(value);
  node.saved.resize(first + count);
  node.saved[slot].first = first, node.saved[slot].count = count;
  for (int i = 0; i < count; ++i) save_one(first + i, PyTuple_GET_ITEM(value, i), i);
}

Ref<> unpack(Node& node, size_t slot) {
  if (slot >= node.saved.size())
    fail(ErrorKind::Runtime, "a derivative was added after ", name_of(node), " was recorded");
  // A copy, because another thread's backward pass may free the original meanwhile.
  const Saved saved = node.saved[slot];
  if (saved.count >= 0)
    return make_tuple(saved.count, [&](size_t i) { return unpack(node, saved.first + i); });
  if (!saved.value) {
    fail(ErrorKind::Runtime,
         "Trying to backward through the graph a second time: the tensors that ", name_of(node),
         " saved were freed by the first pass. Give that one retain_graph=True");
  }
  const Edge history = saved.output_index >= 0 ? Edge{&node, saved.output_index} : saved.history;
  // Even in no-grad mode, because a backward() may ask whether what it saved requires grad.
  if (saved.unpack_hook)
    return attached(expect<Tensor>(call(saved.unpack_hook, saved.value).get()), history);
  Tensor* tensor = as<Tensor>(saved.value.get());
  if (!tensor) return saved.value;
  if (tensor->version() != saved.version) {
    fail(ErrorKind::Runtime, "a ", tensor->dtype, " tensor of shape ", Ints(tensor->shape),
         " that ", name_of(node),
         " needs has been modified by an inplace operation: it is at version ", tensor->version(),
         " and was saved at version ", saved.version);
  }
  return grad_enabled() ? attached(*tensor, history) : saved.value;
}

void release_saved(Node& node) {
  for (size_t slot = 0; slot < node.saved.size(); ++slot) {
    Saved& saved = node.saved[slot];
    if (saved.unpack_hook || (saved.value && as<Tensor>(saved.value.get()))) {
      std::exchange(saved, Saved{});
    }
  }
}

}  // namespace tp
