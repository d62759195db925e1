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

// std::lgamma writes the sign to a global, which threads would race for.
double log_gamma(double x) {
  int sign;
  return lgamma_r(x, &sign);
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
