"""The pointwise ops, as expressions of their arguments ``a``, ``b``, ``c`` and ``d``."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import tensorplay as tp
from tensorplay import Tensor
from tensorplay_cuda._kernels._elementwise import Formula, apply
from tensorplay_cuda._kernels._launch import ALL, C_TYPES, CLASSES, INTEGERS, REALS, Variant

_BITWISE = (*INTEGERS, tp.bool)
_ANY = tuple(C_TYPES)
_LIBRARY = (
    *("sqrt", "rsqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sigmoid"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh"),
    *("atanh", "erf", "erfc", "erfinv", "lgamma", "floor", "ceil", "trunc"),
)

FORMULAS = {
    **{name: Formula(f"{name}(a)") for name in _LIBRARY},
    **{name: Formula(f"{name}(a, b)") for name in ("atan2", "hypot", "copysign")},
    # Arithmetic
    "add": Formula("a + c * b", ALL),
    "sub": Formula("a - c * b", REALS),
    "mul": Formula("a * b", ALL),
    "true_divide": Formula("a / b"),
    "floor_divide": Formula("floored_quotient(a, b, fault)", REALS),
    "trunc_divide": Formula("truncated_quotient(a, b, fault)", REALS),
    "remainder": Formula("floored_remainder(a, b, fault)", REALS, rounds=True),
    "fmod": Formula("truncated_remainder(a, b, fault)", REALS, rounds=True),
    "pow": Formula("power(a, b)", REALS, rounds=True),
    "gcd": Formula("common_divisor(a, b)", INTEGERS),
    "neg": Formula("-a", REALS),
    "abs": Formula("magnitude(a)", REALS),
    **dict.fromkeys(("sign", "sgn"), Formula("(a > M(0)) - (a < M(0))", ALL)),
    "reciprocal": Formula("1 / a"),
    "addcmul": Formula("a + d * b * c", REALS),
    "addcdiv": Formula("a + d * b / c"),
    "lerp": Formula("interpolate(a, b, c)"),
    "logaddexp": Formula("log_add_exp(a, b)"),
    "xlogy": Formula("a == 0 && b == b ? 0 : a * log(b)"),
    "xlog1py": Formula("a == 0 && b == b ? 0 : a * log1p(b)"),
    "squared_error": Formula("(a - b) * (a - b)"),
    "squared_error_backward": Formula("2 * (b - c) * a"),
    "huber": Formula("bounded(a - b, -c, c) * (a - b - M(0.5) * bounded(a - b, -c, c))"),
    "huber_backward": Formula("a * bounded(b - c, -d, d)"),
    "round": Formula("rint(a)"),
    "frac": Formula("a - trunc(a)"),
    "nan_to_num": Formula("a != a ? b : a == infinity<M>() ? c : a == -infinity<M>() ? d : a"),
    # Selection
    "where": Formula("a ? b : c", _ANY, selects=True),
    "maximum": Formula("larger(a, b)", ALL),
    "minimum": Formula("smaller(a, b)", ALL),
    **dict.fromkeys(("clamp", "hardtanh"), Formula("bounded(a, b, c)", ALL)),
    "clamp_backward": Formula("b >= c && b <= d ? a : 0", rounds=True),
    # Bits. A negative count, or one past the width, shifts everything out.
    "bitwise_not": Formula("inverted(a)", _BITWISE),
    "bitwise_and": Formula("a & b", _BITWISE),
    "bitwise_or": Formula("a | b", _BITWISE),
    "bitwise_xor": Formula("a ^ b", _BITWISE),
    "bitwise_left_shift": Formula("u64(b) < 8 * sizeof(T) ? u64(a) << b : 0", INTEGERS),
    "bitwise_right_shift": Formula("u64(b) < 8 * sizeof(T) ? a >> b : -(a < M(0))", INTEGERS),
    # Activations. A derivative takes the gradient first.
    "relu": Formula("a < M(0) ? M(0) : a", REALS),
    "relu_backward": Formula("b <= 0 ? 0 : a"),
    **dict.fromkeys(("leaky_relu", "prelu"), Formula("a > 0 ? a : a * b")),
    "leaky_relu_backward": Formula("b > 0 ? a : a * c"),
    "threshold": Formula("a <= b ? c : a", REALS),
    "hardtanh_backward": Formula("b <= c || b >= d ? 0 : a"),
    "hardsigmoid": Formula("bounded<M>(a + 3, 0, 6) / 6"),
    "hardsigmoid_backward": Formula("fabs(b) < 3 ? a / 6 : 0"),
    "hardswish": Formula("a * bounded<M>(a + 3, 0, 6) / 6"),
    "hardswish_backward": Formula("b <= -3 ? 0 : b < 3 ? a * (b / 3 + M(0.5)) : a"),
    "hardshrink": Formula("fabs(a) <= b ? 0 : a", rounds=True),
    "softshrink": Formula("fabs(a) <= b ? 0 : a - copysign(b, a)", rounds=True),
    "tanh_backward": Formula("a * (1 - b * b)"),
    "sigmoid_backward": Formula("a * (1 - b) * b"),
    "logsigmoid": Formula("(a < 0 ? a : 0) - log1p(exp(-fabs(a)))"),
    "gate": Formula("a * sigmoid(b)"),
    "gate_backward": Formula("a * b * sigmoid(c) * (1 - sigmoid(c))"),
    "gelu": Formula("a * normal_cdf(a)"),
    "gelu_backward": Formula("a * gelu_slope(b)"),
    "silu": Formula("a * sigmoid(a)"),
    "silu_backward": Formula("a * sigmoid(b) * (1 + b * (1 - sigmoid(b)))"),
    "mish": Formula("a * tanh(log1p(exp(a)))"),
    "mish_backward": Formula("a * mish_slope(b)"),
    "elu": Formula("a > 0 ? a * c : expm1(a * d) * (b * c)"),
    "elu_backward": Formula("b <= 0 ? a * (c * d) * exp(b * d) : a"),
    "softplus": Formula("a * b > c ? a : log1p(exp(a * b)) / b"),
    "softplus_backward": Formula("b * c > d ? a : a * sigmoid(b * c)"),
}
#: Those with a bool result.
TESTS = {
    "eq": Formula("a == b", _ANY, rounds=True),
    "ne": Formula("a != b", _ANY, rounds=True),
    "lt": Formula("a < b", ALL, rounds=True),
    "le": Formula("a <= b", ALL, rounds=True),
    "gt": Formula("a > b", ALL, rounds=True),
    "ge": Formula("a >= b", ALL, rounds=True),
    "logical_not": Formula("a == M(0)", _ANY),
    "isnan": Formula("a != a", _ANY),
    "isinf": Formula("fabs(double(a)) == infinity<double>()", _ANY),
    "isfinite": Formula("fabs(double(a)) < infinity<double>()", _ANY),
    "signbit": Formula("bit_cast<i64>(double(a)) < 0", ALL),
}
_TANH_FORMS = {
    "gelu": Formula("a * gelu_gate(a)"),
    "gelu_backward": Formula("a * gated_gelu_slope(b)"),
}
# The exponents that need no logarithm.
_POWERS = {
    0: Formula("1", ALL),
    1: Formula("a", ALL),
    2: Formula("a * a", ALL),
    3: Formula("a * a * a", ALL),
    0.5: FORMULAS["sqrt"],
    -0.5: FORMULAS["rsqrt"],
    -1: FORMULAS["reciprocal"],
    -2: Formula("1 / (a * a)"),
}
# As in PyTorch, the quotient of two narrow tensors is rounded to their dtype first.
_NARROW_QUOTIENT = Formula("trunc(widen(cast<T>(a / b)))", (tp.float16, tp.bfloat16))


def _require_fit(number: Any, dtype: tp.dtype) -> None:
    if not isinstance(number, Tensor) and not 0 <= abs(number) < 128:
        tp.full((), number, dtype=dtype, device="cpu")  # raises if it overflows


def _gelu(name: str, out: Tensor, *arguments: Any) -> Any:
    *tensors, approximate = arguments
    if approximate not in ("none", "tanh"):
        raise RuntimeError(f"approximate must be 'none' or 'tanh', but got {approximate!r}")
    return apply((FORMULAS if approximate == "none" else _TANH_FORMS)[name], out, *tensors)


def _pow(out: Tensor, base: Any, exponent: Any) -> Any:
    if isinstance(exponent, int | float):
        if not out.is_floating_point() and not out.is_complex():
            if exponent < 0:
                raise RuntimeError(
                    "Integers to negative integer powers are not allowed; "
                    f"the exponent is {exponent}"
                )
            _require_fit(exponent, out.dtype)
        if exponent in _POWERS:
            return apply(_POWERS[exponent], out, base)
    return apply(FORMULAS["pow"], out, base, exponent)


def _clamp(out: Tensor, input: Tensor, low: Any, high: Any) -> Any:
    _require_fit(low, out.dtype)
    _require_fit(high, out.dtype)
    return apply(FORMULAS["clamp"], out, input, low, high)


def _trunc_divide(out: Tensor, input: Any, other: Any) -> Any:
    if out.dtype in _NARROW_QUOTIENT.dtypes and isinstance(other, Tensor) and any(other.stride()):
        return apply(_NARROW_QUOTIENT, out, input, other)
    return apply(FORMULAS["trunc_divide"], out, input, other)


def _rounded(formula: Formula, out: Tensor, input: Tensor) -> Any:
    return apply(_POWERS[1] if out.dtype in INTEGERS else formula, out, input)


def _masked_fill(out: Tensor, input: Tensor, mask: Tensor, value: Tensor) -> Any:
    filler = value.expand(out.shape) if value.device == out.device else value.item()
    return apply(FORMULAS["where"], out, mask.to(out.device).expand(out.shape), filler, out)


KERNELS: dict[str, Callable[..., Any]] = {
    **{name: partial(apply, formula) for name, formula in (FORMULAS | TESTS).items()},
    **{name: partial(_gelu, name) for name in _TANH_FORMS},
    **{name: partial(_rounded, FORMULAS[name]) for name in ("floor", "ceil", "trunc", "round")},
    **dict.fromkeys(("clamp", "hardtanh"), _clamp),
    "pow": _pow,
    "trunc_divide": _trunc_divide,
    "masked_fill": _masked_fill,
}


def _variants_of(formula: Formula) -> Iterator[Variant]:
    arity = 1 + "abcd".index(max(re.findall(r"\b[a-d]\b", formula.expression), default="a"))
    for dtype in (each for each in CLASSES if each in formula.dtypes):
        operands = [tp.bool if formula.selects else dtype] + [dtype] * (arity - 1)
        yield formula.variant(dtype, tp.bool if formula in TESTS.values() else dtype, operands)


def variants() -> Iterator[Variant]:
    yield from _variants_of(FORMULAS["floor_divide"])


def more_variants() -> Iterator[Variant]:
    for table in (FORMULAS, TESTS, _TANH_FORMS, _POWERS, {0: _NARROW_QUOTIENT}):
        for formula in dict.fromkeys(table.values()):
            yield from _variants_of(formula)
