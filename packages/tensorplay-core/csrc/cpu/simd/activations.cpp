// Activations and their derivatives.
#include "cpu/complex_math.h"
#include "cpu/simd/brain_half_pairs.h"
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
TP_INLINE Vec<double> normal_cdf(Vec<double> x) { return erfc(x * (-std::numbers::sqrt2 / 2)) / 2; }

}  // namespace

TP_KERNEL(relu) {
  const auto rectify = []<class T>(T x) { return x < 0 ? T(0) : x; };
  return try_pairs(call, rectify) || map_elements<Reals>(call, rectify);
}

TP_KERNEL(_threshold) {
  return map_elements<Floats::And<i64>>(
      call, [](auto x, auto threshold, auto value) { return x <= threshold ? value : x; });
}

TP_KERNEL(_relu_backward) {
  return map_elements<Floats>(call, []<class T>(T grad, T out) { return out <= 0 ? T(0) : grad; });
}

TP_KERNEL(leaky_relu) {
  return map_vectors<Floats>(call, [](auto x, auto slope) { return x > 0 ? x : x * slope; }, {});
}

TP_KERNEL(_prelu) { return kernel_leaky_relu(call); }

TP_KERNEL(_leaky_relu_backward) {
  return map_vectors<Floats>(
      call, [](auto grad, auto x, auto slope) { return x > 0 ? grad : grad * slope; }, {});
}

TP_KERNEL(_hardtanh_backward) {
  return map_elements<Floats>(call, []<class T>(T grad, T x, T low, T high) {
    return (x <= low) | (x >= high) ? T(0) : grad;
  });
}

TP_KERNEL(_hardsigmoid) {
  return map_elements<Floats>(call, []<class T>(T x) { return std::clamp<T>(x + 3, 0, 6) / 6; });
}

TP_KERNEL(_hardsigmoid_backward) {
  return map_vectors<Floats>(call, []<class V>(V grad, V x) { return abs(x) < 3 ? grad / 6 : V{}; },
                             {});
}

TP_KERNEL(_hardswish) {
  return map_elements<Floats>(call,
                              []<class T>(T x) { return x * std::clamp<T>(x + 3, 0, 6) / 6; });
}

TP_KERNEL(_hardswish_backward) {
  return map_vectors<Floats>(call,
                             []<class V>(V grad, V x) {
                               return x <= -3 ? V{} : x < 3 ? grad * (x / 3 + Lane<V>(0.5)) : grad;
                             },
                             {});
}

TP_KERNEL(hardshrink) {
  return map_vectors<Floats>(call, []<class V>(V x, V limit) { return abs(x) <= limit ? V{} : x; },
                             {.round_numbers = true});
}

TP_KERNEL(_softshrink) {
  return map_vectors<Floats>(
      call, []<class V>(V x, V limit) { return abs(x) <= limit ? V{} : x - copysign(limit, x); },
      {.round_numbers = true});
}

TP_KERNEL(_squared_error) {
  return map_elements<Floats>(call,
                              [](auto x, auto target) { return (x - target) * (x - target); });
}

TP_KERNEL(_squared_error_backward) {
  return map_elements<Floats>(
      call, [](auto grad, auto x, auto target) { return 2 * (x - target) * grad; });
}

TP_KERNEL(_huber) {
  return map_elements<Floats>(call, []<class T>(T x, T target, T delta) {
    const T error = std::abs(x - target), slope = std::min(error, delta);
    return slope * (error - slope / 2);
  });
}

TP_KERNEL(_huber_backward) {
  return map_elements<Floats>(call, []<class T>(T grad, T x, T target, T delta) {
    const T error = x - target, held = delta < error ? delta : error;
    return grad * (held < -delta ? -delta : held);
  });
}

TP_KERNEL(_tanh_backward) {
  return map_elements<Floats>(call, [](auto grad, auto out) { return grad * (1 - out * out); });
}

TP_KERNEL(_sigmoid_backward) {
  return map_elements<Floats>(call, [](auto grad, auto out) { return grad * (1 - out) * out; });
}

TP_KERNEL(_gate) {
  return map_vectors<Floats>(call, [](auto x, auto gate) { return x / (1 + exp(-gate)); });
}

TP_KERNEL(_gate_backward) {
  return map_vectors<Floats>(call, []<class V>(V grad, V x, V gate) {
    const V open = 1 / (1 + exp(-gate));
    return grad * x * open * (1 - open);
  });
}

TP_KERNEL(logsigmoid) {
  return map_vectors<Floats>(call,
                             []<class V>(V x) { return (x < 0 ? x : V{}) - log1p(exp(-abs(x))); });
}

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

// tanh's derivative is 4 (n + 1) / (n + 2)^2 there, and n + 1 is (e + 1)^2.
TP_KERNEL(_mish_backward) {
  return map_vectors<Floats>(call, []<class V>(V grad, V x) {
    const V bounded = fast_min(splat(Lane<V>(40)), x), e = exp(bounded), n = e * (e + 2);
    const V inverse = 1 / (n + 2);
    return grad * ((n + 4 * bounded * (e * (e + 1) * inverse)) * inverse);
  });
}

TP_KERNEL(_elu) {
  return map_vectors<Floats>(call, [](auto x, auto alpha, auto scale, auto input_scale) {
    return x > 0 ? x * scale : expm1(x * input_scale) * (alpha * scale);
  });
}

TP_KERNEL(_elu_backward) {
  return map_vectors<Floats>(call, [](auto grad, auto x, auto alpha, auto input_scale) {
    return x <= 0 ? grad * (alpha * input_scale) * exp(x * input_scale) : grad;
  });
}

TP_KERNEL(softplus) {
  return map_vectors<Floats>(call, [](auto x, auto beta, auto threshold) {
    return x * beta > threshold ? x : log1p(exp(x * beta)) / beta;
  });
}

TP_KERNEL(_softplus_backward) {
  return map_vectors<Floats>(call, [](auto grad, auto x, auto beta, auto threshold) {
    return x * beta > threshold ? grad : grad / (1 + exp(-x * beta));
  });
}

}  // namespace tp::cpu::TP_ISA
