// Visiting any range of an N-d shape in row-major order, one run of its last dimension at a time.
#pragma once

#include <algorithm>
#include <array>

#include "cpu/allocator.h"
#include "kernel/call.h"

namespace tp::cpu {

template <int kOperands>
class Walk {
 public:
  using Offsets = std::array<i64, kOperands>;

  Walk() { shape_[0] = shape_[1] = 1, strides_[0] = strides_[1] = {}; }

  // Appends a dimension, outermost first, merging it with the one before where strides allow.
  void add(i64 size, const Offsets& strides) {
    if (size == 1) return;
    bool merges = true;
    for (int i = 0; i < kOperands; ++i) merges &= strides_[last_][i] == strides[i] * size;
    if (!merges && count_ > 1) shape_[++last_] = 1;
    shape_[last_] *= size;
    strides_[last_] = strides;
    if (__builtin_mul_overflow(count_, size, &count_)) {
      fail(ErrorKind::Runtime, "the number of elements overflows int64");
    }
  }

  i64 count() const { return count_; }
  bool is_one_run() const { return last_ == 1; }
  // An operand's stride within a run.
  i64 step(int operand) const { return strides_[last_][operand]; }

  // Calls `body(position, length, offsets)` for each run of the positions in [begin, end).
  template <class Body>
  void runs(i64 begin, i64 end, const Body& body) const {
    if (begin >= end) return;
    // The last two dimensions, a plane of rows, are walked in registers.
    const int row_dim = last_ - 1;
    const i64 width = shape_[last_], height = shape_[row_dim];
    const Offsets steps = strides_[last_], row_steps = strides_[row_dim];
    i64 counters[kMaxDims + 1];
    for (i64 dim = last_, rest = begin; dim >= 0; --dim) {
      const i64 carry = rest < shape_[dim] ? 0 : rest / shape_[dim];
      counters[dim] = rest - carry * shape_[dim];
      rest = carry;
    }
    for (i64 column = counters[last_];;) {
      Offsets at{};
      for (int dim = 1; dim < last_; ++dim) at = moved(at, strides_[dim], counters[dim]);
      for (i64 row = counters[row_dim]; row < height; ++row, column = 0) {
        const i64 length = std::min(end - begin, width - column);
        body(begin, length, moved(at, steps, column));
        if ((begin += length) == end) return;
        at = moved(at, row_steps, 1);
      }
      int dim = row_dim;
      do counters[dim--] = 0;
      while (++counters[dim] == shape_[dim]);
    }
  }

  // Calls `body(position, offsets)` for each position in [begin, end).
  template <class Body>
  void each(i64 begin, i64 end, const Body& body) const {
    runs(begin, end, [&](i64 position, i64 length, Offsets offsets) {
      for (const i64 stop = position + length; position < stop; ++position) {
        body(position, offsets);
        offsets = moved(offsets, strides_[last_], 1);
      }
    });
  }

 private:
  static Offsets moved(Offsets offsets, const Offsets& strides, i64 count) {
#pragma GCC unroll 4
    for (int i = 0; i < kOperands; ++i) offsets[i] += count * strides[i];
    return offsets;
  }

  // Dimension 0 always has size 1, so that there is always a plane.
  int last_ = 1;
  i64 count_ = 1;
  i64 shape_[kMaxDims + 1];
  Offsets strides_[kMaxDims + 1];
};

// Uninitialised working memory that stays off the heap while it is small.
template <class T, int kInline = 256>
class Scratch {
 public:
  explicit Scratch(i64 count) {
    if (count > kInline) heap_ = Buffer<T>(count);
  }
  T* data() { return heap_.data() ? heap_.data() : inline_; }

 private:
  Buffer<T> heap_;
  T inline_[kInline];
};

// A private op can be called directly, so kernels check what their memory safety rests on.
inline void require_fit(bool fits) {
  if (!fits) fail(ErrorKind::Runtime, "the tensors' shapes, layouts or dtypes do not fit together");
}

inline int checked_dim(const Value& dim, const View& view) {
  const i64 value = dim.integer();
  if (value < 0 || value >= view.ndim) {
    fail(ErrorKind::Runtime, "dim ", value, " is out of range for shape ", view.sizes());
  }
  return int(value);
}

// The stride that `view` has along `dim` once it is broadcast to `shape`.
inline i64 broadcast_stride(const View& view, Ints shape, int dim) {
  const int own = dim - (int(shape.size()) - view.ndim);
  if (own < 0 || view.shape[own] == 1) return 0;
  if (view.shape[own] != shape[dim]) {
    fail(ErrorKind::Runtime, "shape ", view.sizes(), " does not broadcast to ", shape);
  }
  return view.strides[own];
}

inline bool same_shape(const View& a, const View& b) {
  return std::equal(a.shape, a.shape + a.ndim, b.shape, b.shape + b.ndim,
                    [](i64 x, i64 y) { return x == y; });
}

}  // namespace tp::cpu
