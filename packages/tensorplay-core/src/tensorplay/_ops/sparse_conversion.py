"""Converting between layouts, and reading the parts of a sparse tensor."""

from __future__ import annotations

from collections.abc import Callable

import tensorplay as tp
from tensorplay._C import Node, Tensor
from tensorplay._layouts import sparse_bsc, sparse_bsr, sparse_coo, sparse_csc, sparse_csr
from tensorplay._registry import op, tensor_method, tensor_property
from tensorplay._sparse.entries import (
    Entries,
    arranged,
    arranged_like,
    coalesced,
    densified,
    no_entries,
    nonzero_entries,
)
from tensorplay._sparse.pattern import (
    BLOCKED,
    BY_COLUMNS,
    BY_ROWS,
    COMPRESSED,
    Coordinates,
    Pattern,
)
from tensorplay._sparse.tensor import assemble, entries_of, is_sparse, stored, values_at
from tensorplay._types import DType, Ints, Layout

_method = op(namespace=None, method=True)


def _pattern(tensor: Tensor, *layouts: Layout) -> Pattern:
    if tensor.layout not in layouts:
        raise RuntimeError(f"expected layout {' or '.join(map(str, layouts))}, not {tensor.layout}")
    return stored(tensor).pattern


class ToDenseBackward(Node):
    """The whole gradient, in the input's layout."""

    pattern: Pattern

    def apply(self, grad: Tensor | None) -> tuple[Tensor | None]:
        if grad is None or is_sparse(grad):
            return (grad,)
        entries = nonzero_entries(grad, len(self.pattern.sizes))
        return (assemble(arranged_like(entries, self.pattern)),)


@_method
def to_dense(
    input: Tensor, dtype: DType | None = None, *, masked_grad: bool | None = None
) -> Tensor:
    """The tensor in the strided layout.

    With ``masked_grad=False``, positions that are not stored get a gradient too.
    """
    if not is_sparse(input):
        dense = input
    elif masked_grad is False and input.requires_grad and tp.is_grad_enabled():
        dense, node = densified(stored(input)), ToDenseBackward()
        node.pattern = stored(input).pattern
        node._connect((input,))
        node._adopt((dense,), ())
    else:
        dense = densified(entries_of(input, False))
    return dense if dtype is None else dense.to(dtype)


@_method
def to_sparse(
    input: Tensor,
    sparse_dim: int | None = None,
    *,
    layout: Layout | None = None,
    blocksize: Ints | None = None,
    dense_dim: int | None = None,
) -> Tensor:
    """The tensor in a sparse layout, COO by default.

    Of a strided tensor, the last ``dense_dim`` dims, or all after the first ``sparse_dim``, stay
    dense, and every slice over them that is not all zeros is stored.
    """
    layout = layout or sparse_coo
    if layout is not sparse_coo and layout not in COMPRESSED:
        raise RuntimeError(f"expected a sparse layout, but got {layout}")
    if blocksize is None and layout in BLOCKED and input.layout in BLOCKED:
        blocksize = stored(input).pattern.block
    block = (1, 1) if blocksize is None else blocksize
    if (blocksize is None) == (layout in BLOCKED) or len(block) != 2 or min(block) < 1:
        needs = "two positive numbers as" if layout in BLOCKED else "no"
        raise RuntimeError(f"{layout} takes {needs} blocksize, but got {blocksize}")
    ranks = {sparse_dim, None if dense_dim is None else input.ndim - dense_dim} - {None}
    if is_sparse(input):
        ranks.add(len(stored(input).pattern.sizes))
    rank = input.ndim if not ranks else ranks.pop()
    if ranks or rank is None or not 0 <= rank <= input.ndim:
        raise RuntimeError(
            f"sparse_dim={sparse_dim} and dense_dim={dense_dim} do not suit a {input.layout} "
            f"tensor of shape {tuple(input.shape)}"
        )
    if not is_sparse(input):
        return assemble(arranged(nonzero_entries(input, rank), layout, block))
    if input.layout is layout and stored(input).pattern.block == block:
        return input
    pattern, values = arranged(entries_of(input, False), layout, block)
    return assemble(Entries(pattern, values.clone()))


@_method
def to_sparse_coo(input: Tensor) -> Tensor:
    """The tensor as a list of coordinates and values."""
    return to_sparse(input)


@_method
def to_sparse_csr(input: Tensor, dense_dim: int | None = None) -> Tensor:
    """The tensor in compressed sparse rows."""
    return to_sparse(input, layout=sparse_csr, dense_dim=dense_dim)


@_method
def to_sparse_csc(input: Tensor, dense_dim: int | None = None) -> Tensor:
    """The tensor in compressed sparse columns."""
    return to_sparse(input, layout=sparse_csc, dense_dim=dense_dim)


@_method
def to_sparse_bsr(input: Tensor, blocksize: Ints, dense_dim: int | None = None) -> Tensor:
    """The tensor in compressed sparse rows of blocks."""
    return to_sparse(input, layout=sparse_bsr, blocksize=blocksize, dense_dim=dense_dim)


@_method
def to_sparse_bsc(input: Tensor, blocksize: Ints, dense_dim: int | None = None) -> Tensor:
    """The tensor in compressed sparse columns of blocks."""
    return to_sparse(input, layout=sparse_bsc, blocksize=blocksize, dense_dim=dense_dim)


@_method
def sparse_mask(input: Tensor, mask: Tensor) -> Tensor:
    """A tensor with the layout and positions of the sparse ``mask``, and this one's values."""
    if input.shape != mask.shape:
        raise RuntimeError(
            f"the mask has shape {tuple(mask.shape)}, but the tensor has {tuple(input.shape)}"
        )
    pattern = entries_of(mask.detach()).pattern
    return assemble(Entries(pattern, values_at(input, pattern)))


@_method
def coalesce(input: Tensor) -> Tensor:
    """A COO tensor with its positions sorted, and the values at each added up."""
    if _pattern(input, sparse_coo).ordered:
        return input
    return assemble(coalesced(entries_of(input)))


@_method
def is_coalesced(input: Tensor) -> bool:
    """Whether a COO tensor's positions are known to be sorted and distinct."""
    return _pattern(input, sparse_coo).ordered


def _require_coalesced(tensor: Tensor) -> None:
    if not is_coalesced(tensor):
        raise RuntimeError("the tensor is uncoalesced, so positions may repeat; call coalesce()")


@_method
def indices(input: Tensor) -> Tensor:
    """The positions of a coalesced COO tensor: a row per sparse dim, and a column per value."""
    _require_coalesced(input)
    return _indices(input)


def _shown(entries: Entries) -> Tensor:
    return entries.values.view(*entries.pattern.value_shape, *entries.values.shape[1:])


@_method
def values(input: Tensor) -> Tensor:
    """A view of a sparse tensor's stored values. A COO tensor must be coalesced."""
    if input.layout is sparse_coo:
        _require_coalesced(input)
    if not stored(input).pattern.distinct and input.requires_grad and tp.is_grad_enabled():
        raise RuntimeError(
            "values have a gradient only if each line's indices are sorted and distinct"
        )
    return _shown(entries_of(input, False))


@tensor_method
def _indices(self: Tensor) -> Tensor:
    return _pattern(self, sparse_coo).indices[0].detach()


@tensor_method
def _values(self: Tensor) -> Tensor:
    return _shown(stored(self)).detach()


@tensor_method
def _nnz(self: Tensor) -> int:
    return stored(self).pattern.indices[-1].size(-1)


@tensor_method
def _coalesced_(self: Tensor, coalesced: bool) -> Tensor:
    pattern = _pattern(self, sparse_coo)
    marked = Coordinates(pattern.sizes, pattern.indices[0], coalesced)
    self._payload.entries = Entries(marked, stored(self).values)
    return self


def _declare_indices(name: str, layouts: tuple[Layout, ...], which: int, what: str) -> None:
    def read(input: Tensor) -> Tensor:
        return _pattern(input, *layouts).indices[which].detach()

    read.__doc__ = f"{what}, in a {layouts[0]._name} or {layouts[1]._name} tensor."
    op(namespace=None, method=True, name=name)(read)


_declare_indices("crow_indices", BY_ROWS, 0, "Where each row's values start")
_declare_indices("col_indices", BY_ROWS, 1, "The column of each value")
_declare_indices("ccol_indices", BY_COLUMNS, 0, "Where each column's values start")
_declare_indices("row_indices", BY_COLUMNS, 1, "The row of each value")


@_method
def sparse_dim(input: Tensor) -> int:
    """How many dims the indices address, batch dims apart."""
    if input.layout in COMPRESSED:
        return 2
    return input.ndim - dense_dim(input)


@_method
def dense_dim(input: Tensor) -> int:
    """How many of the last dims are stored in full."""
    return stored(input).values.ndim - 1 if is_sparse(input) else input.ndim


@tensor_property
def is_sparse_csr(self: Tensor) -> bool:
    return self.layout is sparse_csr


def _resized(
    input: Tensor, size: Ints, rank: int, dense: int, fill: Callable[[Entries], Entries]
) -> Tensor:
    _pattern(input, sparse_coo)
    if input.requires_grad:
        raise RuntimeError("cannot resize a tensor that requires grad")
    if min(rank, dense) < 0 or rank + dense != len(size):
        raise RuntimeError(f"size {size} does not have {rank} sparse and {dense} dense dims")
    input.data = assemble(fill(no_entries(size, rank, stored(input).values)))
    tp._C.advance_version(input)
    return input


@_method
def sparse_resize_and_clear_(input: Tensor, size: Ints, sparse_dim: int, dense_dim: int) -> Tensor:
    """Make a COO tensor all zeros, in a new shape."""
    return _resized(input, size, sparse_dim, dense_dim, lambda empty: empty)


@_method
def sparse_resize_(input: Tensor, size: Ints, sparse_dim: int, dense_dim: int) -> Tensor:
    """Give a COO tensor a new shape. If it has entries, its dims may only grow, by zeros."""

    def keep(empty: Entries) -> Entries:
        pattern, old = stored(input)
        if not pattern.count:
            return empty
        same = (len(pattern.sizes), old.ndim - 1) == (sparse_dim, dense_dim)
        if not same or any(new < had for new, had in zip(size, input.shape, strict=True)):
            raise RuntimeError(
                f"a tensor with entries cannot shrink or change its sparse dims, but shape "
                f"{tuple(input.shape)} with {len(pattern.sizes)} would become {size} "
                f"with {sparse_dim}"
            )
        grown = old.new_zeros((pattern.count, *size[sparse_dim:]))
        grown[tuple(map(slice, old.shape))] = old
        return Entries(Coordinates(size[:sparse_dim], pattern.indices[0], pattern.ordered), grown)

    return _resized(input, size, sparse_dim, dense_dim, keep)


@op(method=True)
def resize_as_sparse_(input: Tensor, the_template: Tensor) -> Tensor:
    """``sparse_resize_`` to the shape and the sparse dims of another tensor."""
    return sparse_resize_(
        input, the_template.shape, sparse_dim(the_template), dense_dim(the_template)
    )
