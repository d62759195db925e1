// Pointwise ops that work one element at a time, and so are built once.
#include <math.h>

#include <numbers>
#include <numeric>

#include "cpu/copy.h"
#include "cpu/pointwise.h"

#if defined(__APPLE__)
extern "C" double lgamma_r(double, int*);
#endif

namespace tp::cpu {
namespace {

constexpr PointwiseOptions kDivision{.cost = 16};
constexpr PointwiseOptions kRemainder{.cost = 16, .round_numbers = true};
using Divisible = Floats::And<int32_t, i64, uint64_t>;

// std::fmod takes time in proportion to the quotient's bits. A float quotient below 2^28 has an
// exact product with the divisor in double, and is never rounded up to the next integer.
template <class T>
T float_remainder(T a, T b) {
  if constexpr (sizeof(T) == 4) {
    const double quotient = double(a) / b;
    if (std::abs(quotient) < 0x1p28 && std::isfinite(b)) {
      return std::copysign(T(a - double(int32_t(quotient)) * b), a);
    }
  }
  return std::fmod(a, b);
}

template <class T>
struct Division {
  T quotient, remainder;
};

// Rounds the quotient towards zero.
template <std::integral T>
Division<T> divide_integers(T a, T b) {
  if (b == 0) fail(ErrorKind::Runtime, "ZeroDivisionError: integer division by zero");
  if (std::is_signed_v<T> && b == T(-1)) return {T(-a), 0};  // the lowest value would trap
  return {a / b, a % b};
}

// Whether rounding the quotient down differs from rounding it towards zero.
template <class T>
bool rounds_apart(T remainder, T divisor) {
  return (remainder != 0) & ((remainder < 0) != (divisor < 0));
}

template <class T>
T truncated_remainder(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    return divide_integers(a, b).remainder;
  } else {
    return float_remainder(a, b);
  }
}

template <class T>
T floored_remainder(T a, T b) {
  const T remainder = truncated_remainder(a, b);
  const T choices[] = {remainder, remainder + b};  // a branch here would be a coin toss
  return choices[rounds_apart(remainder, b)];
}

template <class T>
T truncated_quotient(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    return divide_integers(a, b).quotient;
  } else {
    return std::trunc(a / b);
  }
}

template <class T>
T floored_quotient(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    const auto [quotient, remainder] = divide_integers(a, b);
    return quotient - rounds_apart(remainder, b);
  } else {
    // floor(a / b) is one too many where the division rounds up to a whole number.
    if (b == 0) return a / b;
    const T remainder = float_remainder(a, b);
    const T nearly_whole = (a - remainder) / b - T(rounds_apart(remainder, b));
    if (nearly_whole == 0) return std::copysign(T(0), a / b);
    const T whole = std::floor(nearly_whole);
    return whole + T(nearly_whole - whole > T(0.5));
  }
}

template <class T>
T next_after(T from, T to) {
  if constexpr (kIsSmallFloat<T>) {
    const float start = float(from), target = float(to);
    if (start != start || target != target) return T(start + target);
    if (start == target) return to;
    if (start == 0) {
      from.bits = (to.bits & 0x8000) | 1;
    } else {
      from.bits += (start < target) == (start > 0) ? 1 : -1;
    }
    return from;
  } else {
    return std::nextafter(from, to);
  }
}

// Halley's method, on erfc in the tails, where erf has lost its digits.
double inverse_erf(double y) {
  const double size = std::abs(y);
  if (!(size < 1)) return size == 1 ? y * HUGE_VAL : NAN;
  constexpr double kSlope = 2 * std::numbers::inv_sqrtpi;
  // erf(x)^2 is close to 1 - exp(-x^2 (4 / pi + a x^2) / (1 + a x^2)), a quadratic in x^2.
  constexpr double a = 0.147;
  const double depth = -std::log1p(-size * size), middle = (kSlope * kSlope - a * depth) / 2;
  double x = size < 1e-4 ? size / kSlope
                         : std::sqrt(depth / (middle + std::sqrt(middle * middle + a * depth)));
  for (int step = 0; step < 4; ++step) {
    const double excess = size < 0.5 ? std::erf(x) - size : (1 - size) - std::erfc(x);
    const double change = excess / (kSlope * std::exp(-x * x) + x * excess);
    x -= change;
    if (std::abs(change) <= 1e-6 * x) break;
  }
  return std::copysign(x, y);
}

// std::lgamma writes the sign to a global, which threads would race for.
double log_gamma(double x) {
  int sign;
  return lgamma_r(x, &sign);
}

}  // namespace

TP_KERNEL(fmod) { return map_elements<Divisible>(call, TP_LIFT(truncated_remainder), kRemainder); }
TP_KERNEL(remainder) {
  return map_elements<Divisible>(call, TP_LIFT(floored_remainder), kRemainder);
}
TP_KERNEL(floor_divide) {
  return map_elements<Divisible>(call, TP_LIFT(floored_quotient), kDivision);
}

TP_KERNEL(_trunc_divide) {
  return map_elements<Divisible>(call, TP_LIFT(truncated_quotient), kDivision);
}

TP_KERNEL(gcd) {
  const auto divisor = []<class T>(T a, T b) {
    return std::gcd(uint64_t(a < 0 ? -a : a), uint64_t(b < 0 ? -b : b));
  };
  return map_elements<Types<i64, uint64_t>>(call, divisor, kLibraryCall);
}

TP_KERNEL(nextafter) {
  return map_elements<Floats::And<Half, BrainHalf>>(call, TP_LIFT(next_after), kRemainder);
}

TP_KERNEL(hypot) {
  return map_elements<Floats>(call, [](auto a, auto b) { return std::hypot(a, b); }, kLibraryCall);
}

TP_KERNEL(erfc) { return map_elements<Floats>(call, TP_LIFT(std::erfc), kLibraryCall); }
TP_KERNEL(erfinv) { return map_elements<Floats>(call, TP_LIFT(inverse_erf), kLibraryCall); }
TP_KERNEL(lgamma) { return map_elements<Floats>(call, TP_LIFT(log_gamma), kLibraryCall); }

TP_KERNEL(angle) {
  const auto of_real = []<class T>(T x) { return x != x ? x : x < 0 ? std::numbers::pi_v<T> : 0; };
  return try_elements<Floats>(call, of_real) ||
         map_elements<Complexes>(call, TP_LIFT(std::arg), kLibraryCall);
}

TP_KERNEL(conj_physical) {
  if (!try_elements<Types<Complex64, Complex128>>(call, TP_LIFT(std::conj))) {
    copy_view(call.out(), call[0].operand());
  }
  return true;
}

}  // namespace tp::cpu
