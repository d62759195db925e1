// Rounded quotients and remainders.
#include "cpu/pointwise.h"
#include "cpu/simd/derived_math.h"
#include "cpu/simd/map_vectors.h"

namespace tp::cpu::TP_ISA {
namespace {

constexpr PointwiseOptions kQuotient{.cost = 8};
constexpr PointwiseOptions kRemainder{.cost = 8, .round_numbers = true};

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

template <std::integral T>
T truncated_remainder(T a, T b) {
  return divide_integers(a, b).remainder;
}

// Rounds to the nearest whole number.
template <FloatVector V>
V nearest(V x) {
  constexpr Lane<V> kAllWhole = 1ll << detail::Format<Lane<V>>::kMantissa;
  return abs(x) < kAllWhole ? copysign(abs(x) + kAllWhole - kAllWhole, x) : x;
}

// Exact while the quotient is short enough to multiply the divisor without rounding; other lanes
// go to the C library, which is several times slower.
template <FloatVector V>
V truncated_remainder(V a, V b) {
  const V size = abs(a), step = abs(b), quotient = size / step, steps = nearest(quotient);
  V left;
  if constexpr (sizeof(Lane<V>) == 4) {
    left = in_double([](auto x, auto y, auto n) { return x - n * y; }, size, step, steps);
  } else {
    const V high = V(Bits<V>(step) & -(1ll << 26));
    left = (size - steps * high) - steps * (step - high);
  }
  // A quotient that was rounded up from below one would have lost the dividend's last bits.
  V result = copysign(size < step ? size : left < 0 ? left + step : left, a);
  const auto ordinary =
      (quotient < 0x1p22f) & (step < std::numeric_limits<Lane<V>>::max() / 0x1p23f);
  if (any_lane(~ordinary)) [[unlikely]] {
    for (int lane = 0; lane < kLanes<Lane<V>>; ++lane) {
      if (!ordinary[lane]) result[lane] = std::fmod(a[lane], b[lane]);
    }
  }
  return result;
}

// Whether rounding the quotient down differs from rounding it towards zero.
template <class T>
auto rounds_apart(T remainder, T divisor) {
  return (remainder != 0) & ((remainder < 0) ^ (divisor < 0));
}

template <class T>
T floored_remainder(T a, T b) {
  const T remainder = truncated_remainder(a, b);
  if constexpr (std::is_integral_v<T>) {
    return remainder + b * rounds_apart(remainder, b);  // a branch would be a coin toss
  } else {
    return rounds_apart(remainder, b) ? remainder + b : remainder;
  }
}

template <std::integral T>
T floored_quotient(T a, T b) {
  const auto [quotient, remainder] = divide_integers(a, b);
  return quotient - rounds_apart(remainder, b);
}

// floor(a / b) is one too many where the division rounds up to a whole number.
template <FloatVector V>
V floored_quotient(V a, V b) {
  const V remainder = truncated_remainder(a, b), truncated = (a - remainder) / b;
  const V floored = rounds_apart(remainder, b) ? truncated - 1 : truncated;
  const V whole = nearest(floored), below = whole - floored == 0.5f ? whole - 1 : whole;
  return b == 0 ? a / b : copysign(below, V(Bits<V>(a) ^ Bits<V>(b)));
}

}  // namespace

#define TP_DIVISION(op, function, options)                           \
  TP_KERNEL(op) {                                                    \
    return try_vectors<Floats>(call, TP_LIFT(function), options) ||  \
           map_elements<Integers>(call, TP_LIFT(function), options); \
  }

TP_DIVISION(fmod, truncated_remainder, kRemainder)
TP_DIVISION(remainder, floored_remainder, kRemainder)
TP_DIVISION(floor_divide, floored_quotient, kQuotient)

TP_KERNEL(_trunc_divide) {
  const auto of_integers = [](auto a, auto b) { return divide_integers(a, b).quotient; };
  // As in PyTorch, the quotient of two narrow tensors is rounded to their dtype first.
  const auto of_narrow = []<class T>(T a, T b) {
    return T(std::trunc(float(T(float(a) / float(b)))));
  };
  const auto of_floats = [](auto a, auto b) { return std::trunc(a / b); };
  const bool by_tensor = call[1].is_tensor() && call[1].view.numel > 1;
  return (by_tensor && try_elements<Types<Half, BrainHalf>>(call, of_narrow, kQuotient)) ||
         try_elements<Floats>(call, of_floats) ||
         map_elements<Integers>(call, of_integers, kQuotient);
}

}  // namespace tp::cpu::TP_ISA
