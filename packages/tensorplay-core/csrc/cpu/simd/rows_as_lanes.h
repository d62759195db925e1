// Gives each of kLanes rows a lane, so that work along the rows needs no shuffles, and undoes that.
#pragma once

#include "cpu/simd/matrix_lanes.h"

namespace tp::cpu::TP_ISA {

template <class T>
void rows_to_lanes(T* lanes, const T* rows, i64 stride, i64 length) {
  constexpr int kSide = kPieceLanes<T>;
  if (length < kSide) {
    for (i64 at = 0; at < length * kLanes<T>; ++at) {
      lanes[at] = rows[at % kLanes<T> * stride + at / kLanes<T>];
    }
    return;
  }
  for (i64 next = 0; next < length; next += kSide) {
    const i64 at = std::min(next, length - kSide);
    Vec<T> square[kSide];
    for (int i = 0; i < kSide; ++i)
      square[i] = load_pieces<T>(rows + i * stride + at, kSide * stride);
    transpose_pieces(square);
    for (int i = 0; i < kSide; ++i) store(lanes + (at + i) * kLanes<T>, square[i]);
  }
}

template <class T>
void lanes_to_rows(T* rows, const T* lanes, i64 stride, i64 length) {
  constexpr int kSide = kPieceLanes<T>;
  i64 at = 0;
  // Whole vectors along the rows first: the same transposition, with the lanes as its rows.
  for (; at < length && length >= kLanes<T>; at += kLanes<T>) {
    at = std::min(at, length - kLanes<T>);
    for (int row = 0; row < kLanes<T>; row += kSide) {
      Vec<T> square[kSide];
      for (int i = 0; i < kSide; ++i) {
        square[i] = load_pieces<T>(lanes + (at + i) * kLanes<T> + row, kSide * kLanes<T>);
      }
      transpose_pieces(square);
      for (int i = 0; i < kSide; ++i) store(rows + (row + i) * stride + at, square[i]);
    }
  }
  for (; at < length; ++at) {
    for (int row = 0; row < kLanes<T>; ++row) rows[row * stride + at] = lanes[at * kLanes<T> + row];
  }
}

}  // namespace tp::cpu::TP_ISA
