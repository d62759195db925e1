// Samplers whose elements take varying numbers of words, so that each waits for the one before.
#include <cmath>
#include <numbers>

#include "cpu/generator.h"

namespace tp::cpu {
namespace {

using namespace baseline;

double standard_normal(Generator& generator) {
  GeneratorState& state = generator.state;
  if (state.has_spare_normal) {
    const double spare = state.spare_normal;
    state.has_spare_normal = 0, state.spare_normal = 0;
    return spare;
  }
  const double angle = 2 * std::numbers::pi * generator.uniform();
  const double radius = std::sqrt(-2 * std::log(1 - generator.uniform()));
  state.has_spare_normal = 1, state.spare_normal = radius * std::sin(angle);
  return radius * std::cos(angle);
}

// log(k!) less Stirling's approximation of it, (k + 1/2) log(k + 1) - (k + 1) + log(2 pi) / 2.
double stirling_error(double k) {
  const double n = k + 1;
  if (k >= 10) return (1.0 / 12 - (1.0 / 360 - 1.0 / 1260 / (n * n)) / (n * n)) / n;
  double factorial = 1;
  for (int i = 2; i <= k; ++i) factorial *= i;
  return std::log(factorial / std::sqrt(2 * std::numbers::pi)) - (k + 0.5) * std::log(n) + n;
}

// Knuth's product of uniforms for small rates, else algorithm PTRS from W. Hörmann, "The
// transformed rejection method for generating Poisson random variables" (1993).
double poisson(Generator& generator, double rate, double) {
  if (rate == 0 || std::isinf(rate)) return rate;
  if (rate < 10) {
    const double floor = std::exp(-rate);
    double events = 0;
    for (double product = 1; (product *= generator.uniform()) > floor;) ++events;
    return events;
  }
  const double b = 0.931 + 2.53 * std::sqrt(rate), a = 0.02483 * b - 0.059;
  const double hat_area = 1.1239 + 1.1328 / (b - 3.4), squeeze = 0.9277 - 3.6224 / (b - 2);
  for (;;) {
    const double u = generator.uniform() - 0.5, v = generator.uniform(), edge = 0.5 - std::abs(u);
    const double k = std::floor((2 * a / edge + b) * u + rate + 0.43);
    if (edge >= 0.07 && v <= squeeze) return k;
    if (k < 0 || (edge < 0.013 && v > edge)) continue;
    // Arranged so that a huge rate does not cancel every digit.
    const double excess = rate - (k + 1);
    const double log_mass = k * std::log1p(excess / (k + 1)) - excess - stirling_error(k) -
                            0.5 * (std::log(2 * std::numbers::pi) + std::log(k + 1));
    if (std::log(v * hat_area / (a / (edge * edge) + b)) <= log_mass) return k;
  }
}

// G. Marsaglia and W. Tsang, "A simple method for generating gamma variables" (2000). The result
// is at least `least`, so that its logarithm is finite.
double standard_gamma(Generator& generator, double shape, double least) {
  if (shape == 0 || std::isinf(shape)) return std::max(shape, least);
  const double boost = shape < 1 ? std::pow(1 - generator.uniform(), 1 / shape) : 1;
  const double d = shape + (shape < 1) - 1.0 / 3, c = 1 / std::sqrt(9 * d);
  for (;;) {
    const double x = standard_normal(generator), root = 1 + c * x;
    if (root <= 0) continue;
    const double v = root * root * root, u = 1 - generator.uniform(), square = x * x;
    if (u < 1 - 0.0331 * square * square || std::log(u) < square / 2 + d * (1 - v + std::log(v))) {
      return std::max(boost * d * v, least);
    }
  }
}

// Geometric waiting times for small means, else algorithm BTRS from W. Hörmann, "The generation of
// binomial random variates" (1993).
double binomial(Generator& generator, double n, double p) {
  if (p != p) return p;
  if (n <= 0 || p <= 0) return 0;
  if (p >= 1 || std::isinf(n)) return n;
  if (p > 0.5) return n - binomial(generator, n, 1 - p);
  if (n * p < 10) {
    const double log_miss = std::log1p(-p);
    for (double successes = 0, trials = 0;; ++successes) {
      trials += std::ceil(std::log(generator.uniform()) / log_miss);
      if (trials > n) return successes;
    }
  }
  const double spread = std::sqrt(n * p * (1 - p)), b = 1.15 + 2.53 * spread;
  const double a = 0.0248 * b + 0.01 * p - 0.0873, squeeze = 0.92 - 4.2 / b;
  const double hat_area = (2.83 + 5.1 / b) * spread, mode = std::floor((n + 1) * p);
  for (;;) {
    const double u = generator.uniform() - 0.5, v = generator.uniform(), edge = 0.5 - std::abs(u);
    const double k = std::floor((2 * a / edge + b) * u + n * p + 0.5);
    if (k < 0 || k > n) continue;
    if (edge >= 0.07 && v <= squeeze) return k;
    // The logarithm of the mass at k over the mass at the mode.
    const double shift = k - mode;
    const double log_ratio = shift * std::log(p / (1 - p) * (n - k + 1) / (k + 1)) -
                             (mode + 0.5) * std::log1p(shift / (mode + 1)) +
                             (n - mode + 0.5) * std::log1p(shift / (n - k + 1)) +
                             stirling_error(mode) + stirling_error(n - mode) - stirling_error(k) -
                             stirling_error(n - k);
    if (std::log(v * hat_area / (a / (edge * edge) + b)) <= log_ratio) return k;
  }
}

// The second parameter is a tensor or a number. `checked` names a first one that must be >= 0.
bool sample_each(const View& out, const View& first, const View& second, const Value& state,
                 double (*sample)(Generator&, double, double), const char* checked) {
  require_floating(out.dtype);
  require_fit(first.numel == out.numel && (second.numel == out.numel || second.numel == 1));
  const Dense<double> a(first), b(second), result(out, Dense<double>::Use::Write);
  for (i64 i = 0; checked && i < out.numel; ++i) {
    const double value = a.data()[i];
    if (!(value >= 0)) fail(ErrorKind::Runtime, "expects ", checked, " >= 0, but found ", value);
  }
  Generator generator(state);
  for (i64 i = 0; i < out.numel; ++i) {
    const double parameter = a.data()[i];
    result.data()[i] = parameter != parameter
                           ? parameter
                           : sample(generator, parameter, b.data()[second.numel > 1 ? i : 0]);
  }
  result.write_back();
  return true;
}

View view_of(double& number) {
  return {reinterpret_cast<char*>(&number), nullptr, nullptr, 1, 0, DType::Float64, true};
}

}  // namespace

TP_KERNEL(_poisson) {
  double unused = 0;
  return sample_each(call.out(), call[0].tensor(), view_of(unused), call[1], poisson, "rate");
}

TP_KERNEL(_standard_gamma) {
  const DType dtype = call.out().dtype;
  double least = dtype == DType::Float64 ? 0x1p-1022 : dtype == DType::Float16 ? 0x1p-14 : 0x1p-126;
  return sample_each(call.out(), call[0].tensor(), view_of(least), call[1], standard_gamma,
                     "concentration");
}

TP_KERNEL(_rrelu_slopes) {
  const View& out = call.out();
  require_floating(out.dtype);
  require_fit(call[0].tensor().numel == out.numel);
  const Dense<double> input(call[0].tensor()), result(out, Dense<double>::Use::Write);
  const double lower = call[1].real(), span = call[2].real() - lower;
  // Listed first and without branches, as the signs cannot be predicted.
  const Buffer<i64> leaking(out.numel);
  i64 count = 0;
  for (i64 i = 0; i < out.numel; ++i) {
    result.data()[i] = 1, leaking[count] = i;
    count += input.data()[i] <= 0;
  }
  Generator(call[3]).generate(count, 2, Generator::Work::Light, [&](auto* words, i64 first, i64 n) {
    for (i64 i = 0; i < n; ++i) {
      result.data()[leaking[first + i]] = unit<double>(words, i) * span + lower;
    }
  });
  result.write_back();
  return true;
}

TP_KERNEL(_binomial) {
  return sample_each(call.out(), call[0].tensor(), call[1].tensor(), call[2], binomial, nullptr);
}

}  // namespace tp::cpu
