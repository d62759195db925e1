// Pointwise ops of a few instructions, which the compiler vectorises.
#include <cmath>
#include <numbers>

#include "cpu/copy.h"
#include "cpu/simd/brain_half_pairs.h"
#include "cpu/simd/broadcasts.h"

namespace tp::cpu::TP_ISA {
namespace {

// The library's complex product rescues infinities, which PyTorch's does not, and is not
// vectorised.
template <class T>
T times(T a, T b) {
  if constexpr (kIsComplex<T>) {
    return {a.real() * b.real() - a.imag() * b.imag(), a.real() * b.imag() + a.imag() * b.real()};
  } else {
    return a * b;
  }
}

// NaN wins.
template <class T>
T larger(T a, T b) {
  const T ordered = a > b ? a : b;
  return a != a ? a : ordered;
}

template <class T>
T smaller(T a, T b) {
  const T ordered = a < b ? a : b;
  return a != a ? a : ordered;
}

template <class T>
T magnitude(T x) {
  if constexpr (std::is_unsigned_v<T>) {
    return x;
  } else if constexpr (std::is_integral_v<T>) {
    return x < 0 ? -x : x;
  } else {
    return std::abs(x);
  }
}

// Whether `alpha` is anything but 1.
bool is_scaled(const Call& call) {
  if (!call[2].is_number()) return true;
  const Number& alpha = call[2].number();
  if (alpha.dtype == DType::Int64 && alpha.integer == 1) return false;
  if (is_inexact(alpha.dtype) && !is_inexact(call.compute)) {
    fail(ErrorKind::Runtime, "for ", call.compute,
         " tensors, argument alpha must not be a floating point number; got ", alpha.as<double>());
  }
  if (is_complex(alpha.dtype) && !is_complex(call.compute)) {
    fail(ErrorKind::Runtime, "for ", call.compute,
         " tensors, argument alpha must not be a complex number");
  }
  return alpha.as<Complex128>() != 1.0;
}

// Types that are seldom scaled share the widest loop.
using Scaled = Inexact::And<i64>;

// For ops that leave integers as they are.
bool copy_if_integer(const Call& call) {
  if (category_of(call.compute) != Category::Integer) return false;
  copy_view(call.out(), call[0].operand());
  return true;
}

// For ops on the sign alone, which float16 and bfloat16 need not be widened for.
template <class Function>
bool try_sign_bit(const Call& call, Function) {
  if (call.compute != DType::Float16 && call.compute != DType::BFloat16) return false;
  PointwiseLoop loop = ElementLoops<Function, Types<uint16_t>>::kAll[0];
  loop.dtype = loop.result = call.compute;
  run_pointwise(call, loop, {});
  return true;
}

// For functions whose result is one of their operands.
template <class Function>
bool select_among(const Call& call, Function function) {
  return try_pairs(call, function) || map_elements<Reals::And<bool>>(call, function);
}

}  // namespace

TP_KERNEL(add) {
  if (!is_scaled(call)) {
    const auto sum = [](auto a, auto b) { return a + b; };
    return try_int64_rows(call, sum) || try_pairs_exactly(call, sum) ||
           map_elements<Numbers::And<bool>>(call, sum);
  }
  return map_elements<Scaled::And<bool>>(
      call, [](auto a, auto b, auto alpha) { return a + times(alpha, b); });
}

TP_KERNEL(sub) {
  if (!is_scaled(call)) {
    const auto difference = [](auto a, auto b) { return a - b; };
    return try_int64_rows(call, difference) || try_pairs_exactly(call, difference) ||
           map_elements<Numbers>(call, difference);
  }
  return map_elements<Scaled>(call, [](auto a, auto b, auto alpha) { return a - times(alpha, b); });
}

TP_KERNEL(mul) {
  const auto product = TP_LIFT(times);
  return try_int64_rows(call, product) || try_pairs_exactly(call, product) ||
         map_elements<Numbers::And<bool>>(call, product);
}

TP_KERNEL(true_divide) {
  return map_elements<Inexact>(call, [](auto a, auto b) { return a / b; });
}

TP_KERNEL(addcmul) {
  return map_elements<Scaled>(
      call, [](auto x, auto a, auto b, auto value) { return x + times(times(value, a), b); });
}

TP_KERNEL(addcdiv) {
  return map_elements<Inexact>(
      call, [](auto x, auto a, auto b, auto value) { return x + times(value, a) / b; });
}

// From the nearer end, so that weights 0 and 1 give the ends exactly.
TP_KERNEL(lerp) {
  return map_elements<Inexact>(call, []<class T>(T start, T end, T weight) {
    const bool near_start = std::abs(weight) < 0.5f;
    return (near_start ? start : end) + times(near_start ? weight : weight - T(1), end - start);
  });
}

TP_KERNEL(neg) {
  return try_sign_bit(call, [](uint16_t bits) { return bits ^ 0x8000; }) ||
         map_elements<Numbers>(call, [](auto x) { return -x; });
}

TP_KERNEL(reciprocal) {
  return map_elements<Inexact>(call, []<class T>(T x) { return T(1) / x; });
}

TP_KERNEL(abs) {
  return try_sign_bit(call, [](uint16_t bits) { return bits & 0x7fff; }) ||
         try_elements<Reals>(call, TP_LIFT(magnitude), {.float8 = true}) ||
         map_elements<Complexes>(call, TP_LIFT(std::abs), kLibraryCall);
}

TP_KERNEL(sign) {
  return map_elements<Reals::And<bool>>(call, []<class T>(T x) {
    return x > 0 ? T(1) : x < 0 ? T(-1) : T(0);
  });
}

TP_KERNEL(sgn) {
  const auto direction = [](Complex128 z) { return z == 0.0 ? 0.0 : z / std::abs(z); };
  return try_elements<Complexes>(call, direction, kLibraryCall) || kernel_sign(call);
}

TP_KERNEL(angle) {
  const auto of_real = []<class T>(T x) { return x != x ? x : x < 0 ? std::numbers::pi_v<T> : 0; };
  return try_elements<Floats>(call, of_real) ||
         map_elements<Complexes>(call, TP_LIFT(std::arg), kLibraryCall);
}

TP_KERNEL(copysign) {
  return map_elements<Floats>(call, [](auto a, auto b) { return std::copysign(a, b); });
}

TP_KERNEL(floor) {
  return copy_if_integer(call) || try_pairs(call, TP_LIFT(std::floor)) ||
         map_elements<Floats>(call, TP_LIFT(std::floor));
}
TP_KERNEL(ceil) { return copy_if_integer(call) || map_elements<Floats>(call, TP_LIFT(std::ceil)); }
TP_KERNEL(trunc) {
  return copy_if_integer(call) || map_elements<Floats>(call, TP_LIFT(std::trunc));
}
TP_KERNEL(frac) {
  return map_elements<Floats>(call, [](auto x) { return x - std::trunc(x); });
}
TP_KERNEL(_round) {
  return copy_if_integer(call) || map_elements<Floats>(call, TP_LIFT(std::rint));
}

TP_KERNEL(_round_scaled) {
  if (call[2].flag()) {
    return map_elements<Floats>(call,
                                [](auto x, auto scale) { return std::rint(x * scale) / scale; });
  }
  return map_elements<Floats>(call,
                              [](auto x, auto scale) { return std::rint(x / scale) * scale; });
}

TP_KERNEL(maximum) { return select_among(call, TP_LIFT(larger)); }
TP_KERNEL(minimum) { return select_among(call, TP_LIFT(smaller)); }

TP_KERNEL(_clamp) {
  for (int bound : {1, 2}) {
    if (call[bound].is_number()) check_fits(call[bound].number(), call.compute);
  }
  return select_among(call,
                      [](auto x, auto low, auto high) { return smaller(high, larger(low, x)); });
}

TP_KERNEL(_clamp_backward) {
  const auto pass = []<class T>(T grad, T x, T low, T high) {
    return (x >= low) & (x <= high) ? grad : T(0);
  };
  return map_elements<Floats>(call, pass, {.round_numbers = true});
}

TP_KERNEL(_hardtanh) { return kernel__clamp(call); }

TP_KERNEL(_nan_to_num) {
  return map_elements<Floats>(call, []<class T>(T x, T nan, T high, T low) {
    constexpr T kInfinity = std::numeric_limits<T>::infinity();
    const T bounded = x == kInfinity ? high : x == -kInfinity ? low : x;
    return x != x ? nan : bounded;
  });
}

}  // namespace tp::cpu::TP_ISA
