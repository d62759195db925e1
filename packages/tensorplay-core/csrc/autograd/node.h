// A node of the autograd graph. It is one of three things: a recorded op, the accumulator of a
// leaf, or an instance of a Python subclass, whose `apply` method computes the gradients.
#pragma once

#include "engine/op.h"

namespace tp {

// A value kept for the backward pass.
struct Saved {
  Ref<> value;  // null once a tensor has been freed
  i64 version = 0;
  // Our own outputs are kept detached, since they refer to us, and are attached again on use.
  int output_index = -1;
  // A tuple's items are saved one by one, in `count` later slots starting at `first`.
  int first = 0, count = -1;
  // With saved-tensor hooks, `value` is what the pack hook returned.
  Ref<> unpack_hook;
  Edge history;
};

struct Node {
  PyObject_HEAD static inline PyTypeObject* type;

  struct Input {
    Edge edge;  // no node if it needs no gradient
    int parameter = 0;
    int position = -1;  // within a list of tensors
  };
  // What a gradient arriving for an output must look like.
  struct Output {
    Shape shape;
    DType dtype = DType::Float32;
    Device* device = nullptr;  // null for an output that is not differentiable
  };

  const Definition* definition = nullptr;
  Ref<Tensor> leaf;
  uint64_t sequence = 0;  // later nodes run first
  SmallVector<Input, 3> inputs;
  SmallVector<Output, 1> outputs;
  SmallVector<Saved, 2> saved;
  bool is_accumulator = false;
  bool is_sealed = false;  // its inputs and outputs are final, as the backward pass assumes
  unsigned long accumulating_thread = 0;
  Ref<> hooks;  // a tensorplay.autograd._hooks.Hooks
  PyObject* dict = nullptr;
  PyObject* weak_references = nullptr;
};

using Gradients = SmallVector<Ref<Tensor>, 3>;

Ref<Node> new_node(PyTypeObject* type = Node::type);
std::string name_of(Node& node);

// Where this tensor's gradient goes. No node if it needs none.
Edge edge_of(Tensor& tensor);

// `own_outputs` says that the value is the node's result.
void save(Node& node, size_t slot, PyObject* value, bool own_outputs = false);
Ref<> unpack(Node& node, size_t slot);
void release_saved(Node& node);

// The gradient of each input for which `wanted` is set, given those of the outputs.
void apply(Node& node, const Gradients& grads, std::span<const bool> wanted, Gradients& results);

Ref<> to_python(const Gradients& grads);
void from_python(PyObject* sequence, size_t count, Node& node, Gradients& grads);

void add_node_type(PyObject* module);

}  // namespace tp
