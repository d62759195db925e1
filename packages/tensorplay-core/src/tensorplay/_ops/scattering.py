"""Writing at many positions with a reduction over those that coincide."""

from __future__ import annotations

import math

import tensorplay as tp
from tensorplay._C import Tensor
from tensorplay._families import like_input
from tensorplay._ops._common import conjugate
from tensorplay._ops.indexing import (
    _gather,
    _index,
    _scatter,
    chosen,
    scatter_arguments,
    slice_arguments,
)
from tensorplay._registry import op
from tensorplay._types import DType, Number


@op(like_input)
def _scatter_nonlinear(input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str) -> Tensor:
    """``_scatter`` for "prod", "amax" and "amin", whose derivatives must keep the values."""
    return _scatter(input, dim, index, src, reduce)


@_scatter_nonlinear.joint_vjp("input", "src")
def _nonlinear_gradients(
    grad: Tensor, input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, out: Tensor
) -> tuple[Tensor, Tensor]:
    def spread(tensor: Tensor) -> Tensor:
        return _gather(tensor, dim, index)

    def total(first: Tensor, rest: Tensor) -> Tensor:
        return _scatter(first, dim, index, rest, "sum")

    if reduce != "prod":
        kept, won = input == out, src == spread(out)
        share = grad / total(kept.long(), won.long())
        return share * kept, spread(share) * won

    # Zeros are set apart, as they cannot be divided out. Where just one other factor is zero it
    # is still multiplied in, which keeps the second derivative right.
    input, src = conjugate(input), conjugate(src)
    zero_input, zero_src = input == 0, src == 0
    scaled = grad * _scatter_nonlinear(
        input.where(~zero_input, 1), dim, index, src.where(~zero_src, 1), "prod"
    )
    counts = total(zero_input.long(), zero_src.long())
    zeros = total(input.where(zero_input, 0), src.where(zero_src, 0))

    def without(factor: Tensor, is_zero: Tensor, *totals: Tensor) -> Tensor:
        scaled, counts, zeros = totals
        others = counts - is_zero.long()
        other_zero = (zeros - factor.where(is_zero, 0)).where(others == 1, 0)
        return scaled / factor.where(~is_zero, 1) * other_zero.where(others > 0, 1)

    totals = scaled, counts, zeros
    return without(input, zero_input, *totals), without(src, zero_src, *map(spread, totals))


def _identity(reduce: str, dtype: DType) -> Number:
    if reduce not in ("amax", "amin"):
        return int(reduce == "prod")
    if dtype is tp.bool:
        return reduce == "amin"
    if dtype.is_floating_point or dtype.is_complex:
        return math.inf if reduce == "amin" else -math.inf
    return tp.iinfo(dtype).max if reduce == "amin" else tp.iinfo(dtype).min


def _reduced(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, include_self: bool
) -> Tensor:
    if not input.ndim:
        return _reduced(input.view(1), dim, index, src, reduce, include_self).view(())
    if not include_self:
        start = input.new_full((), _identity(reduce, input.dtype)).expand(index.shape)
        input = _scatter(input, dim, index, start, "assign")
    if reduce not in ("sum", "mean"):
        return _scatter_nonlinear(input, dim, index, src, reduce)
    totals = _scatter(input, dim, index, src, "sum")
    if reduce == "sum":
        return totals
    if input.dtype is tp.bool:
        raise NotImplementedError(f"there is no mean of dtype {input.dtype}")
    counts = input.new_full(input.shape, int(include_self), dtype=tp.int64)
    counts = _scatter(counts, dim, index, counts.new_ones(()).expand(index.shape), "sum")
    rounding = None if input.is_floating_point() or input.is_complex() else "floor"
    return totals.div(counts.clamp(min=1), rounding_mode=rounding).to(input.dtype)


_INDEX_REDUCTIONS = {name: name for name in ("prod", "mean", "amax", "amin")}
_REDUCTIONS = {"sum": "sum", **_INDEX_REDUCTIONS, "max": "amax", "min": "amin"}


@op(method=True, inplace=True)
def scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """``scatter``, with the "sum", "prod", "mean", "amax" or "amin" of what meets at a position."""
    reduce = chosen(reduce, _REDUCTIONS)
    _, dim, index, src, _ = scatter_arguments(input, dim, index, src, reduce)
    return _reduced(input, dim, index, src, reduce, include_self)


@op(method=True, inplace=True)
def index_reduce(
    input: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    reduce: str,
    *,
    include_self: bool = True,
) -> Tensor:
    """``index_add``, with the "prod", "mean", "amax" or "amin" in place of the sum."""
    reduce = chosen(reduce, _INDEX_REDUCTIONS)
    dim, index = slice_arguments(input, dim, index, source)
    source = tp.atleast_1d(source)
    # Reading at the positions refuses those out of range, with the error that index_add gives.
    _index(index.new_empty(()).expand(input.size(dim) if input.ndim else 1), (index,), 0, False)
    spread = index.view(len(index), *(1,) * (source.ndim - 1 - dim)).expand(source.shape)
    return _reduced(input, dim, spread, source, reduce, include_self)
