"""The primitive views: other ways to see a tensor's memory."""

from __future__ import annotations

import math
from typing import Any

import tensorplay as tp
from tensorplay import _C
from tensorplay._C import Tensor
from tensorplay._families import Family, view_by
from tensorplay._ops._common import with_size, wrap_dim
from tensorplay._registry import op
from tensorplay._types import DType, Ints, Sizes


@op(view_by("view"))
def _view(input: Tensor, size: Sizes) -> Tensor: ...


_view.vjp(input=lambda grad, input_shape: grad.reshape(input_shape))


@op(view_by(lambda input: (input.shape, input.stride(), input.storage_offset())))
def _alias(input: Tensor) -> Tensor: ...


_alias.vjp(input=lambda grad: grad)


@op(Family("detach"), method=True, differentiable=0)
def detach(input: Tensor) -> Tensor:
    """The same memory, outside the graph."""


@op(view_by("expand"), namespace=None, method=True, aliases=[".broadcast_to", "broadcast_to"])
def expand(input: Tensor, size: Sizes) -> Tensor:
    """A view in which dims of size 1, and new leading dims, repeat. -1 keeps a size."""


expand.vjp(input=lambda grad: grad)


@op(view_by("permute"), method=True)
def permute(input: Tensor, dims: Sizes) -> Tensor:
    """A view with the dims in the order given."""


permute.vjp(
    input=lambda grad, dims: grad.permute(
        sorted(range(len(dims)), key=lambda at: dims[at] % len(dims))
    )
)


@op(view_by("transpose"), method=True, aliases=["swapdims"])
def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """A view with two dims exchanged."""


transpose.vjp(input=lambda grad, dim0, dim1: grad.transpose(dim0, dim1))


@op(view_by("unsqueeze"), method=True)
def unsqueeze(input: Tensor, dim: int) -> Tensor:
    """A view with a new dim of size 1."""


unsqueeze.vjp(input=lambda grad, dim: grad.squeeze(dim))


@op(view_by("squeeze"), method=True)
def squeeze(input: Tensor, dim: Sizes | None = None) -> Tensor:
    """A view without the dims of size 1, or without those of them that are given."""


squeeze.vjp(input=lambda grad, input_shape: grad.view(input_shape))


def placed(grad: Tensor, shape: Ints, view: _C.Op[Tensor], *args: Any) -> Tensor:
    """The gradient of a view that shows some elements once: zeros, but for those."""
    whole = grad.new_zeros(shape)
    view(whole, *args).copy_(grad)
    return whole


@op(view_by("select"), method=True)
def select(input: Tensor, dim: int, index: int) -> Tensor:
    """A view of one position along a dim, without that dim."""


select.vjp(
    input=lambda grad, input_shape, dim, index: placed(grad, input_shape, select, dim, index)
)


@op(view_by("slice"), namespace=None, method=True)
def slice(
    input: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    """A view of ``start:end:step`` along a dim."""


slice.vjp(
    input=lambda grad, input_shape, dim, start, end, step: placed(
        grad, input_shape, slice, dim, start, end, step
    )
)


@op(view_by("split"), method=True, aliases=["unsafe_split_with_sizes"])
def split_with_sizes(input: Tensor, split_sizes: Ints, dim: int = 0) -> tuple[Tensor, ...]:
    """Views of consecutive pieces along a dim."""


def _joined(grads: tuple[Tensor | None, ...], shape: Ints, sizes: Ints, dim: int) -> Tensor:
    model = next(grad for grad in grads if grad is not None)
    zero = model.new_zeros(()) if any(grad is None for grad in grads) else model
    pieces = zip(grads, sizes, strict=True)
    return tp.cat(
        [
            zero.expand(with_size(shape, dim, size)) if grad is None else grad
            for grad, size in pieces
        ],
        dim,
    )


split_with_sizes.vjp(
    input=lambda grads, input_shape, split_sizes, dim: _joined(grads, input_shape, split_sizes, dim)
)


@op(view_by("unbind"), method=True)
def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """A view of each position along a dim."""


unbind.vjp(
    input=lambda grads, input_shape, dim: _joined(
        tuple(None if grad is None else grad.unsqueeze(dim) for grad in grads),
        input_shape,
        (1,) * len(grads),
        dim,
    )
)


@op(view_by(lambda input, size, stride, shift: (size, stride, input.storage_offset() + shift)))
def _restride(input: Tensor, size: Ints, stride: Ints, shift: int) -> Tensor:
    """Any layout over the input's storage, starting ``shift`` elements from where it starts."""


def _restride_gradient(
    grad: Tensor, input_shape: Ints, input_strides: Ints, stride: Ints, shift: int
) -> Tensor:
    """Add the gradient up by position in the storage, and read it back at the input's."""
    if not grad.numel() or not math.prod(input_shape):
        return grad.new_zeros(input_shape)

    def positions(shape: Ints, strides: Ints, start: int) -> Tensor:
        found = tp.full((), start, device=grad.device)
        for size, step in zip(shape, strides, strict=True):
            found = found.unsqueeze(-1) + tp.arange(size, device=grad.device) * step
        return found.reshape(-1)

    written = positions(grad.shape, stride, max(shift, 0))
    read = positions(input_shape, input_strides, max(-shift, 0))
    extents = [(grad.shape, stride), (input_shape, input_strides)]
    span = (
        abs(shift)
        + 1
        + max(sum((n - 1) * s for n, s in zip(*each, strict=True)) for each in extents)
    )
    totals = grad.new_zeros(span).index_add(0, written, grad.reshape(-1))
    sharers = read.new_zeros(span).index_add(0, read, tp.ones_like(read))
    return (totals[read] / sharers[read]).view(input_shape)


_restride.vjp(input=_restride_gradient)


@op(view_by("reinterpret"), differentiable=0)
def _view_dtype(input: Tensor, dtype: DType) -> Tensor: ...


def _as_real(input: Tensor) -> tuple[Ints, Ints, int, DType]:
    if not input.is_complex():
        raise RuntimeError(f"expected a complex tensor, but got {input.dtype}")
    strides = (*(2 * stride for stride in input.stride()), 1)
    return (*input.shape, 2), strides, 2 * input.storage_offset(), input.dtype.to_real()


@op(view_by(_as_real))
def view_as_real(input: Tensor) -> Tensor:
    """A view of a complex tensor with the two parts along a new last dim."""


view_as_real.vjp(
    input=lambda grad: tp.view_as_complex(grad.clone(memory_format=tp.contiguous_format))
)


def _as_complex(input: Tensor) -> tuple[Ints, Ints, int, DType]:
    if input.dtype not in (tp.float32, tp.float64):
        raise RuntimeError(f"expected a float32 or float64 tensor, but got {input.dtype}")
    shape, strides, offset = tuple(input.shape), input.stride(), input.storage_offset()
    odd = any(stride % 2 and size != 1 for size, stride in zip(shape[:-1], strides, strict=False))
    if shape[-1:] != (2,) or strides[-1] != 1 or odd or offset % 2:
        raise RuntimeError(
            "expected a last dimension of size 2 and stride 1, and other strides and offset that "
            f"are even, but got shape {shape}, strides {strides} and offset {offset}"
        )
    return (
        shape[:-1],
        tuple(stride // 2 for stride in strides[:-1]),
        offset // 2,
        input.dtype.to_complex(),
    )


@op(view_by(_as_complex), autocast="float32")
def view_as_complex(input: Tensor) -> Tensor:
    """A complex view of a tensor whose last dim holds the two parts."""


view_as_complex.vjp(input=lambda grad: view_as_real(grad))


def _diagonal_layout(input: Tensor, offset: int, dim1: int, dim2: int) -> tuple[Ints, Ints, int]:
    shape, strides = input.shape, input.stride()
    rows, columns = wrap_dim(dim1, shape), wrap_dim(dim2, shape)
    if rows == columns:
        raise RuntimeError(f"diagonal dimensions cannot be identical: {dim1} and {dim2}")
    down, across = max(-offset, 0), max(offset, 0)
    length = max(min(shape[rows] - down, shape[columns] - across), 0)
    others = [dim for dim in range(len(shape)) if dim not in (rows, columns)]
    return (
        (*(shape[dim] for dim in others), length),
        (*(strides[dim] for dim in others), strides[rows] + strides[columns]),
        input.storage_offset()
        + (down * strides[rows] + across * strides[columns] if length else 0),
    )


@op(view_by(_diagonal_layout), method=True)
def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """A view of a diagonal of two dims, as a new last dim. A positive offset is above the main."""


diagonal.vjp(
    input=lambda grad, input_shape, offset, dim1, dim2: placed(
        grad, input_shape, diagonal, offset, dim1, dim2
    )
)


def _windows_layout(input: Tensor, dimension: int, size: int, step: int) -> tuple[Ints, Ints, int]:
    shape, strides = input.shape, input.stride()
    dim = wrap_dim(dimension, shape)
    length = shape[dim] if shape else 1
    if not 0 <= size <= length or step <= 0:
        raise RuntimeError(
            f"cannot take windows of size {size} at step {step} from dim {dim} of size {length}"
        )
    if not shape:
        return (size,), (1,), input.storage_offset()
    return (
        (*with_size(shape, dim, (length - size) // step + 1), size),
        (*with_size(strides, dim, strides[dim] * min(step, length + 1)), strides[dim]),
        input.storage_offset(),
    )


@op(view_by(_windows_layout), namespace=None, method=True)
def unfold(input: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """A view of the windows of ``size`` along a dim, ``step`` apart, each in a new last dim."""


def _windows_gradient(
    grad: Tensor, input_shape: Ints, dimension: int, size: int, step: int
) -> Tensor:
    if not input_shape:
        return grad.sum()
    if step >= size:
        return placed(grad, input_shape, unfold, dimension, size, step)
    dim = wrap_dim(dimension, input_shape)
    positions = tp.arange(input_shape[dim], device=grad.device).unfold(0, size, step)
    laid_out = grad.movedim(-1, dim + 1).flatten(dim, dim + 1)
    return grad.new_zeros(input_shape).index_add_(dim, positions.flatten(), laid_out)


unfold.vjp(input=_windows_gradient)
