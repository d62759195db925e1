// Gather and scatter: each element has its own index along one dimension.
#include "cpu/copy.h"
#include "cpu/movers.h"
#include "cpu/pool.h"
#include "cpu/registry.h"
#include "cpu/walk.h"

namespace tp::cpu {
namespace {

constexpr i64 kGrain = 8192;

Axis axis_of(const View& view, int dim) {
  return {view.shape[dim], view.strides[dim], dim, ErrorKind::Runtime, false};
}

void require_covers(const View& view, const View& index, int except) {
  require_fit(index.dtype == DType::Int64 && index.ndim == view.ndim);
  for (int i = 0; i < index.ndim; ++i) require_fit(i == except || index.shape[i] <= view.shape[i]);
}

void scatter(const View& out, int dim, const View& index, const View& src, Mover mover) {
  // Tasks divide another dimension than `dim`, so they never share a destination.
  int divided = -1;
  i64 parts = 1;
  const i64 wanted = index.numel < 2 * kGrain ? 1 : thread_count();
  for (int i = 0; i < index.ndim && parts < wanted; ++i) {
    const i64 cache_lines = index.shape[i] * out.strides[i] * size_of(out.dtype) / 128;
    const i64 possible = std::min({index.shape[i], cache_lines, wanted});
    if (i != dim && possible > parts) divided = i, parts = possible;
  }
  parallel_tasks(parts, [&](i64 part) {
    IndexedWalk walk;
    IndexedWalk::Offsets start{};
    for (int i = 0; i < index.ndim; ++i) {
      const IndexedWalk::Offsets strides{i == dim ? 0 : out.strides[i], index.strides[i],
                                         src.strides[i]};
      i64 length = index.shape[i];
      if (i == divided) {
        const i64 first = length * part / parts;
        length = length * (part + 1) / parts - first;
        start = {first * strides[0], first * strides[1], first * strides[2]};
      }
      walk.add(length, strides);
    }
    const i64 size = size_of(out.dtype);
    mover.scatter(walk, out.data + start[0] * size, index.as<i64>() + start[1],
                  src.data + start[2] * size, axis_of(out, dim));
  });
}

}  // namespace

TP_KERNEL(_gather) {
  const View &out = call.out(), &input = call[0].tensor(), &index = call[2].tensor();
  const Axis axis = axis_of(input, checked_dim(call[1], input));
  require_covers(input, index, axis.dim);
  require_fit(out.contiguous && out.numel == index.numel && out.dtype == input.dtype);
  IndexedWalk walk;
  for (int i = 0; i < index.ndim; ++i) {
    walk.add(index.shape[i], {i == axis.dim ? 0 : input.strides[i], index.strides[i], 0});
  }
  gather_elements(walk, out.data, input, index.as<i64>(), axis);
  return true;
}

TP_KERNEL(_scatter) {
  const View &out = call.out(), &index = call[2].tensor(), &src = call[3].tensor();
  const int dim = checked_dim(call[1], out);
  const std::string_view reduce = call[4].text();
  const Mover mover = mover_for(reduce, out.dtype);
  if (!index.numel) return true;
  require_covers(out, index, dim);
  require_covers(src, index, -1);
  require_fit(src.dtype == out.dtype);
  axis_of(out, dim).check(index);
  if (arithmetic_dtype(out.dtype) != out.dtype && (reduce == "sum" || reduce == "prod")) {
    const Dense<float> wide_out(out), wide_src(src);
    scatter(wide_out.view(), dim, index, wide_src.view(), mover_for(reduce, DType::Float32));
    wide_out.write_back();
  } else {
    scatter(out, dim, index, src, mover);
  }
  return true;
}

}  // namespace tp::cpu
