// Strided matrices, and how to bring them into the layout that a kernel reads.
#pragma once

#include "cpu/simd/vec.h"

namespace tp::cpu::TP_ISA {

struct Matrix {
  const void* data;
  i64 row_stride, column_stride;
  DType dtype;

  template <class T>
  const T* as() const {
    return static_cast<const T*>(data);
  }
  void advance(i64 elements) { data = as<char>() + elements * size_of(dtype); }
  Matrix from(i64 row, i64 column) const {
    Matrix rest = *this;
    rest.advance(row * row_stride + column * column_stride);
    return rest;
  }
  Matrix transposed() const { return {data, column_stride, row_stride, dtype}; }
};

template <class T>
Matrix row_major(const T* data, i64 row_stride) {
  return {data, row_stride, 1, dtype_of<T>};
}

constexpr i64 divide_up(i64 count, i64 step) { return (count + step - 1) / step; }
constexpr i64 round_up(i64 count, i64 step) { return divide_up(count, step) * step; }

// A register tile, which leaves room for a row of b and a broadcast element of a.
inline constexpr int kTileRows = 6, kTileVectors = kRegisters / 8;
template <class T>
inline constexpr int kPanelWidth = kTileVectors * kLanes<T>;

// Copies `from`, which holds T, or float16 or bfloat16 when T is float, to rows `stride` apart.
template <class T>
void copy_matrix(T* to, i64 stride, const Matrix& from, i64 rows, i64 columns);

// The same, but fills each row's last vector with zeros, and puts each run of kPanelWidth columns
// `panel_stride` after the one before.
template <class T>
void pack_matrix(T* to, i64 stride, const Matrix& from, i64 rows, i64 columns,
                 i64 panel_stride = kPanelWidth<T>);

// Calls `body` with the type that `dtype` names, among those a Matrix may hold for T.
template <class T, class Body>
TP_INLINE void with_stored_type(DType dtype, const Body& body) {
  if constexpr (std::is_same_v<T, float>) {
    if (dtype == DType::Float16) return body.template operator()<Half>();
    if (dtype == DType::BFloat16) return body.template operator()<BrainHalf>();
  }
  body.template operator()<T>();
}

}  // namespace tp::cpu::TP_ISA
