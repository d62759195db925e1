"""Copies, pointwise ops and sums of sparse tensors."""

from __future__ import annotations

from typing import Any

import tensorplay as tp
from tensorplay import _C
from tensorplay._C import Op, Tensor
from tensorplay._dtypes import is_inexact
from tensorplay._layouts import sparse_coo
from tensorplay._ops._common import widened, wrap_dims
from tensorplay._sparse.entries import (
    Entries,
    add_into,
    arranged_like,
    coalesced,
    densified,
    gathered,
    listed,
    no_entries,
)
from tensorplay._sparse.pattern import Pattern, matches
from tensorplay._sparse.shapes import broadcast
from tensorplay._sparse.tensor import (
    assemble,
    dense_model,
    entries_of,
    is_sparse,
    refuse,
    require_same_sparse_dims,
    serves,
    stored,
    values_at,
)
from tensorplay._types import Device, DType, Ints, Number, Operand


@serves("detach")
def _detach(op: Op[Any], input: Tensor) -> Tensor:
    return _C.detach_as(Tensor, input)


@serves("_convert", "_empty_like")
def _convert(
    op: Op[Any], input: Tensor, stride: Ints | None, dtype: DType | None, device: Device | None
) -> Tensor:
    if stride is not None:
        refuse("an order in memory, which this operation needs,")
    # A cast to or from whole numbers does not commute with adding up repeated positions.
    linear = (
        dtype is None or dtype is input.dtype or (is_inexact(dtype) and is_inexact(input.dtype))
    )
    pattern, values = entries_of(input, distinct=not linear)
    values = op(values, None, dtype, device)
    if op.name == "_empty_like" and pattern.layout is sparse_coo:
        return assemble(no_entries(input.shape, len(pattern.sizes), values))
    return assemble(Entries(pattern.to(values.device), values))


@serves("_new_empty")
def _new_empty(
    op: Op[Any],
    input: Tensor,
    size: Ints,
    stride: Ints | None,
    dtype: DType | None,
    device: Device | None,
) -> Tensor:
    if stride is not None:
        raise RuntimeError(f"a {input.layout} tensor has no strides")
    pattern, values = stored(input)
    rank = len(pattern.sizes) if size == input.shape else len(size)
    empty = no_entries(size, rank, op(values, (0,), None, dtype, device))
    return assemble(arranged_like(empty, pattern))


@serves("fill")
def _fill(op: Op[Any], input: Tensor, value: Number) -> Tensor:
    if value != 0:
        refuse(f"filling with {value}")
    return input.new_empty(input.shape)


@serves("copy_")
def _copy(op: Op[Any], input: Tensor, src: Tensor) -> Any:
    return NotImplemented if is_sparse(input) else op(input, densified(entries_of(src, False)))


def _is_scalar(value: Any) -> bool:
    return not isinstance(value, Tensor) or not (value.ndim or is_sparse(value))


def _concatenated(parts: list[Entries]) -> Entries:
    """The sum of tensors of one shape, in COO."""
    for part in parts:
        require_same_sparse_dims(parts[0].pattern, part.pattern)
    axes = [tp.cat(each) for each in zip(*(part.pattern.axes for part in parts), strict=True)]
    return coalesced(listed(parts[0].pattern.sizes, axes, tp.cat([part.values for part in parts])))


@serves("pointwise")
def _pointwise(op: Op[Any], *args: Any) -> Tensor:
    """Any op that gives zero where its sparse operands are zero runs on their values alone."""
    if not all(is_sparse(arg) or _is_scalar(arg) for arg in args):
        refuse("mixing sparse and dense operands in this operation")
    model = dense_model(op, args)
    zeros = [tp.zeros(1, dtype=a.dtype, device=a.device) if is_sparse(a) else a for a in args]
    at_zero = op.redispatch(*zeros)
    if not at_zero.is_meta and at_zero.item() != 0:
        refuse(f"an operation that turns 0 into {at_zero.item()}")
    parts = {
        at: broadcast(entries_of(arg), model.shape) for at, arg in enumerate(args) if is_sparse(arg)
    }
    first = next(iter(parts.values()))
    pattern = first.pattern
    if any(part.pattern is not pattern for part in parts.values()):
        pattern = arranged_like(_concatenated(list(parts.values())), pattern).pattern
    operands = [
        values_at(assemble(parts[at]), pattern) if at in parts else arg
        for at, arg in enumerate(args)
    ]
    return assemble(Entries(pattern, op.redispatch(*operands).to(model.dtype)))


def _scaled(tensor: Tensor, factor: Number, model: Tensor) -> Entries:
    entries = broadcast(entries_of(tensor, tensor.dtype is not model.dtype), model.shape)
    values = entries.values.to(model.dtype)
    return Entries(entries.pattern, values if factor == 1 else (values * factor).to(model.dtype))


@serves("add", "sub")
def _add(op: Op[Any], input: Operand, other: Operand, alpha: Number) -> Tensor:
    model = dense_model(op, (input, other, alpha))
    factor = alpha if op.name == "add" else -alpha
    if is_sparse(input) and is_sparse(other):
        first, second = _scaled(input, 1, model), _scaled(other, factor, model)
        if first.pattern is second.pattern:
            return assemble(Entries(first.pattern, first.values + second.values))
        return assemble(arranged_like(_concatenated([first, second]), first.pattern))
    dense = other if is_sparse(input) else input
    if _is_scalar(dense) and (model.ndim or not isinstance(dense, Tensor)):
        return _pointwise(op, input, other, alpha)
    total = dense.expand(model.shape).to(model.dtype, copy=True)
    if dense is input:
        return add_into(total, _scaled(other, factor, model))
    return add_into(total if factor == 1 else total.mul_(factor), _scaled(input, 1, model))


@serves("add_", "sub_")
def _add_in_place(op: Op[Any], input: Tensor, other: Operand, alpha: Number) -> Any:
    """A sparse update of a dense tensor costs only as much as its entries."""
    if is_sparse(input):
        return NotImplemented
    model = dense_model(op.functional, (input, other, alpha))
    if model.shape != input.shape or model.dtype is not input.dtype:
        return NotImplemented
    return add_into(input, _scaled(other, alpha if op.name == "add_" else -alpha, model))


def _intersection(first: Entries, second: Entries) -> tuple[Pattern, Tensor, Tensor]:
    if first.pattern is second.pattern:
        return first.pattern, first.values, second.values
    require_same_sparse_dims(first.pattern, second.pattern)
    first = coalesced(first)
    left, right = matches(first.pattern.keys(), second.pattern.keys())
    axes = [axis[left] for axis in first.pattern.axes]
    return *listed(first.pattern.sizes, axes, first.values[left], True), second.values[right]


@serves("mul", "true_divide")
def _multiply(op: Op[Any], input: Operand, other: Operand) -> Tensor:
    """What is not stored stays zero, even beside infinity or NaN."""
    if is_sparse(other) and op.name == "true_divide":
        raise RuntimeError("cannot divide by a sparse tensor, as most of it is zero")
    model = dense_model(op, (input, other))
    if not is_sparse(input):
        input, other = other, input
    entries = broadcast(
        entries_of(input, is_sparse(other) or input.dtype is not model.dtype), model.shape
    )
    pattern, values = entries
    if is_sparse(other):
        pattern, values, other = _intersection(entries, broadcast(entries_of(other), model.shape))
    elif not _is_scalar(other):
        other = gathered(other[(None,) * (model.ndim - other.ndim)], pattern)
    product = Entries(pattern, op(values, other).to(model.dtype))
    return assemble(arranged_like(product, stored(input).pattern))


@serves("sum")
def _sum(
    op: Op[Any], input: Tensor, dim: Ints | None, keepdim: bool, dtype: DType | None
) -> Tensor:
    """Dense if no sparse dim is left."""
    model = dense_model(op, (input, dim, keepdim, dtype))
    pattern, values = entries_of(input, input.dtype is not model.dtype)
    dims, rank = wrap_dims(dim, input.shape), len(pattern.sizes)
    dense_dims = tuple(at - rank + 1 for at in dims if at >= rank)
    values = widened(values.to(model.dtype))
    if len(dims) - len(dense_dims) == rank and not (keepdim and pattern.layout is not sparse_coo):
        return values.sum((0, *dense_dims)).to(model.dtype).view(model.shape)
    if dense_dims:
        values = values.sum(dense_dims, keepdim, dtype=values.dtype)
    kept = [at for at in range(rank) if keepdim or at not in dims]
    axes = pattern.axes
    total = coalesced(
        listed(
            [1 if at in dims else pattern.sizes[at] for at in kept],
            [pattern.keys(()) if at in dims else axes[at] for at in kept],
            values,
        )
    )
    total = Entries(total.pattern, total.values.to(model.dtype))
    stays = len(kept) == rank and pattern.block == (1, 1)
    return assemble(arranged_like(total, pattern) if stays else total)


@serves("any")
def _any(op: Op[Any], input: Tensor, dim: Ints | None, keepdim: bool) -> Tensor:
    return ((input != 0).sum(dim, keepdim) != 0).to(dense_model(op, (input, dim, keepdim)).dtype)


@serves("_euclidean_norm", "_taxicab_norm", "_maximum_norm")
def _norm(op: Op[Any], input: Tensor, dim: Ints | None, keepdim: bool) -> Tensor:
    if len(wrap_dims(dim, input.shape)) < input.ndim:
        refuse("a norm over only some dims")
    values = entries_of(input).values.reshape(-1)
    norm = op(values if len(values) else values.new_zeros(1), (0,), False)
    return norm.view(dense_model(op, (input, dim, keepdim)).shape)
