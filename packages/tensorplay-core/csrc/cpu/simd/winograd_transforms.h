// The matrices of Winograd's method for 3 taps, derived from its interpolation points.
//
// For a tile of kTile outputs, y = outputs' ((taps g) * (inputs d)), elementwise in the middle.
#pragma once

#include <utility>

#include "cpu/simd/vec.h"

namespace tp::cpu::TP_ISA {

template <int kRowCount, int kColumnCount>
struct Coefficients {
  static constexpr int kRows = kRowCount, kColumns = kColumnCount;
  double at[kRows][kColumns] = {};

  // Whether a row is the one before it with the odd columns negated, as for opposite points.
  constexpr bool mirrors(int row) const {
    if (row < 1 || row >= kRows) return false;
    for (int j = 0; j < kColumns; ++j) {
      if (at[row][j] != (j % 2 ? -1 : 1) * at[row - 1][j]) return false;
    }
    return true;
  }
};

template <int kTile>
struct Winograd {
  static constexpr int kSpan = kTile + 2;
  Coefficients<kSpan, kSpan> inputs;
  Coefficients<kSpan, 3> taps;
  Coefficients<kSpan, kTile> outputs;

  // The last row is the point at infinity. For tiles of 4, these points round several times less
  // than the usual 1 and 2.
  constexpr Winograd() {
    constexpr double kNear = kTile == 4 ? 0.625 : 1, kFar = kTile == 4 ? 1.5 : 2;
    constexpr double kPoints[] = {0, kNear, -kNear, kFar, -kFar};
    for (int row = 0; row < kSpan; ++row) {
      double* polynomial = inputs.at[row];  // with a root at every other point
      double scale = 1, power = 1;
      polynomial[0] = 1;
      for (int other = 0; other < kSpan - 1; ++other) {
        if (other == row) continue;
        for (int j = kSpan; j--;) {
          polynomial[j] = (j ? polynomial[j - 1] : 0) - kPoints[other] * polynomial[j];
        }
        if (row < kSpan - 1) scale *= kPoints[row] - kPoints[other];
      }
      for (int j = 0; j < 4 && row < kSpan - 1; ++j, power *= kPoints[row]) {
        if (j < 3) taps.at[row][j] = power;
        if (j < kTile) outputs.at[row][j] = power / scale;
      }
    }
    taps.at[kSpan - 1][2] = outputs.at[kSpan - 1][kTile - 1] = 1;
  }
};

template <int kTile>
struct InputMatrix {
  static constexpr auto kValue = Winograd<kTile>().inputs;
};
template <int kTile>
struct TapMatrix {
  static constexpr auto kValue = Winograd<kTile>().taps;
};
template <int kTile>
struct OutputMatrix {
  static constexpr auto kValue = Winograd<kTile>().outputs;
};

using Floats = Vec<float>;

// Adding to negative zero changes nothing, so the compiler drops the first addition of a sum.
TP_INLINE Floats empty_sum() { return -Floats{}; }

// y = M x. A pair of mirrored rows shares its even and its odd terms.
template <class M, int kRow = 0>
TP_INLINE void multiply_by(const Floats* x, Floats* y) {
  if constexpr (kRow < M::kValue.kRows) {
    constexpr bool kPaired = M::kValue.mirrors(kRow + 1);
    Floats sums[2] = {empty_sum(), empty_sum()};
#pragma GCC unroll 6
    for (int j = M::kValue.kColumns - 1; j >= 0; --j) {
      const float factor = M::kValue.at[kRow][j];
      if (factor != 0) sums[kPaired ? j % 2 : 0] += factor * x[j];
    }
    y[kRow] = sums[0] + sums[1];
    if constexpr (kPaired) y[kRow + 1] = sums[0] - sums[1];
    multiply_by<M, kRow + 1 + kPaired>(x, y);
  }
}

// y += M' x. A pair of mirrored rows needs only the sum and the difference of its elements.
template <class M, int kRow = 0>
TP_INLINE void add_transposed(const Floats* x, Floats* y) {
  if constexpr (kRow < M::kValue.kRows) {
    constexpr bool kPaired = M::kValue.mirrors(kRow + 1);
    Floats terms[2] = {x[kRow], x[kRow]};
    if constexpr (kPaired) terms[0] += x[kRow + 1], terms[1] -= x[kRow + 1];
#pragma GCC unroll 6
    for (int j = 0; j < M::kValue.kColumns; ++j) {
      const float factor = M::kValue.at[kRow][j];
      if (factor != 0) y[j] += factor * terms[j % 2];
    }
    add_transposed<M, kRow + 1 + kPaired>(x, y);
  }
}

// Y = M X M', or M' X M if `kBack`. X is `read(i, j)`, and Y goes to `write(i, j, value)`.
template <class M, bool kBack, class Read, class Write>
TP_INLINE void transform_square(const Read& read, const Write& write) {
  constexpr int kFrom = kBack ? M::kValue.kRows : M::kValue.kColumns;
  constexpr int kTo = kBack ? M::kValue.kColumns : M::kValue.kRows;
  const auto apply = [](const Floats* x, Floats* y) __attribute__((always_inline)) {
    if constexpr (kBack) {
#pragma GCC unroll 6
      for (int i = 0; i < kTo; ++i) y[i] = empty_sum();
      add_transposed<M>(x, y);
    } else {
      multiply_by<M>(x, y);
    }
  };
  Floats half[kTo][kFrom], x[kFrom], y[kTo];
#pragma GCC unroll 6
  for (int j = 0; j < kFrom; ++j) {
#pragma GCC unroll 6
    for (int i = 0; i < kFrom; ++i) x[i] = read(i, j);
    apply(x, y);
#pragma GCC unroll 6
    for (int i = 0; i < kTo; ++i) half[i][j] = y[i];
  }
#pragma GCC unroll 6
  for (int i = 0; i < kTo; ++i) {
    apply(half[i], y);
#pragma GCC unroll 6
    for (int j = 0; j < kTo; ++j) write(i, j, y[j]);
  }
}

}  // namespace tp::cpu::TP_ISA
