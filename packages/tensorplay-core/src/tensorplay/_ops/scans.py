"""Running sums, products and extremes."""

from __future__ import annotations

import math
from typing import Any

import tensorplay as tp
from tensorplay._C import Tensor
from tensorplay._dtypes import is_inexact
from tensorplay._families import like_input, shaped
from tensorplay._ops._common import conjugate, widened
from tensorplay._ops.ordering import along, picked_gradient
from tensorplay._ops.reductions import shifted
from tensorplay._registry import op
from tensorplay._types import DType


def _accumulating(input: Tensor, dtype: DType | None) -> Tensor:
    return input.to(dtype or (input.dtype if is_inexact(input.dtype) else tp.int64))


@op(like_input)
def _cumsum(input: Tensor, dim: int) -> Tensor: ...


_cumsum.vjp(input=lambda grad, dim: _cumsum(grad.flip(dim), dim).flip(dim))


@op(method=True, inplace=True)
def cumsum(input: Tensor, dim: int = 0, *, dtype: DType | None = None) -> Tensor:
    """The running total along a dim. Integers add up in int64."""
    return along(_accumulating(input, dtype), dim, _cumsum)


@op(like_input)
def _linear_scan(input: Tensor, factors: Tensor, dim: int, forwards: bool) -> Tensor:
    """``out[i] = input[i] + factors[i] * out[i - 1]``; backwards, it takes ``out[i + 1]``."""
    if not forwards:
        return _linear_scan(input.flip(dim), factors.flip(dim), dim, True).flip(dim)
    length, reach = input.size(dim), 1
    while reach < length:
        (head, tail), rest = input.split([reach, length - reach], dim), length - reach
        settled, open_ = factors.split([reach, rest], dim)
        input = tp.cat([head, tail + open_ * input.narrow(dim, 0, rest)], dim)
        factors = tp.cat([settled, open_ * factors.narrow(dim, 0, rest)], dim)
        reach *= 2
    return input.clone()


@_linear_scan.joint_vjp("input", "factors")
def _linear_scan_gradients(
    grad: Tensor, factors: Tensor, out: Tensor, dim: int, forwards: bool
) -> tuple[Tensor, Tensor]:
    back = conjugate(shifted(factors, dim, 0, not forwards))
    carried = _linear_scan(grad, back, dim, not forwards)
    return carried, carried * conjugate(shifted(out, dim, 0, forwards))


@op(like_input)
def _cumprod(input: Tensor, dim: int) -> Tensor: ...


def _cumprod_gradient(grad: Tensor, input: Tensor, out: Tensor, dim: int) -> Tensor:
    # No division, so it is exact at zeros.
    later = _linear_scan(
        widened(grad), conjugate(shifted(widened(input), dim, 0, False)), dim, False
    )
    return later * conjugate(shifted(out, dim, 1))


_cumprod.vjp(input=_cumprod_gradient)


@op(method=True, inplace=True)
def cumprod(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    """The running product along a dim. Integers multiply in int64."""
    return along(_accumulating(input, dtype), dim, _cumprod)


def _ratio(part: Tensor, whole: Tensor) -> Tensor:
    """``exp(part - whole)``, where a part of nothing is none."""
    nothing = (part.real if part.is_complex() else part) == -math.inf
    return (part - whole).masked_fill(nothing, -math.inf).exp()


@op(like_input)
def _logcumsumexp(input: Tensor, dim: int) -> Tensor: ...


def _logcumsumexp_gradient(grad: Tensor, input: Tensor, out: Tensor, dim: int) -> Tensor:
    out = widened(out)
    steps = conjugate(_ratio(out, shifted(out, dim, math.inf, False)))
    return _linear_scan(widened(grad), steps, dim, False) * conjugate(_ratio(input, out))


_logcumsumexp.vjp(input=_logcumsumexp_gradient)


@op(method=True)
def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    """The logarithm of the running sum of exponentials along a dim, without overflow."""
    return along(input, dim, _logcumsumexp)


_with_indices = shaped(lambda input, dim: [input, (input.shape, tp.int64)])


@op(_with_indices)
def _cummax(input: Tensor, dim: int) -> tuple[Tensor, Tensor]: ...


@op(_with_indices)
def _cummin(input: Tensor, dim: int) -> tuple[Tensor, Tensor]: ...


_cummax.vjp(input=picked_gradient)
_cummin.vjp(input=picked_gradient)


@op(method=True, returns=("values", "indices"))
def cummax(input: Tensor, dim: int) -> Any:
    """The greatest element so far along a dim, and the last place where it was."""
    return along(input, dim, _cummax)


@op(method=True, returns=("values", "indices"))
def cummin(input: Tensor, dim: int) -> Any:
    """The least element so far along a dim, and the last place where it was."""
    return along(input, dim, _cummin)
