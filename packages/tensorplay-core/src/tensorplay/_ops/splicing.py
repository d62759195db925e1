"""Flipping, rolling and padding: each copies runs of positions along some dims, in one pass."""

from __future__ import annotations

from collections.abc import Iterator

import tensorplay as tp
from tensorplay._C import Tensor
from tensorplay._families import shaped
from tensorplay._layouts import strides_for
from tensorplay._ops._common import with_size, wrap_dim, wrap_dims
from tensorplay._registry import op
from tensorplay._types import DType, Ints, Number, Sizes

#: The start of a run that holds the constant, and nothing of the input.
_CONSTANT = -1


def _each_run(runs: Ints) -> Iterator[Ints]:
    return zip(*[iter(runs)] * 4, strict=True)


def _spliced_layout(
    input: Tensor, runs: Ints, value: Number, keep_order: bool
) -> tuple[Ints, DType] | tuple[Ints, DType, Ints | Tensor]:
    sizes = list(input.shape)
    for dim in runs[::4]:
        sizes[dim] = 0
    for at in range(0, len(runs), 4):
        sizes[runs[at]] += runs[at + 1]
    shape = tuple(sizes)
    if input._is_contiguous:
        return shape, input.dtype
    if keep_order:
        return shape, input.dtype, input
    strides = strides_for(shape, input.memory_format()) if input.ndim in (4, 5) else None
    return (shape, input.dtype, strides) if strides else (shape, input.dtype)


def _sources(runs: Ints, shape: Ints, like: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Each spliced dim, and where its positions come from; the constant comes from past the end."""
    for spliced in dict.fromkeys(runs[::4]):
        pieces = [
            tp.full((length,), shape[dim], device=like.device)
            if start == _CONSTANT
            else tp.arange(length, device=like.device) * step + start
            for dim, length, start, step in _each_run(runs)
            if dim == spliced
        ]
        yield spliced, tp.cat(pieces)


@op(shaped(_spliced_layout))
def _splice(input: Tensor, runs: Ints, value: Number, keep_order: bool) -> Tensor:
    """``runs`` holds (dim, length, start, step) for each run; the runs of one dim lie end to end.

    The result is contiguous or channels-last, or with ``keep_order`` in the input's order of dims.
    """
    for dim, sources in _sources(runs, input.shape, input):
        border = input.new_full(with_size(input.shape, dim, 1), value)
        input = tp.cat((input, border), dim).index_select(dim, sources)
    return input


@op(shaped(lambda grad, runs, shape: (shape, grad.dtype, grad)))
def _splice_backward(grad: Tensor, runs: Ints, shape: Ints) -> Tensor:
    """Adds each element up at the position that ``_splice`` took it from."""
    for dim, sources in _sources(runs, shape, grad):
        totals = grad.new_zeros(with_size(grad.shape, dim, shape[dim] + 1))
        grad = totals.index_add(dim, sources, grad).narrow(dim, 0, shape[dim])
    return grad


def _reversals(shape: Ints, dims: Ints) -> Ints:
    runs: Ints = ()
    for dim in dims:
        runs += (dim, shape[dim], max(shape[dim] - 1, 0), -1)
    return runs


def _splice_gradient(grad: Tensor, runs: Ints, input_shape: Ints) -> Tensor:
    if grad.shape == input_shape and runs == _reversals(input_shape, runs[::4]):
        return _splice(grad, runs, 0, True)  # a flip undoes itself
    return _splice_backward(grad, runs, input_shape)


_splice.vjp(input=_splice_gradient)
_splice_backward.vjp(grad=lambda grad, runs: _splice(grad, runs, 0, False))


@op(method=True)
def flip(input: Tensor, dims: Sizes) -> Tensor:
    """A copy with the order reversed along some dims."""
    runs = _reversals(input.shape, wrap_dims(dims, input.shape)) if dims else ()
    return _splice(input, runs, 0, True) if runs else input.clone()


def _flip_existing(input: Tensor, dim: int) -> Tensor:
    if input.ndim <= dim:
        raise RuntimeError(f"needs at least {dim + 1} dims, but the shape is {tuple(input.shape)}")
    return flip(input, dim)


@op(method=True)
def flipud(input: Tensor) -> Tensor:
    """A copy with the rows in reverse order."""
    return _flip_existing(input, 0)


@op(method=True)
def fliplr(input: Tensor) -> Tensor:
    """A copy with the columns in reverse order."""
    return _flip_existing(input, 1)


@op(method=True)
def rot90(input: Tensor, k: int = 1, dims: Ints = (0, 1)) -> Tensor:
    """A copy turned by ``k`` right angles, from the first of two dims towards the second."""
    rank = input.ndim
    if (
        len(dims) != 2
        or not all(-rank <= dim < rank for dim in dims)
        or (dims[0] % rank == dims[1] % rank)
    ):
        raise RuntimeError(f"expected two different dims of shape {tuple(input.shape)}, not {dims}")
    if k % 2:
        return flip(input, dims[k % 4 == 1]).transpose(*dims)
    return flip(input, dims) if k % 4 else input.clone(memory_format=tp.contiguous_format)


@op(method=True)
def roll(input: Tensor, shifts: Ints, dims: Ints | None = None) -> Tensor:
    """A copy shifted along some dims, or as if flat. What leaves one end enters at the other."""
    if not dims and len(shifts) == 1:
        return roll(input.reshape(-1), shifts, 0).view(input.shape)
    if not dims or len(shifts) != len(dims):
        raise RuntimeError(f"expected one shift for each dim, but got {shifts} and {dims}")
    if not input.numel():
        return input.clone()
    totals: dict[int, int] = {}
    for shift, dim in zip(shifts, dims, strict=True):
        size, dim = input.size(dim), wrap_dim(dim, input.shape)
        totals[dim] = (totals.get(dim, 0) + shift) % size
    runs: Ints = ()
    for dim, shift in totals.items():
        kept = input.size(dim) - shift
        runs += (dim, shift, kept, 1, dim, kept, 0, 1)
    return _splice(input, runs, 0, False)


def _padded_dims(input: Tensor, pad: Ints) -> Iterator[Ints]:
    """(dim, size, before, after) for each dim that ``pad`` speaks of."""
    shape = input.shape
    if len(pad) % 2 or len(pad) > 2 * len(shape):
        raise RuntimeError(
            f"expected two amounts for each padded dim of shape {tuple(shape)}, but got {pad}"
        )
    for at in range(0, len(pad), 2):
        dim = len(shape) - 1 - at // 2
        yield dim, shape[dim], pad[at], pad[at + 1]


@op()
def constant_pad_nd(input: Tensor, pad: Ints, value: Number = 0) -> Tensor:
    """A copy with a border of ``value``. ``pad`` is (before, after) for each dim from the last."""
    runs: Ints = ()
    for dim, size, before, after in _padded_dims(input, pad):
        start, kept = max(-before, 0), size + min(before, 0) + min(after, 0)
        if kept < 0:
            raise RuntimeError(f"padding ({before}, {after}) removes more than dim {dim}'s {size}")
        if before or after:
            runs += (dim, max(before, 0), _CONSTANT, 0, dim, kept, start, 1)
            runs += (dim, max(after, 0), _CONSTANT, 0)
    return _splice(input, runs, value, False) if runs else input.clone()


def _border_runs(mode: str, dim: int, size: int, before: int, after: int) -> Iterator[int]:
    """The runs of the positions from ``-before`` up to ``size + after``."""
    if mode == "circular":
        # It wraps around what is left after negative amounts are cut off.
        origin, kept = max(-before, 0), size + min(before, 0) + min(after, 0)
        before, after = max(before, 0), max(after, 0)
        if max(before, after) > kept:
            raise RuntimeError(f"padding ({before}, {after}) wraps around {kept} more than once")
        yield from (dim, before, origin + kept - before, 1, dim, kept, origin, 1)
        yield from (dim, after, origin, 1)
        return
    if mode == "reflect" and max(before, after) >= size:
        raise RuntimeError(
            f"padding ({before}, {after}) must be less than {size}, the size of dim {dim}"
        )
    if size + before + after < 1:
        raise RuntimeError(f"padding ({before}, {after}) leaves nothing of dim {dim}'s {size}")
    first, end, step = -before, size + after, -(mode == "reflect")
    for low, high, anchor, slope in (
        (first, min(end, 0), 0, step),
        (max(first, 0), min(end, size), 0, 1),
        (max(first, size), end, size - 1, step),
    ):
        if low < high:
            yield from (dim, high - low, anchor + (low - anchor) * slope, slope)


def _pad_policy(input: Tensor, pad: Ints, mode: str, value: Number | None) -> str | None:
    return "float32" if mode == "replicate" or (mode == "reflect" and len(pad) < 6) else None


@op(namespace="nn.functional", autocast=_pad_policy)
def pad(input: Tensor, pad: Ints, mode: str = "constant", value: Number | None = None) -> Tensor:
    """A copy with a border: "constant", "reflect", "replicate" or "circular".

    ``pad`` is (before, after) for each dim from the last. A negative amount cuts off.
    """
    if mode == "constant":
        return constant_pad_nd(input, pad, 0 if value is None else value)
    dims = list(_padded_dims(input, pad))
    if mode not in ("reflect", "replicate", "circular"):
        raise NotImplementedError(f"there is no padding mode {mode!r}")
    if value:
        raise RuntimeError(f"padding mode {mode!r} takes no value, but got {value}")
    if not 1 <= len(dims) <= 3 or input.ndim - len(dims) not in (1, 2):
        raise NotImplementedError(
            f"mode {mode!r} pads 1 to 3 dims that follow 1 or 2 others, "
            f"but got padding {pad} for shape {tuple(input.shape)}"
        )
    if mode != "circular" and 0 in input.shape[-len(dims) - 1 :]:
        raise RuntimeError(f"only the batch may be empty, but the shape is {tuple(input.shape)}")
    return _splice(input, [part for each in dims for part in _border_runs(mode, *each)], 0, False)
