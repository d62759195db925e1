// Keeping one triangle of each matrix.
#include "cpu/copy.h"
#include "cpu/pool.h"
#include "cpu/registry.h"
#include "cpu/walk.h"

namespace tp::cpu {

TP_KERNEL(_triangle) {
  const View &out = call.out(), &input = call[0].tensor();
  require_fit(out.contiguous && out.ndim >= 2 && same_shape(out, input) &&
              out.dtype == input.dtype);
  const bool lower = call[2].flag();
  const i64 height = out.shape[out.ndim - 2], width = out.shape[out.ndim - 1];
  const i64 diagonal = std::clamp(call[1].integer(), -height, width), size = size_of(out.dtype);
  if (!input.contiguous) copy_view(out, input);
  parallel_for(out.numel / width, 65536 / (width * size) + 1, [&](i64 begin, i64 end) {
    for (i64 row = begin % height; begin < end; ++begin, row = row + 1 < height ? row + 1 : 0) {
      const i64 start = begin * width * size, stop = start + width * size;
      const i64 edge = start + std::clamp<i64>(row + diagonal + lower, 0, width) * size;
      const i64 kept = lower ? start : edge, cleared = lower ? edge : start;
      if (input.contiguous)
        std::memcpy(out.data + kept, input.data + kept, (lower ? edge : stop) - kept);
      std::memset(out.data + cleared, 0, (lower ? stop : edge) - cleared);
    }
  });
  return true;
}

}  // namespace tp::cpu
