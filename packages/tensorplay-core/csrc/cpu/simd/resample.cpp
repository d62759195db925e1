// Pooling and interpolation, as one pass over each spatial dim. A pass sees its data as
// [outer, source, inner] and vectorises over `inner`, or over `outer` where `inner` is short.
#include <optional>

#include "cpu/planes.h"
#include "cpu/pool.h"
#include "cpu/simd/lines.h"
#include "cpu/simd/rows_as_lanes.h"
#include "cpu/taps.h"
#include "cpu/workspace.h"

namespace tp::cpu::TP_ISA {
namespace {

constexpr i64 kGrain = 16384;

template <class T>
using Index = Lane<Bits<Vec<T>>>;
// The index of an empty window. It stays negative whatever three passes add to it.
template <class T>
constexpr Index<T> kNowhere = std::numeric_limits<Index<T>>::min() / 4;

// Values, and perhaps where in the plane each came from.
template <class T>
struct Data {
  T* values;
  Index<T>* indices;

  Data operator+(i64 offset) const {
    return {values + offset, indices ? indices + offset : nullptr};
  }
};

enum class Mix { Sum, Max, IndexedMax };

template <class T>
struct Pass {
  Taps<T> taps;
  i64 outer, inner;  // within one plane
  i64 index_stride;
  // Fills the targets from `begin` to `end` of one outer element.
  void (*combine)(const Pass&, Data<T> to, Data<T> from, i64 inner, i64 begin, i64 end);
};

template <class V>
TP_INLINE V read(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// One target's elements. V and I are vectors or scalars, and kCount is zero if it is not known.
template <Mix kMix, class V, class I, int kCount, class T>
TP_INLINE void combine_span(const typename Taps<T>::Span span, i64 step, i64 index_stride,
                            Data<T> to, Data<T> from, i64 inner) {
  constexpr i64 kWidth = sizeof(V) / sizeof(T);
  const i64 count = kCount ? kCount : span.count, gap = step * inner;
  T known[kCount + 1];
  if (kMix == Mix::Sum) std::copy_n(span.weights, kCount, known);
  const T* weights = kCount ? known : span.weights;
  for (i64 next = 0; next < inner; next += kWidth) {
    const i64 at = std::min(next, inner - kWidth), first = span.first * inner + at;
    const auto index_of = [&](i64 tap) {
      const Index<T> own = (span.first + tap * step) * index_stride;
      return (from.indices ? read<I>(from.indices + first + tap * gap) : I{}) + own;
    };
    V result = read<V>(from.values + first);
    I index{};
    if constexpr (kMix == Mix::Sum) result *= weights[0];
    if constexpr (kMix == Mix::IndexedMax) index = index_of(0);
    for (i64 tap = 1; tap < count; ++tap) {
      const V value = read<V>(from.values + first + tap * gap);
      if constexpr (kMix == Mix::Sum) {
        result += value * weights[tap];
      } else if constexpr (kMix == Mix::Max && kWidth > 1) {
        result = V(I(fast_max(value, result)) | (value != value));
      } else {
        const auto wins = (value > result) | (value != value);
        result = wins ? value : result;
        if constexpr (kMix == Mix::IndexedMax) index = wins ? index_of(tap) : index;
      }
    }
    if (kMix == Mix::Sum && span.divisor != 1) result /= span.divisor;
    std::memcpy(to.values + at, &result, sizeof result);
    if constexpr (kMix == Mix::IndexedMax) std::memcpy(to.indices + at, &index, sizeof index);
  }
}

template <Mix kMix, class T>
[[gnu::noinline]] void fill_empty(Data<T> to, i64 count) {
  std::fill_n(to.values, count, kMix == Mix::Sum ? 0 : -kInfinity<T>);
  if (kMix == Mix::IndexedMax) std::fill_n(to.indices, count, kNowhere<T>);
}

// kInner is zero if it is not known.
template <Mix kMix, class V, class I, int kInner, class T>
[[gnu::noinline]] void combine_spans(const Pass<T>& pass, Data<T> to, Data<T> from, i64 any_inner,
                                     i64 begin, i64 end) {
  const i64 inner = kInner ? kInner : any_inner;
  const i64 step = pass.taps.step, stride = pass.index_stride;
  const auto* spans = pass.taps.spans.data();
  for (i64 at = begin; at < end; ++at) {
    const auto& span = spans[at];
    const Data<T> here = to + at * inner;
    if (span.count == 2) {
      combine_span<kMix, V, I, 2>(span, step, stride, here, from, inner);
    } else if (span.count == 3) {
      combine_span<kMix, V, I, 3>(span, step, stride, here, from, inner);
    } else if (kMix == Mix::Sum && span.count == 4) {
      combine_span<kMix, V, I, 4>(span, step, stride, here, from, inner);
    } else if (span.count) {
      combine_span<kMix, V, I, 0>(span, step, stride, here, from, inner);
    } else {
      fill_empty<kMix>(here, inner);
    }
  }
}

template <Mix kMix, class T>
void combine(const Pass<T>& pass, Data<T> to, Data<T> from, i64 inner, i64 begin, i64 end) {
  using V = Vec<T>;
  (inner == kLanes<T>  ? combine_spans<kMix, V, Bits<V>, kLanes<T>, T>
   : inner > kLanes<T> ? combine_spans<kMix, V, Bits<V>, 0, T>
                       : combine_spans<kMix, T, Index<T>, 0, T>)(pass, to, from, inner, begin, end);
}

template <class T>
struct Scratch {
  Workspace memory;
  Data<T> data;

  [[gnu::noinline]] Scratch(i64 count, bool indexed) : memory(count * sizeof(T) << indexed) {
    data = {memory.as<T>(), indexed ? memory.as<Index<T>>() + count : nullptr};
  }
  [[gnu::noinline]] ~Scratch() = default;
};

template <class T>
[[gnu::noinline]] void run_pass(const Pass<T>& pass, Data<T> to, Data<T> from, i64 planes) {
  const i64 outer = planes * pass.outer, inner = pass.inner, target = pass.taps.target;
  const i64 from_size = pass.taps.source * inner, to_size = target * inner;
  if (inner >= kLanes<T> || outer < kLanes<T>) {
    const i64 cost = std::max(inner, from_size / target);
    return parallel_for(outer * target, kGrain / cost + 1, [&](i64 begin, i64 end) {
      for (i64 row = begin / target; row * target < end; ++row) {
        pass.combine(pass, to + row * to_size, from + row * from_size, inner,
                     std::max<i64>(begin - row * target, 0), std::min(end - row * target, target));
      }
    });
  }
  const i64 blocks = outer / kLanes<T>;
  parallel_for(blocks, kGrain / kLanes<T> / (from_size + to_size) + 1, [&](i64 begin, i64 end) {
    const Scratch<T> read(from_size * kLanes<T>, from.indices),
        made(to_size * kLanes<T>, to.indices);
    const auto bits = [](Index<T>* indices) { return reinterpret_cast<T*>(indices); };
    // The rows left over share a block with the ones before them.
    const i64 stop = end == blocks ? outer : end * kLanes<T>;
    for (i64 next = begin * kLanes<T>; next < stop; next += kLanes<T>) {
      const i64 row = std::min(next, stop - kLanes<T>);
      const Data<T> source = from + row * from_size, result = to + row * to_size;
      rows_to_lanes(read.data.values, source.values, from_size, from_size);
      if (from.indices)
        rows_to_lanes(bits(read.data.indices), bits(source.indices), from_size, from_size);
      pass.combine(pass, made.data, read.data, inner * kLanes<T>, 0, target);
      lanes_to_rows(result.values, made.data.values, to_size, to_size);
      if (to.indices)
        lanes_to_rows(bits(result.indices), bits(made.data.indices), to_size, to_size);
    }
  });
}

template <class T>
void round_to_bytes(T* values, i64 count) {
  for (i64 at = 0; at < count; ++at) values[at] = int(std::clamp<T>(values[at] + T(0.5), 0, 255));
}

template <class To, class From>
void store_indices(To* to, const From* from, i64 count) {
  for (i64 at = 0; at < count; ++at) to[at] = std::max<From>(from[at], -1);
}

// The passes of one call, in the order that they run.
template <class T>
struct Passes {
  Pass<T> passes[3];
  int count = 0;
  i64 largest = 0;  // the most elements per plane that a pass writes to scratch memory

  [[gnu::noinline]] Passes(const Call& call, const Stack& stack, Mix mix, bool transposed) {
    const View& input = call[0].tensor();
    const auto axes = axes_from(call[2].ints());
    const int dims = axes.size(), leading = input.ndim - dims;
    const bool bytes = mix == Mix::Sum && input.dtype == DType::UInt8;
    Taps<T> taps[3];
    i64 sizes[3];
    for (int dim = 0; dim < dims; ++dim) {
      sizes[dim] = input.shape[leading + dim];
      const i64 ends[] = {sizes[dim], call.out().shape[leading + dim]};
      if (axes[dim].source != ends[transposed] || axes[dim].target != ends[!transposed]) {
        fail(ErrorKind::Runtime, "the axes ", call[2].ints(), " do not suit shape ", input.sizes());
      }
      taps[dim] = Taps<T>(call[1].text(), axes[dim]);
      if (transposed) taps[dim] = taps[dim].transposed();
      if (bytes) taps[dim].quantise();
    }
    bool done[3] = {};
    const auto add = [&](int dim) {
      Pass<T>& pass = passes[count];
      pass.outer = pass.index_stride = 1, pass.inner = stack.channels;
      for (int other = 0; other < dim; ++other) pass.outer *= sizes[other];
      for (int other = dim + 1; other < dims; ++other) {
        pass.inner *= sizes[other], pass.index_stride *= input.shape[leading + other];
      }
      pass.combine = mix == Mix::Sum   ? combine<Mix::Sum, T>
                     : mix == Mix::Max ? combine<Mix::Max, T>
                                       : combine<Mix::IndexedMax, T>;
      pass.taps = std::move(taps[dim]), sizes[dim] = pass.taps.target, done[dim] = true, ++count;
    };
    // The last dim costs most, so it goes when the data is smallest, unless the order shows in how
    // ties break or bytes round.
    for (int dim = 0; dim < dims && mix != Mix::IndexedMax && !bytes; ++dim) {
      if (taps[dim].target < taps[dim].source) add(dim);
    }
    for (int dim = dims; dim--;) {
      const bool idle = mix == Mix::Sum && (count || dim) && taps[dim].is_identity();
      if (!done[dim] && !idle) add(dim);
    }
    for (int i = 0; i < count - (mix != Mix::IndexedMax); ++i) largest = std::max(largest, size(i));
  }

  i64 size(int i) const { return passes[i].outer * passes[i].taps.target * passes[i].inner; }
};

template <class T>
void resample(const Call& call, const Stack& stack, Mix mix, bool transposed) {
  const Passes<T> plan(call, stack, mix, transposed);
  const Planes<T> input(call[0].tensor(), stack.channels_last);
  const Planes<T> out(call.out(), stack.channels_last, Dense<T>::Use::Write);
  const bool indexed = mix == Mix::IndexedMax;
  const bool bytes = mix == Mix::Sum && call.out().dtype == DType::UInt8;
  std::optional<Planes<int32_t>> narrow;
  std::optional<Planes<i64>> wide;
  if (indexed && call.out(1).dtype == DType::Int32) {
    narrow.emplace(call.out(1), stack.channels_last, Dense<int32_t>::Use::Write);
  } else if (indexed) {
    wide.emplace(call.out(1), stack.channels_last, Dense<i64>::Use::Write);
  }
  const i64 from_size = stack.input_pixels * stack.channels;
  const i64 to_size = stack.output_pixels * stack.channels;
  // A group of planes goes through every pass while it is in the cache. It has rows for all lanes.
  i64 group = kGrain / std::max(from_size, to_size) + 1;
  for (int i = 0; i < plan.count; ++i) {
    const Pass<T>& pass = plan.passes[i];
    if (pass.inner < kLanes<T>) group = std::max(group, (kLanes<T> - 1) / pass.outer + 1);
  }
  const i64 groups = std::max<i64>(stack.planes / group, 1), most = (stack.planes - 1) / groups + 1;
  // With few groups, the threads share each pass instead.
  const bool few = groups < 4 * thread_count() && groups % thread_count();
  parallel_for(groups, few ? groups : 1, [&](i64 begin, i64 end) {
    const Scratch<T> scratch[] = {{most * plan.largest, indexed},
                                  {plan.count + indexed > 2 ? most * plan.largest : 0, indexed}};
    const i64 share = stack.planes / groups, longer = stack.planes % groups;
    for (i64 at = begin; at < end; ++at) {
      const i64 first = at * share + std::min(at, longer), planes = share + (at < longer);
      Data<T> from{input.data() + first * from_size, nullptr};
      for (int i = 0; i < plan.count; ++i) {
        Data<T> to = scratch[i % 2].data;
        if (i == plan.count - 1) to.values = out.data() + first * to_size;
        run_pass(plan.passes[i], to, from, planes);
        if (bytes) round_to_bytes(to.values, planes * plan.size(i));
        from = to;
      }
      if (narrow) store_indices(narrow->data() + first * to_size, from.indices, planes * to_size);
      if (wide) store_indices(wide->data() + first * to_size, from.indices, planes * to_size);
    }
  });
  out.write_back();
  if (narrow) narrow->write_back();
  if (wide) wide->write_back();
}

// Declines the dtypes that a double cannot hold.
bool resample_any(const Call& call, Mix mix, bool transposed) {
  const DType dtype = call[0].tensor().dtype;
  if (!is_floating(dtype) && size_of(dtype) > 4) return false;
  const Stack stack(call.out(), call[0].tensor(), axes_from(call[2].ints()).size());
  const bool fits_float = (dtype == DType::Float32 || size_of(dtype) < 4) &&
                          (mix != Mix::IndexedMax || stack.input_pixels <= -kNowhere<float>);
  (fits_float ? resample<float> : resample<double>)(call, stack, mix, transposed);
  return true;
}

}  // namespace

TP_KERNEL(_resample) { return resample_any(call, Mix::Sum, call[3].flag()); }

TP_KERNEL(_max_pool) {
  return resample_any(call, call.outs[1].is_none() ? Mix::Max : Mix::IndexedMax, false);
}

}  // namespace tp::cpu::TP_ISA
