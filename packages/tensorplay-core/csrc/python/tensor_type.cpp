// The Tensor class: its attributes and lifetime. Ops and other methods are added from Python.
#include "autograd/record.h"
#include "engine/dispatch.h"
#include "engine/state.h"
#include "python/bindings.h"

namespace tp {
namespace {

int tensor_traverse(Tensor* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  for (PyObject* member :
       {self->history.node.object(), self->grad.object(), self->hooks.get(), self->base.object(),
        self->handler.get(), self->payload.get(), self->dict}) {
    Py_VISIT(member);
  }
  return 0;
}

int tensor_clear(Tensor* self) {
  self->history = {}, self->grad = nullptr, self->hooks = nullptr;
  unlink_view(*self);
  self->payload = nullptr, self->handler = nullptr;
  Py_CLEAR(self->dict);
  return 0;
}

void tensor_dealloc(Tensor* self) {
  PyObject_GC_UnTrack(self);
  const auto finish = [&] {
    if (self->weak_references) PyObject_ClearWeakRefs(as_object(self));
    Py_CLEAR(self->dict);
    destroy(self);
  };
  // Only these members can chain tensor to tensor without end.
  if (!self->grad && !self->payload && !self->storage->block.lender) return finish();
  Py_TRASHCAN_BEGIN(self, tensor_dealloc);
  finish();
  Py_TRASHCAN_END;
}

Ref<> tensor_new(PyTypeObject* type, PyObject* args, PyObject* keywords) {
  return call(TP_PYTHON("_construction", legacy_constructor), type, args,
              keywords ? keywords : Py_None);
}

// size() and stride(): the whole tuple, or one entry.
Ref<> entry_or_all(const char* name, Tensor& self, const Shape& values, PyTypeObject* type,
                   Argv args, Py_ssize_t count, PyObject* keywords) {
  if (keywords &&
      (PyTuple_GET_SIZE(keywords) > 1 || to_text(PyTuple_GET_ITEM(keywords, 0)) != "dim")) {
    fail(ErrorKind::Type, name, "() takes only the argument 'dim'");
  }
  expect_arguments(name, count += keywords != nullptr, 0, 1);
  if (!count || args[0] == Py_None) return to_python(values, type);
  const i64 dim = to_integer(args[0]);
  if (!self.ndim()) fail(ErrorKind::Index, name, "(): a 0-dim tensor has no dim ", dim);
  return to_python(values[wrap_dim(dim, self.shape)]);
}

PyTypeObject* size_type() { return reinterpret_cast<PyTypeObject*>(TP_PYTHON("_size", Size)); }

// In C++ because models read `x.shape[0]` all the time.
Ref<> size_item(PyObject* self, PyObject* index) {
  Ref<> item = own(PyTuple_Type.tp_as_mapping->mp_subscript(self, index));
  return PySlice_Check(index) ? to_python(to_shape(item.get()), size_type()) : item;
}

Ref<> tensor_size(Tensor* self, Argv args, Py_ssize_t count, PyObject* keywords) {
  return entry_or_all("size", *self, self->shape, size_type(), args, count, keywords);
}
Ref<> tensor_stride(Tensor* self, Argv args, Py_ssize_t count, PyObject* keywords) {
  return entry_or_all("stride", *self, self->strides, &PyTuple_Type, args, count, keywords);
}

// A method with no arguments, or a read-only property, from a lambda.
template <auto kRead>
Ref<> read(Tensor* self, void*) {
  if constexpr (std::is_arithmetic_v<decltype(kRead(*self))>) {
    return to_python(kRead(*self));
  } else {
    return kRead(*self);
  }
}
template <auto kRead>
PyMethodDef query(const char* name, const char* doc = nullptr) {
  return {name, reinterpret_cast<PyCFunction>(guarded<read<kRead>>), METH_NOARGS, doc};
}

PyObject* assigned(PyObject* value, const char* name) {
  if (!value) fail(ErrorKind::Runtime, "cannot delete a tensor's ", name);
  return value;
}

void assign_requires_grad(Tensor* self, PyObject* value, void*) {
  if (!PyBool_Check(assigned(value, "requires_grad"))) {
    fail(ErrorKind::Runtime, "requires_grad must be a bool, not ", Py_TYPE(value)->tp_name);
  }
  set_requires_grad(*self, value == Py_True);
}

void assign_grad(Tensor* self, PyObject* value, void*) {
  Tensor* grad = value && value != Py_None ? &expect<Tensor>(value) : nullptr;
  if (grad == self) fail(ErrorKind::Runtime, "a tensor cannot be its own grad");
  if (grad && (grad->dtype != self->dtype || &grad->device() != &self->device() ||
               grad->shape != self->shape)) {
    fail(ErrorKind::Runtime, "cannot assign a ", grad->dtype, " grad of shape ", Ints(grad->shape),
         " on ", grad->device(), " to a ", self->dtype, " tensor of shape ", Ints(self->shape),
         " on ", self->device());
  }
  self->grad = grad;
}

void assign_data(Tensor* self, PyObject* value, void*) {
  set_data(*self, expect<Tensor>(assigned(value, "data")));
}

void assign_hooks(Tensor* self, PyObject* value, void*) {
  self->hooks = value == Py_None ? nullptr : value;
}
void assign_retains_grad(Tensor* self, PyObject* value, void*) {
  self->retains_grad = value == Py_True;
}

Ref<> untracked_alias(Tensor& self) {
  PyObject* const given[] = {as_object(&self)};
  if (is_overridden(given)) return call(TP_PYTHON("overrides", _get_data), &self);
  // A transform's wrapper has its tangent, and any earlier graph, in its payload.
  if (self.level) return call(TP_PYTHON("_ops.views", detach), &self);
  Ref<Tensor> alias = blank_tensor();
  share_data(*alias, self);
  return alias;
}

constexpr auto ndim = [](Tensor& t) { return i64(t.ndim()); };
constexpr auto numel = [](Tensor& t) { return t.numel; };
constexpr auto offset = [](Tensor& t) { return t.offset; };
constexpr auto element_size = [](Tensor& t) { return i64(size_of(t.dtype)); };
constexpr auto floating = [](Tensor& t) { return is_floating(t.dtype); };
constexpr auto complex = [](Tensor& t) { return is_complex(t.dtype); };
constexpr auto inference = [](Tensor& t) { return t.is_inference; };
constexpr auto storage = [](Tensor& t) { return t.storage; };
constexpr auto shape = [](Tensor& t) { return to_python(t.shape, size_type()); };
constexpr auto dtype = [](Tensor& t) { return Ref<>(dtype_object(t.dtype)); };
constexpr auto device = [](Tensor& t) { return t.storage->device; };
constexpr auto requires_grad = [](Tensor& t) { return needs_grad(t); };
constexpr auto retains_grad = [](Tensor& t) { return t.retains_grad; };
constexpr auto grad = [](Tensor& t) { return or_none(t.grad); };
constexpr auto grad_fn = [](Tensor& t) { return needs_grad(t), or_none(t.history.node); };
constexpr auto is_leaf = [](Tensor& t) { return needs_grad(t), !t.history.node; };
constexpr auto output_index = [](Tensor& t) { return needs_grad(t), i64(t.history.index); };
constexpr auto gradient_node = [](Tensor& t) { return or_none(edge_of(t).node); };
constexpr auto contiguous = [](Tensor& t) { return t.contiguous; };
constexpr auto channels_last = [](Tensor& t) {
  const size_t rank = t.shape.size();
  i64 wanted = 1;
  for (size_t place = 0; place < rank; ++place) {
    const size_t dim = !place ? rank > 1 : place + 1 < rank ? rank - place : 0;
    if (t.strides[dim] != wanted && t.shape[dim] != 1) return false;
    wanted *= std::max<i64>(t.shape[dim], 1);
  }
  return true;
};
constexpr auto dense = [](Tensor& t) { return t.is_dense(); };
constexpr auto device_address = [](Tensor& t) {
  const uintptr_t start = t.storage->block.address;
  return i64(start && t.numel ? start + t.offset * size_of(t.dtype) : 0);
};
constexpr auto version = [](Tensor& t) { return t.version(); };
constexpr auto base = [](Tensor& t) { return or_none(t.base); };
constexpr auto hooks = [](Tensor& t) { return or_none(t.hooks); };
constexpr auto handler = [](Tensor& t) { return or_none(t.handler); };
constexpr auto payload = [](Tensor& t) { return or_none(t.payload); };

}  // namespace

void add_tensor_type(PyObject* module) {
  PyType_Slot size_slots[] = {
      {Py_tp_base, &PyTuple_Type}, {Py_mp_subscript, guarded<size_item>}, {}};
  add_type(module, "SizeBase",
           {"tensorplay._C.SizeBase", 0, 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, size_slots});

  static PyMethodDef methods[] = {
      method<tensor_size>("size", "The shape, or the size of one dim.", METH_KEYWORDS),
      method<tensor_stride>("stride", "The step in elements along each dim, or along one.",
                            METH_KEYWORDS),
      method<tensor_item>("item", "The only element, as a Python number."),
      method<tensor_tolist>("tolist", "The elements as nested lists of Python numbers."),
      query<ndim>("dim", "The number of dimensions."),
      query<numel>("numel", "The number of elements."),
      query<offset>("storage_offset", "Where the first element lies in the storage, in elements."),
      query<element_size>("element_size", "The bytes in one element."),
      query<floating>("is_floating_point", "Whether the dtype is a real floating type."),
      query<complex>("is_complex", "Whether the dtype is complex."),
      query<inference>("is_inference", "Whether it was made in inference mode."),
      query<storage>("untyped_storage", "The block of memory that holds the elements."),
      {}};
  static PyGetSetDef properties[] = {
      property<read<shape>>("shape"),
      property<read<ndim>>("ndim"),
      property<read<dtype>>("dtype"),
      property<read<device>>("device"),
      property<read<requires_grad>, assign_requires_grad>("requires_grad"),
      property<read<grad>, assign_grad>("grad"),
      property<read<untracked_alias>, assign_data>("data"),
      property<read<grad_fn>>("grad_fn"),
      property<read<is_leaf>>("is_leaf"),
      property<read<output_index>>("output_nr"),
      property<read<retains_grad>, assign_retains_grad>("_retains_grad"),
      property<read<gradient_node>>("_gradient_node"),
      property<read<contiguous>>("_is_contiguous"),
      property<read<channels_last>>("_is_channels_last"),
      property<read<dense>>("_is_dense"),
      property<read<device_address>>("_device_address"),
      property<read<version>>("_version"),
      property<read<base>>("_base"),
      property<read<hooks>, assign_hooks>("_hooks"),
      property<read<handler>>("_handler"),
      property<read<payload>>("_payload"),
      {"__dict__", PyObject_GenericGetDict, PyObject_GenericSetDict},
      {}};
  static PyMemberDef members[] = {
      {"__dictoffset__", T_PYSSIZET, offsetof(Tensor, dict), READONLY},
      {"__weaklistoffset__", T_PYSSIZET, offsetof(Tensor, weak_references), READONLY},
      {}};
  PyType_Slot slots[] = {
      {Py_tp_doc,
       const_cast<char*>("An array of numbers on a device, which can record gradients.")},
      {Py_tp_new, guarded<tensor_new>},
      {Py_tp_dealloc, reinterpret_cast<void*>(tensor_dealloc)},
      {Py_tp_traverse, reinterpret_cast<void*>(tensor_traverse)},
      {Py_tp_clear, reinterpret_cast<void*>(tensor_clear)},
      {Py_mp_subscript, guarded<get_item>},
      {Py_mp_ass_subscript, guarded<set_item>},
      {Py_tp_methods, methods},
      {Py_tp_getset, properties},
      {Py_tp_members, members},
      {}};
  Tensor::type = add_type(module, "Tensor",
                          {"tensorplay.Tensor", sizeof(Tensor), 0,
                           Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC, slots});
}

}  // namespace tp
