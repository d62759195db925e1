"""Making sparse tensors from their indices and values."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import tensorplay as tp
from tensorplay._C import Tensor
from tensorplay._layouts import sparse_bsc, sparse_bsr, sparse_coo, sparse_csc, sparse_csr
from tensorplay._registry import op
from tensorplay._sparse.entries import Entries, arranged, no_entries
from tensorplay._sparse.pattern import BLOCKED, BY_ROWS, COMPRESSED, Compressed, Coordinates
from tensorplay._sparse.tensor import assemble
from tensorplay._types import Device, DType, Ints, Layout


class check_sparse_tensor_invariants:
    """Whether constructors refuse indices that are out of order, as a context or a decorator.

    Shapes and bounds are always checked.
    """

    __module__ = "tensorplay.sparse"
    _enabled = False

    def __init__(self, enable: bool = True) -> None:
        self._wanted = enable
        self._previous: list[bool] = []

    @staticmethod
    def is_enabled() -> bool:
        """The setting, which holds for all threads."""
        return check_sparse_tensor_invariants._enabled

    @staticmethod
    def enable() -> None:
        """Check from now on."""
        check_sparse_tensor_invariants._enabled = True

    @staticmethod
    def disable() -> None:
        """Stop checking."""
        check_sparse_tensor_invariants._enabled = False

    def __enter__(self) -> None:
        self._previous.append(self.is_enabled())
        check_sparse_tensor_invariants._enabled = self._wanted

    def __exit__(self, *error: object) -> None:
        check_sparse_tensor_invariants._enabled = self._previous.pop()

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def checking(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        return checking


def _is_strict(check_invariants: bool | None) -> bool:
    if check_invariants is None:
        return check_sparse_tensor_invariants.is_enabled()
    return check_invariants


def _dense(name: str, data: Any, dtype: DType | None, device: Device | None) -> Tensor:
    tensor = tp.as_tensor(data, dtype=dtype, device=device)
    if tensor.layout is not tp.strided:
        raise RuntimeError(f"the {name} must be strided, but have layout {tensor.layout}")
    return tensor


def _check_bounds(index: Tensor, size: int, what: str) -> None:
    if index.numel() and not index.is_meta:
        for extreme in (int(index.min()), int(index.max())):
            if not 0 <= extreme < size:
                raise RuntimeError(f"index {extreme} is out of bounds for {what}, of size {size}")


def _extent(index: Tensor) -> int:
    return max(int(index.max()) + 1, 0) if index.numel() else 0


def _finished(entries: Entries, requires_grad: bool, pin_memory: bool) -> Tensor:
    pattern, values = entries
    if pin_memory:
        pattern = pattern.with_indices(tuple(index.pin_memory() for index in pattern.indices))
        values = values.pin_memory()
    made = assemble(Entries(pattern, values))
    return made.requires_grad_() if requires_grad else made


def sparse_zeros(size: Ints, layout: Layout, dtype: DType | None, device: Device | None) -> Tensor:
    """A tensor with no entries."""
    if layout is not sparse_coo and layout not in COMPRESSED:
        raise TypeError(f"argument 'layout' must be a layout, not {layout!r}")
    if layout in BLOCKED:
        raise RuntimeError(f"{layout} needs a block size, which to_sparse() takes")
    tp.empty(size, device="meta")  # checks the size
    return assemble(
        arranged(no_entries(size, len(size), tp.empty(0, dtype=dtype, device=device)), layout)
    )


@op()
def sparse_coo_tensor(
    indices: Any = None,
    values: Any = None,
    size: Ints | None = None,
    *,
    dtype: DType | None = None,
    device: Device | None = None,
    pin_memory: bool = False,
    requires_grad: bool = False,
    check_invariants: bool | None = None,
    is_coalesced: bool | None = None,
) -> Tensor:
    """A sparse tensor with ``values[i]`` at ``indices[:, i]``, sharing their memory.

    Values at one position add up. Without ``size`` it is just large enough, and with a size alone
    it is all zeros. If ``is_coalesced`` is claimed for indices that are not sorted and distinct,
    ``check_invariants`` makes that an error; otherwise the tensor is not marked as coalesced.
    """
    if values is None:
        if (indices is None) == (size is None):
            raise TypeError("expected indices and values, or a size alone")
        empty = tp.empty(indices if size is None else size, device="meta")
        nothing = no_entries(empty.shape, empty.ndim, tp.empty(0, dtype=dtype, device=device))
        return _finished(nothing, requires_grad, pin_memory)
    values = _dense("values", values, dtype, device)
    values = values if values.ndim else values.view(1)
    indices = _dense("indices", indices, tp.int64, values.device).detach()
    if indices.ndim != 2 or indices.size(1) != len(values):
        raise RuntimeError(
            f"indices must have shape (sparse dims, {len(values)}) for values of shape "
            f"{tuple(values.shape)}, but have {tuple(indices.shape)}"
        )
    rank, dense = len(indices), tuple(values.shape[1:])
    size = (*map(_extent, indices), *dense) if size is None else size
    if len(size) != rank + len(dense) or size[rank:] != dense:
        raise RuntimeError(f"size {size} is not {rank} sparse dims followed by the dense {dense}")
    pattern = Coordinates(size[:rank], indices)
    for dim, axis in enumerate(pattern.axes):
        _check_bounds(axis, size[dim], f"dim {dim}")
    if is_coalesced:
        keys = pattern.keys()
        ordered = keys.is_meta or bool((keys[1:] > keys[:-1]).all())
        if not ordered and _is_strict(check_invariants):
            raise RuntimeError("is_coalesced is set, but the indices are not sorted and distinct")
        pattern = Coordinates(pattern.sizes, indices, ordered)
    return _finished(Entries(pattern, values), requires_grad, pin_memory)


def _check_lines(starts: Tensor, places: Tensor) -> bool:
    """Check the compressed indices, and say whether the places rise within each line."""
    count = places.size(-1)
    rising = (starts[..., 1:] >= starts[..., :-1]).all()
    if not (rising & (starts[..., 0] == 0).all() & (starts[..., -1] == count).all()):
        raise RuntimeError(
            f"the compressed indices must rise from 0 to the {count} values without falling, "
            f"but are {starts}"
        )
    fine = places.new_zeros((*places.shape[:-1], count + 1), dtype=tp.bool)
    fine[..., 1:count] = places[..., 1:] > places[..., :-1]
    return bool(fine.scatter_(-1, starts.long(), True).all())


@op()
def sparse_compressed_tensor(
    compressed_indices: Any,
    plain_indices: Any,
    values: Any,
    size: Ints | None = None,
    *,
    dtype: DType | None = None,
    layout: Layout | None = None,
    device: Device | None = None,
    pin_memory: bool = False,
    requires_grad: bool = False,
    check_invariants: bool | None = None,
) -> Tensor:
    """A tensor in CSR, CSC, BSR or BSC, as ``layout`` says.

    Line ``i`` holds the values from ``compressed_indices[i]`` up to ``compressed_indices[i + 1]``,
    at the places in ``plain_indices``. Leading dims of all three are a batch. ``check_invariants``
    refuses places that are not sorted and distinct within a line.
    """
    if layout is None or layout not in COMPRESSED:
        raise RuntimeError(f"expected a compressed sparse layout, but got {layout}")
    values = _dense("values", values, dtype, device)
    starts, places = (
        _dense(
            "indices", each, None if hasattr(each, "dtype") else tp.int64, values.device
        ).detach()
        for each in (compressed_indices, plain_indices)
    )
    if starts.dtype is not places.dtype or starts.dtype not in (tp.int32, tp.int64):
        raise RuntimeError(
            f"the indices must both be int32 or both int64, not {starts.dtype} and {places.dtype}"
        )
    blocked, rank = layout in BLOCKED, places.ndim
    batch, rest = tuple(places.shape[:-1]), tuple(values.shape[rank:])
    block, dense = (rest[:2], rest[2:]) if blocked else ((1, 1), rest)
    fits = starts.ndim == rank > 0 and starts.shape[:-1] == batch and starts.size(-1) > 0
    if not fits or values.shape[:rank] != places.shape or len(block) < 2 or 0 in block:
        raise RuntimeError(
            "expected shapes (*batch, lines + 1), (*batch, nnz) and "
            f"(*batch, nnz, {'height, width, ' * blocked}*dense), but got {tuple(starts.shape)}, "
            f"{tuple(places.shape)} and {tuple(values.shape)}"
        )
    lines, turn = starts.size(-1) - 1, 1 if layout in BY_ROWS else -1
    length = _extent(places) if size is None else 0
    if size is not None and len(size) > rank:
        length = size[rank - 1 : rank + 1][::turn][1] // block[::turn][1]
    rows, columns = (lines, length)[::turn]
    sizes = (*batch, rows * block[0], columns * block[1])
    if size is not None and size != (*sizes, *dense):
        raise RuntimeError(
            f"size {size} does not suit a batch of {batch}, {lines} compressed lines, "
            f"blocks of {block} and dense dims {dense}"
        )
    _check_bounds(places, length, "the plain dim")
    distinct = values.is_meta or _check_lines(starts, places)
    if not distinct and _is_strict(check_invariants):
        raise RuntimeError("the plain indices must be sorted and distinct within each line")
    pattern = Compressed(layout, sizes, (starts, places), block, distinct)
    flat = values.reshape(places.numel() * math.prod(block), *dense)
    return _finished(Entries(pattern, flat), requires_grad, pin_memory)


def _declare_compressed(wanted: Layout, what: str) -> None:
    def build(indices: tuple[Any, ...], layout: Layout | None, **options: Any) -> Tensor:
        if layout not in (None, wanted):
            raise RuntimeError(f"the layout must be {wanted}, not {layout}")
        return sparse_compressed_tensor(*indices, layout=wanted, **options)

    def by_rows(
        crow_indices: Any,
        col_indices: Any,
        values: Any,
        size: Ints | None = None,
        *,
        dtype: DType | None = None,
        layout: Layout | None = None,
        device: Device | None = None,
        pin_memory: bool = False,
        requires_grad: bool = False,
        check_invariants: bool | None = None,
    ) -> Tensor:
        return build(
            (crow_indices, col_indices, values, size), layout, dtype=dtype, device=device,
            pin_memory=pin_memory, requires_grad=requires_grad, check_invariants=check_invariants,
        )  # fmt: skip

    def by_columns(
        ccol_indices: Any,
        row_indices: Any,
        values: Any,
        size: Ints | None = None,
        *,
        dtype: DType | None = None,
        layout: Layout | None = None,
        device: Device | None = None,
        pin_memory: bool = False,
        requires_grad: bool = False,
        check_invariants: bool | None = None,
    ) -> Tensor:
        return build(
            (ccol_indices, row_indices, values, size), layout, dtype=dtype, device=device,
            pin_memory=pin_memory, requires_grad=requires_grad, check_invariants=check_invariants,
        )  # fmt: skip

    function: Any = by_rows if wanted in BY_ROWS else by_columns
    function.__doc__ = f"``sparse_compressed_tensor`` whose lines are {what}."
    op(name=f"{wanted._name}_tensor")(function)


_declare_compressed(sparse_csr, "rows")
_declare_compressed(sparse_csc, "columns")
_declare_compressed(sparse_bsr, "rows of blocks")
_declare_compressed(sparse_bsc, "columns of blocks")
