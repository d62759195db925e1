#include "engine/object.h"

#include <unistd.h>

#include <new>

namespace tp {

Ref<> to_python(std::string_view text) {
  return own(PyUnicode_DecodeUTF8(text.data(), text.size(), "replace"));
}

Ref<> to_python(Ints values, PyTypeObject* tuple_type) {
  Ref<> tuple = own(tuple_type == &PyTuple_Type ? PyTuple_New(values.size())
                                                : tuple_type->tp_alloc(tuple_type, values.size()));
#if PY_VERSION_HEX >= 0x030E0000
  reinterpret_cast<PyTupleObject*>(tuple.get())->ob_hash = -1;
#endif
  for (size_t i = 0; i < values.size(); ++i) {
    PyTuple_SET_ITEM(tuple.get(), i, to_python(values[i]).release());
  }
  return tuple;
}

i64 to_integer(PyObject* object) {
  int overflow;
  const i64 value = PyLong_AsLongLongAndOverflow(object, &overflow);
  if (overflow) {
    fail(ErrorKind::Runtime, "the integer ", to_text(own(PyObject_Repr(object)).get()),
         " overflows int64");
  }
  if (value == -1 && PyErr_Occurred()) throw PythonError{};
  return value;
}

std::string_view to_text(PyObject* object) {
  Py_ssize_t size;
  const char* text = PyUnicode_AsUTF8AndSize(object, &size);
  if (!text) throw PythonError{};
  return {text, size_t(size)};
}

void sleep_forever() {
  for (;;) pause();
}

PyObject* import_attribute(const char* module, const char* name) {
  return own(PyObject_GetAttrString(own(PyImport_ImportModule(module)).get(), name)).release();
}

static PyObject* exception_type(ErrorKind kind) {
  switch (kind) {
    case ErrorKind::Type: return PyExc_TypeError;
    case ErrorKind::Value: return PyExc_ValueError;
    case ErrorKind::Index: return PyExc_IndexError;
    case ErrorKind::Unsupported: return PyExc_NotImplementedError;
    case ErrorKind::OutOfMemory: return TP_PYTHON("_errors", OutOfMemoryError);
    default: return PyExc_RuntimeError;
  }
}

void raise_in_python() {
  try {
    try {
      throw;
    } catch (const Error& error) {
      PyErr_SetObject(exception_type(error.kind), to_python(error.message).get());
    }
  } catch (const PythonError&) {
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  } catch (...) {
    sleep_forever();  // see may_take_gil
  }
}

void expect_arguments(const char* function, Py_ssize_t given, Py_ssize_t least, Py_ssize_t most) {
  if (given >= least && given <= std::max(least, most)) return;
  fail(ErrorKind::Type, function, "() takes ", given < least ? least : std::max(least, most),
       " arguments, but ", given, " were given");
}

PyTypeObject* add_type(PyObject* module, const char* name, PyType_Spec spec) {
  Ref<> type = own(PyType_FromSpec(&spec));
  check(PyModule_AddObjectRef(module, name, type.get()));
  return reinterpret_cast<PyTypeObject*>(type.release());
}

}  // namespace tp
