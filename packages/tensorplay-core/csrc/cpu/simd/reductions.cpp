// The reducers that cpu/reduce.h drives.
#include "cpu/pointwise.h"
#include "cpu/reduce.h"
#include "cpu/simd/vector_math.h"

namespace tp::cpu::TP_ISA {
namespace {

template <class T>
T* array_in(const Stage& stage) {
  return reinterpret_cast<T*>(const_cast<char*>(stage.bytes));
}

template <class T>
const T* run_of(const Block& block, i64 index) {
  return reinterpret_cast<const T*>(block.data + index * block.stride);
}

// Associative operations, on elements and on vectors.
struct Sum {
  template <class T>
  static constexpr T kIdentity = T(0);
  template <class T>
  TP_INLINE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Product {
  template <class T>
  static constexpr T kIdentity = T(1);
  template <class T>
  TP_INLINE T operator()(T a, T b) const {
    return a * b;
  }
};

// NaN wins.
template <bool kLargest>
struct Extreme {
  template <class T, class Limits = std::numeric_limits<T>>
  static constexpr T kIdentity = Limits::has_infinity ? T((kLargest ? -1 : 1) * Limits::infinity())
                                 : kLargest           ? Limits::lowest()
                                                      : Limits::max();
  template <class T>
  TP_INLINE T operator()(T a, T b) const {
    const T ordered = kLargest ? fast_max(a, b) : fast_min(a, b);
    return a != a ? a : ordered;
  }
  template <class T>
  TP_INLINE static bool beats(T challenger, T best) {
    return !(kLargest ? challenger <= best : challenger >= best) & (best == best);
  }
};

// What is combined in place of each element. All but Itself are for real floats.
struct Itself {
  template <class T>
  TP_INLINE T operator()(T x) const {
    return x;
  }
};

struct Square {
  template <class T>
  TP_INLINE T operator()(T x) const {
    return x * x;
  }
};

struct ZeroIfNan {
  template <class T>
  TP_INLINE T operator()(T x) const {
    return x == x ? x : T{};
  }
};

struct Magnitude {
  template <class T>
  TP_INLINE T operator()(T x) const {
    if constexpr (std::is_floating_point_v<T>) {
      return std::abs(x);
    } else {
      using Bits = decltype(x < x);
      return T(Bits(x) & ~Bits(-T{}));
    }
  }
};

// The greatest of magnitudes. Lanes are padded with the identity before their magnitude is taken.
struct Peak : Extreme<true> {
  template <class T>
  static constexpr T kIdentity = T(0);
};

// Combines kCount values pairwise.
template <int kCount, int kFirst = 0, class Op, class Get>
TP_INLINE auto combine_tree(Op op, const Get& get) {
  if constexpr (kCount == 1) {
    return get(kFirst);
  } else {
    return op(combine_tree<kCount / 2, kFirst>(op, get),
              combine_tree<kCount / 2, kFirst + kCount / 2>(op, get));
  }
}

// Two levels of trees keep the chain of roundings, and of dependent instructions, short.
template <class Op, class Term, class T>
TP_INLINE Vec<T> combine_in_lanes(const T* run, i64 length) {
  constexpr Op op;
  constexpr Term term;
  constexpr T identity = Op::template kIdentity<T>;
  constexpr int kStep = kLanes<T>;
  Vec<T> total = splat(identity);
  while (length >= 8 * kStep) {
    Vec<T> partial = splat(identity);
    for (int trees = 0; trees < 16 && length >= 8 * kStep; ++trees) {
      partial =
          op(combine_tree<8>(op, [&](int i) { return term(load(run + i * kStep)); }), partial);
      run += 8 * kStep, length -= 8 * kStep;
    }
    total = op(partial, total);
  }
  Vec<T> rest = splat(identity);
  if (length % kStep) rest = term(load_first(run + (length & -kStep), length % kStep, identity));
  for (; length >= kStep; run += kStep, length -= kStep) rest = op(term(load(run)), rest);
  return op(total, rest);
}

// All that a block of rows holds for one output.
template <class Op, class T, class Term = Itself>
TP_INLINE T combine_runs(const Block& block, i64 output) {
  const T* run = run_of<T>(block, output);
  if constexpr (kIsComplex<T>) {
    T total = run[0];
    for (i64 i = 1; i < block.length; ++i) total = Op()(total, run[i]);
    return total;
  } else {
    Vec<T> total = splat(Op::template kIdentity<T>);
    for (i64 layer = 0; layer < block.layers; ++layer, run += block.layer_stride / sizeof(T)) {
      total = Op()(combine_in_lanes<Op, Term>(run, block.length), total);
    }
    return fold_lanes(total, Op());
  }
}

// Calls `add.template operator()<kCount>(first)` for runs [first, first + kCount) until all are
// done. Taking several at once saves trips to the tally.
template <class Add>
TP_INLINE void in_bundles(i64 length, const Add& add) {
  i64 first = 0;
  for (; first + 8 <= length; first += 8) add.template operator()<8>(first);
  for (; first + 2 <= length; first += 2) add.template operator()<2>(first);
  if (first < length) add.template operator()<1>(first);
}

// Results are kept as Wide.
template <class Op, class T, class Wide = T, class Term = Itself>
struct Fold {
  using Input = T;
  using Result = Wide;
  static constexpr bool kNeedsOrder = false, kTakesLayers = !kIsComplex<T>;

  static void start(Tally& tally, i64 outputs) {
    std::fill_n(array_in<Wide>(tally.results), outputs, Op::template kIdentity<Wide>);
  }

  static void add_rows(Tally& tally, const Block& shared) {
    const Block block = shared;
    Wide* results = array_in<Wide>(tally.results);
    for (i64 i = 0; i < block.outputs; ++i) {
      results[i] = Op()(results[i], Wide(combine_runs<Op, T, Term>(block, i)));
    }
  }

  static void add_columns(Tally& tally, const Block& shared) {
    const Block block = shared;
    Wide* results = array_in<Wide>(tally.results);
    in_bundles(block.length, [=]<int kCount>(i64 first) {
      TP_INDEPENDENT_ITERATIONS
      for (i64 i = 0; i < block.outputs; ++i) {
        const auto element = [&](int run) { return Term()(run_of<T>(block, first + run)[i]); };
        results[i] = Op()(results[i], Wide(combine_tree<kCount>(Op(), element)));
      }
    });
  }

  static void merge(Tally& tally, const Tally& later, i64 outputs, i64, i64) {
    Wide* results = array_in<Wide>(tally.results);
    const Wide* others = array_in<Wide>(later.results);
    TP_INDEPENDENT_ITERATIONS
    for (i64 i = 0; i < outputs; ++i) results[i] = Op()(results[i], others[i]);
  }
};

// The results are places, and the extras the values found there.
template <class Op, class T>
struct Locate {
  using Input = T;
  using Result = i64;
  static constexpr bool kNeedsOrder = true, kTakesLayers = false;

  static void start(Tally& tally, i64 outputs) {
    std::fill_n(array_in<i64>(tally.results), outputs, 0);
    std::fill_n(array_in<T>(tally.extras), outputs, Op::template kIdentity<T>);
  }

  // The first place of a value that is known to be there, in a run with no NaN unless it is one.
  static i64 find(const T* run, i64 length, T value) {
    const auto matches = [&](auto x) { return (x == value) | (x != x); };
    i64 place = 0;
    while (place + kLanes<T> < length && !any_lane(matches(load(run + place)))) place += kLanes<T>;
    if (length < kLanes<T>) {
      while (place + 1 < length && !matches(run[place])) ++place;
      return place;
    }
    place = std::min(place, length - kLanes<T>);
    const auto found = matches(load(run + place));
    auto lanes = found;
    for (int lane = 0; lane < kLanes<T>; ++lane) lanes[lane] = lane;
    return place + fold_lanes(found ? lanes : lanes - lanes + (kLanes<T> - 1), Extreme<false>());
  }

  static void add_rows(Tally& tally, const Block& block) {
    for (i64 i = 0; i < block.outputs; ++i) {
      const T* run = run_of<T>(block, i);
      const T value = combine_runs<Op, T>(block, i);
      if (!Op::beats(value, array_in<T>(tally.extras)[i])) continue;
      array_in<T>(tally.extras)[i] = value;
      array_in<i64>(tally.results)[i] = block.seen + find(run, block.length, value);
    }
  }

  template <class Place>
  TP_INLINE static void challenge(Tally& tally, const T* values, i64 outputs, Place place_of) {
    i64* places = array_in<i64>(tally.results);
    T* best = array_in<T>(tally.extras);
    TP_INDEPENDENT_ITERATIONS
    for (i64 i = 0; i < outputs; ++i) {
      const T value = values[i], held = best[i];
      const i64 takes = -i64(Op::beats(value, held));
      places[i] ^= (places[i] ^ place_of(i)) & takes;
      best[i] = Op()(held, value);
    }
  }

  static void add_columns(Tally& tally, const Block& block) {
    for (i64 run = 0; run < block.length; ++run) {
      const i64 place = block.seen + run;
      challenge(tally, run_of<T>(block, run), block.outputs, [=](i64) { return place; });
    }
  }

  static void merge(Tally& tally, const Tally& later, i64 outputs, i64, i64) {
    const i64* places = array_in<i64>(later.results);
    challenge(tally, array_in<T>(later.extras), outputs, [=](i64 i) { return places[i]; });
  }
};

// The results are sums of squared deviations from the means, which are the extras. Each block is
// measured from its own mean, in double, so that nothing cancels.
template <class T>
struct Deviation {
  using Input = T;
  using Result = double;
  static constexpr bool kNeedsOrder = false, kTakesLayers = false;

  // Joins `length` elements to the `seen` before them.
  struct Join {
    double *squares, *means, share, weight;

    Join(Tally& tally, i64 length, i64 seen)
        : squares(array_in<double>(tally.results)),
          means(array_in<double>(tally.extras)),
          share(double(length) / double(seen + length)),
          weight(share * double(seen)) {}

    TP_INLINE void operator()(i64 i, double mean, double square) const {
      const double gap = mean - means[i];
      means[i] += gap * share;
      squares[i] += square + gap * weight * gap;
    }
  };

  static void start(Tally& tally, i64 outputs) {
    std::fill_n(array_in<double>(tally.results), outputs, 0);
    std::fill_n(array_in<double>(tally.extras), outputs, 0);
  }

  // The sum of a function of each element, as a double.
  template <class Term>
  TP_INLINE static double sum_of(const T* run, i64 length, Term term) {
    constexpr int kStep = kLanes<double>;
    const auto term_at = [&](i64 place) {
      Vec<double> wide;
      for (int lane = 0; lane < kStep; ++lane) wide[lane] = run[place + lane];
      return term(wide);
    };
    Vec<double> lanes{};
    i64 done = 0;
    for (; done + 4 * kStep <= length; done += 4 * kStep) {
      lanes += combine_tree<4>(Sum(), [&](int i) { return term_at(done + i * kStep); });
    }
    for (; done + kStep <= length; done += kStep) lanes += term_at(done);
    double total = sum_lanes(lanes);
    for (int i = 0; i < length % kStep; ++i) total += term(double(run[done + i]));
    return total;
  }

  static void add_rows(Tally& tally, const Block& block) {
    const Join join(tally, block.length, block.seen);
    for (i64 i = 0; i < block.outputs; ++i) {
      const T* run = run_of<T>(block, i);
      const double first = run[0];  // counting from it gives equal elements their exact mean
      const double mean =
          first + sum_of(run, block.length, [=](auto x) { return x - first; }) / block.length;
      join(i, mean, sum_of(run, block.length, [=](auto x) { return (x - mean) * (x - mean); }));
    }
  }

  static void add_columns(Tally& tally, const Block& shared) {
    const Block block = shared;
    in_bundles(block.length, [&]<int kCount>(i64 first) {
      const Join join(tally, kCount, block.seen + first);
      TP_INDEPENDENT_ITERATIONS
      for (i64 i = 0; i < block.outputs; ++i) {
        const auto element = [&](int run) -> double { return run_of<T>(block, first + run)[i]; };
        const double mean = combine_tree<kCount>(Sum(), element) / kCount;
        const auto square = [&](int run) { return (element(run) - mean) * (element(run) - mean); };
        join(i, mean, combine_tree<kCount>(Sum(), square));
      }
    });
  }

  static void merge(Tally& tally, const Tally& later, i64 outputs, i64 length, i64 seen) {
    const Join join(tally, length, seen);
    for (i64 i = 0; i < outputs; ++i) {
      join(i, array_in<double>(later.extras)[i], array_in<double>(later.results)[i]);
    }
  }
};

template <class R>
constexpr Reducer kReducer{dtype_of<typename R::Input>,
                           dtype_of<typename R::Result>,
                           R::kNeedsOrder,
                           R::kTakesLayers,
                           R::start,
                           R::add_rows,
                           R::add_columns,
                           R::merge};

// The narrowest type with a reducer that holds every value of the call's dtype, if it is real.
DType reducing_dtype(const Call& call) {
  const DType dtype = call.compute;
  if (is_float8(dtype)) fail_unsupported(dtype);
  if (is_complex(dtype)) return DType::Complex128;
  if (is_floating(dtype)) return arithmetic_dtype(dtype);
  return dtype == DType::UInt64 ? dtype : DType::Int64;
}

template <class Op>
bool accumulate(const Call& call, Finish finish) {
  const DType dtype = reducing_dtype(call);
  const Reducer& reducer = dtype == DType::Float32      ? kReducer<Fold<Op, float, double>>
                           : dtype == DType::Float64    ? kReducer<Fold<Op, double>>
                           : dtype == DType::Complex128 ? kReducer<Fold<Op, Complex128>>
                                                        : kReducer<Fold<Op, i64>>;
  reduce(call, reducer, call.compute, finish);
  return true;
}

template <class Op, class Term>
bool measure(const Call& call, Finish finish) {
  const bool served = with_type_among<float, double>(reducing_dtype(call), [&]<class T>() {
    using Wide = std::conditional_t<std::is_same_v<Op, Sum>, double, T>;
    reduce(call, kReducer<Fold<Op, T, Wide, Term>>, call.compute, finish);
  });
  if (!served) fail_unsupported(call.compute);
  return true;
}

// Bytes that are 0 or 1 have the same extremes as the truth values they stand for.
template <bool kAny>
struct Truth : Fold<Extreme<kAny>, uint8_t> {
  using Input = bool;

  static void start(Tally& tally, i64 outputs) {
    std::fill_n(array_in<uint8_t>(tally.results), outputs, !kAny);
  }
};

template <bool kAny>
bool reduce_truth(const Call& call, Finish finish) {
  reduce(call, kReducer<Truth<kAny>>, DType::Bool, finish);
  return true;
}

template <bool kLargest>
bool reduce_extreme(const Call& call) {
  if (call.compute == DType::Bool) return reduce_truth<kLargest>(call, Finish::NonEmpty);
  const bool is_own = call.compute == DType::UInt8 || call.compute == DType::Int32;
  const bool served = with_type_among<float, double, uint8_t, int32_t, i64, uint64_t>(
      is_own ? call.compute : reducing_dtype(call), [&]<class T>() {
        reduce(call, kReducer<Fold<Extreme<kLargest>, T>>, call.compute, Finish::NonEmpty);
      });
  if (!served) fail_unsupported(call.compute);
  return true;
}

template <bool kLargest>
bool locate_extreme(const Call& call) {
  const bool served =
      call.compute != DType::Bool &&
      with_type_among<float, double, i64>(reducing_dtype(call), [&]<class T>() {
        reduce(call, kReducer<Locate<Extreme<kLargest>, T>>, call.compute, Finish::NonEmpty);
      });
  if (!served) fail_unsupported(call.compute);
  return true;
}

}  // namespace

TP_KERNEL(sum) { return accumulate<Sum>(call, Finish::Plain); }
TP_KERNEL(prod) { return accumulate<Product>(call, Finish::Plain); }

TP_KERNEL(mean) {
  if (!is_inexact(call.compute)) fail_unsupported(call.compute);
  return accumulate<Sum>(call, Finish::Average);
}

TP_KERNEL(_nansum) { return measure<Sum, ZeroIfNan>(call, Finish::Plain); }
TP_KERNEL(_euclidean_norm) { return measure<Sum, Square>(call, Finish::Root); }
TP_KERNEL(_taxicab_norm) { return measure<Sum, Magnitude>(call, Finish::Plain); }
TP_KERNEL(_maximum_norm) { return measure<Peak, Magnitude>(call, Finish::NonEmpty); }

TP_KERNEL(any) { return reduce_truth<true>(call, Finish::Plain); }
TP_KERNEL(all) { return reduce_truth<false>(call, Finish::Plain); }
TP_KERNEL(amax) { return reduce_extreme<true>(call); }
TP_KERNEL(amin) { return reduce_extreme<false>(call); }
TP_KERNEL(argmax) { return locate_extreme<true>(call); }
TP_KERNEL(argmin) { return locate_extreme<false>(call); }

TP_KERNEL(_squared_deviation) {
  const bool served = with_type_among<float, double>(reducing_dtype(call), [&]<class T>() {
    reduce(call, kReducer<Deviation<T>>, call.compute, Finish::Plain);
  });
  if (!served) fail_unsupported(call.compute);
  return true;
}

}  // namespace tp::cpu::TP_ISA
