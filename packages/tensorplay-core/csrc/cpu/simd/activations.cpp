// Activations built on exponentials, and their derivatives.
#include "cpu/complex_math.h"
#include "cpu/simd/derived_math.h"
#include "cpu/simd/map_vectors.h"

namespace tp::cpu::TP_ISA {
namespace {

constexpr double kNormalPeak = std::numbers::inv_sqrtpi / std::numbers::sqrt2;

// The "tanh" form of gelu is x sigmoid(x (kLinear + kCubic x^2)).
constexpr double kLinear = 4 * kNormalPeak, kCubic = 0.044715 * kLinear;

bool is_tanh_form(const Value& approximate) {
  const std::string_view name = approximate.text();
  if (name != "none" && name != "tanh") {
    fail(ErrorKind::Runtime, "approximate must be 'none' or 'tanh', but got '", name, "'");
  }
  return name == "tanh";
}

using TP_ISA::normal_cdf;
TP_INLINE Vec<double> normal_cdf(Vec<double> x) {
  for (int lane = 0; lane < kLanes<double>; ++lane) {
    x[lane] = std::erfc(x[lane] * (-std::numbers::sqrt2 / 2)) / 2;
  }
  return x;
}

}  // namespace

TP_KERNEL(gelu) {
  if (!is_tanh_form(call[1])) {
    return map_vectors<Floats>(call, [](auto x) { return x * normal_cdf(x); });
  }
  return map_vectors<Floats>(
      call, []<class V>(V x) { return x / (1 + exp(x * polynomial(x * x, -kLinear, -kCubic))); });
}

TP_KERNEL(_gelu_backward) {
  if (!is_tanh_form(call[2])) {
    return map_vectors<Floats>(call, []<class V>(V grad, V x) {
      return grad * (normal_cdf(x) + x * Lane<V>(kNormalPeak) * exp(Lane<V>(-0.5) * x * x));
    });
  }
  return map_vectors<Floats>(call, []<class V>(V grad, V x) {
    const V gate = 1 / (1 + exp(x * polynomial(x * x, -kLinear, -kCubic)));
    return grad * (gate + x * gate * (1 - gate) * polynomial(x * x, kLinear, 3 * kCubic));
  });
}

TP_KERNEL(silu) {
  const auto of_complex = [](Complex128 z) { return z * complex_math::sigmoid(z); };
  return try_vectors<Floats>(call, [](auto x) { return x / (1 + exp(-x)); }) ||
         map_elements<Complexes>(call, of_complex, kLibraryCall);
}

TP_KERNEL(_silu_backward) {
  return map_vectors<Floats>(call, []<class V>(V grad, V x) {
    const V gate = 1 / (1 + exp(-x));
    return grad * gate * (1 + x * (1 - gate));
  });
}

// tanh(log(1 + e)) is n / (n + 2) for n = e (e + 2), and 1 long before n overflows.
TP_KERNEL(mish) {
  return map_vectors<Floats>(call, []<class V>(V x) {
    const V e = exp(fast_min(splat(Lane<V>(40)), x)), n = e * (e + 2);
    return x * (n / (n + 2));
  });
}

TP_KERNEL(_elu) {
  return map_vectors<Floats>(call, [](auto x, auto alpha, auto scale, auto input_scale) {
    return x > 0 ? x * scale : expm1(x * input_scale) * (alpha * scale);
  });
}

TP_KERNEL(softplus) {
  return map_vectors<Floats>(call, [](auto x, auto beta, auto threshold) {
    return x * beta > threshold ? x : log1p(exp(x * beta)) / beta;
  });
}

}  // namespace tp::cpu::TP_ISA
