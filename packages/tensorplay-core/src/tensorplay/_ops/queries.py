"""Questions about a tensor's layout, and the function forms of ``Tensor``'s questions."""

from __future__ import annotations

from tensorplay import _layouts
from tensorplay._C import Tensor
from tensorplay._registry import op, tensor_method
from tensorplay._types import Ints, MemoryFormat


@op()
def numel(input: Tensor) -> int:
    """The number of elements."""
    return input.numel()


@op()
def is_floating_point(input: Tensor) -> bool:
    """Whether the dtype is a real floating point one."""
    return input.is_floating_point()


@op()
def is_complex(input: Tensor) -> bool:
    """Whether the dtype is complex."""
    return input.is_complex()


@op()
def is_inference(input: Tensor) -> bool:
    """Whether the tensor was made in inference mode."""
    return input.is_inference()


@op()
def get_device(input: Tensor) -> int:
    """The device's index, or -1 if it has none."""
    return input.get_device()


@op(method=True)
def is_signed(input: Tensor) -> bool:
    """Whether the dtype holds negative numbers."""
    return input.dtype.is_signed


@op(method=True)
def is_nonzero(input: Tensor) -> bool:
    """Whether the only element is not zero."""
    return bool(input)


@op(method=True)
def is_same_size(input: Tensor, other: Tensor) -> bool:
    """Whether the shapes are equal."""
    return input.shape == other.shape


@op(namespace=None, method=True)
def is_set_to(input: Tensor, tensor: Tensor) -> bool:
    """Whether both have the same storage, offset, shape and strides."""
    ours, theirs = ((each.storage_offset(), each.shape, each.stride()) for each in (input, tensor))
    return input.untyped_storage() is tensor.untyped_storage() and ours == theirs


@tensor_method
def is_channels_last_2d(self: Tensor) -> bool:
    """Whether it is contiguous in the ``channels_last`` format."""
    return self.is_contiguous(_layouts.channels_last)


@tensor_method
def is_channels_last_3d(self: Tensor) -> bool:
    """Whether it is contiguous in the ``channels_last_3d`` format."""
    return self.is_contiguous(_layouts.channels_last_3d)


@tensor_method
def is_channels_last(self: Tensor) -> bool:
    """Whether it is contiguous in either channels-last format."""
    return is_channels_last_2d(self) or is_channels_last_3d(self)


@tensor_method
def memory_format(self: Tensor) -> MemoryFormat:
    """The channels-last format if it lies in that one alone, and else ``contiguous_format``."""
    for order in () if self._is_contiguous else _layouts.CHANNELS_LAST_RANK:
        if self.is_contiguous(order):
            return order
    return _layouts.contiguous_format


@tensor_method
def dim_order(self: Tensor, *, ambiguity_check: bool | list[MemoryFormat] = False) -> Ints:
    """The dims from the outermost in memory to the innermost.

    ``ambiguity_check`` refuses a tensor that more than one order describes. A list of memory
    formats settles the matter if the tensor is contiguous in just one of them.
    """
    shape, strides = self.shape, self.stride()
    if ambiguity_check is not False:
        formats = [] if ambiguity_check is True else ambiguity_check
        if not isinstance(formats, list) or not all(isinstance(f, MemoryFormat) for f in formats):
            raise TypeError(f"ambiguity_check must be a bool or a list of formats, not {formats!r}")
        unique = 1 not in shape and len(set(strides)) == len(strides)
        if not unique and sum(map(self.is_contiguous, formats)) != 1:
            raise RuntimeError(
                f"shape {tuple(shape)} with strides {strides} has no unique dim order"
            )
    if self._is_contiguous and not (len(shape) in (4, 5) and strides[1] < strides[2]):
        return tuple(range(len(shape)))
    if is_channels_last(self):
        return (0, *range(2, len(shape)), 1)
    # A dim that repeats one element says nothing about the order, so it keeps its place.
    moving = [dim for dim, stride in enumerate(strides) if stride]
    ordered = iter(sorted(moving, key=lambda dim: (-strides[dim], -shape[dim])))
    return tuple(next(ordered) if stride else dim for dim, stride in enumerate(strides))
