// Functions of complex numbers that the standard library lacks.
#pragma once

#include <complex>
#include <numbers>

namespace tp::cpu::complex_math {

using Complex = std::complex<double>;
using std::acos, std::acosh, std::asin, std::asinh, std::atan, std::atanh, std::cos, std::cosh;
using std::exp, std::log, std::log10, std::sin, std::sinh, std::sqrt, std::tan, std::tanh;

inline Complex exp2(Complex z) { return exp(z * std::numbers::ln2); }
inline Complex log2(Complex z) { return log(z) / std::numbers::ln2; }
inline Complex rsqrt(Complex z) { return 1.0 / sqrt(z); }
inline Complex sigmoid(Complex z) { return 1.0 / (1.0 + exp(-z)); }

inline Complex expm1(Complex z) {
  if (!(std::norm(z) < 1)) return exp(z) - 1.0;
  return 2.0 * exp(z / 2.0) * sinh(z / 2.0);
}

inline Complex log1p(Complex z) {
  if (!(std::norm(z) < 0.25)) return log(z + 1.0);
  return 2.0 * atanh(z / (z + 2.0));
}

inline Complex logaddexp(Complex a, Complex b) {
  if (a.real() < b.real()) std::swap(a, b);
  if (std::isinf(b.real()) && a.real() == b.real()) return a.real() < 0 ? b : log(exp(a) + exp(b));
  return a + log1p(exp(b - a));
}

}  // namespace tp::cpu::complex_math
