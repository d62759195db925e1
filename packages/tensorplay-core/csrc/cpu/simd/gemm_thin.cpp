#include "cpu/simd/gemm_thin.h"

#include "cpu/simd/lines.h"
#include "cpu/simd/matrix_lanes.h"
#include "cpu/tile.h"

namespace tp::cpu::TP_ISA {
namespace {

// How much of a row of a, or of c, is held in the first-level cache at a time.
template <class T>
constexpr i64 kHeld = 16384 / sizeof(T);

// b has adjacent rows: each element of c is a dot product, and several share each load of a.
template <class T, class Stored, int kRows>
[[gnu::noinline]] void add_dots(const T* a, i64 a_stride, const Stored* b, i64 b_stride, T* c,
                                i64 c_stride, i64 c_step, i64 n, i64 depth) {
  constexpr int kColumns = kRows == 1 ? 8 : 4, kPiece = kPieceLanes<T>;
  for (i64 first = 0; first < n; first += kColumns) {
    const i64 count = std::min<i64>(kColumns, n - first);
    const Stored* columns[kColumns];
    for (int j = 0; j < kColumns; ++j) columns[j] = b + (first + (j < count ? j : 0)) * b_stride;
    Vec<T> sums[kRows][kColumns];
    for (auto& row : sums) {
      for (Vec<T>& sum : row) sum = Vec<T>{};
    }
    const auto step = [&](i64 at, auto read) __attribute__((always_inline)) {
#pragma GCC unroll 8
      for (int j = 0; j < kColumns; ++j) {
        const Vec<T> column = read(columns[j] + at);
#pragma GCC unroll 4
        for (int i = 0; i < kRows; ++i) sums[i][j] += read(a + i * a_stride + at) * column;
      }
    };
    i64 at = 0;
    // A shift and a mask widen the two bfloat16 elements of a word where they lie.
    if constexpr (std::is_same_v<Stored, BrainHalf> && kRows * (kColumns + 2) < kRegisters) {
      for (; at + 2 * kLanes<T> <= depth; at += 2 * kLanes<T>) {
        Vec<T> evens[kRows], odds[kRows];
        for (int i = 0; i < kRows; ++i) {
          const Vec<T> low = load(a + i * a_stride + at),
                       high = load(a + i * a_stride + at + kLanes<T>);
          evens[i] = every_other<0>(low, high), odds[i] = every_other<1>(low, high);
        }
#pragma GCC unroll 8
        for (int j = 0; j < kColumns; ++j) {
          Vec<uint32_t> words;
          std::memcpy(&words, columns[j] + at, sizeof words);
#pragma GCC unroll 4
          for (int i = 0; i < kRows; ++i) {
            sums[i][j] += evens[i] * Vec<T>(words << 16);
            sums[i][j] += odds[i] * Vec<T>(words & 0xffff0000);
          }
        }
      }
    }
    for (; at + kLanes<T> <= depth; at += kLanes<T>) {
      step(at, [](auto* from) { return load_widened<T>(from); });
    }
    if (at < depth) step(at, [&](auto* from) { return load_first_widened<T>(from, depth - at); });
#pragma GCC unroll 4
    for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
      for (int j = 0; j < kColumns; j += kPiece) {
        Piece<T> totals = sum_each<T>(&sums[i][j]);
        T* to = c + i * c_stride + (first + j) * c_step;
        if (c_step == 1 && j + kPiece <= count) {
          totals += load_widened<T, kPiece>(to);
          std::memcpy(to, &totals, sizeof totals);
        } else {
          for (int lane = 0; lane < kPiece; ++lane) {
            if (j + lane < count) to[lane * c_step] += totals[lane];
          }
        }
      }
    }
  }
}

template <class T, class Stored>
void add_by_columns(const Product<T>& p, i64 c_step) {
  const bool in_place = p.a.dtype == dtype_of<T> && p.a.column_stride == 1;
  alignas(64) T copy[kHeld<T>];
  const i64 block = in_place || p.m == 1 ? kHeld<T> : kHeld<T> / kThinRows;
  constexpr decltype(&add_dots<T, Stored, 1>) kByRows[] = {
      add_dots<T, Stored, 1>, add_dots<T, Stored, 2>, add_dots<T, Stored, 3>};
  for (i64 at = 0; at < p.k; at += block) {
    const i64 depth = std::min(block, p.k - at);
    Matrix a = p.a.from(0, at);
    if (!in_place) pack_matrix(copy, block, a, p.m, depth), a = row_major(copy, block);
    // Four rows take two passes, over few enough columns that the second finds them in cache.
    const i64 rows = p.m > 3 ? 2 : p.m;
    const auto add_columns = [&](i64 first, i64 count, i64 gap) {
      for (i64 row = 0; row < p.m; row += rows) {
        kByRows[rows - 1](a.as<T>() + row * a.row_stride, a.row_stride,
                          p.b.template as<Stored>() + first * p.b.column_stride + at,
                          gap * p.b.column_stride, p.c + row * p.c_stride + first * c_step,
                          p.c_stride, gap * c_step, count, depth);
      }
    };
    // Columns that are read together lie far apart, so that each continues a long stream, which
    // the hardware fetches ahead. An odd gap spreads them over the cache's sets.
    constexpr i64 kStreams = 8;
    const i64 gap = depth * sizeof(Stored) >= 512 && p.n >= 64 ? (p.n / kStreams - 1) | 1 : 0;
    for (i64 column = 0; column < gap; ++column) add_columns(column, kStreams, gap);
    const i64 width = p.m > 3 ? kStreams : p.n;
    for (i64 column = kStreams * gap; column < p.n; column += width) {
      add_columns(column, std::min(width, p.n - column), 1);
    }
  }
}

// Adds `kDepth` rows of b, each times its factor, to `sums`, which is padded to whole vectors.
template <class T, class Stored, int kDepth>
TP_INLINE void add_scaled_rows(T* sums, const T* factors, const Stored* b, i64 b_stride, i64 n) {
  Vec<T> scales[kDepth];
  for (int i = 0; i < kDepth; ++i) scales[i] = splat(factors[i]);
  const auto step = [&](i64 at, auto read) __attribute__((always_inline)) {
    Vec<T> sum = scales[0] * read(b + at);
#pragma GCC unroll 8
    for (int i = 1; i < kDepth; ++i) sum += scales[i] * read(b + i * b_stride + at);
    store(sums + at, load(sums + at) + sum);
  };
  i64 at = 0;
  for (; at + kLanes<T> <= n; at += kLanes<T>) {
    step(at, [](const Stored* from) { return load_widened<T>(from); });
  }
  if (at < n) step(at, [&](const Stored* from) { return load_first_widened<T>(from, n - at); });
}

// b has adjacent columns: each row of c is a weighted sum of the rows of b.
template <class T, class Stored>
void add_by_rows(const Product<T>& p, i64 c_step) {
  constexpr i64 kBlock = 512, kDepth = 8;
  alignas(64) T sums[kHeld<T>], factors[kThinRows * kBlock];
  const i64 widest = p.m == 1 ? kHeld<T> : kHeld<T> / kThinRows, b_stride = p.b.row_stride;
  for (i64 column = 0; column < p.n; column += widest) {
    const i64 width = std::min(widest, p.n - column), padded = round_up(width, kLanes<T>);
    for (i64 first = 0; first < p.k; first += kBlock) {
      const i64 depth = std::min(kBlock, p.k - first);
      pack_matrix(factors, kBlock, p.a.from(0, first), p.m, depth);
      std::memset(sums, 0, p.m * padded * sizeof(T));
      for (i64 at = 0; at < depth;) {
        const Stored* b = p.b.template as<Stored>() + (first + at) * b_stride + column;
        const bool whole = at + kDepth <= depth;
        for (i64 row = 0; row < p.m; ++row) {
          T *to = sums + row * padded, *scales = factors + row * kBlock + at;
          whole ? add_scaled_rows<T, Stored, kDepth>(to, scales, b, b_stride, width)
                : add_scaled_rows<T, Stored, 1>(to, scales, b, b_stride, width);
        }
        at += whole ? kDepth : 1;
      }
      for (i64 row = 0; row < p.m; ++row) {
        T* to = p.c + row * p.c_stride + column * c_step;
        for (i64 j = 0; j < width; ++j) to[j * c_step] += sums[row * padded + j];
      }
    }
  }
}

// One row by one column, which has no second column to hide the latency of its additions.
template <class T>
void add_one_dot(const Product<T>& p) {
  constexpr i64 kBlock = Stage::kBytes / sizeof(double);
  Stage stages[2];
  double total = 0;
  for (i64 at = 0; at < p.k; at += kBlock) {
    const i64 depth = std::min(kBlock, p.k - at);
    const auto line = [&](const Matrix& from, i64 stride, Stage& stage) {
      if (stride == 1 && from.dtype == dtype_of<T>) return from.as<T>();
      char* data = const_cast<char*>(from.as<char>());
      transfer(stage.tile(dtype_of<T>, depth), {data, 0, stride * size_of(from.dtype), from.dtype},
               1, depth);
      return reinterpret_cast<const T*>(stage.bytes);
    };
    const T* a = line(p.a.from(0, at), p.a.column_stride, stages[0]);
    const T* b = line(p.b.from(at, 0), p.b.row_stride, stages[1]);
    total += sum_line<T>(depth, [&](auto place) { return place.read(a) * place.read(b); });
  }
  *p.c += T(total);
}

}  // namespace

template <class T>
void add_thin_product(const Product<T>& p, i64 c_step) {
  if (p.m == 1 && p.n == 1) return add_one_dot(p);
  const bool by_columns = p.b.row_stride == 1 && (p.b.column_stride != 1 || p.k > p.n);
  with_stored_type<T>(p.b.dtype, [&]<class Stored> {
    by_columns ? add_by_columns<T, Stored>(p, c_step) : add_by_rows<T, Stored>(p, c_step);
  });
}

template void add_thin_product(const Product<float>&, i64);
template void add_thin_product(const Product<double>&, i64);

}  // namespace tp::cpu::TP_ISA
