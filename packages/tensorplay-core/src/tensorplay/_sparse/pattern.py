"""Which positions a sparse tensor stores, in each layout."""

from __future__ import annotations

import math
from collections.abc import Sequence

import tensorplay as tp
from tensorplay import _state
from tensorplay._C import Tensor
from tensorplay._layouts import sparse_bsc, sparse_bsr, sparse_coo, sparse_csc, sparse_csr
from tensorplay._types import Device, Ints, Layout, Tensors

BY_ROWS, BY_COLUMNS = (sparse_csr, sparse_bsr), (sparse_csc, sparse_bsc)
BLOCKED = (sparse_bsr, sparse_bsc)
COMPRESSED = (*BY_ROWS, *BY_COLUMNS)


class Pattern:
    """The positions of a tensor's entries along its leading dims. It never changes.

    An entry is one element of those dims, in every layout: a batch or a block holds many.

    Attributes:
        sizes: The leading dims, batch dims included.
        indices: The index tensors that the layout shows its users.
        count: How many entries there are.
        distinct: No position is known to repeat. Entries that share one add up.
        ordered: The positions are distinct and in row-major order.
        block: The height and width of a block.
    """

    layout: Layout
    sizes: Ints
    indices: Tensors
    count: int
    distinct: bool
    ordered: bool
    block: Ints = (1, 1)

    @property
    def axes(self) -> Tensors:
        """For each leading dim, an int64 vector of the entries' coordinates."""
        raise NotImplementedError

    @property
    def value_shape(self) -> Ints:
        """The shape in which the layout shows its entries."""
        return (self.count,)

    def with_indices(self, indices: Tensors) -> Pattern:
        """The same pattern, over copies of its index tensors."""
        raise NotImplementedError

    def to(self, device: Device) -> Pattern:
        if device is self.indices[0].device:
            return self
        return self.with_indices(tuple(index.to(device) for index in self.indices))

    def keys(self, dims: Sequence[int] | None = None) -> Tensor:
        """Each entry's row-major position among some of the leading dims, or all of them."""
        axes, dims = self.axes, range(len(self.sizes)) if dims is None else dims
        if not dims:
            return self.indices[0].new_zeros(self.count, dtype=tp.int64)
        return ravel([axes[dim] for dim in dims], [self.sizes[dim] for dim in dims])


class Coordinates(Pattern):
    layout = sparse_coo

    def __init__(
        self, sizes: Sequence[int], indices: Tensor, ordered: bool = False, distinct: bool = False
    ) -> None:
        self.sizes, self.indices, self.count = tuple(sizes), (indices,), indices.size(1)
        self.ordered = ordered or self.count < 2
        self.distinct = distinct or self.ordered

    @property
    def axes(self) -> Tensors:
        return self.indices[0].unbind(0)

    def with_indices(self, indices: Tensors) -> Pattern:
        return Coordinates(self.sizes, indices[0], self.ordered, self.distinct)


class Compressed(Pattern):
    """Where each line of blocks starts, and each block's place in its line."""

    def __init__(
        self, layout: Layout, sizes: Sequence[int], indices: Tensors, block: Ints, distinct: bool
    ) -> None:
        self.layout, self.sizes, self.indices, self.block = layout, tuple(sizes), indices, block
        self.count = indices[1].numel() * math.prod(block)
        self.distinct, self.ordered = distinct, distinct and layout is sparse_csr
        self._expanded: tuple[list[int], Tensors] | None = None

    @property
    def axes(self) -> Tensors:
        versions = [index._version for index in self.indices]
        if self._expanded is None or self._expanded[0] != versions:
            # They outlive this call, and a later one may have to save them for a backward pass.
            with _state.switched(_state.INFERENCE, 0):
                self._expanded = versions, self._expand()
        return self._expanded[1]

    def _expand(self) -> Tensors:
        starts, places = self.indices
        lengths = (starts[..., 1:] - starts[..., :-1]).reshape(-1).long()
        lines = tp.repeat_interleave(lengths, output_size=places.numel())
        *batch, major = unravel(lines, (*self.sizes[:-2], starts.size(-1) - 1))
        minor = places.reshape(-1).long()
        rows, columns = (major, minor) if self.layout in BY_ROWS else (minor, major)
        if self.block == (1, 1):
            return (*batch, rows, columns)
        down, across = unravel(tp.arange(math.prod(self.block), device=rows.device), self.block)
        return (
            *(axis.repeat_interleave(len(down)) for axis in batch),
            (rows.unsqueeze(1) * self.block[0] + down).view(-1),
            (columns.unsqueeze(1) * self.block[1] + across).view(-1),
        )

    @property
    def value_shape(self) -> Ints:
        return (*self.indices[1].shape, *(self.block if self.layout in BLOCKED else ()))

    def with_indices(self, indices: Tensors) -> Pattern:
        return Compressed(self.layout, self.sizes, indices, self.block, self.distinct)


def ravel(axes: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
    keys = axes[0]
    for axis, size in zip(axes[1:], sizes[1:], strict=True):
        keys = axis.add(keys, alpha=size)
    return keys


def unravel(keys: Tensor, sizes: Sequence[int]) -> Tensors:
    axes = []
    for size in sizes[:0:-1]:
        axes.append(keys % max(size, 1))
        keys = keys // max(size, 1)
    return (keys, *axes[::-1]) if sizes else ()


def grouped(keys: Tensor) -> tuple[Tensor, Tensor]:
    """One position of each distinct key, in rising order, and each position's rank among those."""
    ordered, order = keys.sort()
    starts = tp.ones_like(keys, dtype=tp.bool)
    starts[1:] = ordered[1:] != ordered[:-1]
    return order[starts], tp.empty_like(order).scatter_(0, order, starts.cumsum(0) - 1)


def tally(keys: Tensor, size: int) -> Tensor:
    """How often each of ``range(size)`` occurs."""
    return keys.new_zeros(size).index_add_(0, keys, keys.new_ones(()).expand(len(keys)))


def matches(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Every pair of positions at which two vectors hold the same key, in the first one's order."""
    ordered, order = second.sort()
    first = first.contiguous()
    starts = tp.searchsorted(ordered, first)
    counts = tp.searchsorted(ordered, first, right=True) - starts
    left = tp.repeat_interleave(counts)
    shifts = starts + counts - counts.cumsum(0)
    return left, order[tp.arange(len(left), device=left.device) + shifts[left]]
