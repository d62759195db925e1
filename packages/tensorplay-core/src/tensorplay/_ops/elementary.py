"""Pointwise roots, exponentials and logarithms."""

from __future__ import annotations

import math

import tensorplay as tp
from tensorplay._C import Tensor
from tensorplay._families import INT_TO_FLOAT, pointwise
from tensorplay._ops._common import conjugate, widened
from tensorplay._ops._elementwise import as_inexact
from tensorplay._registry import op

_floating = pointwise(INT_TO_FLOAT)


@op(_floating, method=True, inplace=True)
def sqrt(input: Tensor) -> Tensor:
    """The square root of each element."""


sqrt.vjp(input=lambda grad, out: grad / conjugate(2 * out))


@op(_floating, method=True, inplace=True)
def rsqrt(input: Tensor) -> Tensor:
    """``1 / sqrt(input)``."""
    return 1 / sqrt(input)


rsqrt.vjp(input=lambda grad, out: -0.5 * grad * conjugate(out**3))


@op(_floating, method=True, inplace=True)
def exp(input: Tensor) -> Tensor:
    """``e ** input``."""


exp.vjp(input=lambda grad, out: grad * conjugate(out))


@op(_floating, method=True, inplace=True)
def log(input: Tensor) -> Tensor:
    """The natural logarithm of each element."""


log.vjp(input=lambda grad, input: grad / conjugate(input))


@op(_floating, method=True, inplace=True, aliases=["special.exp2"])
def exp2(input: Tensor) -> Tensor:
    """``2 ** input``."""
    return 2.0**input


exp2.vjp(input=lambda grad, out: grad * conjugate(out * math.log(2)))


@op(_floating, method=True, inplace=True)
def log2(input: Tensor) -> Tensor:
    """The logarithm to base 2."""
    return log(widened(input)) / math.log(2)


log2.vjp(input=lambda grad, input: grad / conjugate(input * math.log(2)))


@op(_floating, method=True, inplace=True)
def log10(input: Tensor) -> Tensor:
    """The logarithm to base 10."""
    return log(widened(input)) / math.log(10)


log10.vjp(input=lambda grad, input: grad / conjugate(input * math.log(10)))


@op(_floating, method=True, inplace=True, aliases=["special.expit", "nn.functional.sigmoid"])
def sigmoid(input: Tensor) -> Tensor:
    """``1 / (1 + exp(-input))``."""
    return 1 / (1 + exp(input * -1.0))


@op(pointwise())
def _sigmoid_backward(grad: Tensor, output: Tensor) -> Tensor:
    return grad * conjugate(output * (1 - output))


sigmoid.vjp(
    input=lambda grad, out: (
        _sigmoid_backward.decompose if out.is_complex() else _sigmoid_backward
    )(grad, out)
)


@op(_floating, method=True, inplace=True, aliases=["special.log1p"])
def log1p(input: Tensor) -> Tensor:
    """``log(1 + input)``, accurate near zero."""


log1p.vjp(input=lambda grad, input: grad / conjugate(input + 1))


@op(_floating, method=True, inplace=True, aliases=["special.expm1"])
def expm1(input: Tensor) -> Tensor:
    """``exp(input) - 1``, accurate near zero."""


expm1.vjp(input=lambda grad, out: grad * conjugate(out + 1))


@op(pointwise(), method=True)
def logaddexp(input: Tensor, other: Tensor) -> Tensor:
    """``log(exp(input) + exp(other))``, computed without overflow."""


logaddexp.vjp(
    input=lambda grad, input, other: grad * conjugate(sigmoid(input - other)),
    other=lambda grad, input, other: grad * conjugate(sigmoid(other - input)),
)


@op(pointwise(), method=True)
def logaddexp2(input: Tensor, other: Tensor) -> Tensor:
    """``log2(2 ** input + 2 ** other)``, computed without overflow."""
    dtype = tp.result_type(input, other)
    if not dtype.is_floating_point:
        raise NotImplementedError(f"expected floating point tensors, but got {dtype}")
    _, (a, b) = as_inexact(input, other)
    gap = tp.where(a == b, 0, (a - b).abs())  # equal infinities have no difference
    return tp.maximum(a, b) + log1p(exp2(-gap)) / math.log(2)


logaddexp2.vjp(
    input=lambda grad, input, other: grad / (1 + exp2(other - input)),
    other=lambda grad, input, other: grad / (1 + exp2(input - other)),
)
