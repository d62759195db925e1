// Elementary functions on whole vectors. The polynomials are minimax fits. Error bounds are
// measured against wider arithmetic, with and without fused multiply-add; infinities, NaN, signed
// zeros and subnormals give what the C library gives.
#pragma once

#include <cmath>
#include <numbers>

#include "cpu/simd/vec.h"

#if defined(__SSE2__) && !defined(__AVX2__)
#include <emmintrin.h>
#endif

namespace tp::cpu::TP_ISA {

template <class V>
using Lane = std::remove_cvref_t<decltype(std::declval<V>()[0])>;
// Signed integers as wide as V's lanes, which is what a comparison gives.
template <class V>
using Bits = decltype(V{} < V{});
template <class V>
concept FloatVector = std::is_same_v<V, Vec<float>> || std::is_same_v<V, Vec<double>>;

#if defined(__AVX512F__)
// The masked forms, as the plain ones trip GCC's warning about uninitialised values.
#define TP_NATIVE(x86, arm, ...)                     \
  if constexpr (sizeof(Lane<V>) == 4)                \
    return _mm512_maskz_##x86##_ps(-1, __VA_ARGS__); \
  else                                               \
    return _mm512_maskz_##x86##_pd(-1, __VA_ARGS__)
#elif defined(__AVX2__)
#define TP_NATIVE(x86, arm, ...)           \
  if constexpr (sizeof(Lane<V>) == 4)      \
    return _mm256_##x86##_ps(__VA_ARGS__); \
  else                                     \
    return _mm256_##x86##_pd(__VA_ARGS__)
#elif defined(__SSE2__)
#define TP_NATIVE(x86, arm, ...)        \
  if constexpr (sizeof(Lane<V>) == 4)   \
    return _mm_##x86##_ps(__VA_ARGS__); \
  else                                  \
    return _mm_##x86##_pd(__VA_ARGS__)
#elif defined(__aarch64__)
#define TP_NATIVE(x86, arm, ...)      \
  if constexpr (sizeof(Lane<V>) == 4) \
    return arm##_f32(__VA_ARGS__);    \
  else                                \
    return arm##_f64(__VA_ARGS__)
#endif

// Whether V is the width that TP_NATIVE takes.
template <class V>
inline constexpr bool kIsNative = FloatVector<V> &&
#if defined(__AVX512F__)
                                  sizeof(V) == 64;
#elif defined(__AVX2__)
                                  sizeof(V) == 32;
#elif defined(TP_NATIVE)
                                  sizeof(V) == 16;
#else
                                  false;
#define TP_NATIVE(...)
#endif

// One instruction. A NaN in `b` is returned; what a NaN in `a` gives depends on the machine.
template <class V>
TP_INLINE V fast_max(V a, V b) {
  if constexpr (kIsNative<V>) {
    TP_NATIVE(max, vmaxq, a, b);
  } else {
    return a > b ? a : b;
  }
}

template <class V>
TP_INLINE V fast_min(V a, V b) {
  if constexpr (kIsNative<V>) {
    TP_NATIVE(min, vminq, a, b);
  } else {
    return a < b ? a : b;
  }
}

// The largest lane, if none is NaN.
template <class V>
TP_INLINE auto max_lanes(V vector) {
  return fold_lanes(vector, [](auto a, auto b) { return a > b ? a : b; });
}

// Correctly rounded.
template <FloatVector V>
TP_INLINE V sqrt(V x) {
  if constexpr (kIsNative<V>) {
    TP_NATIVE(sqrt, vsqrtq, x);
  } else {
    for (int lane = 0; lane < kLanes<Lane<V>>; ++lane) x[lane] = std::sqrt(x[lane]);
    return x;
  }
}
#undef TP_NATIVE

template <FloatVector V>
TP_INLINE V abs(V x) {
  return V(Bits<V>(x) & ~Bits<V>(-V{}));
}

template <FloatVector V>
TP_INLINE V copysign(V magnitude, V sign) {
  return V(Bits<V>(abs(magnitude)) | (Bits<V>(sign) & Bits<V>(-V{})));
}

// Whether a comparison held in any lane.
template <class Mask>
TP_INLINE bool any_lane(Mask mask) {
  return fold_lanes(Vec<i64, sizeof(Mask) / 8>(mask), [](auto a, auto b) { return a | b; });
}

// Coefficients go from the constant term up.
template <class V, class... Rest>
TP_INLINE V polynomial(V x, Lane<V> constant, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(constant);
  } else {
    return polynomial(x, rest...) * x + constant;
  }
}

namespace detail {

template <class T>
struct Format {
  static constexpr bool kSingle = sizeof(T) == 4;
  static constexpr int kMantissa = kSingle ? 23 : 52;
  static constexpr int kBias = kSingle ? 127 : 1023;
  // Adding this rounds to an integer, and leaves that integer in the low bits.
  static constexpr T kRounder = 1.5 * (1ll << kMantissa);
  // ln 2 in two parts, the first short enough that its product with an exponent is exact.
  static constexpr T kLn2High = kSingle ? 0.693145751953125 : 0.6931471805582987;
  static constexpr T kLn2Low = kSingle ? 1.4286068203094173e-06 : 1.6465949582897082e-12;
};

struct Base2 {};

// e^x = 2^n (1 + fraction), where `rounded` is n + kRounder.
template <class V>
struct SplitExp {
  using T = Lane<V>;
  using F = Format<T>;
  V rounded, fraction;

  TP_INLINE explicit SplitExp(V x) : rounded(x * std::numbers::log2e_v<T> + F::kRounder) {
    const V n = rounded - F::kRounder;
    expand(x - n * F::kLn2High - n * F::kLn2Low);
  }

  // The same for 2^x.
  TP_INLINE SplitExp(V x, Base2) : rounded(x + F::kRounder) {
    expand((x - (rounded - F::kRounder)) * std::numbers::ln2_v<T>);
  }

  TP_INLINE void expand(V r) {
    if constexpr (F::kSingle) {
      fraction =
          r * r *
              polynomial(r, 0.49999997f, 0.16666546f, 0.041667435f, 0.008366277f, 0.0013870724f) +
          r;
    } else {
      fraction =
          r * r *
              polynomial(r, 0.5, 0.16666666666666677, 0.04166666666666668, 0.008333333333321764,
                         0.001388888888889696, 0.00019841269885470368, 2.4801587273511605e-05,
                         2.755724498776989e-06, 2.7557333389347655e-07, 2.5108754207144926e-08,
                         2.089294587430369e-09) +
          r;
    }
  }

  // 2^n, which must be a normal number.
  TP_INLINE V scale() const { return V((Bits<V>(rounded) + F::kBias) << F::kMantissa); }
};

// The base is e unless it is given.
template <FloatVector V, class... Base>
TP_INLINE V exponential(V x, Base... base) {
  using T = Lane<V>;
  using F = Format<T>;
  constexpr T kStretch = sizeof...(Base) ? std::numbers::log2e : 1;
  // Results that vanish are made from 0, as an underflowing product is very slow on Intel.
  const auto vanishes = x < kStretch * (F::kSingle ? -104 : -746);
  const SplitExp<V> split(fast_min(splat(kStretch * (F::kSingle ? 89 : 710)), vanishes ? V{} : x),
                          base...);
  const V mantissa = vanishes ? V{} : split.fraction + 1;
#if defined(__AVX512F__)
  if constexpr (F::kSingle) {
    return _mm512_maskz_scalef_ps(-1, mantissa, split.rounded - F::kRounder);
  } else {
    return _mm512_maskz_scalef_pd(-1, mantissa, split.rounded - F::kRounder);
  }
#else
  // 2^n in two factors, so that subnormal results and overflow need no case of their own.
  using Unsigned = Vec<std::conditional_t<F::kSingle, uint32_t, uint64_t>>;
  const Unsigned both = Unsigned(split.rounded + 2 * F::kBias), first = both >> 1;
  return mantissa * V(first << F::kMantissa) * V((both - first) << F::kMantissa);
#endif
}

template <FloatVector V, class... Base>
TP_INLINE V logarithm(V x, Base...) {
  using T = Lane<V>;
  using F = Format<T>;
  using Limits = std::numeric_limits<T>;
  using Unsigned = Vec<std::conditional_t<F::kSingle, uint32_t, uint64_t>>;
  const auto subnormal = x < Limits::min();
  const V normal = subnormal ? x * T(1ll << F::kMantissa) : x;
  // normal = 2^n (1 + f), with 1 + f between sqrt(1/2) and sqrt(2).
  const Unsigned one = Unsigned(splat(T(1)));
  const Unsigned biased =
      (Unsigned(normal) + (one - Unsigned(splat(std::numbers::sqrt2_v<T> / 2)))) >> F::kMantissa;
  const V f = V(Unsigned(normal) + one - (biased << F::kMantissa)) - 1;
  const V n = V(biased + Unsigned(splat(F::kRounder))) - (F::kRounder + F::kBias) -
              (subnormal ? splat(T(F::kMantissa)) : V{});
  // log(1 + f) = 2 atanh(s), whose first term 2s equals f - s f.
  const V s = f / (f + 2), z = s * s;
  V series;
  if constexpr (F::kSingle) {
    series = polynomial(z, 0.66666776f, 0.39977553f, 0.29872137f);
  } else {
    series = polynomial(z, 0.6666666666666735, 0.3999999999940865, 0.28571428743951116,
                        0.22222198393190506, 0.18183574590095167, 0.15313766599017106,
                        0.14798990066928733);
  }
  const V excess = s * (f - z * series);
  const V result = sizeof...(Base) ? n + (f - excess) * std::numbers::log2e_v<T>
                                   : n * F::kLn2High + (f - (excess - n * F::kLn2Low));
  const V outside = x == 0 ? splat(-Limits::infinity()) : splat(Limits::quiet_NaN());
  return x > 0 ? (x == Limits::infinity() ? x : result) : outside;
}

// sin(x) after `quarter_turns` (0 or 1) are added to x.
template <FloatVector V>
TP_INLINE V shifted_sine(V x, int quarter_turns) {
  using T = Lane<V>;
  using Wide = Vec<double, kLanes<T>>;
  constexpr T kRounder = Format<T>::kRounder, kLargestReduced = 1e5;
  // Pi in three parts, the first two short enough that their products with `turns` are exact.
  constexpr double kPi[] = {3.1415926534682512, 1.2154201012607932e-10, 4.044532497591901e-21};
  const T shift = T(0.5) * quarter_turns;
  const V magnitude = abs(x), rounded = magnitude * std::numbers::inv_pi_v<T> + shift + kRounder;
  const Wide turns = __builtin_convertvector(rounded - kRounder - shift, Wide);
  const Wide rough = __builtin_convertvector(magnitude, Wide) - turns * kPi[0];
  V sine;
  if constexpr (Format<T>::kSingle) {
    const V r = __builtin_convertvector(rough - turns * (kPi[1] + kPi[2]), V), z = r * r;
    sine = r * z * polynomial(z, -0.16666658f, 0.00833303f, -0.00019806842f, 2.5994664e-06f) + r;
  } else {
    const V r = rough - turns * kPi[1] - turns * kPi[2], z = r * r;
    sine = r * z *
               polynomial(z, -0.16666666666666666, 0.008333333333333207, -0.00019841269841212514,
                          2.755731921158282e-06, -2.5052106906309592e-08, 1.6058941128681982e-10,
                          -7.643023419116442e-13, 2.721469502087284e-15) +
           r;
  }
  Bits<V> sign = Bits<V>(rounded) << (sizeof(T) * 8 - 1);
  if (!quarter_turns) sign ^= Bits<V>(x) ^ Bits<V>(magnitude);
  V result = V(Bits<V>(sine) ^ sign);
  if (any_lane(magnitude > kLargestReduced)) [[unlikely]] {
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      if (!(magnitude[lane] > kLargestReduced)) continue;
      result[lane] = quarter_turns ? std::cos(x[lane]) : std::sin(x[lane]);
    }
  }
  return result;
}

}  // namespace detail

// Within 1.1 ulp.
template <FloatVector V>
TP_INLINE V exp(V x) {
  return detail::exponential(x);
}

// Within 1.2 ulp.
template <FloatVector V>
TP_INLINE V exp2(V x) {
  return detail::exponential(x, detail::Base2());
}

// Within 1 ulp.
template <FloatVector V>
TP_INLINE V log(V x) {
  return detail::logarithm(x);
}

// Within 2 ulp.
template <FloatVector V>
TP_INLINE V log2(V x) {
  return detail::logarithm(x, detail::Base2());
}

// Within 2.6 ulp.
template <FloatVector V>
TP_INLINE V tanh(V x) {
  const detail::SplitExp<V> split(fast_min(splat(Lane<V>(40)), 2 * abs(x)));
  const V scale = split.scale(), grown = scale * split.fraction + (scale - 1);  // e^2|x| - 1
  return copysign(grown / (grown + 2), x);
}

// Within 2.5 ulp.
template <FloatVector V>
TP_INLINE V sigmoid(V x) {
  const V small = exp(-abs(x));
  return (x < 0 ? small : splat(Lane<V>(1))) / (1 + small);
}

// Within 1.3 ulp.
TP_INLINE Vec<float> erf(Vec<float> x) {
  const Vec<float> a = fast_min(splat(4.0f), abs(x));
  const Vec<float> near =
      a * polynomial(a * a, 0.12837917f, -0.3761263f, 0.11283618f, -0.026855126f, 0.005190734f,
                     -0.00080307614f, 7.920368e-05f) +
      a;
  const detail::SplitExp<Vec<float>> complement(polynomial(a - 1, -1.8496056f, -2.638963f,
                                                           -0.8431687f, -0.041279297f, 0.009484545f,
                                                           -0.0015061472f, 9.697717e-05f));
  const Vec<float> scale = complement.scale();
  return copysign(a < 1 ? near : (1 - scale) - scale * complement.fraction, x);
}

// The standard normal distribution function, at half the cost of erf. The absolute error is within
// 1.2e-7; below -6 the result is 0.
TP_INLINE Vec<float> normal_cdf(Vec<float> x) {
  using V = Vec<float>;
  constexpr float kRounder = detail::Format<float>::kRounder;
  const V a = fast_min(splat(6.0f), abs(x));
  // The tail beyond a is 2^(power - 1).
  const V power = a * polynomial(a, -1.1511093f, -0.4591613f, -0.052666225f, 0.0073404866f,
                                 -0.0003662981f, -8.680116e-05f, 1.8062376e-05f, -1.0592638e-06f);
  const V rounded = power + (kRounder + 126), r = power - (rounded - (kRounder + 126));
  const V tail = polynomial(r, 1.0f, 0.6931472f, 0.24022648f, 0.055503596f, 0.009618499f,
                            0.001339097f, 0.0001532931f) *
                 V(Bits<V>(rounded) << 23);
  return x < 0 ? (x < -6 ? V{} : tail) : 1 - tail;
}

// Both within 2.5 ulp.
template <FloatVector V>
TP_INLINE V sin(V x) {
  return detail::shifted_sine(x, 0);
}
template <FloatVector V>
TP_INLINE V cos(V x) {
  return detail::shifted_sine(x, 1);
}

}  // namespace tp::cpu::TP_ISA
