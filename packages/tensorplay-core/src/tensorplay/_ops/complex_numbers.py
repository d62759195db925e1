"""Making complex numbers, and conjugating them."""

from __future__ import annotations

import tensorplay as tp
from tensorplay import _C
from tensorplay._C import Tensor
from tensorplay._families import INT_TO_FLOAT, REAL_RESULT, pointwise, shaped
from tensorplay._ops._common import conjugate, require_same_dtype, zero_gradient
from tensorplay._registry import host_kernel, op
from tensorplay._types import DType, Ints


def _check_parts(first: Tensor, second: Tensor) -> None:
    require_same_dtype(first, second)
    if first.dtype not in (tp.float32, tp.float64):
        raise RuntimeError(f"expected float32 or float64 tensors, but got {first.dtype}")


def _complex_output(real: Tensor, imag: Tensor) -> tuple[Ints, DType]:
    _check_parts(real, imag)
    return _C.broadcast(real.shape, imag.shape), real.dtype.to_complex()


@op(shaped(_complex_output), strict_out=True)
def complex(real: Tensor, imag: Tensor) -> Tensor:
    """The complex numbers with these real and imaginary parts."""
    shape, _ = _complex_output(real, imag)
    return tp.view_as_complex(tp.stack([real.expand(shape), imag.expand(shape)], -1))


complex.vjp(real=lambda grad: grad.real, imag=lambda grad: grad.imag)


@host_kernel(complex)
def _complex_kernel(out: Tensor, real: Tensor, imag: Tensor) -> None:
    out.data.real.copy_(real)
    out.data.imag.copy_(imag)


@op(autocast="float32")
def polar(abs: Tensor, angle: Tensor) -> Tensor:
    """The complex numbers with these magnitudes and angles."""
    _check_parts(abs, angle)
    return complex(abs * angle.cos(), abs * angle.sin())


@op(pointwise(INT_TO_FLOAT | REAL_RESULT), method=True)
def angle(input: Tensor) -> Tensor:
    """The angle of each element in radians: for a real one, pi if it is negative and else 0."""


def _angle_gradient(grad: Tensor, input: Tensor) -> Tensor:
    if not input.is_complex():
        return zero_gradient(grad)
    return tp.where(input == 0, 0, grad * 1j / conjugate(input))


angle.vjp(input=_angle_gradient)


@op(method=True)
def isreal(input: Tensor) -> Tensor:
    """Which elements have no imaginary part."""
    return input.imag == 0 if input.is_complex() else tp.ones_like(input, dtype=tp.bool)


@op(pointwise())
def _conjugate(input: Tensor) -> Tensor:
    return complex(input.real, -input.imag)


_conjugate.vjp(input=lambda grad: conjugate(grad))


@op(method=True, inplace=True)
def conj_physical(input: Tensor) -> Tensor:
    """The complex conjugate, as a new tensor; a real tensor is returned as it is."""
    return _conjugate(input) if input.is_complex() else input


@op(method=True)
def conj(input: Tensor) -> Tensor:
    """The same as ``conj_physical``: the result of a complex tensor is not a view."""
    return conj_physical(input)


@op(method=True)
def is_conj(input: Tensor) -> bool:
    """Whether a conjugation is pending. It never is, as ``conj`` computes its result at once."""
    return False


@op(method=True)
def is_neg(input: Tensor) -> bool:
    """Whether a negation is pending, which it never is."""
    return False


@op(method=True)
def resolve_conj(input: Tensor) -> Tensor:
    """The tensor itself, as no conjugation is ever pending."""
    return input


@op(method=True)
def resolve_neg(input: Tensor) -> Tensor:
    """The tensor itself, as no negation is ever pending."""
    return input
