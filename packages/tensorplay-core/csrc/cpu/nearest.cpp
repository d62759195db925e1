#include "cpu/nearest.h"

#include "cpu/planes.h"
#include "cpu/pool.h"
#include "cpu/taps.h"

namespace tp::cpu {
namespace {

using CopyRow = void (*)(char* to, const char* from, const i64* places, i64 count, i64 bytes);

// kBytes is zero if the size of a pixel is not known.
template <int kBytes>
void pick_pixels(char* to, const char* from, const i64* places, i64 count, i64 any_bytes) {
  const i64 bytes = kBytes ? kBytes : any_bytes;
#pragma GCC unroll 4
  for (i64 at = 0; at < count; ++at) std::memcpy(to + at * bytes, from + places[at] * bytes, bytes);
}

template <class T>
void double_pixels(char* __restrict to, const char* __restrict from, const i64*, i64 count, i64) {
  T* pairs = reinterpret_cast<T*>(to);
  for (i64 at = 0; at < count / 2; ++at)
    pairs[2 * at] = pairs[2 * at + 1] = reinterpret_cast<const T*>(from)[at];
}

CopyRow row_copier(i64 bytes, bool doubles) {
  switch (bytes) {
    case 1: return pick_pixels<1>;
    case 2: return doubles ? double_pixels<uint16_t> : pick_pixels<2>;
    case 3: return pick_pixels<3>;
    case 4: return doubles ? double_pixels<uint32_t> : pick_pixels<4>;
    case 8: return pick_pixels<8>;
    case 12: return pick_pixels<12>;
    default: return pick_pixels<0>;
  }
}

template <class T>
Buffer<i64> places_along(std::string_view filter, const Axis& axis) {
  const Taps<T> taps(filter, axis);
  Buffer<i64> places(axis.target);
  for (i64 at = 0; at < axis.target; ++at) places[at] = taps.spans[at].first;
  return places;
}

}  // namespace

bool copy_nearest(const Call& call) {
  if (!call[1].text().starts_with("nearest")) return false;
  const View &input = call[0].tensor(), &out = call.out();
  const auto axes = axes_from(call[2].ints());
  const int dims = axes.size();
  const Stack stack(out, input, dims);
  for (const View* view : {&input, &out}) {
    if (view->dtype != input.dtype || !Ordered(*view, stack.channels_last).view.contiguous)
      return false;
  }
  Buffer<i64> places[3];
  for (int dim = 0; dim < dims; ++dim) {
    const int at = input.ndim - dims + dim;
    if (axes[dim].source != input.shape[at] || axes[dim].target != out.shape[at]) return false;
    places[dim] = (size_of(input.dtype) > 4 ? places_along<double>
                                            : places_along<float>)(call[1].text(), axes[dim]);
  }
  const i64 bytes = stack.channels * size_of(input.dtype), count = axes.back().target,
            row_bytes = count * bytes;
  const i64* across = places[dims - 1].data();
  bool doubles = count % 2 == 0 && stack.channels == 1;
  for (i64 at = 0; doubles && at < count; ++at) doubles = across[at] == at / 2;
  const CopyRow copy_row = row_copier(bytes, doubles);
  const i64 rows = stack.planes * stack.output_pixels / count,
            height = dims > 1 ? axes[dims - 2].target : 1;
  parallel_for(rows, 65536 / row_bytes + 1, [&](i64 begin, i64 end) {
    for (i64 row = begin, previous = -1; row < end;) {
      i64 slice = row / height;
      if (dims == 3)
        slice = slice / axes[0].target * axes[0].source + places[0][slice % axes[0].target];
      for (i64 y = row % height; y < height && row < end; ++y, ++row) {
        const i64 source = dims > 1 ? slice * axes[dims - 2].source + places[dims - 2][y] : slice;
        char* to = out.data + row * row_bytes;
        if (std::exchange(previous, source) == source) {
          std::memcpy(to, to - row_bytes, row_bytes);
        } else {
          copy_row(to, input.data + source * axes.back().source * bytes, across, count, bytes);
        }
      }
    }
  });
  return true;
}

}  // namespace tp::cpu
