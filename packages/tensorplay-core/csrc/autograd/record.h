// Building the graph as ops run, through views and in-place writes too.
#pragma once

#include "autograd/node.h"

namespace tp {

// One view op, and the steps before it that lead from the base.
struct ViewStep {
  std::shared_ptr<const ViewStep> previous;
  const Definition* definition;
  SmallVector<Ref<>, 4> args;  // without the input
  int output_index;            // -1 unless the op gives several views
  int depth;
};

void refresh_view(Tensor& view);

inline bool needs_grad(Tensor& tensor) {
  if (tensor.base && tensor.linked_version != tensor.version()) refresh_view(tensor);
  return tensor.requires_grad;
}

// Makes each result of a view op a view of its input's base.
void link_views(const Definition& definition, const Arguments& args, PyObject* result);

// Makes a view its own base. It still shares memory and a version counter.
void unlink_view(Tensor& view);

// Gives the base of `view` a history that takes in the view's new one.
void record_write_to_base(Tensor& view);

// Throws if the graph cannot express an in-place write to this tensor.
void check_differentiable_write(Tensor& tensor);

// Before the op runs: makes its node, and saves the inputs that its formulas ask for. `written` is
// the tensor about to be overwritten, if any. Tensors at other levels count as constants.
Ref<Node> begin_recording(const Definition& definition, const Arguments& args, i64 level,
                          Tensor* written);

// After it: makes the node the grad_fn of the results, and saves those.
void finish_recording(Node& node, PyObject* result, bool in_place);

void set_history(Tensor& tensor, Node& node, size_t index, bool in_place);

// Shows a new node to the thread's observer, if there is one.
void observe(Node& node);

}  // namespace tp
