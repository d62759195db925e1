#include "engine/geometry.h"

#include "kernel/call.h"

namespace tp {

Shape to_shape(PyObject* tuple) {
  if (!PyTuple_Check(tuple)) {
    fail(ErrorKind::Type, "expected a tuple of ints, but got ", Py_TYPE(tuple)->tp_name);
  }
  Shape shape;
  for (PyObject* item : items_of(tuple)) shape.push_back(to_integer(item));
  return shape;
}

i64 checked_numel(Ints shape) {
  if (shape.size() > kMaxDims) {
    fail(ErrorKind::Runtime, "a tensor can have at most ", kMaxDims, " dimensions, not ",
         shape.size());
  }
  // Zeros are left out of the product, so that the strides of an empty tensor fit too.
  i64 product = 1;
  bool empty = false;
  for (i64 size : shape) {
    if (size < 0) fail(ErrorKind::Runtime, "negative dimension ", size, " in shape ", shape);
    if (size && __builtin_mul_overflow(product, size, &product)) {
      fail(ErrorKind::Runtime, "the number of elements overflows for shape ", shape);
    }
    empty |= !size;
  }
  return empty ? 0 : product;
}

i64 checked_span(Ints shape, Ints strides) {
  if (shape.size() != strides.size()) {
    fail(ErrorKind::Runtime, "shape ", shape, " and strides ", strides, " differ in length");
  }
  if (std::ranges::any_of(strides, [](i64 stride) { return stride < 0; })) {
    fail(ErrorKind::Runtime, "negative strides are not supported, but got ", strides);
  }
  if (!checked_numel(shape)) return 0;
  i64 span = 1;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    i64 reach;
    if (__builtin_mul_overflow(shape[dim] - 1, strides[dim], &reach) ||
        __builtin_add_overflow(span, reach, &span)) {
      fail(ErrorKind::Runtime, "the size in memory overflows for shape ", shape, " and strides ",
           strides);
    }
  }
  return span;
}

Shape contiguous_strides(Ints shape) {
  Shape strides(shape.size());
  i64 stride = 1;
  for (size_t dim = shape.size(); dim--; stride *= std::max<i64>(shape[dim], 1))
    strides[dim] = stride;
  return strides;
}

bool is_contiguous(Ints shape, Ints strides) {
  bool in_order = true;
  i64 expected = 1;
  for (size_t dim = shape.size(); dim--; expected *= shape[dim]) {
    if (!shape[dim]) return true;
    in_order &= shape[dim] == 1 || strides[dim] == expected;
  }
  return in_order;
}

Shape dense_strides_like(Ints shape, Ints model) {
  // An insertion sort, fastest dimension first, in which a zero stride has no say.
  Shape order;
  for (size_t dim = shape.size(); dim--;) {
    size_t place = order.size();
    for (size_t i = order.size(); model[dim] && i--;) {
      const i64 other = order[i];
      if (!model[other]) continue;
      if (std::pair(model[other], shape[other]) <= std::pair(model[dim], shape[dim])) break;
      place = i;
    }
    order.insert(place, dim);
  }
  Shape strides(shape.size());
  i64 stride = 1;
  for (i64 dim : order) strides[dim] = stride, stride *= std::max<i64>(shape[dim], 1);
  return strides;
}

bool is_dense(Ints shape, Ints strides) {
  if (is_contiguous(shape, strides)) return true;
  const Shape dense = dense_strides_like(shape, strides);
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] > 1 && dense[dim] != strides[dim]) return false;
  }
  return true;
}

void broadcast_into(Shape& shape, Ints other) {
  if (std::ranges::equal(shape, other)) return;
  Shape result(std::max(shape.size(), other.size()));
  for (size_t back = 1; back <= result.size(); ++back) {
    const i64 a = back <= shape.size() ? shape[shape.size() - back] : 1;
    const i64 b = back <= other.size() ? other[other.size() - back] : 1;
    if (a != b && a != 1 && b != 1) {
      fail(ErrorKind::Runtime, "shapes ", Ints(shape), " and ", other,
           " do not broadcast: the size of tensor a (", a, ") must match the size of tensor b (", b,
           ") at dimension ", result.size() - back);
    }
    result[result.size() - back] = a == 1 ? b : a;
  }
  shape = result;
}

bool broadcasts_to(Ints from, Ints to) {
  return from.size() <= to.size() && std::equal(from.rbegin(), from.rend(), to.rbegin(),
                                                [](i64 a, i64 b) { return a == b || a == 1; });
}

int wrap_dim(i64 dim, Ints shape, int extra) {
  const i64 count = std::max<i64>(shape.size() + extra, 1);
  if (dim < -count || dim >= count) {
    fail(ErrorKind::Index, "dim ", dim, " is out of range for a tensor of shape ", shape,
         "; expected ", -count, " to ", count - 1);
  }
  return int(dim < 0 ? dim + count : dim);
}

void infer_size(Shape& shape, i64 numel) {
  Shape known = shape;
  i64* unknown = std::find(known.begin(), known.end(), -1);
  const bool infers = unknown != known.end();
  if (infers) *unknown = 1;
  if (std::ranges::count(known, -1)) {
    fail(ErrorKind::Runtime, "only one dimension can be inferred, but the shape is ", Ints(shape));
  }
  const i64 product = checked_numel(known);
  if (infers ? !product || numel % product : product != numel) {
    fail(ErrorKind::Runtime, "shape ", Ints(shape), " is invalid for input of size ", numel);
  }
  if (infers) shape[unknown - known.begin()] = numel / product;
}

std::optional<Shape> view_strides(Ints shape, Ints strides, Ints new_shape) {
  if (std::ranges::equal(shape, new_shape)) return Shape(strides);
  if (is_contiguous(shape, strides)) return contiguous_strides(new_shape);
  // From the back, new dimensions use up runs of old ones that step evenly through memory.
  Shape result(new_shape.size());
  i64 left = 1, stride = 1;
  size_t old = shape.size();
  for (size_t dim = new_shape.size(); dim--;) {
    while (left % new_shape[dim]) {
      if (shape[--old] == 1) continue;
      if (left == 1) stride = strides[old];
      if (strides[old] != stride * left) return std::nullopt;
      left *= shape[old];
    }
    result[dim] = stride;
    stride *= new_shape[dim], left /= new_shape[dim];
  }
  return result;
}

}  // namespace tp
