#include "cpu/loop_nest.h"

namespace tp::cpu {
namespace {

[[noreturn]] void fail_to_broadcast(const View& from, const View& to) {
  fail(ErrorKind::Runtime, "shape ", from.sizes(), " does not broadcast to ", to.sizes());
}

}  // namespace

LoopNest::LoopNest(std::span<const View> operands) {
  const View& first = operands[0];
  for (const View& view : operands) {
    for (int dim = 0; dim < view.ndim - first.ndim; ++dim) {
      if (view.shape[dim] != 1) fail_to_broadcast(view, first);
    }
  }
  for (int back = 1; back <= first.ndim; ++back) {
    Loop& loop = loops[depth] = {first.shape[first.ndim - back], {}};
    for (size_t i = 0; i < operands.size(); ++i) {
      const View& view = operands[i];
      const int dim = view.ndim - back;
      if (dim < 0 || view.shape[dim] == 1) continue;
      if (view.shape[dim] != loop.extent) fail_to_broadcast(view, first);
      loop.strides[i] = view.strides[dim] * size_of(view.dtype);
    }
    depth += loop.extent != 1;
  }
  if (!first.contiguous) sort();
  coalesce();
}

void LoopNest::sort() {
  const auto key = [&](int level) { return uint64_t(loops[level].strides[0] - 1); };
  for (int next = 1; next < depth; ++next) {
    for (int level = next; level && key(level) < key(level - 1); --level) {
      std::swap(loops[level], loops[level - 1]);
    }
  }
}

void LoopNest::coalesce() {
  if (!depth) loops[depth++] = {1, {}};
  int last = 0;
  for (int level = 1; level < depth; ++level) {
    Loop& inner = loops[last];
    bool joins = true;
    for (int i = 0; i < kMaxOperands; ++i) {
      joins = joins && loops[level].strides[i] == inner.strides[i] * inner.extent;
    }
    if (joins) {
      inner.extent *= loops[level].extent;
    } else if (++last != level) {
      loops[last] = loops[level];
    }
  }
  depth = last + 1;
}

int LoopNest::longest() const {
  int best = 0;
  for (int level = 1; level < depth; ++level) {
    if (loops[level].extent > loops[best].extent) best = level;
  }
  return best;
}

Tiling::Tiling(LoopNest& nest, i64 capacity) {
  if (nest.depth == 1) nest.loops[nest.depth++] = {1, {}};
  column_loop = nest.loops[0];
  bool transposes = false;
  for (int i = 1; i < kMaxOperands && !transposes; ++i) {
    i64 smallest = column_loop.strides[i];
    for (int level = 1; level < nest.depth; ++level) {
      const i64 stride = nest.loops[level].strides[i];
      if (stride && stride < smallest) smallest = stride, row_level_ = level, transposes = true;
    }
  }
  if (column_loop.extent * nest.loops[row_level_].extent < 2 * kShortRow) {
    row_level_ = std::max(nest.longest(), 1);
  }
  row_loop = nest.loops[row_level_];

  rows = row_loop.extent, columns = column_loop.extent;
  if (rows * columns > capacity) {
    const i64 side = capacity >= 4096 ? 64 : 32;
    columns = std::min(columns, transposes ? std::max(side, capacity / rows) : capacity);
    rows = std::min(rows, capacity / columns);
  }
  const auto cut = [](LoopNest::Loop& loop, i64 size) {
    loop.extent = pieces_of(loop.extent, size);
    for (i64& stride : loop.strides) stride *= size;
  };
  cut(nest.loops[0], columns);
  cut(nest.loops[row_level_], rows);
  for (int level = 0; level < nest.depth; ++level) count *= nest.loops[level].extent;
}

}  // namespace tp::cpu
