"""Changing shape, built on the primitive views."""

from __future__ import annotations

import math
import operator
from typing import Any

from tensorplay import _C
from tensorplay._C import Tensor
from tensorplay._dtypes import dtype as dtype_class
from tensorplay._ops._common import wrap_dim
from tensorplay._ops.views import (
    _restride,
    _view,
    _view_dtype,
    split_with_sizes,
    transpose,
    view_as_real,
)
from tensorplay._registry import export, op, tensor_property
from tensorplay._types import DType, Ints, Sizes


@op(namespace=None, method=True)
def view(
    input: Tensor, *shape: Any, size: Ints | None = None, dtype: DType | None = None
) -> Tensor:
    """The same memory in another shape, or as another dtype. One size may be -1."""
    given = (*shape, *(each for each in (size, dtype) if each is not None))
    if len(given) == 1 and isinstance(given[0], dtype_class):
        return (
            _view(input, input.shape) if given[0] is input.dtype else _view_dtype(input, given[0])
        )
    return _view(input, *given)


@op(method=True)
def reshape(input: Tensor, shape: Sizes) -> Tensor:
    """The same elements in another shape: a view if possible, else a copy. One size may be -1."""
    return _view(
        input if input._is_contiguous or _C.can_view(input, shape) else input.contiguous(), shape
    )


@op(namespace=None, method=True)
def view_as(input: Tensor, other: Tensor) -> Tensor:
    """``view`` in the shape of ``other``."""
    return _view(input, other.shape)


@op(namespace=None, method=True)
def reshape_as(input: Tensor, other: Tensor) -> Tensor:
    """``reshape`` to the shape of ``other``."""
    return reshape(input, other.shape)


@op(namespace=None, method=True)
def expand_as(input: Tensor, other: Tensor) -> Tensor:
    """``expand`` to the shape of ``other``."""
    return input.expand(other.shape)


@op(method=True)
def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Merge a run of dims into one."""
    shape = tuple(input.shape)
    first, last = wrap_dim(start_dim, shape), wrap_dim(end_dim, shape)
    if first > last:
        raise RuntimeError(f"start_dim {start_dim} cannot come after end_dim {end_dim}")
    if first == last and shape:
        return input
    return reshape(input, (*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :]))


@op(method=True)
def unflatten(input: Tensor, dim: int, sizes: Ints) -> Tensor:
    """Split one dim into several. One size may be -1."""
    shape = tuple(input.shape)
    dim = wrap_dim(dim, shape)
    size, known = shape[dim] if shape else 1, math.prod(each for each in sizes if each != -1)
    full = tuple(size // known if each == -1 and known else each for each in sizes)
    if not sizes or sizes.count(-1) > 1 or min(full) < 0 or math.prod(full) != size:
        raise RuntimeError(f"sizes {sizes} don't multiply up to {size}, the size of dim {dim}")
    return _view(input, (*shape[:dim], *full, *shape[dim + 1 :]))


@op(method=True)
def t(input: Tensor) -> Tensor:
    """The transpose of a matrix; a vector or scalar stays as it is."""
    if input.ndim > 2:
        raise RuntimeError(
            f"expects a tensor with <= 2 dimensions, but got shape {tuple(input.shape)}"
        )
    return transpose(input, 0, -1)


@tensor_property
def T(self: Tensor) -> Tensor:
    """A view with the dims reversed."""
    return self.permute(tuple(range(self.ndim - 1, -1, -1)))


@tensor_property
def mT(self: Tensor) -> Tensor:
    """A view with the last two dims exchanged."""
    if self.ndim == 1:
        raise RuntimeError("mT needs a matrix or a batch of matrices, but got a 1-D tensor")
    return transpose(self, -2, -1) if self.ndim else self


@tensor_property
def mH(self: Tensor) -> Tensor:
    """The conjugate of ``mT``."""
    return self.mT.conj()


@op()
def real(input: Tensor) -> Tensor:
    """A view of the real parts."""
    return view_as_real(input).select(-1, 0) if input.is_complex() else input


@op()
def imag(input: Tensor) -> Tensor:
    """A view of the imaginary parts of a complex tensor."""
    return view_as_real(input).select(-1, 1)


def _part(read: _C.Op[Tensor]) -> property:
    return property(
        read, lambda tensor, value: read(tensor).__setitem__(..., value), doc=read.__doc__
    )


export("Tensor", "real", _part(real))
export("Tensor", "imag", _part(imag))


@op(method=True)
def narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    """A view of ``length`` positions along a dim."""
    if not input.ndim:
        raise RuntimeError("cannot be applied to a 0-dim tensor")
    size = input.size(dim)
    if not -size <= start <= size:
        raise IndexError(f"start {start} is out of range for a dim of size {size}")
    first = start + size if start < 0 else start
    if not 0 <= length <= size - first:
        raise RuntimeError(f"start ({start}) + length ({length}) exceeds dimension size ({size})")
    return input.slice(dim, first, first + length)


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


@op()
def split(tensor: Tensor, split_size_or_sections: Any, dim: int = 0) -> tuple[Tensor, ...]:
    """Views of pieces along a dim: of one size (the last may be less), or of the sizes listed."""
    return _split(tensor, split_size_or_sections, dim)


@op(namespace=None, method=True, name="split")
def _split_method(input: Tensor, split_size: Any, dim: int = 0) -> tuple[Tensor, ...]:
    """Views of pieces along a dim: of one size (the last may be less), or of the sizes listed."""
    return _split(input, split_size, dim)


@op(method=True)
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """Views of at most ``chunks`` equal pieces along a dim; the last may be smaller."""
    if chunks <= 0 or not input.ndim:
        raise RuntimeError(
            f"cannot cut a tensor of shape {tuple(input.shape)} into {chunks} chunks"
        )
    total = input.size(dim)
    return _split(input, -(-total // chunks) if total else (0,) * chunks, dim)


@op(method=True)
def as_strided(
    input: Tensor, size: Ints, stride: Ints, storage_offset: int | None = None
) -> Tensor:
    """A view with any shape and strides that stay inside the storage."""
    if storage_offset is None:
        return _restride(input, size, stride, 0)
    # The view may show elements that the input does not; their gradient belongs to its base.
    base = input._base
    if base is not None and base.dtype is input.dtype and base.requires_grad == input.requires_grad:
        input = base
    return _restride(input, size, stride, storage_offset - input.storage_offset())
