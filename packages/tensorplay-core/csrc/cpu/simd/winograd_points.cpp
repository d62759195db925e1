#include "cpu/simd/winograd_points.h"

#include <array>
#include <utility>

namespace tp::cpu::TP_ISA {
namespace {

constexpr i64 kWidth = kPanelWidth<float>, kStep = kLanes<float>;

template <int kRows, int kVectors>
void multiply_strips(const PointProducts& p, i64 strips) {
  const i64 a_row = p.a.row_stride, a_step = p.a.column_stride;
  for (i64 point = 0; point < p.points; ++point) {
    float* c = p.c.data + point * p.c.point_stride;
    for (i64 strip = 0; strip < strips; ++strip, c += kRows * kWidth) {
      const float* a = p.a.data + point * p.a.point_stride + strip * kRows * a_row;
      const float *b = p.b.data + point * p.b.point_stride, *end = b + p.k * kWidth;
      Vec<float> sums[kRows][kVectors] = {};
#pragma GCC unroll 2
      do {
        Vec<float> row[kVectors];
#pragma GCC unroll 4
        for (int j = 0; j < kVectors; ++j) row[j] = load(b + j * kStep);
#pragma GCC unroll 8
        for (int i = 0; i < kRows; ++i) {
          const Vec<float> factor = splat(a[i * a_row]);
#pragma GCC unroll 4
          for (int j = 0; j < kVectors; ++j) sums[i][j] += factor * row[j];
        }
        a += a_step, b += kWidth;
      } while (b != end);
      const bool accumulate = p.accumulate;
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
        for (int j = 0; j < kVectors; ++j) {
          float* to = c + i * kWidth + j * kStep;
          store(to, accumulate ? sums[i][j] + load(to) : sums[i][j]);
        }
      }
    }
  }
}

// Indexed by (rows - 1) * kTileVectors + vectors - 1.
constexpr auto kStrips = []<size_t... kIndex>(std::index_sequence<kIndex...>) {
  return std::array{multiply_strips<kIndex / kTileVectors + 1, kIndex % kTileVectors + 1>...};
}(std::make_index_sequence<kTileRows * kTileVectors>());

}  // namespace

void multiply_points(PointProducts p) {
  // Strips of nearly equal height, as a very low one cannot hide the latency of its sums.
  const i64 strips = divide_up(p.m, kTileRows), rows = divide_up(p.m, strips);
  const i64 lower = strips * rows - p.m, vectors = divide_up(p.n, kStep);
  kStrips[(rows - 1) * kTileVectors + vectors - 1](p, strips - lower);
  if (!lower) return;
  p.a = p.a.from((strips - lower) * rows), p.c = p.c.from((strips - lower) * rows);
  kStrips[(rows - 2) * kTileVectors + vectors - 1](p, lower);
}

}  // namespace tp::cpu::TP_ISA
