"""Methods by which a tensor changes its own shape, strides or storage."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import tensorplay as tp
from tensorplay import _C
from tensorplay._C import Tensor, UntypedStorage
from tensorplay._determinism import mark_unset
from tensorplay._layouts import strides_for
from tensorplay._registry import op
from tensorplay._types import Ints, MemoryFormat, Sizes


def _refuse_leaf(input: Tensor) -> None:
    root = input if input._base is None else input._base
    if root.requires_grad and root.is_leaf and tp.is_grad_enabled():
        raise RuntimeError(
            "a leaf Variable that requires grad, or a view of one, is being used in an in-place "
            "operation; change it under no_grad()"
        )


def _become_view(input: Tensor, view: Callable[..., Tensor], *args: Any) -> Tensor:
    _refuse_leaf(input)
    if not input.requires_grad:
        _C.become(input, view(input, *args))
    elif input.is_leaf:
        input.data = view(input.detach(), *args)
    else:
        # Even under no_grad(), since the history that it has is for the old shape.
        with tp.enable_grad():
            _C.become(input, view(input, *args))
    _C.advance_version(input)
    return input


@op(namespace=None, method=True)
def squeeze_(input: Tensor, dim: Sizes | None = None) -> Tensor:
    """``squeeze`` in place."""
    return _become_view(input, tp.squeeze, dim)


@op(namespace=None, method=True)
def unsqueeze_(input: Tensor, dim: int) -> Tensor:
    """``unsqueeze`` in place."""
    return _become_view(input, tp.unsqueeze, dim)


@op(namespace=None, method=True)
def t_(input: Tensor) -> Tensor:
    """``t`` in place."""
    return _become_view(input, tp.t)


@op(namespace=None, method=True, aliases=["swapdims_"])
def transpose_(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """``transpose`` in place."""
    return _become_view(input, tp.transpose, dim0, dim1)


@op(namespace=None, method=True)
def swapaxes_(input: Tensor, axis0: int, axis1: int) -> Tensor:
    """``swapaxes`` in place."""
    return _become_view(input, tp.transpose, axis0, axis1)


@op(method=True)
def as_strided_(
    input: Tensor, size: Ints, stride: Ints, storage_offset: int | None = None
) -> Tensor:
    """``as_strided`` in place."""
    return _become_view(input, tp.as_strided, size, stride, storage_offset)


def _over(
    storage: UntypedStorage, like: Tensor, offset: int, size: Ints, stride: Ints | None
) -> Tensor:
    """A tensor over the storage, which grows if it must."""
    if offset < 0:
        raise RuntimeError(f"the storage offset cannot be negative, but is {offset}")
    # On the meta device, which checks the layout and finds how many bytes it spans.
    stride = stride or tp.empty(size, device="meta").stride()
    model = tp.empty_strided(size, stride, dtype=like.dtype, device="meta")
    needed = offset * like.element_size() + model.untyped_storage().nbytes()
    if model.numel() and needed > storage.nbytes():
        storage.resize_(needed)
    return _C.from_storage(storage, like.dtype, offset, size, stride)


@op(namespace=None, method=True)
def resize_(input: Tensor, size: Sizes, *, memory_format: MemoryFormat | None = None) -> Tensor:
    """Take a new shape over the same storage, which grows if it must. New elements are unset."""
    if input.shape == size and memory_format is None:
        return input
    if input.requires_grad or input._handler is not None:
        raise RuntimeError("cannot resize a tensor that requires grad or is inside a transform")
    storage, stride = input.untyped_storage(), strides_for(size, memory_format)
    held = storage.nbytes()
    input.data = _over(storage, input, input.storage_offset(), size, stride)
    _C.advance_version(input)
    return mark_unset(input, -(-held // input.element_size())) if storage.nbytes() > held else input


@op(method=True)
def resize_as_(
    input: Tensor, the_template: Tensor, *, memory_format: MemoryFormat | None = None
) -> Tensor:
    """``resize_`` to the shape of another tensor, whose format ``preserve_format`` then means."""
    if memory_format is tp.preserve_format:
        memory_format = the_template.memory_format()
    return resize_(input, the_template.shape, memory_format=memory_format)


@op(namespace=None, method=True)
def resize(input: Tensor, sizes: Sizes) -> Tensor:
    """An old name for ``reshape``."""
    warnings.warn("non-inplace resize is deprecated; use reshape()", stacklevel=2)
    return input.reshape(sizes)


@op(namespace=None, method=True)
def resize_as(input: Tensor, tensor: Tensor) -> Tensor:
    """An old name for ``reshape_as``."""
    return resize(input, tensor.shape)


def untyped(source: Any, like: Tensor) -> UntypedStorage:
    """The bytes of a tensor or storage, which must have that tensor's dtype and device."""
    if not isinstance(source, Tensor | UntypedStorage) and not hasattr(source, "untyped"):
        raise TypeError(f"expected a Tensor or a storage, not {type(source).__name__}")
    if getattr(source, "dtype", like.dtype) is not like.dtype or source.device != like.device:
        raise RuntimeError(
            f"expected {like.dtype} on {like.device}, "
            f"but got {getattr(source, 'dtype', 'bytes')} on {source.device}"
        )
    if isinstance(source, Tensor):
        return source.untyped_storage()
    return source if isinstance(source, UntypedStorage) else source.untyped()


@op(namespace=None, method=True)
def set_(
    input: Tensor,
    source: Any = None,
    storage_offset: int = 0,
    size: Ints | None = None,
    stride: Ints | None = None,
) -> Tensor:
    """Share the memory of a tensor or a storage, perhaps in the layout given; or become empty."""
    _refuse_leaf(input)
    if size is None and (storage_offset or stride):
        raise TypeError("storage_offset and stride need a size")
    source = input.new_empty(0) if source is None else source
    storage = untyped(source, input)
    if not isinstance(source, Tensor):
        whole = (storage.nbytes() // input.element_size(),)
        source = _over(storage, input, storage_offset, whole if size is None else size, stride)
    elif size is not None:
        if not source._is_contiguous:
            raise RuntimeError(f"the source must be contiguous, but has strides {source.stride()}")
        laid_out = _over(storage, input, source.storage_offset() + storage_offset, size, stride)
        source = source.as_strided(size, laid_out.stride(), laid_out.storage_offset())
    if source.requires_grad and tp.is_grad_enabled():
        _C.become(input, source[...])
    elif input.is_leaf:
        input.data = source
    else:
        _C.become(input, source.data)
    _C.advance_version(input)
    return input
