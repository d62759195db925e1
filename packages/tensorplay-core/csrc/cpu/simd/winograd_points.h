// The operands of Winograd's method, which hold a small matrix for each point, and their product.
#pragma once

#include "cpu/simd/matrix.h"

namespace tp::cpu::TP_ISA {

inline constexpr i64 kLineFloats = 16;

struct Points {
  float* data = nullptr;
  i64 row_stride, point_stride, column_stride = 1;

  // Strides are an odd number of cache lines, to spread over the cache's sets.
  Points(i64 rows, i64 columns) {
    const auto odd_lines = [](i64 count) {
      return (divide_up(count, kLineFloats) | 1) * kLineFloats;
    };
    row_stride = columns <= kPanelWidth<float> ? kPanelWidth<float> : odd_lines(columns);
    point_stride = odd_lines(rows * row_stride);
  }
  Points in(float* memory) const {
    Points placed = *this;
    placed.data = memory;
    return placed;
  }
  Points from(i64 row, i64 column = 0) const { return in(data + row * row_stride + column); }
  Points transposed() const {
    Points turned = *this;
    std::swap(turned.row_stride, turned.column_stride);
    return turned;
  }
};

// c = a b at each point, plus what c held if `accumulate`. b and c are one panel wide, of which the
// vectors that hold the first n columns are used. These products are so short that `gemm_block`
// would spend much of its time starting them.
struct PointProducts {
  Points c, a, b;
  i64 points, m, n, k;
  bool accumulate;
};

void multiply_points(PointProducts products);

}  // namespace tp::cpu::TP_ISA
