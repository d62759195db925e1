// Finding positions: of the true elements, and of values in a sorted sequence.
#include "cpu/copy.h"
#include "cpu/pool.h"
#include "cpu/registry.h"
#include "cpu/walk.h"

namespace tp::cpu {
namespace {

i64 count_true(const uint8_t* flags, i64 begin, i64 end) {
  i64 total = 0;
  for (; begin < end; begin += 240) {
    uint8_t count = 0;  // as narrow as the flags, so that a vector holds many
    for (i64 i = begin; i < std::min(end, begin + 240); ++i) count += flags[i] != 0;
    total += count;
  }
  return total;
}

// Lists where the true flags are, without a branch per flag. `found` has room for `count`.
i64 list_true(const uint8_t* flags, i64 count, uint16_t* found) {
  i64 listed = 0, i = 0;
  for (uint64_t words[2]; i + 16 <= count; i += 16) {
    std::memcpy(words, flags + i, 16);
    if (!(words[0] | words[1])) continue;
#pragma GCC unroll 16
    for (int j = 0; j < 16; ++j) found[listed] = i + j, listed += flags[i + j] != 0;
  }
  for (; i < count; ++i) found[listed] = i, listed += flags[i] != 0;
  return listed;
}

// Writes the coordinates of the true flags in [begin, end), but no more than `room` of them.
void write_coordinates(const View& input, i64 begin, i64 end, i64* to, i64 room) {
  constexpr i64 kBlock = 1024;
  const int last = input.ndim - 1;
  const i64 width = input.shape[last];
  i64 row[kMaxDims], row_start = -width;
  for (uint16_t found[kBlock]; begin < end; begin += kBlock) {
    const i64 listed = list_true(input.as<uint8_t>() + begin, std::min(end - begin, kBlock), found);
    const i64 count = std::min(listed, room);
    room -= count;
    if (last == 0) {
      for (i64 i = 0; i < count; ++i) *to++ = begin + found[i];
      continue;
    }
    for (i64 i = 0; i < count; ++i, to += last + 1) {
      const i64 position = begin + found[i];
      if (position - row_start >= width) {
        i64 rest = position / width;
        row_start = rest * width;
        for (int dim = last - 1; dim > 0; rest /= input.shape[dim--]) {
          row[dim] = rest % input.shape[dim];
        }
        row[0] = rest;
      }
      to[0] = row[0];
      for (int dim = 1; dim < last; ++dim) to[dim] = row[dim];
      to[last] = position - row_start;
    }
  }
}

// Bisects for several values at once, without branches, so that their loads overlap. NaN is
// greatest in the sequence, and a NaN value goes at the very end.
template <int kCount, bool kRight, class T>
void bisect(const T* sequence, i64 size, const T* values, i64* places) {
  const auto passes = [&](int i, i64 at) {
    return kRight ? sequence[at] <= values[i] : sequence[at] < values[i];
  };
  i64 low[kCount] = {};
  for (i64 length = size; length > 1; length -= length / 2) {
#pragma GCC unroll 8
    for (int i = 0; i < kCount; ++i) low[i] += length / 2 & -i64(passes(i, low[i] + length / 2));
  }
  for (int i = 0; i < kCount; ++i) {
    places[i] = !size || values[i] != values[i] ? size : low[i] + passes(i, low[i]);
  }
}

template <bool kRight, class T>
void search_row(const T* sequence, i64 size, const T* values, i64* places, i64 count) {
  i64 i = 0;
  for (; i + 8 <= count; i += 8) bisect<8, kRight>(sequence, size, values + i, places + i);
  for (; i < count; ++i) bisect<1, kRight>(sequence, size, values + i, places + i);
}

}  // namespace

TP_KERNEL(_nonzero) {
  const View& out = call.out();
  const Dense<bool> dense(call[0].tensor());
  const View& input = dense.view();
  require_fit(out.dtype == DType::Int64 && out.contiguous && out.ndim == 2 && input.ndim > 0 &&
              out.shape[1] == input.ndim);
  constexpr i64 kPiece = 32768;
  const i64 pieces = (input.numel + kPiece - 1) / kPiece;
  const auto end_of = [&](i64 piece) { return std::min(input.numel, (piece + 1) * kPiece); };
  Scratch<i64> scratch(pieces + 1);
  i64* starts = scratch.data();
  parallel_tasks(pieces, [&](i64 piece) {
    starts[piece + 1] = count_true(input.as<uint8_t>(), piece * kPiece, end_of(piece));
  });
  starts[0] = 0;
  for (i64 piece = 0; piece < pieces; ++piece) starts[piece + 1] += starts[piece];
  if (starts[pieces] != out.shape[0]) {
    fail(ErrorKind::Runtime, "expected ", out.shape[0], " true elements, found ", starts[pieces]);
  }
  parallel_tasks(pieces, [&](i64 piece) {
    write_coordinates(input, piece * kPiece, end_of(piece),
                      out.as<i64>() + starts[piece] * input.ndim,
                      starts[piece + 1] - starts[piece]);
  });
  return true;
}

TP_KERNEL(_searchsorted) {
  const View &out = call.out(), &sorted = call[0].tensor(), &values = call[1].tensor();
  const bool right = call[2].flag();
  require_fit(out.dtype == DType::Int64 && out.contiguous && out.numel == values.numel &&
              sorted.dtype == values.dtype && sorted.ndim > 0);
  const i64 size = sorted.shape[sorted.ndim - 1];
  const i64 width = sorted.ndim > 1 && values.ndim ? values.shape[values.ndim - 1] : values.numel;
  require_fit(sorted.numel == values.numel / width * size);
  DType wide = arithmetic_dtype(values.dtype);
  if (!is_inexact(wide) && wide != DType::UInt64 && wide != DType::Int32) wide = DType::Int64;
  const bool known = with_type_among<float, double, int32_t, i64, uint64_t>(wide, [&]<class T>() {
    const Dense<T> sequences(sorted), wanted(values);
    parallel_for(out.numel, 2048, [&](i64 begin, i64 end) {
      for (i64 row = begin / width; begin < end; begin = ++row * width) {
        (right ? search_row<true, T>
               : search_row<false, T>)(sequences.data() + row * size, size, wanted.data() + begin,
                                       out.as<i64>() + begin,
                                       std::min(end, (row + 1) * width) - begin);
      }
    });
  });
  if (!known) fail(ErrorKind::Unsupported, "does not support dtype ", values.dtype);
  return true;
}

}  // namespace tp::cpu
