// Flipping, rolling and padding: along each dimension the result is a few runs of the input.
#include <vector>

#include "cpu/copy.h"
#include "cpu/movers.h"
#include "cpu/pointwise.h"
#include "cpu/pool.h"
#include "cpu/registry.h"
#include "engine/small_vector.h"

namespace tp::cpu {
namespace {

constexpr i64 kConstant = -1;  // as a run's start or a row's offset: nothing of the input
constexpr i64 kGrainBytes = 65536;

struct Run {
  i64 length, start, step;
};

// Strides are for the spliced tensor and the plain one that its runs come from.
struct Dim {
  i64 size, stride, plain_stride;
  SmallVector<Run, 3> runs;
  bool is_whole;

  i64 source(i64 position) const {
    for (const Run& run : runs) {
      if (position < run.length) {
        return run.start == kConstant ? kConstant : run.start + position * run.step;
      }
      position -= run.length;
    }
    return kConstant;
  }
};

// The dimensions in the spliced tensor's memory order, with whole neighbours merged.
class Splicing {
 public:
  Splicing(const View& spliced, const View& plain, Ints runs) {
    require_fit(spliced.ndim == plain.ndim && spliced.dtype == plain.dtype && runs.size() % 4 == 0);
    int order[kMaxDims];
    for (int i = 0; i < plain.ndim; ++i) order[i] = i;
    std::sort(order, order + plain.ndim, [&](int a, int b) {
      return std::pair(-spliced.strides[a], a) < std::pair(-spliced.strides[b], b);
    });
    dims_.reserve(plain.ndim + 2);
    for (int i = 0; i < plain.ndim; ++i) add(checked(spliced, plain, runs, order[i]));
    while (dims_.size() < 2) dims_.insert(dims_.begin(), {1, 0, 0, {{1, 0, 1}}, true});
  }

  const Dim& columns() const { return dims_.back(); }

  i64 rows() const {
    i64 count = 1;
    for (size_t i = 0; i + 1 < dims_.size(); ++i) count *= dims_[i].size;
    return count;
  }

  // Rows in different blocks of this many never come from the same place.
  i64 block_rows() const { return dims_[0].is_whole ? rows() / dims_[0].size : rows(); }

  // Calls `body(offset, plain offset or kConstant)` for the rows in [begin, end).
  template <class Body>
  void each_row(i64 begin, i64 end, const Body& body) const {
    const Dim& last = dims_[dims_.size() - 2];
    while (begin < end) {
      i64 at = 0, from = 0, row = begin % last.size, rest = begin / last.size;
      bool constant = false;
      for (size_t i = dims_.size() - 2; i--; rest /= dims_[i].size) {
        const i64 position = rest % dims_[i].size, source = dims_[i].source(position);
        at += position * dims_[i].stride, from += source * dims_[i].plain_stride;
        constant |= source == kConstant;
      }
      for (; row < last.size && begin < end; ++row, ++begin) {
        const i64 source = constant ? kConstant : last.source(row);
        body(at + row * last.stride,
             source == kConstant ? kConstant : from + source * last.plain_stride);
      }
    }
  }

 private:
  static Dim checked(const View& spliced, const View& plain, Ints runs, int dim) {
    Dim made{spliced.shape[dim], spliced.strides[dim], plain.strides[dim], {}, true};
    const i64 size = plain.shape[dim];
    i64 left = made.size;
    for (size_t i = 0; i < runs.size(); i += 4) {
      if (runs[i] != dim) continue;
      const Run run{runs[i + 1], runs[i + 2], runs[i + 3]};
      made.is_whole = false;
      require_fit(run.length >= 0 && run.length <= left && run.step >= -1 && run.step <= 1);
      if (!run.length) continue;
      const i64 room = run.step > 0 ? size - run.start : run.start + 1;
      require_fit(run.start == kConstant ||
                  (run.start >= 0 && run.start < size && (!run.step || run.length <= room)));
      made.runs.push_back(run);
      left -= run.length;
    }
    require_fit(left == (made.is_whole ? size : 0));
    if (made.is_whole) made.runs.push_back({size, 0, 1});
    return made;
  }

  void add(Dim dim) {
    if (dim.is_whole && dim.size == 1) return;
    // Runs that all go forwards only get longer when a whole dimension is merged into them.
    const auto goes_forwards = [](const Run& run) {
      return run.step == 1 || run.start == kConstant;
    };
    Dim* outer = dims_.empty() ? nullptr : &dims_.back();
    if (!outer || !dim.is_whole || outer->stride != dim.stride * dim.size ||
        outer->plain_stride != dim.plain_stride * dim.size ||
        !std::ranges::all_of(outer->runs, goes_forwards)) {
      return dims_.push_back(std::move(dim));
    }
    outer->size *= dim.size, outer->stride = dim.stride, outer->plain_stride = dim.plain_stride;
    for (Run& run : outer->runs) {
      run.length *= dim.size;
      if (run.start != kConstant) run.start *= dim.size;
    }
  }

  std::vector<Dim> dims_;
};

template <class T>
void copy_run(T* __restrict to, const T* __restrict from, i64 step, i64 count) {
  if (count == 1) {
    *to = *from;
  } else if (step == 1) {
    std::memcpy(to, from, count * sizeof(T));
  } else if (step == -1) {
    for (i64 i = 0; i < count; ++i) to[i] = from[-i];
  } else if (step == 0) {
    std::fill_n(to, count, *from);
  } else {
    for (i64 i = 0; i < count; ++i) to[i] = from[i * step];
  }
}

template <class T>
void splice(const Splicing& splicing, T* out, const T* input, const T* constant) {
  const Dim& columns = splicing.columns();
  const i64 grain = kGrainBytes / sizeof(T), width = columns.size;
  // Few long rows are divided too.
  const i64 rows = splicing.rows(), parts = rows < 8 ? std::clamp<i64>(width / grain, 1, 8) : 1;
  parallel_tasks(parts, [&](i64 part) {
    const i64 left = width / parts * part, right = part + 1 == parts ? width : left + width / parts;
    parallel_for(rows, grain / width + 1, [&](i64 begin, i64 end) {
      splicing.each_row(begin, end, [&](i64 at, i64 from) {
        if (from == kConstant) return copy_run(out + at + left, constant, 0, right - left);
        i64 column = 0;
        for (const Run& run : columns.runs) {
          const i64 first = std::max(column, left), last = std::min(column + run.length, right);
          const i64 source = run.start + (first - column) * run.step;
          column += run.length;
          if (first >= last) continue;
          if (run.start == kConstant) {
            copy_run(out + at + first, constant, 0, last - first);
          } else {
            copy_run(out + at + first, input + from + source * columns.plain_stride,
                     run.step * columns.plain_stride, last - first);
          }
        }
      });
    });
  });
}

// Compilers vectorise loops over integers, but not over arrays of bytes.
template <class T, size_t kSize = sizeof(T)>
using Word = std::conditional_t<
    kSize == 1, uint8_t,
    std::conditional_t<kSize == 2, uint16_t, std::conditional_t<kSize == 4, uint32_t, T>>>;

}  // namespace

TP_KERNEL(_splice) {
  const View &out = call.out(), &input = call[0].tensor();
  const Splicing splicing(out, input, call[1].ints());
  require_fit(splicing.columns().stride == 1 || splicing.columns().size == 1);
  check_fits(call[2].number(), out.dtype);
  alignas(16) char constant[16];
  copy_view({constant, nullptr, nullptr, 1, 0, out.dtype, true}, call[2].operand());
  return with_size(size_of(out.dtype), [&]<class T>() {
    splice(splicing, out.as<Word<T>>(), input.as<Word<T>>(), reinterpret_cast<Word<T>*>(constant));
  });
}

TP_KERNEL(_splice_backward) {
  const View &out = call.out(), &grad = call[0].tensor();
  const Splicing splicing(grad, out, call[1].ints());
  const i64 size = size_of(out.dtype), zero = 0;
  copy_view(out, {(char*)&zero, nullptr, nullptr, 1, 0, DType::Int64, true});
  if (!grad.numel) return true;
  const auto add = mover_for("sum", out.dtype).run;
  const Dim& columns = splicing.columns();
  const i64 block = splicing.block_rows();
  parallel_for(splicing.rows() / block, kGrainBytes / (block * columns.size * size) + 1,
               [&](i64 begin, i64 end) {
                 splicing.each_row(begin * block, end * block, [&](i64 at, i64 to) {
                   if (to == kConstant) return;
                   for (const Run& run : columns.runs) {
                     if (run.start != kConstant) {
                       add(out.data + (to + run.start * columns.plain_stride) * size,
                           run.step * columns.plain_stride, grad.data + at * size, columns.stride,
                           run.length);
                     }
                     at += run.length * columns.stride;
                   }
                 });
               });
  return true;
}

}  // namespace tp::cpu
