// Gather and scatter: each element has its own index along one dimension.
#include "cpu/copy.h"
#include "cpu/movers.h"
#include "cpu/pool.h"
#include "cpu/registry.h"
#include "cpu/walk.h"

namespace tp::cpu {
namespace {

constexpr i64 kGrain = 8192;

// The dimension that is indexed.
struct Axis {
  int dim;
  i64 size, stride;

  Axis(const View& view, int dim) : dim(dim), size(view.shape[dim]), stride(view.strides[dim]) {}

  i64 offset(i64 index) const {
    if (uint64_t(index) >= uint64_t(size)) fail_out_of_bounds(ErrorKind::Runtime, index, dim, size);
    return index * stride;
  }
};

void require_covers(const View& view, const View& index, int except) {
  require_fit(index.dtype == DType::Int64 && index.ndim == view.ndim);
  for (int i = 0; i < index.ndim; ++i) require_fit(i == except || index.shape[i] <= view.shape[i]);
}

template <class T>
void gather_run(T* to, const T* from, i64 from_step, const i64* index, i64 index_step, i64 count,
                Axis axis) {
  if (index_step == 0 && from_step == 1) {
    std::memcpy(to, from + axis.offset(*index), count * sizeof(T));
    return;
  }
  for (i64 i = 0; i < count; ++i) to[i] = from[axis.offset(index[i * index_step]) + i * from_step];
}

void check_indices(const View& index, Axis axis) {
  Walk<1> walk;
  for (int i = 0; i < index.ndim; ++i) {
    if (index.strides[i]) walk.add(index.shape[i], {index.strides[i]});
  }
  parallel_for(walk.count(), 4 * kGrain, [&](i64 begin, i64 end) {
    walk.runs(begin, end, [&](i64, i64 length, auto at) {
      const i64 *from = index.as<i64>() + at[0], step = walk.step(0), last = axis.size - 1;
      i64 signs = 0;
      for (i64 i = 0; step == 1 && i < length; ++i) signs |= from[i] | (last - from[i]);
      for (i64 i = 0; (step != 1 || signs < 0) && i < length; ++i) axis.offset(from[i * step]);
    });
  });
}

// Operands of the walk: out, index, src. Indices are checked again, as `out` may overlap them.
void scatter_walk(const Walk<3>& walk, char* out, const i64* index, const char* src, i64 size,
                  Axis axis, Mover mover) {
  const i64 out_step = walk.step(0), index_step = walk.step(1), src_step = walk.step(2);
  walk.runs(0, walk.count(), [=](i64, i64 length, auto at) {
    const char* from = src + at[2] * size;
    if (index_step == 0) {
      char* to = out + (at[0] + axis.offset(index[at[1]])) * size;
      return mover.run(to, out_step, from, src_step, length);
    }
    for (i64 offsets[kIndexBlock], done = 0; done < length; done += kIndexBlock) {
      const i64 count = std::min(length - done, kIndexBlock);
      for (i64 i = done; i < done + count; ++i) {
        offsets[i - done] = axis.offset(index[at[1] + i * index_step]) + i * out_step;
      }
      mover.spread(out + at[0] * size, offsets, from + done * src_step * size, src_step, count);
    }
  });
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
    Walk<3> walk;
    Walk<3>::Offsets start{};
    for (int i = 0; i < index.ndim; ++i) {
      const Walk<3>::Offsets strides{i == dim ? 0 : out.strides[i], index.strides[i],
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
    scatter_walk(walk, out.data + start[0] * size, index.as<i64>() + start[1],
                 src.data + start[2] * size, size, Axis(out, dim), mover);
  });
}

}  // namespace

TP_KERNEL(_gather) {
  const View &out = call.out(), &input = call[0].tensor(), &index = call[2].tensor();
  const Axis axis(input, checked_dim(call[1], input));
  require_covers(input, index, axis.dim);
  require_fit(out.contiguous && out.numel == index.numel && out.dtype == input.dtype);
  Walk<2> walk;
  for (int i = 0; i < index.ndim; ++i) {
    walk.add(index.shape[i], {i == axis.dim ? 0 : input.strides[i], index.strides[i]});
  }
  parallel_for(out.numel, kGrain, [&](i64 begin, i64 end) {
    with_size(size_of(out.dtype), [&]<class T>() {
      walk.runs(begin, end, [&](i64 position, i64 length, auto at) {
        gather_run(out.as<T>() + position, input.as<T>() + at[0], walk.step(0),
                   index.as<i64>() + at[1], walk.step(1), length, axis);
      });
    });
  });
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
  check_indices(index, Axis(out, dim));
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
