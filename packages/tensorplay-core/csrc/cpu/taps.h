// Which source elements each target element reads along one dim, and with what weights.
#pragma once

#include "cpu/allocator.h"
#include "kernel/call.h"

namespace tp::cpu {

// Mirrors `Axis` in _ops/_separable.py, which explains the fields.
struct Axis {
  i64 source, target, width, stride, per, kernel, padding, dilation;
};

// One to three axes, from their fields laid end to end.
std::span<const Axis> axes_from(Ints fields);

template <class T>
struct Taps {
  // The sum of `count` elements, `step` apart, each times its weight, and then divided.
  struct Span {
    i64 first, count;
    T* weights;
    T divisor;
  };

  i64 source = 0, target = 0, step = 1;
  Buffer<Span> spans;
  Buffer<T> weights;
  bool weighted = true;  // if not, the spans share one run of ones

  Taps() = default;
  Taps(std::string_view filter, const Axis& axis);

  bool is_identity() const;
  Taps transposed() const;
  // With the weights rounded to 16-bit fixed point, in which image libraries resize bytes.
  static Taps for_bytes(std::string_view filter, const Axis& axis);
};

extern template struct Taps<float>;
extern template struct Taps<double>;

}  // namespace tp::cpu
