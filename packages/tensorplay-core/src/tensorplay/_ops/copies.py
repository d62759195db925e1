"""Copying, filling, and converting between dtypes, devices and memory formats."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensorplay import _C, _devices, _dtypes, _layouts, _transfer
from tensorplay._C import Tensor
from tensorplay._families import Family
from tensorplay._layouts import strides_for
from tensorplay._ops._common import zero_gradient
from tensorplay._registry import op, tensor_method
from tensorplay._types import Device, DType, Ints, MemoryFormat, Number, Operand


@op(Family("copy"), namespace=None)
def copy(input: Tensor, src: Tensor) -> Tensor:
    """The values of ``src``, broadcast and converted to suit ``input``."""


copy.vjp(input=zero_gradient, src=lambda grad: grad)


@op(namespace=None, method=True)
def copy_(input: Tensor, other: Operand, non_blocking: bool = False) -> Tensor:
    """Overwrite with the values of ``other``, which may broadcast and be of any dtype or device.

    With ``non_blocking``, a copy between a device and pinned memory may finish later.
    """
    if non_blocking and isinstance(other, Tensor):
        return _transfer.without_blocking(copy.inplace, input, other)
    return (copy if isinstance(other, Tensor) else fill).inplace(input, other)


@op(Family("fill"), namespace=None)
def fill(input: Tensor, value: Number) -> Tensor:
    """A tensor like ``input`` in which every element is ``value``."""


fill.vjp(input=zero_gradient)


@op(method=True)
def fill_(input: Tensor, value: Operand) -> Tensor:
    """Set every element to a number, or to the value of a 0-d tensor."""
    if not isinstance(value, Tensor):
        return fill.inplace(input, value)
    return copy.inplace(input, _zero_dimensional(value))


def _zero_dimensional(value: Tensor) -> Tensor:
    if value.ndim:
        raise RuntimeError(
            f"the value must be a 0-dimension tensor, but has shape {tuple(value.shape)}"
        )
    return value


@op(name="fill")
def _filled(input: Tensor, value: Operand) -> Tensor:
    """A tensor like ``input`` in which every element is a number, or a 0-d tensor's value."""
    if isinstance(value, Tensor):
        return copy(input, _zero_dimensional(value))
    return fill(input, value)


@op(method=True)
def zero_(input: Tensor) -> Tensor:
    """Set every element to zero."""
    return fill.inplace(input, 0)


@op(Family("convert", 1))
def _convert(
    input: Tensor, stride: Ints | None, dtype: DType | None, device: Device | None
) -> Tensor:
    """A copy. Each None keeps what the input has."""


_convert.vjp(input=lambda grad: grad)


@op(method=True)
def clone(input: Tensor, *, memory_format: MemoryFormat | None = None) -> Tensor:
    """A copy in new memory, through which gradients flow back."""
    return _convert(input, memory_format and strides_for(input.shape, memory_format), None, None)


@tensor_method
def is_contiguous(self: Tensor, memory_format: MemoryFormat = _layouts.contiguous_format) -> bool:
    """Whether the elements lie in memory in that order, without gaps."""
    if memory_format is _layouts.contiguous_format:
        return self._is_contiguous
    # A format is hashed in Python, which would take most of this call's time.
    is_2d = memory_format is _layouts.channels_last
    rank = 4 if is_2d else _layouts.CHANNELS_LAST_RANK.get(memory_format)
    return self._is_contiguous if rank is None else self.ndim == rank and self._is_channels_last


@op(namespace=None, method=True)
def contiguous(
    input: Tensor, *, memory_format: MemoryFormat = _layouts.contiguous_format
) -> Tensor:
    """The tensor itself if it is contiguous in that format, and otherwise a copy that is."""
    is_row_major = memory_format is _layouts.contiguous_format
    if input._is_contiguous if is_row_major else is_contiguous(input, memory_format):
        return input
    if memory_format is _layouts.preserve_format:
        raise RuntimeError("preserve_format does not say which order is wanted")
    return _convert(input, strides_for(input.shape, memory_format), None, None)


def parse_to(
    *args: Any, **kwargs: Any
) -> tuple[Device | None, DType | None, bool, MemoryFormat | None, bool]:
    """The device, dtype, non_blocking, memory_format and copy in the arguments of ``to``."""
    given = list(args)
    if given and isinstance(given[0], Tensor):
        given[:1] = given[0].device, given[0].dtype
    elif given and isinstance(given[0], _dtypes.dtype | type):
        given.insert(0, kwargs.pop("device", None))
    elif len(given) > 1 and isinstance(given[1], bool):
        given.insert(1, kwargs.pop("dtype", None))
    return _to_arguments(*given, **kwargs)


def _to_arguments(
    device: Any = None,
    dtype: Any = None,
    non_blocking: bool = False,
    copy: bool = False,
    *,
    memory_format: MemoryFormat | None = None,
) -> tuple[Device | None, DType | None, bool, MemoryFormat | None, bool]:
    found = None if device is None else _devices.resolve(device)
    return (
        found,
        None if dtype is None else _dtypes._checked(dtype),
        non_blocking,
        memory_format,
        copy,
    )


_to_arguments.__qualname__ = "to"
vars(_C)["_parse_to"] = lambda *args, **kwargs: parse_to(*args, **kwargs)[:4]


def _is_in_format(input: Tensor, order: MemoryFormat) -> bool:
    # With one channel a tensor is contiguous in both formats, and only its strides tell them apart.
    ambiguous = order in _layouts.CHANNELS_LAST_RANK and input._is_contiguous
    return (
        input.stride() == strides_for(input.shape, order)
        if ambiguous
        else is_contiguous(input, order)
    )


def _converted(
    input: Tensor,
    device: Device | None,
    dtype: DType | None,
    order: MemoryFormat | None,
    copy: bool,
) -> Tensor:
    suits = (dtype is None or dtype is input.dtype) and (device is None or device is input.device)
    if (
        suits
        and not copy
        and (order is None or order is _layouts.preserve_format or _is_in_format(input, order))
    ):
        return input
    return _convert(input, order and strides_for(input.shape, order), dtype, device)


@tensor_method
def to(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """This tensor on a device, in a dtype, or both; itself if it already is and ``copy`` is unset.

    It takes ``(dtype)``, ``(device, dtype=None)`` or ``(other_tensor)``, then ``non_blocking``,
    ``copy`` and ``memory_format``.
    """
    if len(args) == 1 and not kwargs:
        if args[0].__class__ is _dtypes.dtype:
            return self if args[0] is self.dtype else _convert(self, None, args[0], None)
        if args[0] is self.device:
            return self
    device, dtype, non_blocking, order, copy = parse_to(*args, **kwargs)
    if non_blocking:
        return _transfer.without_blocking(_converted, self, device, dtype, order, copy)
    return _converted(self, device, dtype, order, copy)


@op(namespace=None, method=True)
def type_as(input: Tensor, other: Tensor) -> Tensor:
    """This tensor with the dtype and device of ``other``."""
    return _converted(input, other.device, other.dtype, None, False)


@op(namespace=None, method=True)
def cpu(input: Tensor, *, memory_format: MemoryFormat | None = None) -> Tensor:
    """This tensor on the CPU."""
    return _converted(input, _devices.HOST, None, memory_format, False)


def _declare_cast(name: str, dtype: DType) -> None:
    def cast(input: Tensor, *, memory_format: MemoryFormat | None = None) -> Tensor:
        return _converted(input, None, dtype, memory_format, False)

    cast.__doc__ = f"This tensor as ``{dtype._name}``."
    op(namespace=None, method=True, name=name)(cast)


for _name, _dtype in {
    **{"bool": "bool", "byte": "uint8", "char": "int8", "short": "int16", "int": "int32"},
    **{"long": "int64", "half": "float16", "bfloat16": "bfloat16", "float": "float32"},
    **{"double": "float64", "cfloat": "complex64", "cdouble": "complex128"},
}.items():
    _declare_cast(_name, _dtypes.BY_NAME[_dtype])


def _map_elements(target: Tensor, function: Callable[..., Any], *others: Tensor) -> Tensor:
    tensors = (target, *(other.expand(target.shape) for other in others))
    if any(each.requires_grad for each in tensors):
        raise RuntimeError(
            "cannot run a Python function on a tensor that requires grad; detach() it"
        )
    if any(not each.is_cpu or each.dtype is not target.dtype for each in tensors):
        found = ", ".join(f"{each.dtype} on {each.device}" for each in tensors)
        raise TypeError(f"expected CPU tensors of one dtype, but got {found}")
    values = list(map(function, *(each.reshape(-1).tolist() for each in tensors)))
    return target.copy_(target.new_tensor(values).view(target.shape))


@op(namespace=None, method=True)
def apply_(input: Tensor, callable: Any) -> Tensor:
    """Replace each element with what a Python function makes of it."""
    return input if input.is_meta else _map_elements(input, callable)


@op(namespace=None, method=True)
def map_(input: Tensor, other: Tensor, callable: Any) -> Tensor:
    """``apply_``, with the matching element of ``other`` as a second argument."""
    return input if input.is_meta else _map_elements(input, callable, other)


@op(namespace=None, method=True)
def map2_(input: Tensor, x: Tensor, y: Tensor, callable: Any) -> Tensor:
    """``apply_``, with the matching elements of two more tensors as arguments."""
    return input if input.is_meta else _map_elements(input, callable, x, y)
