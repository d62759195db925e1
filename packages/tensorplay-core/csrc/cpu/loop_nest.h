// N-dimensional iteration over several operands at once.
#pragma once

#include "cpu/tile.h"

namespace tp::cpu {

inline constexpr int kMaxOperands = 5;

// Loops from the innermost out.
struct LoopNest {
  struct Loop {
    i64 extent;
    i64 strides[kMaxOperands];  // in bytes
  };

  int depth = 0;
  Loop loops[kMaxDims + 1];

  LoopNest() {}
  // Over the elements of the first operand, in its memory order; the others broadcast to it.
  explicit LoopNest(std::span<const View> operands);

  // Adds an outer loop.
  void add(const Loop& loop) {
    if (loop.extent != 1) loops[depth++] = loop;
  }
  // Puts the first operand's smallest stride innermost, and its zero strides outermost.
  void sort();
  // Joins loops that step through memory as one would. Leaves at least one loop.
  void coalesce();
  int longest() const;
};

// A place in a nest, as each operand's offset in bytes.
struct Cursor {
  i64 offsets[kMaxOperands] = {};
  i64 index[kMaxDims + 1];

  Cursor(const LoopNest& nest, i64 position) {
    for (int level = 0; level < nest.depth; ++level) {
      const LoopNest::Loop& loop = nest.loops[level];
      index[level] = 0;
      if (!position) continue;
      step(loop, level, position % loop.extent);
      position /= loop.extent;
    }
  }

  // `count` may reach the end of the innermost loop, but not pass it.
  void advance(const LoopNest& nest, i64 count = 1) {
    for (int level = 0; level < nest.depth; ++level, count = 1) {
      const LoopNest::Loop& loop = nest.loops[level];
      if (index[level] + count < loop.extent) return step(loop, level, count);
      if (index[level]) step(loop, level, -index[level]);
    }
  }

  // Must stay within that level's loop.
  void skip(const LoopNest& nest, int level, i64 count) { step(nest.loops[level], level, count); }

 private:
  void step(const LoopNest::Loop& loop, int level, i64 count) {
    index[level] += count;
    for (int i = 0; i < kMaxOperands; ++i) offsets[i] += count * loop.strides[i];
  }
};

// Cuts a nest into tiles of at most `capacity` elements. Columns follow the innermost loop; rows
// follow the next, or the one that suits an operand laid out the other way round.
class Tiling {
 public:
  // The nest becomes a nest over the tiles.
  Tiling(LoopNest& nest, i64 capacity);

  i64 count = 1, rows, columns;  // the last tile along a loop may be smaller
  LoopNest::Loop row_loop, column_loop;

  i64 rows_at(const Cursor& at) const {
    return std::min(rows, row_loop.extent - at.index[row_level_] * rows);
  }
  i64 columns_at(const Cursor& at) const {
    return std::min(columns, column_loop.extent - at.index[0] * columns);
  }
  Tile tile_at(const Cursor& at, int operand, const View& view) const {
    return {view.data + at.offsets[operand], row_loop.strides[operand],
            column_loop.strides[operand], view.dtype};
  }

 private:
  int row_level_ = 1;
};

// The elements that make a piece of the cheapest work worth another thread.
inline constexpr i64 kGrain = 16384;

// Skips the division when the answer is plainly 1, as it is for every tiny call.
inline i64 pieces_of(i64 total, i64 size) { return total <= size ? 1 : (total + size - 1) / size; }

}  // namespace tp::cpu
