"""Joining and repeating tensors."""

from __future__ import annotations

import operator
from typing import Any

import tensorplay as tp
from tensorplay._C import Tensor
from tensorplay._families import Family
from tensorplay._ops._common import with_size, wrap_dim
from tensorplay._registry import op
from tensorplay._types import Ints, Operand, Sizes, Tensors


@op(Family("concatenate"), aliases=["concat", "concatenate"], autocast="promote")
def cat(tensors: Tensors, dim: int = 0) -> Tensor:
    """The tensors end to end along a dim."""
    parts = [tensor for tensor in tensors if tensor.shape != (0,)] or list(tensors)
    shape = list(parts[0].shape)
    shape[dim] = sum(part.size(dim) for part in parts)
    dtype = tp._C.result_dtype(*tensors)
    whole = parts[0].new_empty(shape, dtype=dtype)
    for piece, part in zip(
        whole.split([part.size(dim) for part in parts], dim), parts, strict=True
    ):
        piece.copy_(part)
    return whole


def _cat_gradient(grad: Tensor, tensors_shape: tuple[Ints, ...], dim: int) -> Any:
    if grad.shape == (0,):
        return [grad] * len(tensors_shape)
    pieces = grad.split_with_sizes(
        [0 if shape == (0,) else shape[dim] for shape in tensors_shape], dim
    )
    return [
        piece.reshape(0) if shape == (0,) else piece
        for piece, shape in zip(pieces, tensors_shape, strict=True)
    ]


cat.vjp(tensors=_cat_gradient)


@op(autocast="promote")
def stack(tensors: Tensors, dim: int = 0) -> Tensor:
    """Tensors of one shape, joined along a new dim."""
    if not tensors:
        raise RuntimeError("expects a non-empty list of tensors")
    shape = tensors[0].shape
    for position, tensor in enumerate(tensors):
        if tensor.shape != shape:
            raise RuntimeError(
                f"stack expects each tensor to be equal size, but got {list(shape)} at entry 0 "
                f"and {list(tensor.shape)} at entry {position}"
            )
    return cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


@op(namespace=None, method=True)
def repeat(input: Tensor, repeats: Sizes) -> Tensor:
    """Copies of the tensor side by side, so many along each dim."""
    if len(repeats) < input.ndim or min(repeats, default=0) < 0:
        raise RuntimeError(f"cannot repeat a tensor of shape {tuple(input.shape)} by {repeats}")
    pairs = list(zip(repeats, (1,) * (len(repeats) - input.ndim) + tuple(input.shape), strict=True))
    spaced = input.reshape([each for _, size in pairs for each in (1, size)])
    tiled = spaced.expand([each for pair in pairs for each in pair])
    return tiled.clone(memory_format=tp.contiguous_format).view(
        [count * size for count, size in pairs]
    )


@op(aliases=["row_stack"])
def vstack(tensors: Tensors) -> Tensor:
    """The tensors one below the other. A vector counts as a row."""
    return cat(tp.atleast_2d(_not_empty(tensors)))


@op()
def hstack(tensors: Tensors) -> Tensor:
    """The tensors joined along the second dim, or end to end if they are vectors."""
    parts = tp.atleast_1d(_not_empty(tensors))
    return cat(parts, 0 if parts[0].ndim == 1 else 1)


@op()
def dstack(tensors: Tensors) -> Tensor:
    """The tensors joined along the third dim, after ``atleast_3d``."""
    return cat(tp.atleast_3d(_not_empty(tensors)), 2)


@op()
def column_stack(tensors: Tensors) -> Tensor:
    """The tensors side by side. A vector counts as a column."""
    return hstack([each if each.ndim > 1 else each.reshape(each.numel(), 1) for each in tensors])


def _not_empty(tensors: Tensors) -> Tensors:
    if not tensors:
        raise RuntimeError("expects a non-empty list of tensors")
    return tensors


@op(method=True)
def tile(input: Tensor, dims: Sizes) -> Tensor:
    """``repeat``, in which leading dims with no count appear once."""
    return repeat(input, (1,) * (input.ndim - len(dims)) + dims)


def _owners(repeats: Tensor, total: int | None) -> Tensor:
    """0 so many times, then 1 so many times, and so on."""
    if repeats.ndim != 1:
        raise RuntimeError(f"repeats must be a vector, but has shape {tuple(repeats.shape)}")
    if repeats.dtype not in (tp.int32, tp.int64):
        raise NotImplementedError(f"repeats must be int32 or int64, not {repeats.dtype}")
    if total is None or not repeats.is_meta:
        if repeats.numel() and repeats.amin().item() < 0:
            raise RuntimeError(f"repeats cannot be negative, but one is {repeats.amin().item()}")
        total = _checked_total(repeats.sum().item(), total)
    ends = repeats.cumsum(0)
    marks = repeats.new_zeros(total + 1).index_add_(0, ends, tp.ones_like(repeats))
    return marks[:-1].cumsum(0, dtype=repeats.dtype)


def _checked_total(total: int, output_size: int | None) -> int:
    if output_size not in (None, total):
        raise RuntimeError(f"output_size is {output_size}, but the repeats add up to {total}")
    return total


@op(method=True)
def repeat_interleave(
    input: Tensor | None = None,
    repeats: Operand | None = None,
    dim: int | None = None,
    *,
    output_size: int | None = None,
) -> Tensor:
    """Each slice along a dim, or each element, so many times in a row.

    With no ``repeats``, the input holds the counts, and its positions are what is repeated.
    """
    if input is None or repeats is None:
        counts = repeats if input is None else input
        if dim is not None or not isinstance(counts, Tensor):
            raise TypeError("expected an input and repeats, or a tensor of repeats alone")
        return _owners(counts, output_size)
    if dim is None:
        input, dim = input.reshape(-1), 0
    size, dim = input.size(dim), wrap_dim(dim, input.shape)
    if isinstance(repeats, Tensor):
        if repeats.shape not in ((), (1,), (size,)):
            raise RuntimeError(
                f"repeats of shape {tuple(repeats.shape)} do not suit dim {dim} of size {size}"
            )
        return input.index_select(dim, _owners(repeats.expand(size), output_size))
    if operator.index(repeats) < 0:
        raise RuntimeError(f"repeats cannot be negative, but is {repeats}")
    _checked_total(size * repeats, output_size)
    spaced = input.unsqueeze(dim + 1)
    spread = spaced.expand(with_size(spaced.shape, dim + 1, repeats))
    return spread.clone(memory_format=tp.contiguous_format).flatten(dim, dim + 1)
