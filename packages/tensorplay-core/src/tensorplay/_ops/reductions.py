"""Sums, means and extremes over dimensions."""

from __future__ import annotations

import builtins
import math
import warnings
from typing import Any

import tensorplay as tp
from tensorplay import _families as family
from tensorplay._C import Tensor
from tensorplay._families import reduction
from tensorplay._ops._common import widened, wrap_dims
from tensorplay._registry import op
from tensorplay._types import DType, Ints, Number, Sizes


def restore_dims(reduced: Tensor, shape: Ints, dim: Ints | None, keepdim: bool) -> Tensor:
    """Put a reduction's dims back, with size 1, so that it broadcasts against its input."""
    if keepdim or not dim or not shape:
        return reduced
    dims = wrap_dims(dim, shape)
    return reduced.reshape([1 if at in dims else size for at, size in enumerate(shape)])


def reduced_count(shape: Ints, dim: Ints | None) -> int:
    return math.prod([shape[at] for at in wrap_dims(dim, shape)])


@op(reduction(family.WIDENS_INTEGERS), method=True)
def sum(
    input: Tensor, dim: Ints | None = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """The sum over some dims, or all. Integers add up in int64."""


sum.vjp(
    input=lambda grad, input_shape, dim, keepdim: restore_dims(
        grad, input_shape, dim, keepdim
    ).expand(input_shape)
)


@op(reduction(family.NEEDS_INEXACT), method=True)
def mean(
    input: Tensor, dim: Ints | None = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """The mean over some dims, or all."""
    total = sum(widened(input), dim, keepdim, dtype=dtype)
    return (total / reduced_count(input.shape, dim)).to(dtype or input.dtype)


mean.vjp(
    input=lambda grad, input_shape, dim, keepdim: restore_dims(
        grad / reduced_count(input_shape, dim), input_shape, dim, keepdim
    ).expand(input_shape)
)


@op(namespace=None, method=True)
def sum_to_size(input: Tensor, size: Sizes) -> Tensor:
    """Sum over the dims along which a tensor of shape ``size`` would broadcast to this one."""
    shape = input.shape
    extra = len(shape) - len(size)
    dims = [*range(extra)]
    for dim, (have, want) in enumerate(zip(tuple(shape)[extra:], size, strict=False), extra):
        if have != want:
            dims.append(dim if want == 1 else -1)
    if extra < 0 or -1 in dims:
        raise RuntimeError(f"size {size} is not expandable to size {tuple(shape)}")
    if not dims:
        return input
    return sum(input, dims) if len(dims) == extra else sum(input, dims, True).view(size)


def _extreme_gradient(
    grad: Tensor, input: Tensor, out: Tensor, dim: Ints | None, keepdim: bool
) -> Tensor:
    """Equal extremes share the gradient."""
    grad, out = (restore_dims(each, input.shape, dim, keepdim) for each in (grad, out))
    chosen = (input == out) | input.isnan()
    return chosen * (grad / sum(chosen, dim, True))


@op(reduction(family.NO_IDENTITY), method=True)
def amax(input: Tensor, dim: Ints | None = (), keepdim: bool = False) -> Tensor:
    """The greatest element over some dims, or all."""


@op(reduction(family.NO_IDENTITY), method=True)
def amin(input: Tensor, dim: Ints | None = (), keepdim: bool = False) -> Tensor:
    """The least element over some dims, or all."""


amax.vjp(input=_extreme_gradient)
amin.vjp(input=_extreme_gradient)
_position = reduction(family.NO_IDENTITY | family.INDEX_RESULT)


@op(_position, method=True, differentiable=0)
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The index of the first greatest element along a dim, or in the flattened tensor."""


@op(_position, method=True, differentiable=0)
def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The index of the first least element along a dim, or in the flattened tensor."""


def _extreme(input: Tensor, dim: Any, keepdim: bool, other: Tensor | None, greatest: bool) -> Any:
    if other is not None or isinstance(dim, Tensor):
        return (tp.maximum if greatest else tp.minimum)(input, dim if other is None else other)
    if dim is None or isinstance(dim, list | tuple):
        return (amax if greatest else amin)(input, dim, keepdim)
    comparable = input.byte() if input.dtype is tp.bool else input
    indices = (argmax if greatest else argmin)(comparable, dim, True)
    values = input.gather(dim, indices)
    return (values, indices) if keepdim else (values.squeeze(dim), indices.squeeze(dim))


@op(method=True, returns=("values", "indices"))
def max(
    input: Tensor, dim: Any = None, keepdim: bool = False, *, other: Tensor | None = None
) -> Any:
    """The greatest element; along a dim, those and their indices; with a tensor, ``maximum``."""
    return _extreme(input, dim, keepdim, other, greatest=True)


@op(method=True, returns=("values", "indices"))
def min(
    input: Tensor, dim: Any = None, keepdim: bool = False, *, other: Tensor | None = None
) -> Any:
    """The least element; along a dim, those and their indices; with a tensor, ``minimum``."""
    return _extreme(input, dim, keepdim, other, greatest=False)


_truth = reduction(family.TRUTH_RESULT | family.EMPTY_MEANS_NONE)


@op(_truth, method=True, differentiable=0)
def any(input: Tensor, dim: Ints | None = None, keepdim: bool = False) -> Tensor:
    """Whether any element is non-zero, over some dims or all."""


@op(_truth, method=True, differentiable=0)
def all(input: Tensor, dim: Ints | None = None, keepdim: bool = False) -> Tensor:
    """Whether every element is non-zero, over some dims or all."""


@op(reduction(family.NEEDS_INEXACT))
def _squared_deviation(input: Tensor, dim: Ints | None, keepdim: bool) -> Tensor:
    return sum((input - mean(input, dim, True)).square(), dim, keepdim)


_squared_deviation.vjp(
    input=lambda grad, input, dim, keepdim: (
        2 * restore_dims(grad, input.shape, dim, keepdim) * (input - mean(input, dim, True))
    )
)


def _as_dims(dim: Any) -> Any:
    return dim if dim is None or isinstance(dim, list | tuple) else (dim,)


def variance(
    input: Tensor, dim: Any, unbiased: bool | None, keepdim: bool, correction: Number
) -> Tensor:
    """In the dtype that arithmetic runs in."""
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    if unbiased is not None and correction is not None:
        raise TypeError("give 'unbiased' or 'correction', not both")
    parts = (input.real, input.imag) if input.is_complex() else (widened(input),)
    totals = [_squared_deviation(part, dim, keepdim) for part in parts]
    count = reduced_count(input.shape, _as_dims(dim))
    freedom = count - (unbiased is not False if correction is None else correction)
    if freedom <= 0:
        warnings.warn(f"degrees of freedom is <= 0 for {count} elements", stacklevel=3)
    return builtins.sum(totals[1:], totals[0]) / builtins.max(freedom, 0)


@op(method=True)
def var(
    input: Tensor,
    dim: Any = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: Number | None = None,
) -> Tensor:
    """The variance over some dims, or all, dividing by the count less ``correction`` (1)."""
    return variance(input, dim, unbiased, keepdim, correction).to(input.dtype.to_real())


def flat_root(squares: Tensor) -> Tensor:
    """The square root, with a gradient of 0 rather than infinity at 0."""
    if not squares.requires_grad:
        return squares.sqrt()
    zero = squares == 0
    return squares.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)


@op(method=True)
def std(
    input: Tensor,
    dim: Any = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: Number | None = None,
) -> Tensor:
    """The square root of ``var``."""
    return flat_root(variance(input, dim, unbiased, keepdim, correction)).to(input.dtype.to_real())
