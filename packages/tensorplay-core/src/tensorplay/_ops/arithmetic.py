"""Pointwise arithmetic."""

from __future__ import annotations

import tensorplay as tp
from tensorplay._C import Tensor
from tensorplay._families import (
    DIVIDES,
    INT_TO_FLOAT,
    NEEDS_NO_TENSOR,
    REAL_RESULT,
    REFUSES_BOOL,
    pointwise,
)
from tensorplay._ops._common import conjugate, zero_gradient
from tensorplay._ops._elementwise import as_tensors
from tensorplay._registry import export, op
from tensorplay._types import DType, Number, Operand


@op()
def result_type(tensor: Operand, other: Operand) -> DType:
    """The dtype that arithmetic on the two would give."""
    return tp._C.result_dtype(tensor, other)


@op(pointwise(NEEDS_NO_TENSOR), method=True, inplace=True, operator="add")
def add(input: Operand, other: Operand, *, alpha: Number = 1) -> Tensor:
    """``input + alpha * other``."""


def _scaled(grad: Tensor, factor: Number) -> Tensor:
    return grad if factor == 1 else grad * conjugate(factor)


add.vjp(input=lambda grad: grad, other=lambda grad, alpha: _scaled(grad, alpha))


@op(
    pointwise(NEEDS_NO_TENSOR | REFUSES_BOOL),
    method=True,
    inplace=True,
    operator="sub",
    aliases=["subtract"],
)
def sub(input: Operand, other: Operand, *, alpha: Number = 1) -> Tensor:
    """``input - alpha * other``."""
    return add(input, other, alpha=-alpha)


sub.vjp(input=lambda grad: grad, other=lambda grad, alpha: grad * -conjugate(alpha))


@op()
def rsub(input: Tensor, other: Operand, alpha: Number = 1) -> Tensor:
    """``other - alpha * input``."""
    return sub(other, input, alpha=alpha)


@op(pointwise(NEEDS_NO_TENSOR), method=True, inplace=True, operator="mul", aliases=["multiply"])
def mul(input: Operand, other: Operand) -> Tensor:
    """``input * other``."""


mul.vjp(
    input=lambda grad, other: grad * conjugate(other),
    other=lambda grad, input: grad * conjugate(input),
)


@op(pointwise(INT_TO_FLOAT | NEEDS_NO_TENSOR), method=True, inplace=True, operator="truediv")
def true_divide(input: Operand, other: Operand) -> Tensor:
    """``input / other``, in floating point even for integers."""


true_divide.vjp(
    input=lambda grad, other: grad / conjugate(other),
    other=lambda grad, input, other: -grad * conjugate(input / other / other),
)
for _form in ("", "r", "i"):
    export("Tensor", f"__{_form}div__", getattr(Tensor, f"__{_form}truediv__"))


@op(pointwise(DIVIDES | NEEDS_NO_TENSOR), method=True, inplace=True, operator="floordiv")
def floor_divide(input: Operand, other: Operand) -> Tensor:
    """``input / other``, rounded down."""


@op(pointwise(DIVIDES | NEEDS_NO_TENSOR))
def _trunc_divide(input: Operand, other: Operand) -> Tensor:
    """``input / other``, rounded toward zero."""


floor_divide.vjp(input=zero_gradient, other=zero_gradient)
_trunc_divide.vjp(input=zero_gradient, other=zero_gradient)
_DIVISIONS = {None: true_divide, "floor": floor_divide, "trunc": _trunc_divide}


def _division(rounding_mode: str | None) -> tp._C.Op[Tensor]:
    if rounding_mode not in _DIVISIONS:
        raise RuntimeError(f"rounding_mode must be None, 'trunc' or 'floor', not {rounding_mode!r}")
    return _DIVISIONS[rounding_mode]


@op(method=True, aliases=["divide"])
def div(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
    """``input / other``, exact or rounded by "trunc" or "floor"."""
    return _division(rounding_mode)(input, other)


@op(namespace=None, method=True, aliases=["divide_"])
def div_(input: Tensor, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
    """``div``, in place."""
    return _division(rounding_mode).inplace(input, other)


@op(pointwise(DIVIDES), method=True, inplace=True, operator="mod")
def remainder(input: Operand, other: Operand) -> Tensor:
    """The remainder that has the sign of ``other``, as Python's ``%``."""


remainder.vjp(
    input=lambda grad: grad, other=lambda grad, input, other: -grad * floor_divide(input, other)
)


@op(pointwise(DIVIDES), method=True, inplace=True)
def fmod(input: Tensor, other: Operand) -> Tensor:
    """The remainder that has the sign of ``input``, as C's ``fmod``."""


fmod.vjp(
    input=lambda grad: grad, other=lambda grad, input, other: -grad * _trunc_divide(input, other)
)


@op(pointwise(), method=True, inplace=True, operator="pow")
def pow(input: Operand, exponent: Operand) -> Tensor:
    """``input ** exponent``."""


def _base_gradient(grad: Tensor, input: Tensor, exponent: Operand) -> Tensor:
    if isinstance(exponent, Tensor):
        slope = exponent * input ** (exponent + -1)
        return tp.where(exponent == 0, 0, grad * conjugate(slope))
    if exponent == 0:
        return zero_gradient(grad)
    return grad * conjugate(exponent * (input if exponent == 2 else input ** (exponent - 1)))


def _exponent_gradient(grad: Tensor, input: Operand, exponent: Tensor, out: Tensor) -> Tensor:
    base = tp.as_tensor(input, dtype=out.dtype, device=out.device)
    flat = (base == 0) & (exponent.real >= 0)
    return grad * conjugate(tp.where(flat, 0, out * base.log()))


pow.vjp(input=_base_gradient, exponent=_exponent_gradient)


def _widest_dtype(input: Operand, exponent: Operand) -> DType:
    return tp.complex128 if result_type(input, exponent).is_complex else tp.float64


@op(method=True)
def float_power(input: Operand, exponent: Operand) -> Tensor:
    """``input ** exponent``, in float64 or complex128."""
    dtype = _widest_dtype(input, exponent)
    if isinstance(input, Tensor) and not isinstance(exponent, Tensor):
        return pow(input.to(dtype), exponent)
    return pow(*as_tensors(dtype, input, exponent))


@op(namespace=None, method=True)
def float_power_(input: Tensor, exponent: Operand) -> Tensor:
    """``float_power``, in place."""
    dtype = _widest_dtype(input, exponent)
    if input.dtype is not dtype:
        raise RuntimeError(f"the result is {dtype}, but the tensor is {input.dtype}")
    return pow.inplace(input, exponent)


@op(method=True, inplace=True)
def square(input: Tensor) -> Tensor:
    """``input ** 2``."""
    return pow(input, 2)


@op(pointwise(REFUSES_BOOL), method=True, inplace=True, operator="neg", aliases=["negative"])
def neg(input: Tensor) -> Tensor:
    """``-input``."""
    return input * -1


neg.vjp(input=lambda grad: -grad)


@op(method=True, operator="pos")
def positive(input: Tensor) -> Tensor:
    """The tensor itself."""
    if input.dtype is tp.bool:
        raise RuntimeError("a bool tensor has no sign")
    return input


@op(pointwise(REAL_RESULT), method=True, inplace=True, operator="abs", aliases=["absolute"])
def abs(input: Tensor) -> Tensor:
    """The magnitude of each element."""


abs.vjp(input=lambda grad, input: grad * input.sgn())


@op(pointwise(), method=True, inplace=True)
def sign(input: Tensor) -> Tensor:
    """-1, 0 or 1, by the sign of each element."""


sign.vjp(input=zero_gradient)


@op(pointwise(), method=True, inplace=True)
def sgn(input: Tensor) -> Tensor:
    """Each element over its magnitude, or 0 where that is 0."""


def _sgn_gradient(grad: Tensor, input: Tensor, out: Tensor) -> Tensor:
    if not input.is_complex():
        return zero_gradient(grad)
    return tp.where(input == 0, 0, (grad - out * out * grad.conj()) / (2 * input.abs()))


sgn.vjp(input=_sgn_gradient)


@op(pointwise(INT_TO_FLOAT), method=True, inplace=True)
def reciprocal(input: Tensor) -> Tensor:
    """``1 / input``."""
    return 1 / input


reciprocal.vjp(input=lambda grad, out: -grad * conjugate(out * out))


@op(pointwise(), method=True, inplace=True)
def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Number = 1) -> Tensor:
    """``input + value * tensor1 * tensor2``."""
    return input + value * tensor1 * tensor2


addcmul.vjp(
    input=lambda grad: grad,
    tensor1=lambda grad, tensor2, value: _scaled(grad * conjugate(tensor2), value),
    tensor2=lambda grad, tensor1, value: _scaled(grad * conjugate(tensor1), value),
)


@op(pointwise(), method=True, inplace=True)
def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Number = 1) -> Tensor:
    """``input + value * tensor1 / tensor2``."""
    return input + value * tensor1 / tensor2


addcdiv.vjp(
    input=lambda grad: grad,
    tensor1=lambda grad, tensor2, value: _scaled(grad / conjugate(tensor2), value),
    tensor2=lambda grad, tensor1, tensor2, value: (
        grad * conjugate(-value * (tensor1 / tensor2 / tensor2))
    ),
)


@op(pointwise(), method=True, inplace=True)
def lerp(input: Tensor, end: Tensor, weight: Operand) -> Tensor:
    """``input + weight * (end - input)``."""
    return input + weight * (end - input)


lerp.vjp(
    input=lambda grad, weight: grad * conjugate(1 - weight),
    end=lambda grad, weight: grad * conjugate(weight),
    weight=lambda grad, input, end: grad * conjugate(end - input),
)


@op(pointwise(), method=True, inplace=True, differentiable=0)
def gcd(input: Tensor, other: Tensor) -> Tensor:
    """The greatest common divisor of each pair of integers."""


@op(method=True, inplace=True)
def lcm(input: Tensor, other: Tensor) -> Tensor:
    """The least common multiple of each pair of integers."""
    divisor = gcd(input, other)
    return abs(_trunc_divide(input, tp.where(divisor == 0, 1, divisor)) * other)
