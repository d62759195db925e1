// The p-norm of the difference of every pair of rows, without ever storing the differences.
#include <cmath>

#include "cpu/copy.h"
#include "cpu/pool.h"
#include "cpu/registry.h"
#include "cpu/walk.h"

namespace tp::cpu {
namespace {

// Batches of `rows` and of `others` points, with `width` coordinates each.
struct Points {
  i64 batches, rows, others, width;

  Points(const View& first, const View& second, const View& pairs) {
    if (!is_floating(first.dtype)) {
      fail(ErrorKind::Unsupported, "does not support dtype ", first.dtype);
    }
    require_fit(first.ndim == 3 && second.ndim == 3 && first.shape[0] == second.shape[0] &&
                first.shape[2] == second.shape[2]);
    batches = first.shape[0], rows = first.shape[1], width = first.shape[2];
    others = second.shape[1];
    require_fit(pairs.numel == batches * rows * others);
  }

  i64 grain() const { return 16384 / (others * width + 1) + 1; }
};

constexpr i64 kBlock = 128;

// Folds each coordinate of `point` against `count` points stored a coordinate at a time.
template <class T, class Fold>
void fold_coordinates(T* __restrict totals, const T* point, const T* __restrict block, i64 count,
                      i64 width, const Fold& fold) {
  std::fill_n(totals, count, T(0));
  for (i64 k = 0; k < width; ++k) {
    const T coordinate = point[k], *line = block + k * count;
    for (i64 j = 0; j < count; ++j) totals[j] = fold(totals[j], std::abs(coordinate - line[j]));
  }
}

template <class T>
void measure(T* out, const T* point, const T* block, i64 count, i64 width, T p) {
  const auto fold = [&](auto step) { fold_coordinates(out, point, block, count, width, step); };
  if (p == 2) {
    fold([](T total, T gap) { return total + gap * gap; });
    for (i64 j = 0; j < count; ++j) out[j] = std::sqrt(out[j]);
  } else if (p == 1) {
    fold([](T total, T gap) { return total + gap; });
  } else if (p == 0) {
    fold([](T total, T gap) { return total + (gap > 0 ? 1 : gap); });
  } else if (std::isinf(p)) {
    fold([](T total, T gap) { return (gap > total) | (gap != gap) ? gap : total; });
  } else {
    fold([p](T total, T gap) { return total + std::pow(gap, p); });
    for (i64 j = 0; j < count; ++j) out[j] = std::pow(out[j], 1 / p);
  }
}

template <class T>
void distances(const Call& call) {
  const Points n(call[0].tensor(), call[1].tensor(), call.out());
  const Dense<T> first(call[0].tensor()), second(call[1].tensor());
  const Dense<T> result(call.out(), Dense<T>::Use::Write);
  const T p = call[2].real();
  parallel_for(n.batches * n.rows, std::max<i64>(n.grain(), 16), [&](i64 begin, i64 end) {
    const Buffer<T> block(std::min(kBlock, n.others) * n.width);
    while (begin < end) {
      const i64 batch = begin / n.rows, stop = std::min(end, (batch + 1) * n.rows);
      for (i64 start = 0; start < n.others; start += kBlock) {
        const i64 count = std::min(kBlock, n.others - start);
        const T* others = second.data() + (batch * n.others + start) * n.width;
        for (i64 j = 0; j < count; ++j) {
          for (i64 k = 0; k < n.width; ++k) block[k * count + j] = others[j * n.width + k];
        }
        for (i64 row = begin; row < stop; ++row) {
          measure(result.data() + row * n.others + start, first.data() + row * n.width,
                  block.data(), count, n.width, p);
        }
      }
      begin = stop;
    }
  });
  result.write_back();
}

// Adds `grad` times the slope of one distance.
template <class T>
void add_slopes(T* __restrict out, const T* point, const T* other, i64 width, T grad, T distance,
                T p) {
  const auto add = [&](auto slope) {
    for (i64 k = 0; k < width; ++k) out[k] += slope(point[k] - other[k]);
  };
  const auto with_sign = [](T value, T gap) { return gap > 0 ? value : gap < 0 ? -value : gap; };
  if (p == 0 || distance == 0) return;
  if (p == 2) {
    add([scale = grad / distance](T gap) { return gap * scale; });
  } else if (p == 1) {
    add([&](T gap) { return with_sign(grad, gap); });
  } else if (std::isinf(p)) {
    add([&](T gap) { return with_sign(std::abs(gap) == distance ? grad : 0, gap); });
  } else {
    add([&](T gap) { return with_sign(grad * std::pow(std::abs(gap) / distance, p - 1), gap); });
  }
}

template <class T>
void distances_backward(const Call& call) {
  const Points n(call[1].tensor(), call[2].tensor(), call[0].tensor());
  require_fit(call[3].tensor().numel == call[0].tensor().numel &&
              call.out().numel == call[1].tensor().numel);
  const Dense<T> grad(call[0].tensor()), first(call[1].tensor()), second(call[2].tensor());
  const Dense<T> measured(call[3].tensor()), result(call.out(), Dense<T>::Use::Write);
  const T p = call[4].real();
  parallel_for(n.batches * n.rows, n.grain(), [&](i64 row, i64 end) {
    for (; row < end; ++row) {
      T* out = result.data() + row * n.width;
      const T* others = second.data() + row / n.rows * n.others * n.width;
      std::fill_n(out, n.width, T(0));
      for (i64 j = 0, pair = row * n.others; j < n.others; ++j, ++pair) {
        add_slopes(out, first.data() + row * n.width, others + j * n.width, n.width,
                   grad.data()[pair], measured.data()[pair], p);
      }
    }
  });
  result.write_back();
}

}  // namespace

TP_KERNEL(_distances) {
  (call.out().dtype == DType::Float64 ? distances<double> : distances<float>)(call);
  return true;
}

TP_KERNEL(_distances_backward) {
  (call.out().dtype == DType::Float64 ? distances_backward<double>
                                      : distances_backward<float>)(call);
  return true;
}

}  // namespace tp::cpu
