// Pointwise ops that work one element at a time, and so are built once.
#include <math.h>

#include <numbers>
#include <numeric>

#include "cpu/interrupt.h"
#include "cpu/pointwise.h"

#if defined(__APPLE__)
extern "C" double lgamma_r(double, int*);
#endif

namespace tp::cpu {
namespace {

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
    using Bits = std::conditional_t<sizeof(T) == 4, int32_t, i64>;
    const Bits step = (from < to) == (from > 0) ? 1 : -1;
    const T moved = from == 0 ? std::copysign(std::numeric_limits<T>::denorm_min(), to)
                              : std::bit_cast<T>(std::bit_cast<Bits>(from) + step);
    const T ordered = from == to ? to : moved;
    return (from != from) | (to != to) ? from + to : ordered;
  }
}

constexpr double kEvenBernoulli[] = {1. / 6,  -1. / 30,     1. / 42, -1. / 30,
                                     5. / 66, -691. / 2730, 7. / 6};

// std::lgamma writes the sign to a global, which threads would race for.
double log_gamma(double x) {
  int sign;
  return lgamma_r(x, &sign);
}

// Both reflect a negative x, step up to 10, and there use their asymptotic series.
double digamma(double x) {
  constexpr double kPi = std::numbers::pi;
  if (x == 0) return -1 / x;
  if (x < 0) {
    const double fraction = x - std::rint(x);
    return fraction == 0 ? NAN : digamma(1 - x) - kPi / std::tan(kPi * fraction);
  }
  double sum = 0;
  for (; x < 10; ++x) sum -= 1 / x;
  const double z = 1 / (x * x);
  double series = 0;
  for (int k = std::size(kEvenBernoulli); k; --k) {
    series = (series + kEvenBernoulli[k - 1] / (2 * k)) * z;
  }
  return sum + std::log(x) - 0.5 / x - series;
}

double trigamma(double x) {
  if (x < 0) {
    const double ratio = std::numbers::pi / std::sin(std::numbers::pi * (x - std::rint(x)));
    return ratio * ratio - trigamma(1 - x);
  }
  double sum = 0;
  for (; x < 10; ++x) sum += 1 / (x * x);
  const double z = 1 / (x * x);
  double series = 0;
  for (int k = std::size(kEvenBernoulli); k; --k) series = (series + kEvenBernoulli[k - 1]) * z;
  return sum + (1 + 0.5 / x + series) / x;
}

// The member of degree n of a sequence that starts 1, `first`, and goes on by
// `next(degree, current, previous)`.
template <class T, class Next>
T by_recurrence(T n, T first, Next next) {
  if (!(n > -1 && n < T(0x1p63))) return 0;
  if (n < 1) return 1;
  T previous = 1, current = first;
  for (i64 degree = 1; degree < i64(n) && current == current; ++degree) {
    if (degree % 4096 == 0) check_interrupt();
    previous = std::exchange(current, next(T(degree), current, previous));
  }
  return current;
}

// A degree has no limit, so even one element may take too long to go unwatched.
template <class Evaluate>
bool map_polynomial(const Call& call, const Evaluate& evaluate) {
  return current_watch() && map_elements<Floats>(call, evaluate, {.cost = 1024});
}

// The Chebyshev polynomial of the second kind and degree n - 1, for x in [-1, 1].
double chebyshev_u_below(double x, double n) {
  const double angle = std::acos(std::abs(x));
  const double size = angle == 0 ? n : std::sin(n * angle) / std::sin(angle);
  return x < 0 && std::fmod(n, 2) == 0 ? -size : size;
}

}  // namespace

TP_KERNEL(gcd) {
  const auto divisor = []<class T>(T a, T b) {
    return std::gcd(uint64_t(a < 0 ? -a : a), uint64_t(b < 0 ? -b : b));
  };
  return map_elements<Types<i64, uint64_t>>(call, divisor, kLibraryCall);
}

TP_KERNEL(nextafter) {
  return map_elements<Floats::And<Half, BrainHalf>>(call, TP_LIFT(next_after),
                                                    {.cost = 16, .round_numbers = true});
}

TP_KERNEL(lgamma) { return map_elements<Floats>(call, TP_LIFT(log_gamma), kLibraryCall); }

TP_KERNEL(digamma) { return map_elements<Floats>(call, TP_LIFT(digamma), kLibraryCall); }
TP_KERNEL(_trigamma) { return map_elements<Floats>(call, TP_LIFT(trigamma), kLibraryCall); }

TP_KERNEL(_ldexp) {
  const auto scale = []<class T>(T x, T n) {
    return std::ldexp(x, int(std::fmin(std::fmax(n, -4096), 4096)));
  };
  return map_elements<Floats>(call, scale, kLibraryCall);
}

TP_KERNEL(_chebyshev) {
  const auto evaluate = []<class T>(T x, T n, T slope, T intercept) -> T {
    const T first = slope * x + intercept;
    if (n > 32 && n < T(0x1p63) && std::abs(x) <= 1) {
      const double degree = std::trunc(n);
      return first * chebyshev_u_below(x, degree) - chebyshev_u_below(x, degree - 1);
    }
    return by_recurrence(n, first, [x](T, T p, T q) { return 2 * x * p - q; });
  };
  return map_polynomial(call, evaluate);
}

TP_KERNEL(_hermite) {
  const auto evaluate = []<class T>(T x, T n, T scale) {
    return by_recurrence(n, scale * x, [=](T k, T p, T q) { return scale * (x * p - k * q); });
  };
  return map_polynomial(call, evaluate);
}

TP_KERNEL(laguerre_polynomial_l) {
  const auto evaluate = []<class T>(T x, T n) {
    return by_recurrence(n, 1 - x,
                         [x](T k, T p, T q) { return ((2 * k + (1 - x)) * p - k * q) / (k + 1); });
  };
  return map_polynomial(call, evaluate);
}

TP_KERNEL(legendre_polynomial_p) {
  const auto evaluate = []<class T>(T x, T n) {
    return by_recurrence(n, x,
                         [x](T k, T p, T q) { return ((2 * k + 1) * x * p - k * q) / (k + 1); });
  };
  return map_polynomial(call, evaluate);
}

TP_KERNEL(_conjugate) {
  return map_elements<Types<Complex64, Complex128>>(call, TP_LIFT(std::conj));
}

}  // namespace tp::cpu
