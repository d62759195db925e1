#include "engine/dispatch.h"

#include "autograd/record.h"
#include "engine/execute.h"
#include "engine/profile.h"
#include "engine/state.h"

namespace tp {
namespace {

// What the arguments and the thread ask of an op, beyond its kernel.
struct Demands {
  PyObject* handler = nullptr;
  bool handler_is_thread_local = false;
  i64 level = 0;  // the highest among the tensors: autograd records for these alone
  bool grad = false;
};

Demands survey(const Definition& definition, const Arguments& args) {
  Demands demands;
  const bool grad_mode = grad_enabled();
  for_each_tensor(definition, args, [&](Tensor& tensor, size_t index) {
    if (tensor.handler && (!demands.handler || tensor.level > demands.level)) {
      demands.handler = tensor.handler.get();
      if (tensor.level > demands.level) demands.level = tensor.level, demands.grad = false;
    }
    demands.grad |= grad_mode && tensor.level == demands.level &&
                    (definition.differentiable_inputs >> index & 1) && needs_grad(tensor);
  });
  if (PyObject* handler = thread_state.settings[kHandler]) {
    const i64 level = to_integer(own(PyObject_GetAttrString(handler, "level")).get());
    if (!demands.handler || level > demands.level) {
      demands.handler = handler, demands.handler_is_thread_local = true;
      // It stands above all these tensors, so autograd's turn comes when it dispatches again.
      if (level > demands.level) demands.grad = false, demands.level = level;
    }
  }
  return demands;
}

Ref<> run_handler(PyObject* op, const Arguments& args, const Demands& demands) {
  const Ref<> handler = demands.handler;
  // Above level 0 a handler unwraps, and the tensors inside have a graph of their own to record.
  SwitchScope switches(kNoOverrides | (demands.grad && !demands.level ? kNoGrad : 0), kAutocast);
  std::optional<SettingScope> outer;
  if (demands.handler_is_thread_local) {
    outer.emplace(kHandler, own(PyObject_GetAttrString(handler.get(), "outer")));
  }
  return call_method(handler, "handle", op, make_tuple(args.all()));
}

// Null unless the handler builds this op out of others, which autograd then records in its place.
Ref<> compose(PyObject* op, const Arguments& args, const Demands& demands) {
  const Ref<> composer = composer_of(demands.handler);
  if (!composer) return nullptr;
  SwitchScope switches(kNoOverrides, kAutocast);
  Ref<> result = call(composer, op, make_tuple(args.all()));
  return result.get() == Py_NotImplemented ? nullptr : result;
}

void mark_mutated(const Definition& definition, const Arguments& args) {
  for_each_tensor(definition, args, [&](Tensor& tensor, size_t index) {
    if (!definition.parameters[index].mutated) return;
    check_writable(tensor);
    ++*tensor.shared_version();
  });
}

// A custom op. Its kernels allocate their own results and its backward pass takes a context, so the
// family's option, an object of tensorplay.library, stands in for rule, kernel table and formulas.
const FamilyRegistration opaque_family("opaque", {[](Plan&) {
                                         fail(ErrorKind::Runtime, "it has no in-place form");
                                       }});

Ref<> run_opaque(const Definition& definition, const Arguments& args, const Demands& demands) {
  const Ref<> values = make_tuple(args.all());
  Ref<> result = call_method(definition.option, "compose", values, to_python(demands.grad),
                             to_python(demands.handler != nullptr));
  if (result.get() != Py_NotImplemented) return result;
  if (definition.has_mutated) mark_mutated(definition, args);
  if (demands.handler) {
    result = run_handler(definition.function, args, demands);
  } else {
    SwitchScope below(kNoGrad | kNoOverrides);
    result = call_method(definition.option, "execute", values);
  }
  if (!demands.grad) return result;
  return call_method(definition.option, "record", values, result, to_python(demands.level));
}

Ref<> run_primitive(const Definition& definition, const Arguments& args) {
  const Demands demands = survey(definition, args);
  if (demands.handler) {
    if (Ref<> composed = compose(definition.function, args, demands)) return composed;
  }
  static const Family* const opaque = &find_family("opaque");
  if (definition.family == opaque) return run_opaque(definition, args, demands);
  const bool records = demands.grad && definition.differentiable_outputs;
  if (definition.body && ((records && definition.formulas.empty()) ||
                          (definition.has_mutated && (demands.grad || demands.handler)))) {
    return call_body(definition, args);
  }
  if (definition.has_mutated) mark_mutated(definition, args);
  Ref<Node> node = records ? begin_recording(definition, args, demands.level, nullptr) : nullptr;
  Ref<> result =
      demands.handler ? run_handler(definition.function, args, demands) : execute(definition, args);
  if (definition.family->is_view) link_views(definition, args, result.get());
  if (node) finish_recording(*node, result.get(), false);
  return result;
}

// Composites that end in one primitive pass on their form, so `x.scatter_()` stays in place.
Ref<> run_front_end(PyObject* target, const Definition& definition, const Arguments& args) {
  const Ref<> prepared = own(PySequence_Tuple(call_body(definition, args).get()));
  Ref<> result = call_with(target, items_of(prepared.get()));
  static const Family& update = find_family("update");
  if (expect<Op>(target).definition->family != &update) return result;
  // An update may go through a view of the input in another shape.
  Tensor& input = args.tensor(0);
  if (expect<Op>(target).form & Op::kInPlace) return as_object(&input);
  if (expect<Tensor>(result.get()).shape == input.shape) return result;
  return call(TP_PYTHON("_ops.views", _view), result, to_python(input.shape));
}

// Applies autocast, if it is on and the op has a policy, and then calls `run`.
template <class Run>
Ref<> with_autocast(const Definition& definition, const Arguments& args, const Run& run) {
  if (!definition.has_autocast_policy || !(thread_state.switches & kAutocast)) return run(args);
  SwitchScope off(0, kAutocast);
  const Ref<> cast =
      call(TP_PYTHON("amp._policies", cast_arguments), definition.function, make_tuple(args.all()));
  Arguments replaced(args.size());
  for (size_t i = 0; i < args.size(); ++i) replaced.set(i, own(PySequence_GetItem(cast.get(), i)));
  return run(replaced);
}

// `self.copy_(op(self, ...))`: right for any op, at the price of a copy. It is also why handlers
// need to know only one op that mutates.
void write_through_copy(const Definition& definition, const Arguments& args, Tensor& self) {
  Arguments protected_args = args;
  bool grad = false;
  for_each_tensor(definition, args,
                  [&](Tensor& tensor, size_t) { grad |= needs_grad(tensor) || tensor.level; });
  // What the op saves for the backward pass must survive the write.
  for (size_t i = 0; grad && grad_enabled() && i < args.size(); ++i) {
    Tensor* tensor = as<Tensor>(args[i]);
    if (tensor && tensor->shared_version() == self.shared_version()) {
      protected_args.set(i, call(TP_PYTHON("_ops.copies", clone), tensor));
    }
  }
  const Ref<> result = dispatch(definition, protected_args);
  const Tensor& value = expect<Tensor>(result.get());
  check_destination(self, value.shape, value.dtype);
  call(expect<Op>(TP_PYTHON("_ops.copies", copy)).definition->in_place, &self, result);
}

Ref<> dispatch_in_place(const Definition& definition, const Arguments& args) {
  const Span span(definition, args, true);
  Tensor& self = args.tensor(0);
  SwitchScope no_autocast(0, kAutocast);
  if (definition.target) {
    return run_front_end(expect<Op>(definition.target.get()).definition->in_place, definition,
                         args);
  }
  const Demands demands = survey(definition, args);
  const bool grad =
      demands.grad || (grad_enabled() && self.level == demands.level && needs_grad(self));
  if (grad) check_differentiable_write(self);
  if (demands.handler && definition.family && compose(definition.in_place, args, demands)) {
    return as_object(&self);
  }
  if (!definition.family || (grad && definition.formulas.empty()) ||
      (demands.handler && definition.function != TP_PYTHON("_ops.copies", copy))) {
    write_through_copy(definition, args, self);
    return as_object(&self);
  }
  check_writable(self);
  Ref<Node> node = grad ? begin_recording(definition, args, demands.level, &self) : nullptr;
  if (demands.handler) {
    run_handler(definition.in_place, args, demands);
  } else {
    execute(definition, args, &self);
  }
  ++*self.shared_version();
  if (node) finish_recording(*node, as_object(&self), true);
  return as_object(&self);
}

Ref<> with_result_type(const Definition& definition, Ref<> result) {
  if (!definition.result_type || !PyTuple_CheckExact(result.get())) return result;
  return call(definition.result_type, result);
}

// A factory makes its result in the dtype and on the device of `out`, unless it is told others.
void default_to_out(const Definition& definition, Arguments& args, const Tensor& out) {
  const auto find = [&](Kind kind) -> size_t {
    return std::ranges::find(definition.parameters, kind, &Parameter::kind) -
           definition.parameters.begin();
  };
  const size_t dtype = find(Kind::DType), device = find(Kind::Device);
  if (dtype == args.size() || device == args.size()) return;
  if (args[dtype] == Py_None) args.set(dtype, dtype_object(out.dtype));
  if (args[device] == Py_None) args.set(device, as_object(&out.device()));
}

// Whether there is nothing to record or refuse in writing to `out`.
bool is_plain_destination(const Definition& definition, const Arguments& args, Tensor& out,
                          bool may_be_operand) {
  if (out.handler || repeats_elements(out)) return false;
  const Demands demands = survey(definition, args);
  bool plain = !demands.handler && !demands.grad && !(grad_enabled() && needs_grad(out));
  for_each_tensor(definition, args, [&](Tensor& tensor, size_t) {
    const Overlap overlap = overlap_of(out, tensor);
    plain = plain && (may_be_operand ? overlap != Overlap::Partial : overlap == Overlap::None);
  });
  return plain;
}

// Whether a pointwise kernel can fill `out` itself, with nothing to resize or cast.
bool takes_result_directly(const Definition& definition, const Arguments& args, Tensor& out) {
  static const Family& pointwise = find_family("pointwise");
  if (definition.family != &pointwise || !is_plain_destination(definition, args, out, true)) {
    return false;
  }
  Plan plan{definition, args, &out};
  pointwise.rule(plan);
  return plan.outs[0].get() == &out;
}

bool fits_as_it_is(Tensor& result, const Tensor& out) {
  return !result.handler && !needs_grad(result) && result.dtype == out.dtype &&
         &result.device() == &out.device() && std::ranges::equal(result.shape, out.shape) &&
         overlap_of(result, out) == Overlap::None;
}

Ref<> dispatch_with_out(const Definition& definition, Arguments& args, PyObject* out) {
  Tensor* tensor = as<Tensor>(out);
  if (tensor && takes_result_directly(definition, args, *tensor)) {
    const Span span(definition, args);
    check_writable(*tensor);
    ++*tensor->shared_version();
    return execute(definition, args, tensor);
  }
  if (tensor) default_to_out(definition, args, *tensor);
  SwitchScope no_autocast(0, kAutocast);
  const Ref<> result = dispatch(definition, args);
  Tensor* value = as<Tensor>(result.get());
  if (tensor && value && fits_as_it_is(*value, *tensor) &&
      is_plain_destination(definition, args, *tensor, false)) {
    check_writable(*tensor);
    ++*tensor->shared_version();
    copy_into(*tensor, *value);
    return out;
  }
  return call(TP_PYTHON("_arguments", write_out), out, result, definition.function,
              make_tuple(args.all()));
}

bool has_override(PyObject* object, int depth = 0) {
  PyTypeObject* type = Py_TYPE(object);
  if (type == Tensor::type || is_number(object) || object == Py_None) return false;
  if (type == &PyTuple_Type || type == &PyList_Type) {
    const std::span items(PySequence_Fast_ITEMS(object), PySequence_Fast_GET_SIZE(object));
    return depth < 2 && std::ranges::any_of(
                            items, [&](PyObject* item) { return has_override(item, depth + 1); });
  }
  static PyObject* const name = PyUnicode_InternFromString("__torch_function__");
  PyObject* found = _PyType_Lookup(type, name);
  return found && found != TP_PYTHON("_C", _disabled_torch_function_impl);
}

std::string name_of(const Op& op) {
  return op.definition->name + (op.form & Op::kInPlace ? "_" : "");
}

}  // namespace

Ref<> composer_of(PyObject* handler) {
  static PyObject* const name = PyUnicode_InternFromString("compose");
  if (!handler || !_PyType_Lookup(Py_TYPE(handler), name)) return nullptr;
  return own(PyObject_GetAttr(handler, name));
}

bool is_overridden(std::span<PyObject* const> given) {
  if (thread_state.switches & kNoOverrides) return false;
  if (thread_state.settings[kOverrideMode]) return true;
  return !(thread_state.switches & kNoSubclassOverrides) &&
         std::ranges::any_of(given, [](PyObject* object) { return has_override(object); });
}

Ref<> dispatch(const Definition& definition, const Arguments& args) {
  const Span span(definition, args);
  return with_autocast(definition, args, [&](const Arguments& cast) {
    if (definition.family) return run_primitive(definition, cast);
    if (definition.target) return run_front_end(definition.target.get(), definition, cast);
    return call_body(definition, cast);
  });
}

PyObject* call_op(PyObject* callable, Argv items, size_t count, PyObject* keywords) {
  const Op& op = *reinterpret_cast<Op*>(callable);
  const Definition& definition = *op.definition;
  const std::span given(items,
                        PyVectorcall_NARGS(count) + (keywords ? PyTuple_GET_SIZE(keywords) : 0));
  bool overridden = false;
  try {
    if ((overridden = is_overridden(given))) {
      return call(TP_PYTHON("overrides", _call_override), callable, make_tuple(given),
                  keywords ? keywords : Py_None)
          .release();
    }
    Arguments args(definition.parameters.size());
    PyObject* out = nullptr;
    if (!bind(op, given, keywords, args, out)) return Py_NewRef(Py_NotImplemented);
    if (op.form & Op::kInPlace) return dispatch_in_place(definition, args).release();
    Ref<> result = out ? dispatch_with_out(definition, args, out) : dispatch(definition, args);
    return with_result_type(definition, std::move(result)).release();
  } catch (...) {
    overridden ? raise_in_python() : raise_named(name_of(op));
    return nullptr;
  }
}

void raise_named(std::string_view op) {
  raise_in_python();
  PyObject *type, *error, *traceback;
  PyErr_Fetch(&type, &error, &traceback);
  PyErr_NormalizeException(&type, &error, &traceback);
  try {
    call(TP_PYTHON("_errors", name_op), error, to_python(op));
  } catch (const PythonError&) {
    if (!PyErr_ExceptionMatches(PyExc_Exception)) {  // Ctrl-C must not be lost
      Py_XDECREF(type), Py_XDECREF(error), Py_XDECREF(traceback);
      return;
    }
    PyErr_Clear();  // out of stack or memory: the error goes on without the name
  }
  PyErr_Restore(type, error, traceback);
}

}  // namespace tp
