"""Pointwise roots, exponentials, logarithms and circular functions."""

from __future__ import annotations

import math

from tensorplay._C import Tensor
from tensorplay._families import INT_TO_FLOAT, pointwise
from tensorplay._ops._common import conjugate, zero_gradient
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


@op(_floating, method=True, inplace=True)
def sin(input: Tensor) -> Tensor:
    """The sine of each element."""


sin.vjp(input=lambda grad, input: grad * conjugate(input.cos()))


@op(_floating, method=True, inplace=True)
def cos(input: Tensor) -> Tensor:
    """The cosine of each element."""


cos.vjp(input=lambda grad, input: -grad * conjugate(sin(input)))


@op(_floating, method=True, inplace=True, aliases=["nn.functional.tanh"])
def tanh(input: Tensor) -> Tensor:
    """The hyperbolic tangent of each element."""


@op(pointwise())
def _tanh_backward(grad: Tensor, output: Tensor) -> Tensor:
    return grad * conjugate(1 - output * output)


tanh.vjp(
    input=lambda grad, out: (_tanh_backward.decompose if out.is_complex() else _tanh_backward)(
        grad, out
    )
)
_tanh_backward.vjp(
    grad=lambda grad, output: _tanh_backward(grad, output),
    output=lambda grad, grad_, output: -2 * grad * grad_ * output,
)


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


@op(_floating, method=True, inplace=True, aliases=["special.erf"])
def erf(input: Tensor) -> Tensor:
    """The error function of each element."""


erf.vjp(input=lambda grad, input: 2 / math.sqrt(math.pi) * exp(-input * input) * grad)


@op(_floating, method=True, inplace=True, aliases=["special.erfinv"])
def erfinv(input: Tensor) -> Tensor:
    """The inverse of ``erf``."""


erfinv.vjp(input=lambda grad, out: math.sqrt(math.pi) / 2 * exp(out * out) * grad)


@op(_floating, method=True, inplace=True, aliases=["special.log1p"])
def log1p(input: Tensor) -> Tensor:
    """``log(1 + input)``, accurate near zero."""


log1p.vjp(input=lambda grad, input: grad / conjugate(input + 1))


@op(_floating, method=True, inplace=True, aliases=["special.expm1"])
def expm1(input: Tensor) -> Tensor:
    """``exp(input) - 1``, accurate near zero."""


expm1.vjp(input=lambda grad, out: grad * conjugate(out + 1))


@op(pointwise(), method=True, inplace=True)
def floor(input: Tensor) -> Tensor:
    """Each element rounded down."""


floor.vjp(input=zero_gradient)
