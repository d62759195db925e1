// Kernels that write elements without computing on them: copies, fills, joins and ranges.
#include "cpu/copy.h"

#include "cpu/loop_nest.h"
#include "cpu/pointwise.h"
#include "cpu/pool.h"

namespace tp::cpu {
namespace {

void copy_bytes(char* to, const char* from, i64 bytes) {
  parallel_for(bytes, 8 * kGrain,
               [&](i64 begin, i64 end) { std::memmove(to + begin, from + begin, end - begin); });
}

Tile row_of(char* data, DType dtype) { return {data, 0, size_of(dtype), dtype}; }

void copy_tiles(const View& to, const View& from) {
  const View operands[] = {to, from};
  LoopNest nest(operands);
  const i64 capacity =
      same_bits(to.dtype, from.dtype) ? kGrain / 4 : stage_capacity(to.dtype, from.dtype);
  const Tiling tiling(nest, capacity);
  const i64 grain = tiling.count == 1 ? 1 : pieces_of(kGrain, tiling.rows * tiling.columns);
  parallel_for(tiling.count, grain, [&](i64 begin, i64 end) {
    for (Cursor at(nest, begin); begin < end; ++begin, at.advance(nest)) {
      transfer(tiling.tile_at(at, 0, to), tiling.tile_at(at, 1, from), tiling.rows_at(at),
               tiling.columns_at(at));
    }
  });
}

void fill_view(const View& to, const View& element) {
  alignas(16) char value[16];
  transfer(row_of(value, to.dtype), row_of(element.data, element.dtype), 1, 1);
  if (!to.contiguous) return copy_tiles(to, {value, nullptr, nullptr, 1, 0, to.dtype, true});
  parallel_for(to.numel, 2 * kGrain, [&](i64 begin, i64 end) {
    transfer(row_of(to.data + begin * size_of(to.dtype), to.dtype), {value, 0, 0, to.dtype}, 1,
             end - begin);
  });
}

}  // namespace

void copy_view(const View& to, const View& from) {
  if (!to.numel) return;
  if (to.contiguous && from.contiguous && to.numel == from.numel) {
    if (same_bits(to.dtype, from.dtype)) {
      return copy_bytes(to.data, from.data, to.numel * size_of(to.dtype));
    }
    if (to.numel <= Stage::kBytes / 16) {
      return transfer(row_of(to.data, to.dtype), row_of(from.data, from.dtype), 1, to.numel);
    }
  }
  from.numel == 1 ? fill_view(to, from) : copy_tiles(to, from);
}

TP_KERNEL(copy) {
  copy_view(call.out(), call[1].operand());
  return true;
}

TP_KERNEL(fill) {
  if (call[1].is_number()) check_fits(call[1].number(), call.out().dtype);
  copy_view(call.out(), call[1].operand());
  return true;
}

TP_KERNEL(cat) {
  const View& out = call.out();
  const std::span<const View> parts = call[0].tensors();
  const i64 dim = call[1].integer();
  if (dim < 0 || dim >= out.ndim) {
    fail(ErrorKind::Index, "dim ", dim, " is out of range for shape ", out.sizes());
  }
  i64 length = 0, largest = 0, outer = 1;
  for (const View& part : parts) {
    if (!part.numel) continue;
    bool fits = part.ndim == out.ndim;
    for (int i = 0; fits && i < out.ndim; ++i) fits = i == dim || part.shape[i] == out.shape[i];
    if (!fits) fail(ErrorKind::Runtime, "shape ", part.sizes(), " is no part of ", out.sizes());
    length += part.shape[dim];
    largest = std::max(largest, part.numel);
  }
  if (length != out.shape[dim]) {
    fail(ErrorKind::Runtime, "the parts have length ", length, ", but the result ", out.shape[dim]);
  }
  i64 inner = size_of(out.dtype);
  for (int i = 0; i < out.ndim; ++i) {
    if (i != dim) (i < dim ? outer : inner) *= out.shape[i];
  }

  const auto copy_parts = [&](i64 begin, i64 end) {
    char* data = out.data;
    for (i64 i = 0; i < end; ++i) {
      const View& part = parts[i];
      if (!part.numel) continue;
      const i64 run = part.shape[dim] * inner, size = size_of(out.dtype);
      const bool plain = out.contiguous && part.contiguous && part.dtype == out.dtype;
      if (i >= begin && plain && part.numel < 2 * kGrain) {
        transfer({data, length * inner, 1, DType::UInt8}, {part.data, run, 1, DType::UInt8}, outer,
                 run);
      } else if (i >= begin) {
        const bool contiguous = out.contiguous && outer == 1;
        copy_view({data, part.shape, out.strides, part.numel, out.ndim, out.dtype, contiguous},
                  part);
      }
      data += part.shape[dim] * out.strides[dim] * size;
    }
  };
  // Many parts, each too small to share, are shared out whole, unless they interleave so finely
  // that threads would write to the same cache lines.
  const i64 count = parts.size();
  if (out.numel >= 4 * kGrain && largest < 2 * kGrain && length * inner >= 4096) {
    parallel_for(count, pieces_of(2 * kGrain * count, out.numel), copy_parts);
  } else {
    copy_parts(0, count);
  }
  return true;
}

namespace {

template <class T>
void write_range(const View& out, T start, T step) {
  constexpr int kChunk = Stage::kBytes / 16;
  const i64 stride = out.strides[0] * size_of(out.dtype);
  parallel_for(out.numel, kGrain, [&](i64 begin, i64 end) {
    T values[kChunk];
    for (; begin < end; begin += kChunk) {
      const int count = std::min<i64>(kChunk, end - begin);
      for (int i = 0; i < count; ++i) values[i] = start + (T(begin) + T(i)) * step;
      transfer({out.data + begin * stride, 0, stride, out.dtype},
               row_of(reinterpret_cast<char*>(values), dtype_of<T>), 1, count);
    }
  });
}

}  // namespace

TP_KERNEL(_arange) {
  const View& out = call.out();
  const Number &start = call[1].number(), &step = call[2].number();
  if (out.ndim != 1) fail(ErrorKind::Runtime, "expected one dim, but got shape ", out.sizes());
  if (is_complex(out.dtype) || out.dtype == DType::Bool) fail_unsupported(out.dtype);
  if (is_floating(out.dtype) || is_inexact(start.dtype) || is_inexact(step.dtype)) {
    write_range(out, start.as<double>(), step.as<double>());
  } else {
    write_range(out, start.as<i64>(), step.as<i64>());
  }
  return true;
}

}  // namespace tp::cpu
