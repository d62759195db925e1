// Walks over adjacent elements a vector at a time, with one body for whole vectors and the last.
#pragma once

#include <limits>

#include "cpu/simd/vector_math.h"

namespace tp::cpu::TP_ISA {

template <class T>
inline constexpr T kInfinity = std::numeric_limits<T>::infinity();

// Where a body is along the line. Lanes past the end read as `filler`, and are not written.
template <class T, bool kWhole>
struct Place {
  i64 at, count;

  TP_INLINE Vec<T> read(const T* line, T filler = 0) const {
    return kWhole ? load(line + at) : load_first(line + at, count, filler);
  }
  TP_INLINE void write(T* line, Vec<T> vector) const {
    kWhole ? store(line + at, vector) : store_first(line + at, vector, count);
  }
};

template <class T, class Body>
[[gnu::flatten]] TP_INLINE void along_line(i64 length, const Body& body) {
  i64 at = 0;
  for (; at + kLanes<T> <= length; at += kLanes<T>) body(Place<T, true>{at, kLanes<T>});
  if (at < length) body(Place<T, false>{at, length - at});
}

// Combines `term(place)` over the line, lane by lane. `kChains` results are kept, to hide the
// latency of `combine`, and long lines are taken in runs, to keep a sum's rounding error small.
template <class T, int kChains, class Term, class Combine>
[[gnu::flatten]] TP_INLINE Vec<T> reduce_line(i64 length, Vec<T> identity, const Term& term,
                                              const Combine& combine) {
  constexpr i64 kStep = kChains * kLanes<T>, kRun = 512 * kStep;
  Vec<T> total = identity;
  i64 at = 0;
  while (at + kStep <= length) {
    Vec<T> chains[kChains];
    for (Vec<T>& chain : chains) chain = identity;
    for (const i64 end = std::min(length, at + kRun); at + kStep <= end; at += kStep) {
      for (int i = 0; i < kChains; ++i) {
        chains[i] = combine(chains[i], term(Place<T, true>{at + i * kLanes<T>, kLanes<T>}));
      }
    }
    for (const Vec<T>& chain : chains) total = combine(total, chain);
  }
  for (; at < length; at += kLanes<T>) {
    total = combine(total, term(Place<T, false>{at, std::min<i64>(kLanes<T>, length - at)}));
  }
  return total;
}

template <class T, int kChains = 4, class Term>
TP_INLINE T sum_line(i64 length, const Term& term) {
  return sum_lanes(
      reduce_line<T, kChains>(length, Vec<T>{}, term, [](Vec<T> a, Vec<T> b) { return a + b; }));
}

// Unspecified if the line holds a NaN.
template <class T>
TP_INLINE T max_of_line(const T* line, i64 length) {
  return max_lanes(reduce_line<T, 4>(
      length, splat(-kInfinity<T>), [&](auto place) { return place.read(line, -kInfinity<T>); },
      [](Vec<T> a, Vec<T> b) { return fast_max(a, b); }));
}

// e^x for x up to about zero, as the weights of a softmax are. It is quicker than `exp`, and gives
// zero in place of subnormals, which would slow whatever multiplies them.
template <FloatVector V>
TP_INLINE V exp_weight(V x) {
  const auto vanishes = x < Lane<V>(sizeof(Lane<V>) == 4 ? -87 : -708);
  const detail::SplitExp<V> split(x);
  const V scale = vanishes ? V{} : split.scale();
  return vanishes ? V{} : scale * split.fraction + scale;
}

// Calls `body` with the type that arithmetic on the floating `dtype` runs in.
template <class Body>
TP_INLINE void with_arithmetic_type(DType dtype, const Body& body) {
  if (!is_floating(dtype)) fail(ErrorKind::Unsupported, "does not support dtype ", dtype);
  dtype == DType::Float64 ? body.template operator()<double>() : body.template operator()<float>();
}

inline void expect_elements(const char* name, const View& view, i64 count) {
  if (view.numel == count) return;
  fail(ErrorKind::Runtime, "expected ", name, " to have ", count, " elements, but got shape ",
       view.sizes());
}

}  // namespace tp::cpu::TP_ISA
