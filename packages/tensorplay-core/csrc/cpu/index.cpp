// Advanced indexing: index tensors pick blocks out of adjacent dimensions.
#include "cpu/copy.h"
#include "cpu/movers.h"
#include "cpu/pool.h"
#include "cpu/registry.h"
#include "cpu/walk.h"

namespace tp::cpu {
namespace {

constexpr i64 kGrainBytes = 32768;

// What a list of indices selects from a tensor. The selection's dimensions are the tensor's outer
// ones, the indices' broadcast shape (its elements are the picks), and the tensor's inner ones.
class Selection {
 public:
  Selection(const View& tensor, std::span<const View> indices, const Value& dim, bool wrap)
      : tensor_(tensor), indices_(indices), dim_(checked_dim(dim, tensor)), wrap_(wrap) {
    for (const View& index : indices) {
      require_fit(index.dtype == DType::Int64);
      rank_ = std::max(rank_, index.ndim);
    }
    const int inner = tensor.ndim - dim_ - int(indices.size());
    ndim_ = dim_ + rank_ + inner;
    require_fit(!indices.empty() && inner >= 0 && ndim_ <= kMaxDims);
    for (int i = 0; i < ndim_; ++i) shape_[i] = is_picked(i) ? 1 : tensor.shape[tensor_dim(i)];
    for (const View& index : indices) {
      for (int i = 0; i < index.ndim; ++i) {
        if (index.shape[i] != 1) shape_[dim_ + rank_ - index.ndim + i] = index.shape[i];
      }
    }
  }

  Ints shape() const { return {shape_, size_t(ndim_)}; }

  // Operand 0 is the tensor, and operand 1 is `other` broadcast to the selection's shape.
  void split(const View& other, Walk<2>& outer, Walk<2>& picks, Walk<2>& inner) const {
    require_fit(other.ndim <= ndim_ && other.dtype == tensor_.dtype);
    for (int i = 0; i < ndim_; ++i) {
      const i64 stride = is_picked(i) ? 0 : tensor_.strides[tensor_dim(i)];
      Walk<2>& walk = i < dim_ ? outer : is_picked(i) ? picks : inner;
      walk.add(shape_[i], {stride, broadcast_stride(other, shape(), i)});
    }
  }

  Axis axis(int which) const {
    const int dim = dim_ + which;
    return {tensor_.shape[dim], tensor_.strides[dim], dim, ErrorKind::Index, wrap_};
  }

  // One index tensor that picks single elements makes a plain gather or scatter.
  bool picks_elements() const {
    const auto is_one = [](i64 size) { return size == 1; };
    return indices_.size() == 1 && std::all_of(shape_ + dim_ + rank_, shape_ + ndim_, is_one);
  }

  void walk_elements(const View& other, IndexedWalk& walk) const {
    for (int i = 0; i < ndim_; ++i) {
      walk.add(shape_[i],
               {i < dim_ ? tensor_.strides[i] : 0, is_picked(i) ? indices_[0].strides[i - dim_] : 0,
                broadcast_stride(other, shape(), i)});
    }
  }

  // Checks the picks in [begin, end), and writes their offsets in the tensor.
  void resolve(i64 begin, i64 end, i64* offsets) const {
    const Ints picked = shape().subspan(dim_, rank_);
    for (int which = 0; which < int(indices_.size()); ++which) {
      const View& index = indices_[which];
      Walk<1> walk;
      for (int i = 0; i < rank_; ++i) walk.add(picked[i], {broadcast_stride(index, picked, i)});
      walk.runs(begin, end, [&](i64 position, i64 length, auto at) {
        const Axis along = axis(which);
        const i64 *from = index.as<i64>() + at[0], step = walk.step(0);
        i64* to = offsets + (position - begin);
        if (which == 0) std::fill_n(to, length, 0);
        for (i64 i = 0; i < length; ++i) to[i] += along.offset(from[i * step]);
      });
    }
  }

  void resolve_all(i64 count, i64* offsets) const {
    parallel_for(count, 8192, [&](i64 begin, i64 end) { resolve(begin, end, offsets + begin); });
  }

 private:
  bool is_picked(int i) const { return i >= dim_ && i < dim_ + rank_; }
  int tensor_dim(int i) const { return i < dim_ ? i : i - rank_ + int(indices_.size()); }

  const View& tensor_;
  std::span<const View> indices_;
  int dim_, rank_ = 0, ndim_;
  bool wrap_;
  i64 shape_[kMaxDims];
};

// Copies the inner block at each offset to consecutive places.
void collect(char* to, const char* from, const i64* offsets, i64 count, const Walk<2>& inner,
             DType dtype) {
  const i64 size = size_of(dtype), bytes = inner.count() * size;
  if (inner.count() > 1 && (!inner.is_one_run() || inner.step(0) != 1)) {
    const auto run = mover_for("assign", dtype).run;
    for (i64 i = 0; i < count; ++i, to += bytes) {
      inner.runs(0, inner.count(), [&](i64 position, i64 length, auto at) {
        run(to + position * size, 1, from + (offsets[i] + at[0]) * size, inner.step(0), length);
      });
    }
    return;
  }
  const bool small = with_size(bytes, [=]<class T>() {
    for (i64 i = 0; i < count; ++i) {
      reinterpret_cast<T*>(to)[i] = *reinterpret_cast<const T*>(from + offsets[i] * size);
    }
  });
  for (i64 i = 0; !small && i < count; ++i) {
    if (i + 4 < count) __builtin_prefetch(from + offsets[i + 4] * size);
    std::memcpy(to + i * bytes, from + offsets[i] * size, bytes);
  }
}

// Which of `parts` tasks may write at an offset. Hashing evens out regular patterns of indices.
i64 owner_of(i64 offset, i64 parts) {
  return i64((uint64_t(offset) * 0x9e3779b97f4a7c15 >> 32) * parts >> 32);
}

// Whether the blocks interleave in memory, as the rows of a transposed table do, and at least
// `share` of the tensor is picked. A copy in row-major order then costs less than it saves.
bool is_worth_reordering(const View& tensor, i64 picked, const Walk<2>& inner, double share) {
  return !tensor.contiguous && inner.count() >= 16 && inner.step(0) * size_of(tensor.dtype) >= 64 &&
         picked >= share * tensor.numel;
}

void index(const Call& call, const View& input) {
  const View& out = call.out();
  const Selection selection(input, call[1].tensors(), call[2], call[3].flag());
  Walk<2> outer, picks, inner;
  selection.split(out, outer, picks, inner);
  const Ints shape = selection.shape();
  require_fit(out.contiguous &&
              std::equal(shape.begin(), shape.end(), out.shape, out.shape + out.ndim));
  if (selection.picks_elements()) {
    IndexedWalk walk;
    selection.walk_elements(out, walk);
    gather_elements(walk, out.data, input, call[1].tensors()[0].as<i64>(), selection.axis(0));
    return;
  }
  if (is_worth_reordering(input, out.numel, inner, 0.5)) {
    return with_type(input.dtype, [&]<class T>() { index(call, Dense<T>(input).view()); });
  }
  const i64 size = size_of(out.dtype), bytes = inner.count() * size, count = picks.count();
  const i64 grain = kGrainBytes / (bytes + 8) + 1;
  if (outer.count() == 1) {
    constexpr i64 kIndexBlock = 256;  // keeps the offsets in the first-level cache
    parallel_for(count, grain, [&](i64 begin, i64 end) {
      for (i64 offsets[kIndexBlock]; begin < end; begin += kIndexBlock) {
        const i64 length = std::min(end - begin, kIndexBlock);
        selection.resolve(begin, begin + length, offsets);
        collect(out.data + begin * bytes, input.data, offsets, length, inner, out.dtype);
      }
    });
    return;
  }
  Scratch<i64> offsets(count);
  selection.resolve_all(count, offsets.data());
  parallel_for(outer.count() * count, grain, [&](i64 begin, i64 end) {
    outer.each(begin / count, (end - 1) / count + 1, [&](i64 row, auto at) {
      const i64 first = std::max(begin, row * count), last = std::min(end, (row + 1) * count);
      collect(out.data + first * bytes, input.data + at[0] * size,
              offsets.data() + (first - row * count), last - first, inner, out.dtype);
    });
  });
}

void index_put(const Call& call, const View& out) {
  const View& values = call[2].tensor();
  const Selection selection(out, call[1].tensors(), call[3], call[4].flag());
  const Mover mover = mover_for(call[5].text(), out.dtype);
  Walk<2> outer, picks, inner;
  selection.split(values, outer, picks, inner);
  const i64 size = size_of(out.dtype), count = picks.count(), width = inner.count();
  if (!count) return;
  if (selection.picks_elements() && outer.count() == 1) {
    const View& index = call[1].tensors()[0];
    selection.axis(0).check(index);
    IndexedWalk walk;
    selection.walk_elements(values, walk);
    mover.scatter(walk, out.data, index.as<i64>(), values.data, selection.axis(0));
    return;
  }
  if (is_worth_reordering(out, outer.count() * count * width, inner, 1)) {
    return with_type(out.dtype, [&]<class T>() {
      const Dense<T> reordered(out);
      index_put(call, reordered.view());
      reordered.write_back();
    });
  }
  Scratch<i64> scratch(count);
  const i64* offsets = scratch.data();
  selection.resolve_all(count, scratch.data());

  // Tasks never share a destination, so duplicates land in order. They divide the outer positions,
  // and if those are few, the columns of wide blocks or else the destinations.
  const i64 row_bytes = count * (width * size + 8);
  i64 parts = 1;
  if (width * size >= 64 && row_bytes >= 4 * kGrainBytes && outer.count() < thread_count()) {
    parts = thread_count();
  }
  // Blocks that interleave in memory would share their cache lines between tasks.
  const bool by_column = width * size >= parts * 4096 || inner.step(0) * size >= 64;
  const auto put = [&](char* to, const char* from, i64 part) {
    if (width == 1) {
      return picks.runs(0, count, [&](i64 pick, i64 length, auto at) {
        IndexedWalk walk;
        walk.add(length, {0, 1, picks.step(1)});
        const Axis memory{INT64_MAX, 1, 0, ErrorKind::Index, false};
        mover.scatter(walk, to, offsets + pick, from + at[1] * size, memory);
      });
    }
    const i64 first = by_column ? width * part / parts : 0;
    const i64 last = by_column ? width * (part + 1) / parts : width;
    InterruptPace pace;
    picks.each(0, count, [&](i64 pick, auto block) {
      if (!by_column && owner_of(offsets[pick], parts) != part) return;
      pace.count(width);
      if (pick + 4 < count) __builtin_prefetch(to + offsets[pick + 4] * size);
      if (inner.is_one_run()) {
        return mover.run(to + (offsets[pick] + first * inner.step(0)) * size, inner.step(0),
                         from + (block[1] + first * inner.step(1)) * size, inner.step(1),
                         last - first);
      }
      inner.runs(first, last, [&](i64, i64 length, auto at) {
        mover.run(to + (offsets[pick] + at[0]) * size, inner.step(0),
                  from + (block[1] + at[1]) * size, inner.step(1), length);
      });
    });
  };
  parallel_tasks(parts, [&](i64 part) {
    parallel_for(outer.count(), kGrainBytes / std::max<i64>(row_bytes, 1) + 1, [&](i64 a, i64 b) {
      outer.each(a, b, [&](i64, auto at) {
        put(out.data + at[0] * size, values.data + at[1] * size, part);
      });
    });
  });
}

}  // namespace

TP_KERNEL(_index) { return index(call, call[0].tensor()), true; }
TP_KERNEL(_index_put) { return index_put(call, call.out()), true; }

}  // namespace tp::cpu
