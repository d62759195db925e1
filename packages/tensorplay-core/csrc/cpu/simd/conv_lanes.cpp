// Convolutions keep channels in the lanes of their vectors. This moves data to and from that form.
#include "cpu/pool.h"
#include "cpu/simd/conv.h"
#include "cpu/simd/matrix_lanes.h"

namespace tp::cpu::TP_ISA {
namespace {

template <class T>
TP_INLINE void to_vectors(T* rows, i64 row_stride, const T* from, i64 step, i64 count,
                          i64 lane_stride, i64 lanes) {
  constexpr int kPiece = kPieceLanes<T>;
  if (lane_stride == 1 && lanes == kLanes<T>) {
    for (i64 i = 0; i < count; ++i) store(rows + i * row_stride, load(from + i * step));
  } else if (lane_stride == 1) {
    for (i64 i = 0; i < count; ++i)
      store(rows + i * row_stride, load_first(from + i * step, lanes));
  } else if (step == 1 && lanes == kLanes<T> && count >= kPiece) {
    for (i64 next = 0; next < count; next += kPiece) {
      const i64 at = std::min(next, count - kPiece);  // the last square overlaps the one before
      Vec<T> square[kPiece];
      for (int i = 0; i < kPiece; ++i) {
        square[i] = load_pieces<T>(from + at + i * lane_stride, kPiece * lane_stride);
      }
      transpose_pieces(square);
      for (int i = 0; i < kPiece; ++i) store(rows + (at + i) * row_stride, square[i]);
    }
  } else {
    for (i64 i = 0; i < count; ++i, rows += row_stride, from += step) {
      store(rows, Vec<T>{});
#pragma GCC unroll 4
      for (i64 lane = 0; lane < lanes; ++lane) rows[lane] = from[lane * lane_stride];
    }
  }
}

template <class T>
TP_INLINE void from_vectors(const T* rows, i64 row_stride, T* to, i64 step, i64 count,
                            i64 lane_stride, i64 lanes) {
  constexpr int kPiece = kPieceLanes<T>;
  if (lane_stride == 1 && lanes == kLanes<T>) {
    for (i64 i = 0; i < count; ++i) store(to + i * step, load(rows + i * row_stride));
  } else if (step == 1 && lanes == kLanes<T> && count >= kPiece) {
    for (i64 next = 0; next < count; next += kPiece) {
      const i64 at = std::min(next, count - kPiece);
      Vec<T> square[kPiece];
      for (int i = 0; i < kPiece; ++i) square[i] = load(rows + (at + i) * row_stride);
      transpose_pieces(square);
      for (int i = 0; i < kPiece; ++i) {
        store_pieces(to + at + i * lane_stride, kPiece * lane_stride, square[i]);
      }
    }
  } else {
    for (i64 i = 0; i < count; ++i, rows += row_stride, to += step) {
#pragma GCC unroll 4
      for (i64 lane = 0; lane < lanes; ++lane) to[lane * lane_stride] = rows[lane];
    }
  }
}

template <class T>
TP_INLINE void clear_vectors(T* to, i64 count) {
  Vec<T> zero{};
  // Hiding the value keeps a loop of one or two stores from becoming a call to memset.
  asm("" : "+m"(zero));
  for (i64 i = 0; i < count; ++i) store(to + i * kLanes<T>, zero);
}

}  // namespace

template <class T>
[[gnu::noinline]] void to_lanes(T* rows, i64 row_stride, const T* from, i64 step, i64 count,
                                i64 lane_stride, i64 lanes) {
  for (i64 lane = 0; lane < lanes; lane += kLanes<T>) {
    to_vectors(rows + lane, row_stride, from + lane * lane_stride, step, count, lane_stride,
               std::min<i64>(kLanes<T>, lanes - lane));
  }
}

template <class T>
[[gnu::noinline]] void from_lanes(const T* rows, i64 row_stride, T* to, i64 step, i64 count,
                                  i64 lane_stride, i64 lanes) {
  for (i64 lane = 0; lane < lanes; lane += kLanes<T>) {
    from_vectors(rows + lane, row_stride, to + lane * lane_stride, step, count, lane_stride,
                 std::min<i64>(kLanes<T>, lanes - lane));
  }
}

template <class T>
void read_window(T* to, const Images<T>& images, i64 image, i64 channel, i64 lanes,
                 const Extent& origin, const Extent& size) {
  const i64 width = size[2], left = std::clamp<i64>(-origin[2], 0, width);
  const i64 right = std::clamp<i64>(images.size[2] - origin[2], left, width);
  for (i64 z = origin[0]; z < origin[0] + size[0]; ++z) {
    for (i64 y = origin[1]; y < origin[1] + size[1]; ++y, to += width * kLanes<T>) {
      if (z < 0 || z >= images.size[0] || y < 0 || y >= images.size[1] || left == right) {
        clear_vectors(to, width);
        continue;
      }
      clear_vectors(to, left);
      to_vectors(to + left * kLanes<T>, kLanes<T>,
                 images.at(image, channel, {z, y, origin[2] + left}), images.strides[2],
                 right - left, images.channel_stride, lanes);
      clear_vectors(to + right * kLanes<T>, width - right);
    }
  }
}

// Calls `move(row, row_step, offset, step, count)` for runs that cover a panel, as long as the
// filter's layout allows.
template <class T, class Move>
TP_INLINE void for_panel_runs(const Filter<T>& filter, i64 inputs, const Move& move) {
  const i64 taps = filter.taps;
  if (filter.input_stride == taps * filter.tap_stride) {
    move(0, 1, 0, filter.tap_stride, inputs * taps);
  } else if (filter.tap_stride == 1 && taps > 1) {
    for (i64 i = 0; i < inputs; ++i) move(i * taps, 1, i * filter.input_stride, 1, taps);
  } else {
    for (i64 i = 0; i < taps; ++i)
      move(i, taps, i * filter.tap_stride, filter.input_stride, inputs);
  }
}

template <class T>
void pack_panel(T* panel, const Filter<T>& filter, const T* from, i64 outputs, i64 inputs) {
  for_panel_runs(filter, inputs, [&](i64 row, i64 row_step, i64 offset, i64 step, i64 count) {
    to_lanes(panel + row * kPanelWidth<T>, row_step * kPanelWidth<T>, from + offset, step, count,
             filter.output_stride, outputs);
  });
}

template <class T>
void unpack_panel(const T* panel, const Filter<T>& filter, T* to, i64 outputs, i64 inputs) {
  for_panel_runs(filter, inputs, [&](i64 row, i64 row_step, i64 offset, i64 step, i64 count) {
    from_lanes(panel + row * kPanelWidth<T>, row_step * kPanelWidth<T>, to + offset, step, count,
               filter.output_stride, outputs);
  });
}

template <class T>
void add_parts(T* total, const T* parts, i64 count, i64 size) {
  if (!count) return;
  parallel_for(size, divide_up(32768, count), [&](i64 begin, i64 end) {
    for (i64 part = 0; part < count; ++part) {
      const T* __restrict from = parts + part * size;
      for (i64 i = begin; i < end; ++i) total[i] += from[i];
    }
  });
}

#define TP_INSTANTIATE(T)                                                                       \
  template void to_lanes(T*, i64, const T*, i64, i64, i64, i64);                                \
  template void from_lanes(const T*, i64, T*, i64, i64, i64, i64);                              \
  template void read_window(T*, const Images<T>&, i64, i64, i64, const Extent&, const Extent&); \
  template void pack_panel(T*, const Filter<T>&, const T*, i64, i64);                           \
  template void unpack_panel(const T*, const Filter<T>&, T*, i64, i64);                         \
  template void add_parts(T*, const T*, i64, i64);
TP_INSTANTIATE(float)
TP_INSTANTIATE(double)

}  // namespace tp::cpu::TP_ISA
