"""Sorting, and the elements at given ranks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorplay as tp
from tensorplay._C import Tensor
from tensorplay._families import shaped
from tensorplay._ops._common import with_size, wrap_dim
from tensorplay._registry import op
from tensorplay._types import Ints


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


def picked_gradient(
    grad: Tensor, input_shape: Ints, dim: int, outs: tuple[Tensor, Tensor]
) -> Tensor:
    """The formula of an op that returns some of its input's values, and their indices."""
    return grad.new_zeros(input_shape).scatter_add_(dim, outs[1], grad)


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
