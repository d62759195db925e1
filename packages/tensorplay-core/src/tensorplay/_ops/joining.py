"""Joining and repeating tensors."""

from __future__ import annotations

from typing import Any

import tensorplay as tp
from tensorplay._C import Tensor
from tensorplay._families import Family
from tensorplay._ops._common import wrap_dims
from tensorplay._registry import op
from tensorplay._types import Ints, Sizes, Tensors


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


@op(method=True)
def flip(input: Tensor, dims: Sizes) -> Tensor:
    """A copy with the order reversed along some dims."""
    flipped = input
    for dim in wrap_dims(dims, input.shape) if dims else ():
        flipped = flipped.index_select(
            dim, tp.arange(input.size(dim) - 1, -1, -1, device=input.device)
        )
    return flipped.clone() if flipped is input else flipped
