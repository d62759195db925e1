"""Changing shape, built on the primitive views."""

from __future__ import annotations

import math
import operator
from typing import Any

import tensorplay as tp
from tensorplay import _C
from tensorplay._C import Tensor
from tensorplay._dtypes import dtype as dtype_class
from tensorplay._ops._common import tensor_list, wrap_dim
from tensorplay._ops.views import _restride, _view, _view_dtype, transpose, view_as_real
from tensorplay._registry import export, op, tensor_property
from tensorplay._size import Size
from tensorplay._types import DType, Ints, Operand, Sizes


@op(namespace=None, method=True)
def view(
    input: Tensor, *shape: Any, size: Ints | None = None, dtype: DType | None = None
) -> Tensor:
    """The same memory in another shape, or as another dtype. One size may be -1."""
    if size is not None or dtype is not None:
        shape += tuple(each for each in (size, dtype) if each is not None)
    if len(shape) == 1 and isinstance(shape[0], dtype_class):
        return (
            _view(input, input.shape) if shape[0] is input.dtype else _view_dtype(input, shape[0])
        )
    return _view(input, *shape)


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
    size, full = shape[dim] if shape else 1, list(sizes)
    if -1 in sizes and (known := -math.prod(sizes)) > 0:
        full[sizes.index(-1)] = size // known
    if not sizes or min(full) < 0 or math.prod(full) != size:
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
def narrow(input: Tensor, dim: int, start: Operand, length: int) -> Tensor:
    """A view of ``length`` positions along a dim."""
    if isinstance(start, Tensor) and (
        start.ndim or start.is_floating_point() or start.dtype is tp.bool
    ):
        raise RuntimeError(
            f"start must be a 0-dim integer, not {start.dtype} of shape {tuple(start.shape)}"
        )
    start = operator.index(start)
    if not input.ndim:
        raise RuntimeError("cannot be applied to a 0-dim tensor")
    size = input.size(dim)
    if not -size <= start <= size:
        raise IndexError(f"start {start} is out of range for a dim of size {size}")
    first = start + size if start < 0 else start
    if not 0 <= length <= size - first:
        raise RuntimeError(f"start ({start}) + length ({length}) exceeds dimension size ({size})")
    return input.slice(dim, first, first + length)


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


@op(method=True, aliases=["moveaxis"])
def movedim(input: Tensor, source: Ints, destination: Ints) -> Tensor:
    """A view with some dims at new positions, and the others in their order."""
    shape = input.shape
    order, resting = [-1] * (len(shape) or 1), list(range(len(shape) or 1))
    for dim, to in zip(source, destination, strict=False):
        dim, to = wrap_dim(dim, shape), wrap_dim(to, shape)
        if order[to] < 0 and dim in resting:
            order[to] = dim
            resting.remove(dim)
    if not len(source) == len(destination) == len(order) - len(resting):
        raise RuntimeError(
            f"source {source} and destination {destination} must be equally long, "
            "with no repeated dim"
        )
    for dim in resting:
        order[order.index(-1)] = dim
    return input.permute(order if shape else ())


@op(method=True)
def swapaxes(input: Tensor, axis0: int, axis1: int) -> Tensor:
    """``transpose``, under NumPy's name."""
    return transpose(input, axis0, axis1)


@op(method=True)
def adjoint(input: Tensor) -> Tensor:
    """The conjugate transpose of each matrix."""
    return input.mH


@tensor_property
def H(self: Tensor) -> Tensor:
    """The conjugate transpose of a matrix."""
    if self.ndim not in (0, 2):
        raise RuntimeError(f"H needs a matrix, but the shape is {tuple(self.shape)}; see mH")
    return self.mH


@op(method=True)
def ravel(input: Tensor) -> Tensor:
    """The elements as a contiguous vector: a view if possible, else a copy."""
    return _view(input.contiguous(), -1)


def _declare_atleast(rank: int, new_dims: tuple[Ints, ...]) -> None:
    def raised(tensor: Tensor) -> Tensor:
        for dim in new_dims[tensor.ndim] if tensor.ndim < rank else ():
            tensor = tensor.unsqueeze(dim)
        return tensor

    def atleast(*tensors: Any) -> Any:
        if len(tensors) == 1 and isinstance(tensors[0], Tensor):
            return raised(tensors[0])
        return tuple(map(raised, tensor_list(tensors)))

    atleast.__doc__ = f"Each tensor, as a {rank}-d view if it has fewer dims."
    op(name=f"atleast_{rank}d")(atleast)


_declare_atleast(1, ((0,),))
_declare_atleast(2, ((0, 0), (0,)))
_declare_atleast(3, ((0, 0, 0), (0, 2), (2,)))


@op()
def broadcast_tensors(*tensors: Any) -> tuple[Tensor, ...]:
    """Views of the tensors in the shape that they broadcast to."""
    tensors = tensor_list(tensors)
    shape = _C.broadcast(*(each.shape for each in tensors))
    return tuple(each if each.shape == shape else each.expand(shape) for each in tensors)


@op()
def broadcast_shapes(*shapes: Any) -> Size:
    """The shape that tensors of these shapes broadcast to."""
    sizes = [Size((each,) if isinstance(each, int) else each) for each in shapes]
    if any(size < 0 for each in sizes for size in each):
        raise ValueError(f"sizes cannot be negative, but got {shapes}")
    return Size(_C.broadcast(*sizes))
