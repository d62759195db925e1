// View families: each gives new sizes, strides and an offset over the input's storage.
#include "rules/rules.h"

namespace tp {
namespace {

struct Layout {
  Shape shape, strides;
  i64 offset;
  DType dtype;

  explicit Layout(const Tensor& tensor)
      : shape(tensor.shape), strides(tensor.strides), offset(tensor.offset), dtype(tensor.dtype) {}
  void drop(int dim) { shape.erase(dim), strides.erase(dim); }
  void narrow(int dim, i64 start, i64 length) {
    offset += start * strides[dim], shape[dim] = length;
  }
};

Tensor& add_view(Plan& plan, const Layout& layout) {
  Ref<Tensor> view = blank_tensor();
  view->storage = plan.args.tensor(0).storage;
  view->shape = layout.shape, view->strides = layout.strides;
  view->offset = layout.offset, view->dtype = layout.dtype;
  view->update_layout();
  plan.is_filled = true;
  return *plan.outs.push_back(std::move(view));
}

// Makes a family of a function that edits the input's layout.
template <void (*kEdit)(Layout&, const Arguments&)>
void view_rule(Plan& plan) {
  Layout layout(plan.args.tensor(0));
  kEdit(layout, plan.args);
  add_view(plan, layout);
}
#define TP_VIEW_FAMILY(name) TP_FAMILY(name, view_rule<name>, nullptr, true)

int existing_dim(const Layout& layout, i64 dim) {
  if (layout.shape.empty()) fail(ErrorKind::Index, "a 0-dim tensor has no dim ", dim);
  return wrap_dim(dim, layout.shape);
}

// (input, shape)
void view(Layout& layout, const Arguments& args) {
  Shape shape = args.ints(1);
  infer_size(shape, args.tensor(0).numel);
  const std::optional<Shape> strides = view_strides(layout.shape, layout.strides, shape);
  if (!strides) {
    fail(ErrorKind::Runtime,
         "view size is not compatible with input tensor's size and stride: shape ",
         Ints(layout.shape), " with strides ", Ints(layout.strides), " cannot be seen as ",
         Ints(shape), "; use reshape(), which copies when it must");
  }
  layout.shape = shape, layout.strides = *strides;
}
TP_VIEW_FAMILY(view);

// (input, dtype)
void reinterpret(Layout& layout, const Arguments& args) {
  const Tensor& input = args.tensor(0);
  layout.dtype = to_dtype(args.at(1));
  const i64 before = size_of(input.dtype), after = size_of(layout.dtype);
  if (before == after) return;
  bool fits = !layout.shape.empty() && layout.strides[layout.shape.size() - 1] == 1;
  const auto recount = [&](i64& count) {
    fits = fits && !__builtin_mul_overflow(count, before, &count) && count % after == 0;
    count /= after;
  };
  for (size_t dim = 0; dim < layout.shape.size(); ++dim) {
    recount(dim + 1 < layout.shape.size() ? layout.strides[dim] : layout.shape[dim]);
  }
  recount(layout.offset);
  if (fits) return void(checked_span(layout.shape, layout.strides));
  fail(ErrorKind::Runtime, "cannot see ", input.dtype, " as ", layout.dtype, " for shape ",
       Ints(input.shape), ", strides ", Ints(input.strides), " and offset ", input.offset,
       ": the last dim must have stride 1, and all else be whole elements of both");
}
TP_VIEW_FAMILY(reinterpret);

// (input, size)
void expand(Layout& layout, const Arguments& args) {
  Shape shape = args.ints(1), strides(shape.size());
  const i64 added = i64(shape.size()) - i64(layout.shape.size());
  bool fits = added >= 0;
  for (i64 dim = shape.size() - 1; fits && dim >= 0; --dim) {
    const i64 old = dim < added ? 1 : layout.shape[dim - added];
    if (shape[dim] == -1 && dim >= added) shape[dim] = old;
    fits = shape[dim] >= 0 && (shape[dim] == old || old == 1);
    if (shape[dim] != old) continue;
    const bool is_last = size_t(dim + 1) == shape.size();
    strides[dim] = dim >= added ? layout.strides[dim - added]
                   : is_last    ? 0
                                : shape[dim + 1] * strides[dim + 1];
  }
  if (!fits) {
    fail(ErrorKind::Runtime, "a tensor of shape ", Ints(layout.shape), " cannot be expanded to ",
         Ints(args.ints(1)), ": only dimensions of size 1 can grow");
  }
  layout.shape = shape, layout.strides = strides;
}
TP_VIEW_FAMILY(expand);

// (input, dims)
void permute(Layout& layout, const Arguments& args) {
  const Tensor& input = args.tensor(0);
  const Shape dims = args.ints(1);
  uint64_t seen = 0;
  for (size_t i = 0; dims.size() == input.shape.size() && i < dims.size(); ++i) {
    const int dim = wrap_dim(dims[i], input.shape);
    seen |= uint64_t(1) << dim;
    layout.shape[i] = input.shape[dim], layout.strides[i] = input.strides[dim];
  }
  if (std::popcount(seen) != input.ndim() || dims.size() != input.shape.size()) {
    fail(ErrorKind::Runtime, Ints(dims), " is not an ordering of the dims of a tensor of shape ",
         Ints(input.shape));
  }
}
TP_VIEW_FAMILY(permute);

// (input, dim0, dim1)
void transpose(Layout& layout, const Arguments& args) {
  const int a = wrap_dim(args.integer(1), layout.shape),
            b = wrap_dim(args.integer(2), layout.shape);
  if (a != b)
    std::swap(layout.shape[a], layout.shape[b]), std::swap(layout.strides[a], layout.strides[b]);
}
TP_VIEW_FAMILY(transpose);

// (input, dim, index)
void select(Layout& layout, const Arguments& args) {
  const int dim = existing_dim(layout, args.integer(1));
  const i64 index = args.integer(2), size = layout.shape[dim];
  if (index < -size || index >= size) {
    fail(ErrorKind::Index, "index ", index, " is out of bounds for dimension ", dim, " with size ",
         size);
  }
  layout.narrow(dim, index < 0 ? index + size : index, 1);
  layout.drop(dim);
}
TP_VIEW_FAMILY(select);

// (input, dim, start, end, step)
void slice(Layout& layout, const Arguments& args) {
  const int dim = existing_dim(layout, args.integer(1));
  const i64 size = layout.shape[dim], step = args.integer(4);
  if (step <= 0) fail(ErrorKind::Value, "step must be greater than zero, but got ", step);
  const auto bound = [&](size_t index, i64 otherwise) {
    if (args.is_none(index)) return otherwise;
    const i64 value = PyNumber_AsSsize_t(args[index], nullptr);  // clips, as slices do
    if (value == -1 && PyErr_Occurred()) throw PythonError{};
    return std::clamp<i64>(value < 0 ? value + size : value, 0, size);
  };
  const i64 start = bound(2, 0), end = bound(3, size);
  layout.narrow(dim, start, end > start ? (end - start - 1) / step + 1 : 0);
  if (__builtin_mul_overflow(layout.strides[dim], step, &layout.strides[dim]))
    layout.strides[dim] = 1;
}
TP_VIEW_FAMILY(slice);

// (input, dim)
void unsqueeze(Layout& layout, const Arguments& args) {
  const size_t dim = wrap_dim(args.integer(1), layout.shape, 1);
  layout.strides.insert(dim,
                        dim < layout.shape.size() ? layout.shape[dim] * layout.strides[dim] : 1);
  layout.shape.insert(dim, 1);
}
TP_VIEW_FAMILY(unsqueeze);

// (input, dims or None)
void squeeze(Layout& layout, const Arguments& args) {
  uint64_t chosen = args.is_none(1) ? ~uint64_t(0) : 0;
  for (i64 dim : args.is_none(1) ? Shape() : args.ints(1)) {
    const uint64_t bit = uint64_t(1) << wrap_dim(dim, layout.shape);
    if (chosen & bit)
      fail(ErrorKind::Runtime, "dim ", dim, " appears multiple times in ", Ints(args.ints(1)));
    chosen |= bit;
  }
  for (int dim = layout.shape.size(); dim--;) {
    if (layout.shape[dim] == 1 && chosen >> dim & 1) layout.drop(dim);
  }
}
TP_VIEW_FAMILY(squeeze);

// (input, sizes, dim)
void split_rule(Plan& plan) {
  Layout whole(plan.args.tensor(0));
  if (whole.shape.empty()) fail(ErrorKind::Runtime, "cannot split a 0-dim tensor");
  const Shape sizes = plan.args.ints(1);
  const int dim = wrap_dim(plan.args.integer(2), whole.shape);
  i64 start = 0;
  for (i64 size : sizes) {
    if (size < 0 || size > whole.shape[dim] - start) {
      start = -1;
      break;
    }
    Layout part = whole;
    part.narrow(dim, std::exchange(start, start + size), size);
    add_view(plan, part);
  }
  if (start != whole.shape[dim]) {
    fail(ErrorKind::Runtime, "expected non-negative sizes that sum exactly to ", whole.shape[dim],
         ", the size of dim ", dim, ", but got ", Ints(sizes));
  }
  plan.returns_tuple = plan.is_filled = true;
}
TP_FAMILY(split, split_rule, nullptr, true);

// (input, dim)
void unbind_rule(Plan& plan) {
  const Layout whole(plan.args.tensor(0));
  const int dim = existing_dim(whole, plan.args.integer(1));
  if (whole.shape[dim] > INT32_MAX / 64) {
    fail(ErrorKind::OutOfMemory, "out of memory: cannot make ", whole.shape[dim], " views");
  }
  for (i64 index = 0; index < whole.shape[dim]; ++index) {
    Layout part = whole;
    part.narrow(dim, index, 1), part.drop(dim);
    add_view(plan, part);
  }
  plan.returns_tuple = plan.is_filled = true;
}
TP_FAMILY(unbind, unbind_rule, nullptr, true);

// The rule returns (shape, strides, storage offset) and, to reinterpret the bytes, a dtype.
void python_view_rule(Plan& plan) {
  const Ref<> answer = own(PySequence_Tuple(call_rule(plan).get()));
  const auto parts = items_of(answer.get());
  expect_arguments("a view's layout", parts.size(), 3, 4);
  Layout layout(plan.args.tensor(0));
  layout.shape = to_shape(parts[0]), layout.strides = to_shape(parts[1]),
  layout.offset = to_integer(parts[2]);
  if (parts.size() == 4) layout.dtype = to_dtype(parts[3]);
  checked_span(layout.shape, layout.strides);
  add_view(plan, layout).check_bounds();
}
TP_FAMILY(python_view, python_view_rule, nullptr, true);

}  // namespace
}  // namespace tp
