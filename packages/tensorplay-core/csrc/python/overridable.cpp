// A Tensor method that is not an op, but that a subclass or a mode may take over as if it were.
#include "engine/dispatch.h"
#include "python/bindings.h"

namespace tp {
namespace {

// Like ops, these live as long as the process.
struct Overridable {
  PyObject_HEAD vectorcallfunc vectorcall;
  PyObject* function;
  PyObject* dict;
};

Ref<> call_overridable(PyObject* self, Argv items, size_t count, PyObject* keywords) {
  const std::span given(items,
                        PyVectorcall_NARGS(count) + (keywords ? PyTuple_GET_SIZE(keywords) : 0));
  if (is_overridden(given)) {
    return call(TP_PYTHON("overrides", _call_method_override), self, make_tuple(given),
                keywords ? keywords : Py_None);
  }
  PyObject* function = reinterpret_cast<Overridable*>(self)->function;
  return own(PyObject_Vectorcall(function, items, count, keywords));
}

Ref<> overridable_new(PyTypeObject* type, PyObject* args, PyObject*) {
  expect_arguments("Overridable", PyTuple_GET_SIZE(args), 1);
  Ref<> made = own(type->tp_alloc(type, 0));
  Overridable& self = *reinterpret_cast<Overridable*>(made.get());
  self.vectorcall = reinterpret_cast<vectorcallfunc>(guarded<call_overridable>);
  self.function = Py_NewRef(PyTuple_GET_ITEM(args, 0));
  return made;
}

PyObject* overridable_get(PyObject* self, PyObject* instance, PyObject*) {
  return instance && instance != Py_None ? PyMethod_New(self, instance) : Py_NewRef(self);
}

}  // namespace

void add_overridable_type(PyObject* module) {
  static PyGetSetDef properties[] = {{"__dict__", PyObject_GenericGetDict, nullptr}, {}};
  static PyMemberDef members[] = {
      {"__vectorcalloffset__", T_PYSSIZET, offsetof(Overridable, vectorcall), READONLY},
      {"__dictoffset__", T_PYSSIZET, offsetof(Overridable, dict), READONLY},
      {}};
  PyType_Slot slots[] = {{Py_tp_new, guarded<overridable_new>},
                         {Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                         {Py_tp_descr_get, reinterpret_cast<void*>(overridable_get)},
                         {Py_tp_getset, properties},
                         {Py_tp_members, members},
                         {}};
  add_type(module, "Overridable",
           {"tensorplay._C.Overridable", sizeof(Overridable), 0,
            Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR, slots});
}

}  // namespace tp
