// The CPython API with ownership and errors handled by C++.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <structmember.h>

#include <type_traits>
#include <utility>

#include "kernel/error.h"

namespace tp {

// Thrown when Python's error indicator is set.
struct PythonError {};

template <class T>
PyObject* as_object(T* object) {
  return reinterpret_cast<PyObject*>(const_cast<std::remove_const_t<T>*>(object));
}

// An owned reference, or null.
template <class T = PyObject>
class Ref {
 public:
  Ref() = default;
  Ref(std::nullptr_t) {}
  Ref(T* borrowed) : pointer_(borrowed) { Py_XINCREF(as_object(pointer_)); }
  Ref(const Ref& other) : Ref(other.pointer_) {}
  Ref(Ref&& other) noexcept : pointer_(other.release()) {}
  template <class U>
    requires(std::is_same_v<T, PyObject> && !std::is_same_v<U, PyObject>)
  Ref(Ref<U> other) : pointer_(as_object(other.release())) {}
  ~Ref() { Py_XDECREF(as_object(pointer_)); }

  // The old object dies only once the new one is in place: its death can run any Python code.
  Ref& operator=(Ref other) noexcept {
    std::swap(pointer_, other.pointer_);
    return *this;
  }

  static Ref steal(PyObject* owned) {
    Ref ref;
    ref.pointer_ = reinterpret_cast<T*>(owned);
    return ref;
  }

  T* get() const { return pointer_; }
  PyObject* object() const { return as_object(pointer_); }
  T* release() { return std::exchange(pointer_, nullptr); }
  T* operator->() const { return pointer_; }
  T& operator*() const { return *pointer_; }
  explicit operator bool() const { return pointer_; }

 private:
  T* pointer_ = nullptr;
};

// Takes a new reference from the C API, or throws its error.
template <class T = PyObject>
Ref<T> own(PyObject* result) {
  if (!result) throw PythonError{};
  return Ref<T>::steal(result);
}

inline int check(int status) {
  if (status < 0) throw PythonError{};
  return status;
}

inline Ref<> none() { return Py_None; }
template <class T>
Ref<> or_none(const Ref<T>& ref) {
  return ref ? ref.object() : Py_None;
}
inline Ref<> to_python(bool flag) { return flag ? Py_True : Py_False; }
inline Ref<> to_python(i64 value) { return own(PyLong_FromLongLong(value)); }
Ref<> to_python(std::string_view text);
Ref<> to_python(Ints values, PyTypeObject* tuple_type = &PyTuple_Type);
i64 to_integer(PyObject* object);
std::string_view to_text(PyObject* object);

inline std::span<PyObject* const> items_of(PyObject* tuple) {
  return {&PyTuple_GET_ITEM(tuple, 0), size_t(PyTuple_GET_SIZE(tuple))};
}

// A tuple of `item(i)` for i in [0, count).
template <class Item>
Ref<> make_tuple(size_t count, const Item& item) {
  Ref<> tuple = own(PyTuple_New(count));
  for (size_t i = 0; i < count; ++i) PyTuple_SET_ITEM(tuple.get(), i, Ref<>(item(i)).release());
  return tuple;
}
inline Ref<> make_tuple(std::span<PyObject* const> items) {
  return make_tuple(items.size(), [&](size_t i) { return items[i]; });
}

// At exit, Python ends a daemon thread by unwinding it from wherever it next asks for the GIL.
// Our destructors need the GIL, so the thread sleeps here instead, until the process is gone.
[[noreturn]] void sleep_forever();
template <class Body>
auto may_take_gil(const Body& body) {
  struct Park {
    bool returned = false;
    ~Park() {
      if (!returned) sleep_forever();
    }
  } park;
  auto result = body();
  park.returned = true;
  return result;
}

inline Ref<> call_with(PyObject* callable, std::span<PyObject* const> args,
                       PyObject* keywords = nullptr) {
  const size_t positional = args.size() - (keywords ? PyTuple_GET_SIZE(keywords) : 0);
  return own(may_take_gil(
      [&] { return PyObject_Vectorcall(callable, args.data(), positional, keywords); }));
}

template <class T>
PyObject* as_object(const Ref<T>& ref) {
  return ref.object();
}

template <class Callable, class... Args>
Ref<> call(const Callable& callable, const Args&... args) {
  PyObject* items[] = {as_object(args)..., nullptr};
  return call_with(as_object(callable), {items, sizeof...(args)});
}

template <class Target, class... Args>
Ref<> call_method(const Target& target, const char* name, const Args&... args) {
  return call(own(PyObject_GetAttrString(as_object(target), name)), args...);
}

// The engine's way up into the Python package: `name` from a module of it, fetched once.
PyObject* import_attribute(const char* module, const char* name);
#define TP_PYTHON(module, name)                                                            \
  ([] {                                                                                    \
    static PyObject* cached;                                                               \
    return cached ? cached : cached = ::tp::import_attribute("tensorplay." module, #name); \
  }())

// In a catch block: sets Python's error indicator from the exception in flight.
void raise_in_python();

// `guarded<f>` is `f` as the C API wants it: a Ref becomes a new reference, void becomes 0, and an
// exception becomes a Python error.
template <auto kFunction>
struct Guard;
template <class Result, class... Args, Result (*kFunction)(Args...)>
struct Guard<kFunction> {
  static auto run(Args... args) {
    if constexpr (std::is_class_v<Result>) {
      try {
        return as_object(kFunction(args...).release());
      } catch (...) {
        raise_in_python();
        return static_cast<PyObject*>(nullptr);
      }
    } else {
      try {
        kFunction(args...);
        return 0;
      } catch (...) {
        raise_in_python();
        return -1;
      }
    }
  }
};
template <auto kFunction>
inline void* const guarded = reinterpret_cast<void*>(&Guard<kFunction>::run);

// Table rows for a method taking (self, args, count), and for a property.
template <auto kFunction>
PyMethodDef method(const char* name, const char* doc = nullptr, int flags = 0) {
  return {name, reinterpret_cast<PyCFunction>(guarded<kFunction>), METH_FASTCALL | flags, doc};
}
template <auto kGet, auto kSet = nullptr>
PyGetSetDef property(const char* name, const char* doc = nullptr) {
  void* set = nullptr;
  if constexpr (!std::is_null_pointer_v<decltype(kSet)>) set = guarded<kSet>;
  return {name, reinterpret_cast<getter>(guarded<kGet>), reinterpret_cast<setter>(set), doc};
}

using Argv = PyObject* const*;
void expect_arguments(const char* function, Py_ssize_t given, Py_ssize_t least,
                      Py_ssize_t most = -1);

// Creates a class and adds it to the module under `name`.
PyTypeObject* add_type(PyObject* module, const char* name, PyType_Spec spec);

// Checked downcasts for structs with a static `type`.
template <class T>
T* as(PyObject* object) {
  return PyObject_TypeCheck(object, T::type) ? reinterpret_cast<T*>(object) : nullptr;
}
template <class T>
T& expect(PyObject* object) {
  if (T* found = as<T>(object)) return *found;
  fail(ErrorKind::Type, "expected a ", T::type->tp_name, ", but got ", Py_TYPE(object)->tp_name);
}

// A Python object is a header followed by C++ members, which these two construct and destroy.
// `type` may be a Python subclass.
template <class T>
Ref<T> construct(PyTypeObject* type = T::type) {
  Ref<T> object = own<T>(type->tp_alloc(type, 0));
  const PyObject header = *object.object();
  new (object.get()) T;
  *object.object() = header;
  return object;
}
template <class T>
void destroy(T* object) {
  PyTypeObject* type = Py_TYPE(as_object(object));
  const PyObject header = *as_object(object);
  object->~T();
  *as_object(object) = header;
  type->tp_free(object);
  Py_DECREF(type);
}

}  // namespace tp
