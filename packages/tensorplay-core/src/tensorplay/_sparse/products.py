"""Matrix products in which an operand is sparse."""

from __future__ import annotations

import math
from typing import Any

from tensorplay._C import Op, Tensor
from tensorplay._ops._common import widened
from tensorplay._ops.sparse_algebra import _sparse_product, matrix_entries
from tensorplay._sparse.entries import Entries, arranged_like, coalesced, listed
from tensorplay._sparse.pattern import matches
from tensorplay._sparse.shapes import broadcast
from tensorplay._sparse.tensor import assemble, dense_model, is_sparse, serves, stored


def _times_dense(sparse: Tensor, dense: Tensor, batch: tuple[int, ...], turned: bool) -> Tensor:
    """``sparse @ dense``, or ``sparse.mT @ dense`` if ``turned``."""
    entries = matrix_entries(sparse)
    outer, inner = (-1, -2) if turned else (-2, -1)
    height, (length, width) = sparse.size(outer), dense.shape[-2:]
    if sparse.ndim == 2 and batch:
        # One matrix for the whole batch, which therefore goes side by side.
        wide = dense.movedim(-2, 0).reshape(length, math.prod(batch) * width)
        return _times_dense(sparse, wide, (), turned).view(height, *batch, width).movedim(0, -2)
    pattern, values = broadcast(entries, (*batch, *sparse.shape[-2:]))
    # A batch of matrices acts as one matrix that has them along its diagonal.
    rank, added = len(batch) + 2, len(batch) + 2 - dense.ndim
    varying = [dim for dim in range(added, len(batch)) if dense.size(dim - added) != 1]
    rows = pattern.keys([*range(len(batch)), rank + outer])
    columns = pattern.keys([*varying, rank + inner])
    stacked = dense.reshape(math.prod(dense.shape[:-1]), width)
    product = _sparse_product(rows, columns, values, stacked, math.prod(batch) * height)
    return product.view(*batch, height, width) if batch else product


def _times_sparse(first: Tensor, second: Tensor, model: Tensor) -> Tensor:
    """Every product of two entries is listed, and those at one position are then added."""
    batch, rank = model.shape[:-2], model.ndim
    (a, a_values), (b, b_values) = (
        broadcast(matrix_entries(each), (*batch, *each.shape[-2:])) for each in (first, second)
    )
    left, right = matches(a.keys([*range(rank - 2), rank - 1]), b.keys(range(rank - 1)))
    axes = [*(axis[left] for axis in a.axes[:-1]), b.axes[-1][right]]
    terms = widened(a_values)[left] * widened(b_values)[right]
    pattern, values = coalesced(listed(model.shape, axes, terms))
    product, source = Entries(pattern, values.to(model.dtype)), stored(first).pattern
    return assemble(product if batch or source.block != (1, 1) else arranged_like(product, source))


@serves("_bmm")
def _bmm(op: Op[Any], input: Tensor, other: Tensor) -> Tensor:
    model = dense_model(op, (input, other))
    if not is_sparse(other):
        return _times_dense(input, other, model.shape[:-2], False)
    if is_sparse(input):
        return _times_sparse(input, other, model)
    product = _times_dense(other, input.transpose(-2, -1), model.shape[:-2], True)
    return product.transpose(-2, -1).contiguous()


@serves("linear")
def _linear(op: Op[Any], input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    shape = dense_model(op, (input, weight, bias)).shape
    if is_sparse(weight) and not is_sparse(input):
        rows = input.reshape(math.prod(shape[:-1]), input.size(-1))
        product = _times_dense(weight, rows.t(), (), False).t().contiguous().view(shape)
    elif input.ndim == 1:
        product = input.unsqueeze(0).matmul(weight.t()).squeeze(0)
    else:
        product = input.matmul(
            weight.t()[(None,) * (input.ndim - 2)] if input.ndim > 2 else weight.t()
        )
    return product if bias is None else product + bias
