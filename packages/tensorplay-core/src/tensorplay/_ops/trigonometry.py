"""Circular and hyperbolic functions, and their inverses."""

from __future__ import annotations

import math

import tensorplay as tp
from tensorplay._C import Tensor
from tensorplay._families import INT_TO_FLOAT, pointwise
from tensorplay._ops._common import conjugate, widened
from tensorplay._ops._elementwise import as_inexact, require_real
from tensorplay._registry import op

_floating = pointwise(INT_TO_FLOAT)


@op(_floating, method=True, inplace=True)
def sin(input: Tensor) -> Tensor:
    """The sine of each element."""


sin.vjp(input=lambda grad, input: grad * conjugate(input.cos()))


@op(_floating, method=True, inplace=True)
def cos(input: Tensor) -> Tensor:
    """The cosine of each element."""


cos.vjp(input=lambda grad, input: -grad * conjugate(sin(input)))


@op(_floating, method=True, inplace=True)
def tan(input: Tensor) -> Tensor:
    """The tangent of each element."""
    return sin(widened(input)) / cos(widened(input))


tan.vjp(input=lambda grad, out: grad * conjugate(1 + out * out))


@op(_floating, method=True, inplace=True, aliases=["arcsin"])
def asin(input: Tensor) -> Tensor:
    """The inverse of ``sin``."""


asin.vjp(input=lambda grad, input: grad * conjugate((1 - input * input).rsqrt()))


@op(_floating, method=True, inplace=True, aliases=["arccos"])
def acos(input: Tensor) -> Tensor:
    """The inverse of ``cos``."""


acos.vjp(input=lambda grad, input: -grad * conjugate((1 - input * input).rsqrt()))


@op(_floating, method=True, inplace=True, aliases=["arctan"])
def atan(input: Tensor) -> Tensor:
    """The inverse of ``tan``."""


atan.vjp(input=lambda grad, input: grad / conjugate(1 + input * input))


@op(_floating, method=True, inplace=True, aliases=["arctan2"])
def atan2(input: Tensor, other: Tensor) -> Tensor:
    """The angle of the point whose y is ``input`` and whose x is ``other``."""


def _over_squared_radius(value: Tensor, y: Tensor, x: Tensor) -> Tensor:
    squared = y * y + x * x
    return value / tp.where(squared == 0, math.inf, squared)


atan2.vjp(
    input=lambda grad, input, other: _over_squared_radius(grad * other, input, other),
    other=lambda grad, input, other: _over_squared_radius(-grad * input, input, other),
)


@op(pointwise(), method=True, inplace=True)
def hypot(input: Tensor, other: Tensor) -> Tensor:
    """``sqrt(input ** 2 + other ** 2)``, computed without overflow."""


hypot.vjp(
    input=lambda grad, input, out: grad * (input / out),
    other=lambda grad, other, out: grad * (other / out),
)


@op(_floating, method=True, inplace=True)
def sinh(input: Tensor) -> Tensor:
    """The hyperbolic sine of each element."""


sinh.vjp(input=lambda grad, input: grad * conjugate(input.cosh()))


@op(_floating, method=True, inplace=True)
def cosh(input: Tensor) -> Tensor:
    """The hyperbolic cosine of each element."""


cosh.vjp(input=lambda grad, input: grad * conjugate(sinh(input)))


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


@op(_floating, method=True, inplace=True, aliases=["arcsinh"])
def asinh(input: Tensor) -> Tensor:
    """The inverse of ``sinh``."""


asinh.vjp(input=lambda grad, input: grad * conjugate((input * input + 1).rsqrt()))


@op(_floating, method=True, inplace=True, aliases=["arccosh"])
def acosh(input: Tensor) -> Tensor:
    """The inverse of ``cosh``."""


def _acosh_gradient(grad: Tensor, input: Tensor) -> Tensor:
    if input.is_complex():  # the root of the product would take the wrong branch on the left
        return grad * conjugate((input + 1).rsqrt() * (input - 1).rsqrt())
    return grad * (input * input - 1).rsqrt()


acosh.vjp(input=_acosh_gradient)


@op(_floating, method=True, inplace=True, aliases=["arctanh"])
def atanh(input: Tensor) -> Tensor:
    """The inverse of ``tanh``."""


atanh.vjp(input=lambda grad, input: grad / conjugate(1 - input * input))


def sine_over_angle(angle: Tensor) -> Tensor:
    """``sin(angle) / angle``. At 0 a series stands in, so that derivatives are right there too."""
    at_zero = angle == 0
    safe, tiny = tp.where(at_zero, 1, angle), tp.where(at_zero, angle, 0)
    return tp.where(at_zero, 1 - tiny * tiny / 6, sin(safe) / safe)


@op(method=True, inplace=True, aliases=["special.sinc"])
def sinc(input: Tensor) -> Tensor:
    """``sin(pi * input) / (pi * input)``, and 1 at 0."""
    dtype, (x,) = as_inexact(input)
    return sine_over_angle(x * math.pi).to(dtype)


@op(method=True, inplace=True)
def deg2rad(input: Tensor) -> Tensor:
    """Degrees as radians."""
    require_real(input, error=RuntimeError)
    return input * (math.pi / 180)


@op(method=True, inplace=True)
def rad2deg(input: Tensor) -> Tensor:
    """Radians as degrees."""
    require_real(input, error=RuntimeError)
    return input * (180 / math.pi)
