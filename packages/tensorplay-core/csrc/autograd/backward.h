#pragma once

#include "engine/object.h"

namespace tp {

// run_backward(roots, grads, retain_graph, create_graph, targets, accumulate)
//
// Roots and targets are tensors or (node, index) pairs. With no targets the whole graph runs.
// With `accumulate`, leaves get their `.grad`; without, the targets' gradients are returned.
Ref<> run_backward(PyObject* module, Argv args, Py_ssize_t count);

}  // namespace tp
