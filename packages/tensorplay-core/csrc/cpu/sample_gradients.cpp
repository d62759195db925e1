// How a gamma or beta sample moves with its parameter while its quantile stays: minus the slope of
// the distribution function over the density. See M. Figurnov et al., "Implicit reparameterization
// gradients" (2018). The series and fractions are those of DLMF 8.7.1, 8.9.2 and 8.17.22.
#include <cmath>

#include "cpu/generator.h"

namespace tp::cpu {
namespace {

// A value and its derivative by the parameter.
struct Dual {
  double value, slope = 0;
};
Dual operator+(Dual a, Dual b) { return {a.value + b.value, a.slope + b.slope}; }
Dual operator*(Dual a, Dual b) {
  return {a.value * b.value, a.slope * b.value + a.value * b.slope};
}
Dual operator/(Dual a, Dual b) {
  const double ratio = a.value / b.value;
  return {ratio, (a.slope - ratio * b.slope) / b.value};
}
Dual operator+(Dual a, double b) { return {a.value + b, a.slope}; }
Dual operator*(Dual a, double b) { return {a.value * b, a.slope * b}; }

double positive_digamma(double x) {
  double shift = 0;
  for (; x < 16; ++x) shift += 1 / x;
  const double r = 1 / (x * x);
  return std::log(x) - 0.5 / x - shift -
         r * (1.0 / 12 - r * (1.0 / 120 - r * (1.0 / 252 - r * (1.0 / 240 - r / 132))));
}

struct Level {
  Dual numerator, denominator;
};

// 1 / (first + n1 / (d1 + n2 / (d2 + ...))) by Lentz's method; NaN if it does not settle.
template <class Levels>
Dual continued_fraction(Dual first, const Levels& level) {
  Dual total = first, upper = first, lower{0};
  for (int i = 1, settled = 0; i < 1000000 && total.value == total.value; ++i) {
    const auto [numerator, denominator] = level(i);
    upper = denominator + numerator / upper;
    lower = Dual{1} / (denominator + numerator * lower);
    const Dual factor = upper * lower;
    total = total * factor;
    settled = std::abs(factor.value - 1) + std::abs(factor.slope) < 1e-13 ? settled + 1 : 0;
    if (settled == 2) return Dual{1} / total;
  }
  return {NAN, NAN};
}

double gamma_slope(double a, double x) {
  if (!(a > 0 && x > 0) || std::isinf(a + x)) return x == 0 ? 0 : NAN;
  if (a > 1e5) {
    // The expansions below need about sqrt(a) terms, and this is by now within 1e-8.
    const double ratio = x / a;
    return (ratio == 1 ? 1 : ratio * std::log(ratio) / (ratio - 1)) + 1 / (6 * a);
  }
  const Dual shape{a, 1};
  if (x < a + 1) {
    Dual sum{1}, term{1};
    for (double n = 1; term.value > 1e-16 * sum.value; ++n) {
      term = term * x / (shape + n), sum = sum + term;
    }
    return -x / a * (sum.value * (std::log(x) - positive_digamma(a + 1)) + sum.slope);
  }
  const Dual gap = shape * -1 + (x + 1);
  const Dual tail =
      continued_fraction(gap, [&](double n) { return Level{(shape + -n) * n, gap + 2 * n}; });
  return x * (tail.value * (std::log(x) - positive_digamma(a)) + tail.slope);
}

// The regularised incomplete beta function over x^a (1 - x)^b / (a B(a, b)).
Dual beta_fraction(Dual a, Dual b, double x) {
  return continued_fraction(Dual{1}, [&](int i) {
    const double m = i / 2;
    const Dual top = i % 2 ? (a + m) * (a + b + m) * -x : (b + -m) * (m * x);
    return Level{top / ((a + (i - 1)) * (a + i)), Dual{1}};
  });
}

// Of a beta sample with parameters a and b, by a, and divided by 1 - x.
double beta_slope(double x, double a, double b) {
  if (!(a > 0 && b > 0 && x > 0 && x <= 1) || std::isinf(a + b)) return x == 0 ? 0 : NAN;
  const double logs = std::log(x) + positive_digamma(a + b);
  if (x < (a + 1) / (a + b + 2)) {
    const Dual head = beta_fraction({a, 1}, {b}, x);
    return -x / a * (head.value * (logs - positive_digamma(a + 1)) + head.slope);
  }
  const Dual tail = beta_fraction({b}, {a, 1}, 1 - x);
  return x / b * (tail.value * (logs - positive_digamma(a)) + tail.slope);
}

bool map_arguments(const Call& call, double (*slope)(double, double, double)) {
  const View &out = call.out(), &last = call[call.arg_count - 1].tensor();
  require_floating(out.dtype);
  for (int i = 0; i < call.arg_count; ++i) require_fit(same_shape(call[i].tensor(), out));
  const Dense<double> a(call[0].tensor()), b(call[1].tensor()), c(last);
  const Dense<double> result(out, Dense<double>::Use::Write);
  parallel_for(out.numel, 256, [&](i64 i, i64 end) {
    for (; i < end; ++i) result.data()[i] = slope(a.data()[i], b.data()[i], c.data()[i]);
  });
  result.write_back();
  return true;
}

}  // namespace

TP_KERNEL(_standard_gamma_grad) {
  return map_arguments(call, [](double a, double x, double) { return gamma_slope(a, x); });
}

TP_KERNEL(_dirichlet_grad) {
  return map_arguments(
      call, [](double x, double a, double total) { return beta_slope(x, a, total - a); });
}

}  // namespace tp::cpu
