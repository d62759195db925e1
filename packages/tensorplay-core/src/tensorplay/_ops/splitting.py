"""Cutting a tensor into views of its pieces."""

from __future__ import annotations

import itertools
import operator
from typing import Any

import tensorplay as tp
from tensorplay._C import Tensor
from tensorplay._ops.views import split_with_sizes
from tensorplay._registry import op


def _split(input: Tensor, sizes: Any, dim: int) -> tuple[Tensor, ...]:
    if isinstance(sizes, list | tuple):
        return split_with_sizes(input, sizes, dim)
    if not input.ndim:
        raise RuntimeError("cannot split a 0-dim tensor")
    total, step = input.size(dim), operator.index(sizes)
    if step < 0 or (total and not step):
        raise RuntimeError(f"cannot split a dim of size {total} into pieces of size {step}")
    whole, rest = divmod(total, step or 1)
    return split_with_sizes(input, (step,) * whole + (rest,) * (rest > 0 or not whole), dim)


@op(aliases=["unsafe_split"])
def split(tensor: Tensor, split_size_or_sections: Any, dim: int = 0) -> tuple[Tensor, ...]:
    """Views of pieces along a dim: of one size (the last may be less), or of the sizes listed."""
    return _split(tensor, split_size_or_sections, dim)


@op(namespace=None, method=True, name="split", aliases=["unsafe_split"])
def _split_method(input: Tensor, split_size: Any, dim: int = 0) -> tuple[Tensor, ...]:
    """Views of pieces along a dim: of one size (the last may be less), or of the sizes listed."""
    return _split(input, split_size, dim)


@op(method=True, aliases=["unsafe_chunk"])
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """Views of at most ``chunks`` equal pieces along a dim; the last may be smaller."""
    if chunks <= 0 or not input.ndim:
        raise RuntimeError(
            f"cannot cut a tensor of shape {tuple(input.shape)} into {chunks} chunks"
        )
    total = input.size(dim)
    return _split(input, -(-total // chunks) if total else (0,) * chunks, dim)


@op(method=True)
def tensor_split(
    input: Tensor,
    indices_or_sections: Any = None,
    dim: int = 0,
    *,
    sections: int | None = None,
    indices: Any = None,
    tensor_indices_or_sections: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Views along a dim: so many nearly equal pieces, or the pieces between the positions given."""
    cuts = _only(indices_or_sections, sections, indices, tensor_indices_or_sections)
    if not input.ndim:
        raise RuntimeError("cannot split a 0-dim tensor")
    if isinstance(cuts, Tensor):
        if cuts.dtype is not tp.int64 or cuts.ndim > 1:
            raise RuntimeError(
                "the positions must be an int64 number or vector, "
                f"but are {cuts.dtype} with shape {tuple(cuts.shape)}"
            )
        cuts = cuts.tolist()
    if _is_list(cuts):
        return tuple(input.slice(dim, *each) for each in itertools.pairwise((0, *cuts, None)))
    count = operator.index(cuts)
    if count <= 0:
        raise RuntimeError(f"the number of sections must be larger than 0, but is {count}")
    size, longer = divmod(input.size(dim), count)
    return split_with_sizes(input, (size + 1,) * longer + (size,) * (count - longer), dim)


def _only(*spellings: Any) -> Any:
    given = [each for each in spellings if each is not None]
    if len(given) != 1:
        raise TypeError(f"expected either sections or indices, but got {len(given)} of them")
    return given[0]


def _is_list(cuts: Any) -> bool:
    return isinstance(cuts, list | tuple | range) or getattr(cuts, "ndim", 0) > 0


def _declare_split(name: str, axis: int, least_rank: int, what: str) -> None:
    def split_evenly(
        input: Tensor,
        indices_or_sections: Any = None,
        *,
        sections: int | None = None,
        indices: Any = None,
    ) -> tuple[Tensor, ...]:
        cuts, dim = _only(indices_or_sections, sections, indices), min(axis, input.ndim - 1)
        if input.ndim < least_rank:
            raise RuntimeError(
                f"needs at least {least_rank} dims, but the shape is {tuple(input.shape)}"
            )
        if not _is_list(cuts) and (not operator.index(cuts) or input.size(dim) % cuts):
            raise RuntimeError(f"dim {dim} of size {input.size(dim)} is not divisible by {cuts}")
        return tensor_split(input, cuts, dim)

    split_evenly.__doc__ = f"``tensor_split`` along {what}; a number of pieces must divide it."
    op(method=True, name=name)(split_evenly)


_declare_split("vsplit", 0, 2, "the first dim")
_declare_split("hsplit", 1, 1, "the second dim, or a vector's only one")
_declare_split("dsplit", 2, 3, "the third dim")
