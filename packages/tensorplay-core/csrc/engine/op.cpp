// The Op class: how Python declares an op, its forms, its derivatives and its kernels.
#include "engine/op.h"

#include "engine/dispatch.h"
#include "engine/execute.h"

namespace tp {
namespace {

Ref<Op> make_op(PyTypeObject* type, Definition& definition, unsigned form) {
  Ref<Op> op = construct<Op>(type);
  op->vectorcall = call_op, op->definition = &definition, op->form = form;
  Py_INCREF(op.object());  // ops last as long as the process, like their definitions
  return op;
}

Ref<> unless_none(PyObject* object) { return object == Py_None ? nullptr : object; }

Parameter parse_parameter(PyObject* description) {
  PyObject *name, *fallback = nullptr;
  int kind, optional, mutated;
  if (!PyArg_ParseTuple(description, "Uipp|O", &name, &kind, &optional, &mutated, &fallback)) {
    throw PythonError{};
  }
  if (kind < 0 || kind > int(Kind::Rest)) fail(ErrorKind::Value, "unknown parameter kind ", kind);
  return {name, fallback, Kind(kind), bool(optional), bool(mutated)};
}

Ref<> op_new(PyTypeObject* type, PyObject* args, PyObject*) {
  const char *name, *family;
  PyObject *parameters, *option, *body, *target, *result_type;
  Py_ssize_t positional, differentiable;
  int takes_out, autocast;
  if (!PyArg_ParseTuple(args, "sO!nzOOOOnpp", &name, &PyTuple_Type, &parameters, &positional,
                        &family, &option, &body, &target, &result_type, &differentiable, &takes_out,
                        &autocast)) {
    throw PythonError{};
  }
  const Py_ssize_t count = PyTuple_GET_SIZE(parameters);
  if (count > kMaxParameters || positional < 0 || positional > count) {
    fail(ErrorKind::Value, "an op has at most ", kMaxParameters, " parameters, but ", name, " has ",
         count);
  }
  if (!family && body == Py_None) fail(ErrorKind::Value, "op ", name, " needs a family or a body");
  auto definition = std::make_unique<Definition>();
  definition->name = name;
  for (PyObject* description : items_of(parameters)) {
    definition->parameters.push_back(parse_parameter(description));
    definition->has_mutated |= definition->parameters.back().mutated;
  }
  definition->positional_count = positional;
  definition->has_rest = positional && definition->parameters[positional - 1].kind == Kind::Rest;
  if (positional < count) {
    definition->keyword_names = make_tuple(
        count - positional, [&](size_t i) { return definition->parameters[positional + i].name; });
  }
  definition->family = family ? &find_family(family) : nullptr;
  definition->option = option;
  definition->body = unless_none(body), definition->target = unless_none(target);
  definition->result_type = unless_none(result_type);
  definition->differentiable_outputs = differentiable;
  definition->takes_out = takes_out, definition->has_autocast_policy = autocast;
  Ref<Op> op = make_op(type, *definition, 0);
  definition->function = op.object();
  definition->in_place = make_op(type, *definition, Op::kInPlace).object();
  definition.release();
  return op;
}

Ref<> op_form(Op* self, Argv args, Py_ssize_t count) {
  expect_arguments("_form", count, 1);
  const unsigned form = to_integer(args[0]);
  if (form == Op::kInPlace) return self->definition->in_place;
  return make_op(Py_TYPE(self), *self->definition, form);
}

Formula::Request parse_request(Definition& definition, PyObject* description) {
  using Source = Formula::Source;
  int source, parameter;
  if (!PyArg_ParseTuple(description, "ii", &source, &parameter)) throw PythonError{};
  const size_t limit = source == int(Source::Out) ? kMaxParameters : definition.parameters.size();
  if (source < 0 || source > int(Source::Outs) || size_t(parameter) >= limit) {
    fail(ErrorKind::Value, "bad request (", source, ", ", parameter, ") in a derivative formula");
  }
  Formula::Request request{Source(source), parameter, -1};
  if (request.source <= Source::Needs) return request;
  for (const Formula::Request& save : definition.saves) {
    if (save.source == request.source && save.parameter == parameter) return save;
  }
  request.slot = int(definition.saves.size());
  definition.saves.push_back(request);
  return request;
}

Ref<> op_add_formula(Op* self, Argv args, Py_ssize_t count) {
  expect_arguments("_add_formula", count, 4);
  Definition& definition = *self->definition;
  const uint32_t inputs = to_integer(args[1]);
  if (args[0] == Py_None) {
    definition.differentiable_inputs &= ~inputs;
    return none();
  }
  Formula formula{args[0], inputs, args[2] == Py_True, {}};
  const Ref<> requests = own(PySequence_Tuple(args[3]));
  for (PyObject* request : items_of(requests.get())) {
    formula.requests.push_back(parse_request(definition, request));
  }
  definition.formulas.push_back(std::move(formula));
  return none();
}

// A device has room for one native and one Python kernel. The Python one is asked first.
Ref<> op_set_kernel(Op* self, Argv args, Py_ssize_t count) {
  expect_arguments("_set_kernel", count, 2);
  const i64 slot = to_integer(args[0]);
  if (slot < 0 || slot > 1024) fail(ErrorKind::Value, "device slot ", slot, " is out of range");
  std::vector<Kernel>& kernels = self->definition->kernels;
  kernels.resize(std::max<size_t>(kernels.size(), slot + 1));
  if (PyCapsule_IsValid(args[1], "tensorplay.kernel")) {
    kernels[slot].native =
        reinterpret_cast<KernelFunction>(PyCapsule_GetPointer(args[1], "tensorplay.kernel"));
  } else {
    kernels[slot].python = unless_none(args[1]);
  }
  return none();
}

// Calls the op with one positional value per parameter, as a handler receives them.
Ref<> op_apply(Op* self, Argv args, Py_ssize_t count) {
  const Definition& definition = *self->definition;
  expect_arguments("redispatch", count, definition.parameters.size());
  return call_with(as_object(self), {args, size_t(count)}, definition.keyword_names.get());
}

PyObject* op_get(PyObject* self, PyObject* instance, PyObject*) {
  return instance && instance != Py_None ? PyMethod_New(self, instance) : Py_NewRef(self);
}

}  // namespace

void add_op_type(PyObject* module) {
  static PyMethodDef methods[] = {
      method<op_form>("_form"),
      method<op_add_formula>("_add_formula"),
      method<op_set_kernel>("_set_kernel"),
      method<op_apply>("redispatch", "Call the op with one positional value per parameter."),
      {}};
  static PyGetSetDef properties[] = {{"__dict__", PyObject_GenericGetDict, nullptr}, {}};
  static PyMemberDef members[] = {
      {"__vectorcalloffset__", T_PYSSIZET, offsetof(Op, vectorcall), READONLY},
      {"__dictoffset__", T_PYSSIZET, offsetof(Op, dict), READONLY},
      {"__weaklistoffset__", T_PYSSIZET, offsetof(Op, weak_references), READONLY},
      {}};
  PyType_Slot slots[] = {{Py_tp_new, guarded<op_new>},
                         {Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                         {Py_tp_descr_get, reinterpret_cast<void*>(op_get)},
                         {Py_tp_methods, methods},
                         {Py_tp_getset, properties},
                         {Py_tp_members, members},
                         {}};
  Op::type = add_type(
      module, "Op",
      {"tensorplay._C.Op", sizeof(Op), 0,
       Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR, slots});
}

}  // namespace tp
