"""What runs when a device has no kernel for an op, and copies between devices."""

from __future__ import annotations

from collections import Counter
from typing import Any

from tensorplay import _C, _devices
from tensorplay._C import Op, Tensor
from tensorplay._types import Device, DType, Ints

#: How often each (device type, op name) has run on the CPU instead.
host_trips: Counter[tuple[str, str]] = Counter()


def run_without_kernel(op: Op[Any], device: Device, args: tuple[Any, ...], outs: Any) -> Any:
    """Compute by decomposition, or else on the CPU. ``outs`` shows how the results must look."""
    if op.decomposition:
        results = op.decompose(*args)
    elif device is _devices.HOST:
        dtypes = ", ".join(str(arg.dtype) for arg in args if isinstance(arg, Tensor))
        raise NotImplementedError(f"no CPU kernel takes these arguments ({dtypes})")
    else:
        host_trips[device.type, op.name] += 1
        results = _run_on_host(op, args)
    if isinstance(outs, tuple):
        return tuple(_fit(*pair, args) for pair in zip(results, outs, strict=True))
    return _fit(results, outs, args)


def _tensors_in(value: Any) -> list[Tensor]:
    items = value if isinstance(value, tuple) else (value,)
    return [item for item in items if isinstance(item, Tensor)]


def _run_on_host(op: Op[Any], args: tuple[Any, ...]) -> Any:
    def download(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(download, value))
        return value.cpu() if isinstance(value, Tensor) else value

    host_args = download(args)
    results = op.redispatch(*host_args)
    for index in map(op.parameters.index, op.mutates):
        for target, source in zip(
            _tensors_in(args[index]), _tensors_in(host_args[index]), strict=True
        ):
            if target is not source:
                transfer(target, source)
    return results


def _fit(result: Tensor, out: Tensor | None, args: tuple[Any, ...]) -> Tensor | None:
    if out is None:
        return None
    storage = result.untyped_storage()
    is_fresh = result._base is None and all(
        tensor.untyped_storage() is not storage for arg in args for tensor in _tensors_in(arg)
    )
    looks = [(each.shape, each.stride(), each.dtype, each.device) for each in (result, out)]
    if is_fresh and looks[0] == looks[1]:
        return result
    out.data.copy_(result)  # through .data, as the caller counts the write
    return out


def simplify_operand(operand: Tensor, shape: Ints, dtype: DType, device: Device) -> Any:
    if operand.device is not device:
        return operand.item()
    return operand.to(dtype).expand(shape)


def _span(tensor: Tensor) -> int:
    """How many elements lie from a tensor's first to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps)


def _host_twin(tensor: Tensor, download: bool) -> Tensor:
    """A CPU tensor with the same strides, over a copy of every byte that the tensor spans."""
    storage = _C.UntypedStorage(_span(tensor) * tensor.element_size(), device=_devices.HOST)
    if download:
        offset = tensor.storage_offset() * tensor.element_size()
        tensor.device._backend.copy_to_host(
            memoryview(storage), tensor.untyped_storage().handle, offset
        )
    return _C.from_storage(storage, tensor.dtype, 0, tensor.shape, tensor.stride())


def _on_host(tensor: Tensor) -> Tensor:
    """The same elements under the CPU's name, for any device whose memory is the host's."""
    if tensor.device is _devices.HOST:
        return tensor
    storage = _C.UntypedStorage._borrow(tensor.untyped_storage())
    return _C.from_storage(
        storage, tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def transfer(target: Tensor, source: Tensor) -> None:
    """Copy between any two devices by way of the host, using only their backends' copies."""
    memory = source.device._backend.memory
    if memory == "none":
        raise NotImplementedError(f"Cannot copy out of {source.device} tensor; it has no data")
    source = _on_host(source) if memory == "host" else _host_twin(source, download=True)
    backend = target.device._backend
    if backend.memory == "host":
        _on_host(target).data.copy_(source)
        return
    # The gaps between a strided tensor's elements belong to others, and must survive.
    twin = _host_twin(target, download=not target._is_dense).copy_(source)
    offset = target.storage_offset() * target.element_size()
    backend.copy_to_device(
        target.untyped_storage().handle, offset, memoryview(twin.untyped_storage())
    )
