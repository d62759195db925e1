"""Exchanging tensors with other libraries through DLPack, without copying."""

from __future__ import annotations

from typing import Any

from tensorplay import _C, _devices, _layouts
from tensorplay._C import Tensor
from tensorplay._registry import tensor_method

_HOST = (1, 0)  # DLPack's device type and index for the CPU


@tensor_method
def __dlpack_device__(self: Tensor) -> tuple[int, int]:
    if self.device is not _devices.HOST:
        raise BufferError(f"a tensor on {self.device} cannot be shared through DLPack; use cpu()")
    return _HOST


@tensor_method
def __dlpack__(
    self: Tensor,
    *,
    stream: int | None = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    if self.requires_grad:
        raise BufferError("Can't export tensors that require gradient, use tensor.detach()")
    if self.layout is not _layouts.strided or self._handler is not None:
        raise BufferError("only a plain strided tensor can be shared through DLPack")
    if stream not in (None, -1):
        raise ValueError(f"stream must be None for a CPU tensor, but got {stream}")
    if tuple(dl_device or __dlpack_device__(self)) != _HOST:
        raise BufferError(f"cannot export to DLPack device {dl_device}; only the CPU is supported")
    if copy is False and self.device is not _devices.HOST:
        raise BufferError(f"cannot bring a tensor on {self.device} to the CPU without a copy")
    shared = self.to(_devices.HOST, copy=bool(copy))
    return _C.to_dlpack(shared, max_version is not None and max_version[0] >= 1, shared is not self)


def to_dlpack(tensor: Tensor) -> Any:
    """A capsule over a CPU tensor's memory, which one consumer can take."""
    return _C.to_dlpack(tensor, False, False)


def from_dlpack(
    ext_tensor: Any, *, device: _devices.device | str | None = None, copy: bool | None = None
) -> Tensor:
    """A tensor over the memory of an object with ``__dlpack__``, or of a capsule.

    Read-only memory gives a tensor that refuses writes. Negative strides, or another device, need a
    copy, which ``copy=False`` forbids.
    """
    capsule = ext_tensor
    if hasattr(ext_tensor, "__dlpack__"):
        try:
            capsule = ext_tensor.__dlpack__(max_version=(1, 1))
        except TypeError:  # a producer from before the versioned protocol
            capsule = ext_tensor.__dlpack__()
    storage, dtype, shape, strides, reversed_dims = _C.from_dlpack(capsule)
    shared = _C.from_storage(storage, dtype, 0, shape, strides)
    target = shared.device if device is None else _devices.resolve(device)
    if copy is False and (reversed_dims or target is not shared.device):
        cause = "its strides are negative" if reversed_dims else f"it is not on {target}"
        raise ValueError(f"from_dlpack(): this array cannot be taken without a copy, as {cause}")
    return (
        shared.flip(reversed_dims).to(target)
        if reversed_dims
        else shared.to(target, copy=bool(copy))
    )
