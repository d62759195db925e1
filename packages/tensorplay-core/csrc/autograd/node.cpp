// The Node class, and what Python subclasses use to join the graph.
#include "autograd/node.h"

#include "autograd/record.h"
#include "engine/state.h"

namespace tp {

Ref<Node> new_node(PyTypeObject* type) {
  static uint64_t next_sequence;
  Ref<Node> node = construct<Node>(type);
  node->sequence = next_sequence++;
  return node;
}

std::string name_of(Node& node) { return std::string(to_text(call_method(&node, "name").get())); }

Edge edge_of(Tensor& tensor) {
  if (!needs_grad(tensor) || tensor.history.node) return tensor.history;
  Ref<Node> node = tensor.accumulator;
  if (!node) {
    node = new_node();
    node->is_accumulator = node->is_sealed = true;
    node->sequence = UINT64_MAX;  // runs as soon as it is ready
    node->leaf = &tensor;
    node->outputs.push_back({tensor.shape, tensor.dtype, &tensor.device()});
    tensor.accumulator = node.get();
  }
  return {std::move(node), 0};
}

Ref<> to_python(const Gradients& grads) {
  return make_tuple(grads.size(), [&](size_t i) { return or_none(grads[i]); });
}

void from_python(PyObject* sequence, size_t count, Node& node, Gradients& grads) {
  const Ref<> tuple = own(PySequence_Tuple(sequence));
  if (items_of(tuple.get()).size() != count) {
    fail(ErrorKind::Runtime, name_of(node), " got an incorrect number of gradients: expected ",
         count, ", got ", items_of(tuple.get()).size());
  }
  grads.clear();
  for (PyObject* item : items_of(tuple.get())) {
    grads.push_back(item == Py_None ? nullptr : &expect<Tensor>(item));
  }
}

namespace {

int node_traverse(Node* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  for (const Node::Input& input : self->inputs) Py_VISIT(input.edge.node.object());
  for (const Saved& saved : self->saved) {
    Py_VISIT(saved.value.get());
    Py_VISIT(saved.unpack_hook.get());
    Py_VISIT(saved.history.node.object());
  }
  Py_VISIT(self->leaf.object());
  Py_VISIT(self->hooks.get());
  Py_VISIT(self->dict);
  return 0;
}

void leave_leaf(Node* self) {
  if (self->leaf && self->leaf->accumulator == self) self->leaf->accumulator = nullptr;
}

// Edges form no cycles, so they can stay.
int node_clear(Node* self) {
  leave_leaf(self);
  release_saved(*self);
  self->hooks = nullptr;
  Py_CLEAR(self->dict);
  return 0;
}

void node_dealloc(Node* self) {
  PyObject_GC_UnTrack(self);
  leave_leaf(self);
  // The trashcan turns the recursion down a long graph into a loop.
  Py_TRASHCAN_BEGIN(self, node_dealloc);
  if (self->weak_references) PyObject_ClearWeakRefs(as_object(self));
  Py_CLEAR(self->dict);
  destroy(self);
  Py_TRASHCAN_END;
}

Ref<> node_new(PyTypeObject* type, PyObject*, PyObject*) { return new_node(type); }

Ref<> tuple_argument(const char* function, Node& node, Argv args, Py_ssize_t count, int expected) {
  expect_arguments(function, count, expected);
  if (node.definition || node.is_accumulator)
    fail(ErrorKind::Runtime, "this node is the engine's own");
  return own(PySequence_Tuple(args[0]));
}

// Takes the forward arguments, and answers which of them need a gradient.
Ref<> node_connect(Node* self, Argv args, Py_ssize_t count) {
  const Ref<> inputs = tuple_argument("_connect", *self, args, count, 1);
  if (self->is_sealed) fail(ErrorKind::Runtime, "this node is already part of a graph");
  self->inputs.clear();
  for (PyObject* input : items_of(inputs.get())) {
    Tensor* tensor = as<Tensor>(input);
    self->inputs.push_back({tensor ? edge_of(*tensor) : Edge{}});
  }
  return make_tuple(self->inputs.size(),
                    [&](size_t i) { return to_python(bool(self->inputs[i].edge.node)); });
}

// Becomes the grad_fn of each tensor in the first list. The second names those written in place.
Ref<> node_adopt(Node* self, Argv args, Py_ssize_t count) {
  const Ref<> outputs = tuple_argument("_adopt", *self, args, count, 2);
  const Ref<> written = own(PySequence_Tuple(args[1]));
  if (std::exchange(self->is_sealed, true))
    fail(ErrorKind::Runtime, "this node is already part of a graph");
  self->outputs.resize(items_of(outputs.get()).size());
  observe(*self);
  for (size_t i = 0; i < self->outputs.size(); ++i) {
    Tensor* tensor = as<Tensor>(items_of(outputs.get())[i]);
    if (!tensor || !is_inexact(tensor->dtype)) continue;
    const bool in_place = std::ranges::count(items_of(written.get()), as_object(tensor));
    if (in_place) check_differentiable_write(*tensor);
    set_history(*tensor, *self, i, in_place);
  }
  return none();
}

Ref<> node_save(Node* self, Argv args, Py_ssize_t count) {
  const Ref<> values = tuple_argument("_save", *self, args, count, 1);
  if (!self->saved.empty()) fail(ErrorKind::Runtime, "this node has saved its tensors already");
  self->saved.resize(1);
  save(*self, 0, values.get());
  return none();
}

Ref<> node_unpack(Node* self, Argv, Py_ssize_t) {
  return self->saved.empty() ? make_tuple({}) : unpack(*self, 0);
}

Ref<> node_next_functions(Node* self, void*) {
  return make_tuple(self->inputs.size(), [&](size_t i) {
    const Edge& edge = self->inputs[i].edge;
    return own(Py_BuildValue("Oi", or_none(edge.node).get(), edge.index));
  });
}

Ref<> node_outputs(Node* self, void*) {
  return make_tuple(self->outputs.size(), [&](size_t i) {
    const Node::Output& output = self->outputs[i];
    if (!output.device) return none();
    return own(
        PyTuple_Pack(3, to_python(output.shape).get(), dtype_object(output.dtype), output.device));
  });
}

Ref<> node_op(Node* self, void*) { return self->definition ? self->definition->function : Py_None; }
Ref<> node_leaf(Node* self, void*) { return or_none(self->leaf); }
Ref<> node_hooks(Node* self, void*) { return or_none(self->hooks); }
void node_set_hooks(Node* self, PyObject* hooks, void*) {
  self->hooks = hooks == Py_None ? nullptr : hooks;
}

}  // namespace

void add_node_type(PyObject* module) {
  static PyMethodDef methods[] = {method<node_connect>("_connect"),
                                  method<node_adopt>("_adopt"),
                                  method<node_save>("_save"),
                                  method<node_unpack>("_unpack"),
                                  {}};
  static PyGetSetDef properties[] = {
      property<node_next_functions>("next_functions", "The (node, output index) of each input."),
      property<node_outputs>("_outputs"),
      property<node_op>("_op"),
      property<node_leaf>("_leaf"),
      property<node_hooks, node_set_hooks>("_hooks"),
      {"__dict__", PyObject_GenericGetDict, nullptr},
      {}};
  static PyMemberDef members[] = {
      {"__dictoffset__", T_PYSSIZET, offsetof(Node, dict), READONLY},
      {"__weaklistoffset__", T_PYSSIZET, offsetof(Node, weak_references), READONLY},
      {}};
  PyType_Slot slots[] = {{Py_tp_new, guarded<node_new>},
                         {Py_tp_dealloc, reinterpret_cast<void*>(node_dealloc)},
                         {Py_tp_traverse, reinterpret_cast<void*>(node_traverse)},
                         {Py_tp_clear, reinterpret_cast<void*>(node_clear)},
                         {Py_tp_methods, methods},
                         {Py_tp_getset, properties},
                         {Py_tp_members, members},
                         {}};
  Node::type = add_type(module, "Node",
                        {"tensorplay.autograd.graph.Node", sizeof(Node), 0,
                         Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC, slots});
}

}  // namespace tp
