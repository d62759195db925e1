// The one path that every op takes: overrides, autocast, autograd, handlers, the kernel.
#pragma once

#include "engine/op.h"

namespace tp {

// An Op's vectorcall entry.
PyObject* call_op(PyObject* op, Argv given, size_t count, PyObject* keywords);

// The path after overrides, for arguments that are already bound.
Ref<> dispatch(const Definition& definition, const Arguments& args);

// Whether a function override or an override mode wants to see a call with these arguments.
bool is_overridden(std::span<PyObject* const> given);

// In a catch block: raises the error in Python with `op()` in front. An op that was called by
// another gives way to it, so the user reads the name of the op that they called.
void raise_named(std::string_view op);

// The handler's `compose` method, or null; see _handlers.py.
Ref<> composer_of(PyObject* handler);

}  // namespace tp
