"""Sorting, and the elements at given ranks."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import tensorplay as tp
from tensorplay._C import Tensor
from tensorplay._families import shaped
from tensorplay._ops._common import with_size, wrap_dim, wrap_dims
from tensorplay._ops.reductions import gathered_last, kept_shape
from tensorplay._registry import op
from tensorplay._types import Ints, Operand


def along(input: Tensor, dim: int, run: Callable[[Tensor, int], Any]) -> Any:
    """Call a primitive that needs a dim in range, and so at least one dim."""
    dim = wrap_dim(dim, input.shape)
    if input.ndim:
        return run(input, dim)
    result = run(input.view(1), 0)
    return (
        result.squeeze(0)
        if isinstance(result, Tensor)
        else tuple(each.squeeze(0) for each in result)
    )


def picked_gradient(grad: Tensor, input_shape: Ints, dim: int, second_out: Tensor) -> Tensor:
    """The formula of an op that returns some of its input's values, and their indices."""
    return grad.new_zeros(input_shape).scatter_add_(dim, second_out, grad)


@op(shaped(lambda input, dim, descending: [input, (input.shape, tp.int64)]))
def _sort(input: Tensor, dim: int, descending: bool) -> tuple[Tensor, Tensor]: ...


_sort.vjp(input=picked_gradient)


@op(method=True, returns=("values", "indices"))
def sort(
    input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> Any:
    """The elements in order along a dim, and where they were. It is always stable."""
    return along(input, dim, lambda tensor, at: _sort(tensor, at, descending))


@op(method=True)
def argsort(
    input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False
) -> Tensor:
    """The indices that ``sort`` gives."""
    return sort(input, dim, descending, stable=stable).indices


def _topk_outputs(input: Tensor, k: int, dim: int, largest: bool) -> list[Any]:
    if not 0 <= k <= input.size(dim):
        raise RuntimeError(
            f"selected index k out of range: {k}, for a dim of size {input.size(dim)}"
        )
    return [(with_size(input.shape, dim, k), dtype) for dtype in (input.dtype, tp.int64)]


@op(shaped(_topk_outputs))
def _topk(input: Tensor, k: int, dim: int, largest: bool) -> Any:
    return tuple(each.narrow(dim, 0, k) for each in _sort(input, dim, largest))


_topk.vjp(input=picked_gradient)


@op(method=True, returns=("values", "indices"))
def topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """The ``k`` greatest or least elements along a dim, and where they were; always sorted."""
    return along(input, dim, lambda tensor, at: _topk(tensor, k, at, largest))


@op(method=True)
def msort(input: Tensor) -> Tensor:
    """The elements in order along the first dim."""
    return sort(input, 0).values


@op(shaped(lambda input, dim, ranks: ranks), differentiable=0)
def _index_at_rank(input: Tensor, dim: int, ranks: Tensor) -> Tensor:
    """Where the element is that sorting would put at each row's rank."""
    return _sort(input, dim, False)[1].gather(dim, ranks)


def _pick(input: Tensor, dim: int, keepdim: bool, choose: Callable[[Tensor, int], Tensor]) -> Any:
    """One element of each row, and its index, which ``choose`` gives with the dim kept."""
    dim = wrap_dim(dim, input.shape)
    if not input.ndim:
        return input.clone(), choose(input.view(1), 0).squeeze(0)
    if not input.size(dim):
        raise IndexError(
            f"expected reduction dim {dim} to have non-zero size, but the shape is "
            f"{tuple(input.shape)}"
        )
    indices = choose(input, dim)
    values = input.gather(dim, indices)
    return (values, indices) if keepdim else (values.squeeze(dim), indices.squeeze(dim))


def _index_at_same_rank(rows: Tensor, dim: int, rank: int) -> Tensor:
    ranks = rows.new_full(with_size(rows.shape, dim, 1), rank, dtype=tp.int64)
    return _index_at_rank(rows, dim, ranks)


@op(method=True, returns=("values", "indices"))
def kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    """The ``k``-th least element along a dim, counting from 1, and where it is."""

    def choose(rows: Tensor, at: int) -> Tensor:
        if not 1 <= k <= rows.size(at):
            raise RuntimeError(
                f"selected number k out of range: {k}, for a dim of size {rows.size(at)}"
            )
        return _index_at_same_rank(rows, at, k - 1)

    return _pick(input, dim, keepdim, choose)


def _commonest_index(rows: Tensor, dim: int) -> Tensor:
    ordered, order = _sort(rows.detach().transpose(dim, -1), rows.ndim - 1, False)
    places = tp.arange(ordered.size(-1), device=ordered.device)
    starts = tp.zeros_like(order)
    starts[..., 1:] = (ordered[..., 1:] != ordered[..., :-1]) * places[1:]
    end_of_longest_run = (places - starts.cummax(-1).values).argmax(-1, True)
    return order.gather(-1, end_of_longest_run).transpose(dim, -1).contiguous()


@op(method=True, returns=("values", "indices"))
def mode(input: Tensor, dim: int = -1, keepdim: bool = False) -> Any:
    """The commonest element along a dim, the least if several are, and the last place it is."""
    return _pick(input, dim, keepdim, _commonest_index)


def _known_count(rows: Tensor, dim: int) -> Tensor:
    """How many elements of each row are not NaN, and so sort before those that are."""
    return (rows == rows).sum(dim, True)


def _median(input: Tensor, dim: int | None, keepdim: bool, skips_nan: bool) -> Any:
    def choose(rows: Tensor, at: int) -> Tensor:
        length = rows.size(at)
        if not rows.is_floating_point():
            return _index_at_same_rank(rows, at, (length - 1) // 2)
        known = _known_count(rows, at)
        if skips_nan:
            return _index_at_rank(rows, at, (known - 1).clamp(min=0) // 2)
        return _index_at_rank(rows, at, tp.where(known == length, (length - 1) // 2, known))

    if dim is not None:
        return _pick(input, dim, keepdim, choose)
    if keepdim:
        raise TypeError("keepdim needs a dim")
    if not input.numel():
        return input.new_full((), math.nan, dtype=tp.float32).to(input.dtype)
    middle = _pick(input.detach().reshape(-1), 0, False, choose)[0]
    return _shared_among_equals(input, middle)


@op(shaped(lambda input, value: value))
def _shared_among_equals(input: Tensor, value: Tensor) -> Tensor:
    """``value``, as a function of the elements that are equal to it."""
    return value.clone()


def _equal_shares(grad: Tensor, input: Tensor, out: Tensor) -> Tensor:
    chosen = (input == out) | (input.isnan() & out.isnan())
    return chosen * (grad / chosen.sum())


_shared_among_equals.vjp(input=_equal_shares, value=None)


@op(method=True, returns=("values", "indices"))
def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The middle element, or the lower of two; along a dim, those and their indices."""
    return _median(input, dim, keepdim, skips_nan=False)


@op(method=True, returns=("values", "indices"))
def nanmedian(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """``median`` of the elements that are not NaN."""
    return _median(input, dim, keepdim, skips_nan=True)


_ROUNDINGS = {"lower": "floor", "higher": "ceil", "nearest": "round"}


def _fractions(input: Tensor, q: Operand) -> Tensor:
    if not isinstance(q, Tensor):
        if isinstance(q, complex) or not 0 <= q <= 1:
            raise RuntimeError(f"q must be between 0 and 1, but got {q}")
        return input.new_full((), q)
    if q.ndim > 1 or q.dtype is not input.dtype:
        raise RuntimeError(
            f"q must be a number or a vector of {input.dtype}, but is {q.dtype} with shape "
            f"{tuple(q.shape)}"
        )
    if not q.is_meta and (outside := ~((q >= 0) & (q <= 1))).any():
        raise RuntimeError(f"q must be between 0 and 1, but holds {q[outside][0].item()}")
    return q


def _quantile(
    input: Tensor, q: Operand, dim: int | None, keepdim: bool, interpolation: str, skips_nan: bool
) -> Tensor:
    if interpolation not in ("linear", "midpoint", *_ROUNDINGS):
        raise RuntimeError(
            "interpolation must be 'linear', 'lower', 'higher', 'midpoint' or 'nearest', but got "
            f"{interpolation!r}"
        )
    if input.dtype not in (tp.float32, tp.float64) or not input.numel():
        raise RuntimeError(
            f"expected a non-empty tensor of float32 or float64, but got {input.dtype} with shape "
            f"{tuple(input.shape)}"
        )
    q = _fractions(input, q)
    dims = wrap_dims(None if dim is None else (dim,), input.shape)
    ordered = sort(gathered_last(input, dims)).values
    length, known = ordered.size(-1), _known_count(ordered, -1)
    # float32 cannot name every place of a longer row.
    ranks = q.reshape(-1).to(tp.float64 if length > 2**24 else q.dtype) * (known - 1).clamp(min=0)
    if not skips_nan:
        ranks = ranks.masked_fill(known < length, length - 1)
    if interpolation in _ROUNDINGS:
        values = ordered.gather(-1, getattr(ranks, _ROUNDINGS[interpolation])().long())
    else:
        below, above = ranks.long(), ranks.ceil().long()
        weight = (ranks - below).to(input.dtype) if interpolation == "linear" else 0.5
        values = ordered.gather(-1, below).lerp(ordered.gather(-1, above), weight)
    shape = kept_shape(input.shape, dims) if keepdim else values.shape[:-1]
    return values.movedim(-1, 0).reshape((*q.shape, *shape)).contiguous()


@op(method=True, autocast="float32")
def quantile(
    input: Tensor,
    q: Operand,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Tensor:
    """The value that a fraction ``q`` of the elements lie below. A vector adds a first dim."""
    return _quantile(input, q, dim, keepdim, interpolation, skips_nan=False)


@op(method=True, autocast="float32")
def nanquantile(
    input: Tensor,
    q: Operand,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Tensor:
    """``quantile`` of the elements that are not NaN."""
    return _quantile(input, q, dim, keepdim, interpolation, skips_nan=True)
