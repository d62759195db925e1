"""Moving a sparse tensor's entries about. Where a dense op gives a view, these give a copy."""

from __future__ import annotations

import itertools
import math
from typing import Any

import tensorplay as tp
from tensorplay._C import Op, Tensor
from tensorplay._layouts import sparse_bsc, sparse_bsr, sparse_csc, sparse_csr
from tensorplay._ops._common import with_size, wrap_dim, wrap_dims
from tensorplay._sparse.entries import Entries, arranged_like, densified, listed
from tensorplay._sparse.pattern import Compressed, Pattern, matches, unravel
from tensorplay._sparse.tensor import (
    assemble,
    dense_model,
    entries_of,
    is_sparse,
    refuse,
    require_same_sparse_dims,
    serves,
)
from tensorplay._types import Ints, Tensors

_TRANSPOSED = {sparse_csr: sparse_csc, sparse_bsr: sparse_bsc}
_TRANSPOSED |= {columns: rows for rows, columns in _TRANSPOSED.items()}


def _copied(entries: Entries, source: Pattern) -> Tensor:
    """In the layout of ``source`` if that can hold the result, and otherwise in COO."""
    entries = Entries(entries.pattern, entries.values.clone())
    sizes = entries.pattern.sizes
    if source.layout in _TRANSPOSED and len(sizes) == 2 and sizes == source.sizes[-2:]:
        entries = arranged_like(entries, source)
    return assemble(entries)


def _excerpt(tensor: Tensor) -> Tensor:
    tensor._payload.is_excerpt = True
    return tensor


def broadcast(entries: Entries, shape: Ints) -> Entries:
    """With entries repeated along the dims that grow. New leading dims are sparse."""
    if entries.shape == shape:
        return entries
    pattern, values = entries
    added = len(shape) - len(entries.shape)
    own = (1,) * added + pattern.sizes
    sizes = shape[: len(own)]
    repeats = [size if size != had else 1 for size, had in zip(sizes, own, strict=True)]
    copies = math.prod(repeats)
    shifts = unravel(tp.arange(copies, device=values.device), repeats)
    starts = (pattern.keys(()),) * added + pattern.axes
    axes = [(shift.unsqueeze(1) + at).view(-1) for shift, at in zip(shifts, starts, strict=True)]
    dense = shape[len(own) :]
    values = values.expand(copies, pattern.count, *dense).reshape(copies * pattern.count, *dense)
    return listed(sizes, axes, values, distinct=pattern.distinct)


@serves("expand", "_alias")
def _expand(op: Op[Any], input: Tensor, *size: Ints) -> Tensor:
    entries = entries_of(input, False)
    return _copied(broadcast(entries, dense_model(op, (input, *size)).shape), entries.pattern)


@serves("view_as_real", "view_as_complex")
def _reinterpret(op: Op[Any], input: Tensor) -> Tensor:
    pattern, values = entries_of(input, False)
    if op.name == "view_as_complex" and values.ndim == 1:
        raise RuntimeError("the last dim, which holds the two parts, must be a dense one")
    return assemble(Entries(pattern, op(values)))


@serves("transpose")
def _transpose(op: Op[Any], input: Tensor, dim0: int, dim1: int) -> Tensor:
    dims = list(range(input.ndim))
    first, second = wrap_dim(dim0, input.shape), wrap_dim(dim1, input.shape)
    if dims:
        dims[first], dims[second] = second, first
    return input.permute(dims)


@serves("permute")
def _permute(op: Op[Any], input: Tensor, dims: Ints) -> Tensor:
    shape = dense_model(op, (input, dims)).shape
    pattern, values = entries_of(input, False)
    rank, order = len(pattern.sizes), [wrap_dim(dim, input.shape) for dim in dims]
    if any(dim >= rank for dim in order[:rank]):
        raise RuntimeError(f"cannot exchange the {rank} sparse dims with dense ones, as in {dims}")
    values = values.permute(0, *(dim - rank + 1 for dim in order[rank:]))
    if order[:rank] == list(range(rank)):
        return assemble(Entries(pattern, values.clone()))
    if pattern.layout in _TRANSPOSED and order[:rank] == [*range(rank - 2), rank - 1, rank - 2]:
        # The rows of a matrix are the columns of its transpose, so the memory is shared.
        layout, block = _TRANSPOSED[pattern.layout], pattern.block
        if block != (1, 1):
            values = values.unflatten(0, (pattern.indices[1].numel(), *block))
            values = values.transpose(1, 2).flatten(0, 2)
        turned = Compressed(layout, shape[:rank], pattern.indices, block[::-1], pattern.distinct)
        return assemble(Entries(turned, values))
    axes = pattern.axes
    moved = listed(
        shape[:rank], [axes[dim] for dim in order[:rank]], values.clone(), False, pattern.distinct
    )
    return assemble(arranged_like(moved, pattern))


@serves("unsqueeze")
def _unsqueeze(op: Op[Any], input: Tensor, dim: int) -> Tensor:
    shape = dense_model(op, (input, dim)).shape
    pattern, values = entries_of(input, False)
    dim, rank = wrap_dim(dim, shape), len(pattern.sizes)
    if dim > rank:
        return assemble(Entries(pattern, values.unsqueeze(dim - rank + 1).clone()))
    axes = list(pattern.axes)
    axes.insert(dim, pattern.keys(()))
    return assemble(
        listed(shape[: rank + 1], axes, values.clone(), pattern.ordered, pattern.distinct)
    )


@serves("squeeze")
def _squeeze(op: Op[Any], input: Tensor, dim: Ints | None) -> Tensor:
    dims = () if dim == () else wrap_dims(dim, input.shape)
    squeezed = input
    for at in reversed(dims):
        squeezed = squeezed.select(at, 0) if input.size(at) == 1 else squeezed
    return squeezed.clone()


def _rearranged(entries: Entries, dim: int, size: int, chosen: Tensor, places: Tensor) -> Entries:
    """The chosen entries, at new places along a sparse dim of a new size."""
    pattern, values = entries
    axes = [places if at == dim else axis[chosen] for at, axis in enumerate(pattern.axes)]
    sizes = with_size(pattern.sizes, dim, size)
    return listed(sizes, axes, values[chosen], distinct=pattern.distinct)


@serves("select")
def _select(op: Op[Any], input: Tensor, dim: int, index: int) -> Tensor:
    """Dense if no sparse dim is left."""
    shape = dense_model(op, (input, dim, index)).shape
    pattern, values = entries_of(input, False)
    dim, rank = wrap_dim(dim, input.shape), len(pattern.sizes)
    if dim >= rank:
        return _excerpt(assemble(Entries(pattern, values.select(dim - rank + 1, index).clone())))
    axes = list(pattern.axes)
    chosen = (axes.pop(dim) == index % input.size(dim)).nonzero().view(-1)
    axes = [axis[chosen] for axis in axes]
    rest = listed(shape[: rank - 1], axes, values[chosen], pattern.ordered, pattern.distinct)
    return _excerpt(_copied(rest, pattern)) if axes else densified(rest)


@serves("slice")
def _slice(
    op: Op[Any], input: Tensor, dim: int, start: int | None, end: int | None, step: int
) -> Tensor:
    dense_model(op, (input, dim, start, end, step))
    entries = pattern, values = entries_of(input, False)
    dim, rank = wrap_dim(dim, input.shape), len(pattern.sizes)
    if dim >= rank:
        values = op(values, dim - rank + 1, start, end, step).clone()
        return _excerpt(assemble(Entries(pattern, values)))
    span, axis = range(input.size(dim))[start:end:step], pattern.axes[dim]
    inside = (axis >= span.start) & (axis < span.stop) & ((axis - span.start) % step == 0)
    chosen = inside.nonzero().view(-1)
    places = (axis[chosen] - span.start) // step
    return _excerpt(assemble(_rearranged(entries, dim, len(span), chosen, places)))


@serves("split_with_sizes")
def _split(op: Op[Any], input: Tensor, sizes: Ints, dim: int) -> Tensors:
    dense_model(op, (input, sizes, dim))
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return tuple(input.slice(dim, start, end) for start, end in bounds)


@serves("unbind")
def _unbind(op: Op[Any], input: Tensor, dim: int) -> Tensors:
    return tuple(input.select(dim, index) for index in range(input.size(dim)))


@serves("_index")
def _index(op: Op[Any], input: Tensor, indices: Tensors, dim: int, wrap: bool) -> Tensor:
    if len(indices) != 1 or indices[0].ndim != 1 or is_sparse(indices[0]):
        refuse("indexing with anything but one dense vector")
    entries = pattern, values = entries_of(input, False)
    rank, size, index = len(pattern.sizes), input.size(dim), indices[0]
    if dim >= rank:
        return assemble(Entries(pattern, op(values, indices, dim - rank + 1, wrap)))
    outside = index[(index >= size) | (index < (-size if wrap else 0))]
    if len(outside):
        raise IndexError(f"index {int(outside[0])} is out of bounds for a dim of size {size}")
    chosen, places = matches(pattern.axes[dim], index % max(size, 1))
    return assemble(_rearranged(entries, dim, len(index), chosen, places))


@serves("cat")
def _cat(op: Op[Any], tensors: Tensors, dim: int) -> Tensor:
    model = dense_model(op, (tensors, dim))
    if not all(map(is_sparse, tensors)):
        raise RuntimeError("cannot join sparse tensors with strided ones")
    dim = wrap_dim(dim, model.shape)
    parts = [entries_of(each.to(model.dtype), False) for each in tensors if each.ndim == model.ndim]
    rank, start = len(parts[0].pattern.sizes), 0
    all_axes, all_values = [], []
    for part in parts:
        require_same_sparse_dims(parts[0].pattern, part.pattern)
        axes, values = list(part.pattern.axes), part.values
        if dim < rank:
            axes[dim] = axes[dim] + start
        else:
            values = values.new_zeros((len(values), *model.shape[rank:]))
            values.narrow(dim - rank + 1, start, part.shape[dim]).copy_(part.values)
        all_axes.append(axes)
        all_values.append(values)
        start += part.shape[dim]
    axes = [tp.cat(each) for each in zip(*all_axes, strict=True)]
    joined = listed(model.shape[:rank], axes, tp.cat(all_values))
    return assemble(arranged_like(joined, parts[0].pattern))
