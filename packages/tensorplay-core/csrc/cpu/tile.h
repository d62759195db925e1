// Two-dimensional blocks of elements: the unit in which loops stage whatever they cannot read as it
// lies, so that they need only be compiled for dense arrays of one type.
#pragma once

#include <algorithm>

#include "cpu/registry.h"

namespace tp::cpu {

// Strides count bytes.
struct Tile {
  char* data;
  i64 row_stride, column_stride;
  DType dtype;

  bool is_dense(i64 rows, i64 columns) const {
    const i64 size = size_of(dtype);
    return (columns == 1 || column_stride == size) && (rows == 1 || row_stride == columns * size);
  }
};

// Rows shorter than this are not worth a call each.
inline constexpr i64 kShortRow = 32;

// Stack space for one tile.
struct Stage {
  static constexpr i64 kBytes = 8192;
  // The padding keeps neighbouring stages out of the same cache sets.
  alignas(64) char bytes[kBytes + 320];

  Tile tile(DType dtype, i64 columns) {
    return {bytes, columns * size_of(dtype), size_of(dtype), dtype};
  }
};

// Integers of one size convert to each other without changing a bit.
constexpr bool same_bits(DType a, DType b) {
  return a == b || (category_of(a) == Category::Integer && category_of(b) == Category::Integer &&
                    size_of(a) == size_of(b));
}

// How many elements a Stage holds in either dtype, and in any that a cast between them goes
// through.
constexpr i64 stage_capacity(DType a, DType b) {
  return Stage::kBytes / std::max({size_of(a), size_of(b), size_of(DType::Float32)});
}

// Copies and casts: at most stage_capacity() elements, unless the dtypes have the same bits.
void transfer(const Tile& to, const Tile& from, i64 rows, i64 columns);

// The same, rounding or wrapping to `via` on the way.
void transfer_via(DType via, const Tile& to, const Tile& from, i64 rows, i64 columns);

// Loops read bool as a byte, which compilers vectorise better.
template <class T>
using Stored = std::conditional_t<std::is_same_v<T, bool>, uint8_t, T>;

using CastLoop = void (*)(void* to, const void* from, i64 count);

// Static, so that each instruction set keeps its own copy.
template <class To, class From>
static void cast_loop(void* to, const void* from, i64 count) {
  To* __restrict target = static_cast<To*>(to);
  const Stored<From>* __restrict source = static_cast<const Stored<From>*>(from);
  for (i64 i = 0; i < count; ++i) {
    if constexpr (std::is_same_v<From, bool>) {
      target[i] = convert<To>(int32_t(std::min<uint8_t>(source[i], 1)));
    } else {
      target[i] = convert<To>(source[i]);
    }
  }
}

// What cpu/simd/tile_loops.cpp provides for each instruction set.
struct TileLoops {
  void (*move)(const Tile& to, const Tile& from, i64 rows, i64 columns);
  CastLoop (*find_cast)(DType to, DType from);  // null for a pair too rare to build for each
};

struct TileLoopsRegistration {
  TileLoopsRegistration(Isa isa, TileLoops loops);
};

}  // namespace tp::cpu
