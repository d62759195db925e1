// The kernels of _bmm and linear: they turn tensors of any dtype into products of matrices.
#include <optional>

#include "cpu/copy.h"
#include "cpu/pointwise.h"
#include "cpu/pool.h"
#include "cpu/simd/gemm.h"
#include "cpu/simd/pairs.h"

namespace tp::cpu::TP_ISA {
namespace {

// The last two dims as a matrix. A vector is one row.
Matrix matrix_of(const View& view) {
  const int last = view.ndim - 1;
  return {view.data, last ? view.strides[last - 1] : 0, view.strides[last], view.dtype};
}

// The sizes of out = a b, with batch dims merged into one another, and into the rows, if possible.
struct Layout {
  i64 m, n, k;
  Matrix a, b;
  Batch::Dimension dimensions[kMaxDims];
  size_t dimension_count = 0;

  Layout(const View& out, const View& left, const View& right)
      : m(left.ndim > 1 ? left.shape[left.ndim - 2] : 1),
        n(right.shape[right.ndim - 1]),
        k(left.shape[left.ndim - 1]),
        a(matrix_of(left)),
        b(matrix_of(right)) {
    bool valid = out.ndim >= left.ndim && (out.ndim >= right.ndim || right.ndim == 2) &&
                 right.shape[right.ndim - 2] == k && out.shape[out.ndim - 1] == n &&
                 (out.ndim == 1 || out.shape[out.ndim - 2] == m) && out.contiguous;
    for (int back = 3; back <= out.ndim; ++back) {
      const i64 size = out.shape[out.ndim - back];
      const auto stride_in = [&](const View& view) -> i64 {
        if (back > view.ndim || view.shape[view.ndim - back] == 1) return 0;
        valid &= view.shape[view.ndim - back] == size;
        return view.strides[view.ndim - back];
      };
      add({size, stride_in(left), stride_in(right)});
    }
    if (!valid) {
      fail(ErrorKind::Runtime, "shapes ", left.sizes(), " and ", right.sizes(),
           " do not multiply to ", out.sizes());
    }
  }

  Batch batch() const { return {{dimensions, dimension_count}}; }

 private:
  void add(Batch::Dimension next) {
    if (next.size == 1) return;
    if (dimension_count) {
      Batch::Dimension& inner = dimensions[dimension_count - 1];
      if (next.a_stride == inner.a_stride * inner.size &&
          next.b_stride == inner.b_stride * inner.size) {
        inner.size *= next.size;
        return;
      }
    } else if (!next.b_stride && (m == 1 || next.a_stride == m * a.row_stride)) {
      if (m == 1) a.row_stride = next.a_stride;
      m *= next.size;
      return;
    }
    dimensions[dimension_count++] = next;
  }
};

template <class T>
void multiply_floats(const View& out, const View& left, const View& right, const View* bias) {
  const Layout layout(out, left, right);
  // With one term in each sum, it is the elementwise product of a column and a row.
  if (layout.k == 1 && !bias && !is_float8(out.dtype)) {
    constexpr auto kTensor = Value::Kind::Tensor;
    const Value result{{out}, kTensor}, factors[] = {{{left}, kTensor}, {{right}, kTensor}};
    map_elements<Types<T>>({&result, factors, 1, 2, out.dtype}, [](T a, T b) { return a * b; });
    return;
  }
  // Short matrices that share a large b are worth gathering, so that b is read once.
  if (layout.dimension_count && !layout.dimensions[0].b_stride && layout.m < 64 && layout.n >= 64 &&
      !left.contiguous) {
    return multiply_floats<T>(out, Dense<T>(left).view(), right, bias);
  }
  const Dense<T> result(out, Dense<T>::Use::Write);
  std::optional<Dense<T>> addend;
  if (bias) addend.emplace(*bias);
  const Product<T> product{layout.m, layout.n,      layout.k, layout.a,
                           layout.b, result.data(), layout.n, bias ? addend->data() : nullptr};
  bool is_done = false;
  if constexpr (kHasPairs<T>) is_done = gemm_in_pairs(product, layout.batch());
  if (!is_done) gemm(product, layout.batch());
  result.write_back();
}

// Rows of c, a few at a time, take in a block of b that stays in cache. Arithmetic wraps, so the
// low bits serve every narrower integer type.
template <class T>
void multiply_integers(const View& out, const View& left, const View& right, const View* bias) {
  const Dense<T> a(left), b(right), result(out, Dense<T>::Use::Write);
  const Layout layout(result.view(), a.view(), b.view());
  if (bias) copy_view(result.view(), *bias);
  const Product<T> whole{layout.m, layout.n, layout.k, layout.a, layout.b, result.data(), layout.n};
  constexpr i64 kRows = 16, kColumns = 256;
  const i64 n = whole.n, k = whole.k, bands = divide_up(whole.m, kRows);
  const i64 grain = divide_up(1 << 16, std::min(kRows, whole.m) * n * (k + 1));
  parallel_for(layout.batch().count() * bands, grain, [&](i64 begin, i64 end) {
    for (i64 task = begin; task < end; ++task) {
      const Product<T> p = layout.batch().select(whole, task / bands);
      const i64 first = task % bands * kRows, last = std::min(p.m, first + kRows);
      if (!bias) std::memset(p.c + first * n, 0, (last - first) * n * sizeof(T));
      for (i64 column = 0; column < n; column += kColumns) {
        const i64 width = std::min(kColumns, n - column);
        for (i64 at = 0; at < k; ++at) {
          if (at % 256 == 255) check_interrupt();
          const T* __restrict from = p.b.template as<T>() + at * n + column;
          for (i64 row = first; row < last; ++row) {
            const T factor = p.a.template as<T>()[row * k + at];
            T* __restrict to = p.c + row * n + column;
            for (i64 j = 0; j < width; ++j) to[j] += factor * from[j];
          }
        }
      }
    }
  });
  result.write_back();
}

// A row of complex numbers is a real row twice as long, and multiplying by x + iy is multiplying
// by the real matrix [[x, y], [-y, x]].
template <class T>
void multiply_complex(const View& out, const View& left, const View& right, const View* bias) {
  using Complex = std::complex<T>;
  const Dense<Complex> a(left), b(right);
  Layout layout(out, a.view(), b.view());
  const i64 n = 2 * layout.n, k = 2 * layout.k;
  const Buffer<T> expanded(4 * right.numel);
  parallel_for(right.numel / layout.n, divide_up(16384, n), [&](i64 begin, i64 end) {
    for (i64 row = begin; row < end; ++row) {
      const T* from = reinterpret_cast<const T*>(b.data()) + row * n;
      T* to = expanded.data() + 2 * row * n;
      std::memcpy(to, from, n * sizeof(T));
      for (i64 j = 0; j < n; j += 2) to[n + j] = -from[j + 1], to[n + j + 1] = from[j];
    }
  });
  for (size_t i = 0; i < layout.dimension_count; ++i) {
    layout.dimensions[i].a_stride *= 2, layout.dimensions[i].b_stride *= 4;
  }
  if (bias) copy_view(out, *bias);
  gemm<T>({layout.m, n, k, row_major(reinterpret_cast<const T*>(a.data()), k),
           row_major(expanded.data(), n), out.as<T>(), n, nullptr, bias != nullptr},
          layout.batch());
}

void multiply(const View& out, const View& left, const View& right, const View* bias) {
  if (left.dtype != out.dtype || right.dtype != out.dtype) {
    fail(ErrorKind::Runtime, "expected both operands to have dtype ", out.dtype, ", but got ",
         left.dtype, " and ", right.dtype);
  }
  if (!out.numel) return;
  switch (out.dtype) {
    case DType::Float16:
    case DType::BFloat16:
    case DType::Float32: return multiply_floats<float>(out, left, right, bias);
    case DType::Float64: return multiply_floats<double>(out, left, right, bias);
    case DType::Complex64: return multiply_complex<float>(out, left, right, bias);
    case DType::Complex128: return multiply_complex<double>(out, left, right, bias);
    case DType::Bool: fail(ErrorKind::Unsupported, "does not support dtype ", out.dtype);
    default:
      if (is_float8(out.dtype)) {
        return multiply_floats<float>(out, Dense<float>(left).view(), Dense<float>(right).view(),
                                      bias);
      }
      return size_of(out.dtype) == 8 ? multiply_integers<int64_t>(out, left, right, bias)
                                     : multiply_integers<int32_t>(out, left, right, bias);
  }
}

}  // namespace

TP_KERNEL(_bmm) {
  const View &input = call[0].tensor(), &other = call[1].tensor();
  if (input.ndim < 2 || other.ndim < 2) {
    fail(ErrorKind::Runtime, "expected matrices, but got shapes ", input.sizes(), " and ",
         other.sizes());
  }
  multiply(call.out(), input, other, nullptr);
  return true;
}

TP_KERNEL(linear) {
  const View &input = call[0].tensor(), &weight = call[1].tensor();
  const View* bias = call[2].is_none() ? nullptr : &call[2].tensor();
  if (input.ndim < 1 || weight.ndim != 2) {
    fail(ErrorKind::Runtime, "expected an input of 1 or more dims and a weight of 2, but got ",
         input.sizes(), " and ", weight.sizes());
  }
  if (bias && (bias->ndim != 1 || bias->numel != weight.shape[0])) {
    fail(ErrorKind::Runtime, "expected a bias of ", weight.shape[0], " elements, but got shape ",
         bias->sizes());
  }
  const i64 shape[] = {weight.shape[1], weight.shape[0]};
  const i64 strides[] = {weight.strides[1], weight.strides[0]};
  multiply(call.out(), input, {weight.data, shape, strides, weight.numel, 2, weight.dtype, false},
           bias);
  return true;
}

}  // namespace tp::cpu::TP_ISA
