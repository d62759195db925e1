"""A pattern with its values, and the conversions between layouts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import tensorplay as tp
from tensorplay._C import Tensor
from tensorplay._layouts import sparse_coo, sparse_csr
from tensorplay._ops._common import widened
from tensorplay._ops.indexing import _index, _index_put
from tensorplay._sparse.pattern import (
    BY_ROWS,
    Compressed,
    Coordinates,
    Pattern,
    grouped,
    ravel,
    tally,
)
from tensorplay._types import Ints, Layout


class Entries(NamedTuple):
    """``values`` has one slice per entry of the pattern; its other dims are the dense ones."""

    pattern: Pattern
    values: Tensor

    @property
    def shape(self) -> Ints:
        return (*self.pattern.sizes, *self.values.shape[1:])


def listed(
    sizes: Sequence[int],
    axes: Sequence[Tensor],
    values: Tensor,
    ordered: bool = False,
    distinct: bool = False,
) -> Entries:
    """Entries in COO, from a vector of coordinates per dim."""
    indices = tp.stack(list(axes)) if axes else values.new_empty((0, len(values)), dtype=tp.int64)
    return Entries(Coordinates(sizes, indices, ordered, distinct), values)


def summed(values: Tensor, slots: Tensor, count: int) -> Tensor:
    """``count`` slices, each the sum of the values whose slot it is."""
    wide = widened(values)
    return wide.new_zeros((count, *values.shape[1:])).index_add_(0, slots, wide).to(values.dtype)


def coalesced(entries: Entries) -> Entries:
    """In COO, with distinct positions in row-major order."""
    pattern, values = entries
    if pattern.ordered and pattern.layout is sparse_coo:
        return entries
    if pattern.ordered or values.is_meta:
        return listed(pattern.sizes, pattern.axes, values, True)
    chosen, slots = grouped(pattern.keys())
    values = values[chosen] if len(chosen) == len(slots) else summed(values, slots, len(chosen))
    return listed(pattern.sizes, [axis[chosen] for axis in pattern.axes], values, True)


def arranged(entries: Entries, layout: Layout, block: Ints = (1, 1)) -> Entries:
    """In a layout. In any but COO, the positions come out distinct."""
    pattern, values = entries
    if layout is sparse_coo:
        if pattern.layout is sparse_coo:
            return entries
        return listed(pattern.sizes, pattern.axes, values, pattern.ordered, pattern.distinct)
    if pattern.layout is layout and pattern.block == block and pattern.distinct:
        return entries
    if len(pattern.sizes) < 2:
        raise RuntimeError(f"{layout} needs 2 sparse dims, but there are {len(pattern.sizes)}")
    *batch_sizes, height, width = pattern.sizes
    *batch, rows, columns = pattern.axes
    if height % block[0] or width % block[1]:
        raise RuntimeError(f"a {height} by {width} matrix does not divide into blocks of {block}")
    across = [(rows, height), (columns, width)]
    if block != (1, 1):
        across = [(axis // by, size // by) for (axis, size), by in zip(across, block, strict=True)]
    (major, line_count), (places, length) = across if layout in BY_ROWS else across[::-1]
    lines = ravel([*batch, major], [*batch_sizes, line_count])
    if pattern.ordered and layout is sparse_csr:
        places = places.clone()
    else:
        chosen, slots = grouped(lines * length + places)
        if block != (1, 1):
            slots = ravel([slots, rows % block[0], columns % block[1]], [0, *block])
        values = summed(values, slots, len(chosen) * math.prod(block))
        lines, places = lines[chosen], places[chosen]
    batches = math.prod(batch_sizes)
    starts = lines.new_zeros((*batch_sizes, line_count + 1))
    starts[..., 1:] = tally(lines, batches * line_count).view(*batch_sizes, line_count).cumsum(-1)
    each = len(places) // max(batches, 1)
    if batch and len(places) and (starts[..., -1] != each).any():
        raise RuntimeError(
            f"in {layout} every matrix of a batch must have the same number of entries, but they "
            f"have from {int(starts[..., -1].min())} to {int(starts[..., -1].max())}"
        )
    indices = starts, places.view(*batch_sizes, each)
    return Entries(Compressed(layout, pattern.sizes, indices, block, True), values)


def arranged_like(entries: Entries, model: Pattern) -> Entries:
    """In the layout of ``model``, with its type of index."""
    pattern, values = arranged(entries, model.layout, model.block)
    dtype = model.indices[0].dtype
    if pattern.indices[0].dtype is not dtype:
        pattern = pattern.with_indices(tuple(index.to(dtype) for index in pattern.indices))
    return Entries(pattern, values)


def nonzero_entries(dense: Tensor, rank: int) -> Entries:
    """The slices along the first ``rank`` dims that hold anything but zeros."""
    present = dense.detach() != 0
    if rank < dense.ndim:
        present = present.reshape(*dense.shape[:rank], math.prod(dense.shape[rank:])).any(-1)
    pattern = Coordinates(dense.shape[:rank], present.nonzero().t().contiguous(), True)
    return Entries(pattern, gathered(dense, pattern))


def no_entries(shape: Ints, rank: int, model: Tensor) -> Entries:
    """Zeros with the dtype and device of the dense tensor ``model``."""
    indices = model.new_empty((rank, 0), dtype=tp.int64)
    return Entries(Coordinates(shape[:rank], indices), model.new_empty((0, *shape[rank:])))


def gathered(dense: Tensor, pattern: Pattern) -> Tensor:
    """A dense tensor's slices at the pattern's positions. Its dims of size 1 broadcast."""
    # They are dropped, not expanded, so that the gradient is no larger than the tensor.
    kept = [dim for dim, size in enumerate(pattern.sizes) if dense.size(dim) != 1 or size == 1]
    if len(kept) < len(pattern.sizes):
        dense = dense.squeeze([dim for dim in range(len(pattern.sizes)) if dim not in kept])
    if not kept:
        return _index(dense.unsqueeze(0), (pattern.keys(()),), 0, False)
    axes = pattern.axes
    return _index(dense, tuple(axes[dim] for dim in kept), 0, False)


def add_into(dense: Tensor, entries: Entries) -> Tensor:
    """Add the entries to a dense tensor in place, touching no other element."""
    pattern, values = entries
    target = dense if pattern.sizes else dense.unsqueeze(0)
    axes = pattern.axes or (pattern.keys(),)
    _index_put.inplace(target, axes, values.to(dense.dtype), 0, False, "sum")
    return dense


def densified(entries: Entries) -> Tensor:
    values = entries.values if entries.pattern.distinct else widened(entries.values)
    total = add_into(values.new_zeros(entries.shape), Entries(entries.pattern, values))
    return total.to(entries.values.dtype)
