#include "cpu/simd/matrix.h"

#include "cpu/simd/matrix_lanes.h"

namespace tp::cpu::TP_ISA {
namespace {

template <class T>
struct Destination {
  T* data;
  i64 stride, panel_stride;
  bool padded;

  T* at(i64 row, size_t column) const {
    return data + row * stride + column / kPanelWidth<T> * panel_stride + column % kPanelWidth<T>;
  }
  TP_INLINE void store_edge(T* to, Vec<T> vector, i64 count) const {
    padded ? store(to, vector) : store_first(to, vector, count);
  }
};

template <class T, class Stored>
void copy_rows(Destination<T> to, const Stored* from, i64 stride, i64 rows, i64 columns) {
  for (i64 row = 0; row < rows; ++row, from += stride) {
    T* out = to.at(row, 0);
    i64 column = 0;
    for (; column + kPanelWidth<T> <= columns; column += kPanelWidth<T>, out += to.panel_stride) {
      // The hardware does not foresee the jump to the next row.
      __builtin_prefetch(from + 4 * stride + column);
      for (int lane = 0; lane < kPanelWidth<T>; lane += kLanes<T>) {
        store(out + lane, load_widened<T>(from + column + lane));
      }
    }
    for (; column + kLanes<T> <= columns; column += kLanes<T>, out += kLanes<T>) {
      store(out, load_widened<T>(from + column));
    }
    if (const i64 rest = columns - column) {
      to.store_edge(out, load_first_widened<T>(from + column, rest), rest);
    }
  }
}

// Fills one vector's width of `rows` rows, a whole number of pieces, from columns `stride` apart.
template <class T, class Stored>
void transpose_columns(T* to, i64 to_stride, const Stored* from, i64 stride, i64 rows) {
  constexpr int kPiece = kPieceLanes<T>;
  for (i64 row = 0; row < rows; row += kPiece, from += kPiece, to += kPiece * to_stride) {
    Vec<T> square[kPiece];
    for (int i = 0; i < kPiece; ++i) square[i] = load_pieces<T>(from + i * stride, kPiece * stride);
    transpose_pieces(square);
    for (int i = 0; i < kPiece; ++i) store(to + i * to_stride, square[i]);
  }
}

template <class T, class Stored>
void copy_stored(Destination<T> to, const Matrix& matrix, i64 rows, i64 columns) {
  const Stored* from = matrix.as<Stored>();
  const i64 row_stride = matrix.row_stride, column_stride = matrix.column_stride;
  if (column_stride == 1) return copy_rows(to, from, row_stride, rows, columns);
  for (i64 column = 0; column < columns; column += kLanes<T>, from += kLanes<T> * column_stride) {
    const i64 width = std::min<i64>(kLanes<T>, columns - column);
    T* out = to.at(0, column);
    const i64 done = row_stride == 1 && width == kLanes<T> ? rows - rows % kPieceLanes<T> : 0;
    transpose_columns(out, to.stride, from, column_stride, done);
    if (to.padded && width < kLanes<T>) {
      for (i64 row = 0; row < rows; ++row) store(out + row * to.stride, Vec<T>{});
    }
    for (i64 lane = 0; lane < width && done < rows; ++lane) {
      for (i64 row = done; row < rows; ++row) {
        out[row * to.stride + lane] = T(from[row * row_stride + lane * column_stride]);
      }
    }
  }
}

template <class T>
[[gnu::noinline]] void copy_to(const Destination<T>& to, const Matrix& from, i64 rows,
                               i64 columns) {
  with_stored_type<T>(from.dtype,
                      [&]<class Stored> { copy_stored<T, Stored>(to, from, rows, columns); });
}

}  // namespace

template <class T>
void copy_matrix(T* to, i64 stride, const Matrix& from, i64 rows, i64 columns) {
  copy_to<T>({to, stride, kPanelWidth<T>, false}, from, rows, columns);
}

template <class T>
void pack_matrix(T* to, i64 stride, const Matrix& from, i64 rows, i64 columns, i64 panel_stride) {
  copy_to<T>({to, stride, panel_stride, true}, from, rows, columns);
}

template void copy_matrix(float*, i64, const Matrix&, i64, i64);
template void copy_matrix(double*, i64, const Matrix&, i64, i64);
template void pack_matrix(float*, i64, const Matrix&, i64, i64, i64);
template void pack_matrix(double*, i64, const Matrix&, i64, i64, i64);

}  // namespace tp::cpu::TP_ISA
