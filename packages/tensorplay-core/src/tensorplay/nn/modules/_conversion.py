"""Moving a module's tensors to another device or dtype."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Self

import tensorplay as tp
from tensorplay import Tensor
from tensorplay.nn.parameter import Parameter, is_lazy


def _converted_parameter(parameter: Any, convert: Callable[[Any], Tensor]) -> Any:
    """Convert a parameter and its gradient, keeping the object so that optimizers stay valid."""
    with tp.no_grad():
        data = convert(parameter)
        old_grad = parameter.grad
        grad = None if old_grad is None else convert(old_grad)
    if data is parameter:
        return parameter
    if data.is_meta != parameter.is_meta:
        # Whoever holds the old parameter keeps its values, as in PyTorch.
        parameter = data if is_lazy(data) else Parameter(data, parameter.requires_grad)
    else:
        parameter.data = data
        if old_grad is not None:
            old_grad.data = grad
            grad = old_grad
    if grad is not None:
        parameter.grad = grad
    return parameter


class Conversions:
    """The part of `Module` that converts every tensor of the tree, in place."""

    _parameters: dict[str, Any]
    _buffers: dict[str, Any]
    children: Callable[..., Iterator[Any]]

    def _apply(self, fn: Callable[[Any], Tensor], recurse: bool = True) -> Self:
        if recurse:
            for child in self.children():
                child._apply(fn)
        for name, parameter in self._parameters.items():
            if parameter is not None:
                self._parameters[name] = _converted_parameter(parameter, fn)
        for name, buffer in self._buffers.items():
            if buffer is not None:
                self._buffers[name] = fn(buffer)
        return self

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Move and cast the tree; takes the arguments of `Tensor.to`.

        A dtype applies only to floating and complex tensors, and a memory format only to
        those with 4 or 5 dimensions.
        """
        device, dtype, non_blocking, memory_format = tp._C._parse_to(*args, **kwargs)
        if dtype is not None and not (dtype.is_floating_point or dtype.is_complex):
            raise TypeError(
                f"Module.to() only accepts floating point or complex dtypes, but got {dtype}"
            )

        def convert(tensor: Tensor) -> Tensor:
            options = {"non_blocking": non_blocking}
            if device is not None:
                if tensor.is_meta and device.type != "meta":
                    raise NotImplementedError(
                        f"Cannot copy out of meta tensor to {device}: it has no data. "
                        "Use Module.to_empty(), then initialize or load the module"
                    )
                options["device"] = device
            if dtype is not None and (tensor.is_floating_point() or tensor.is_complex()):
                options["dtype"] = dtype
            if memory_format is not None and not is_lazy(tensor) and tensor.dim() in (4, 5):
                options["memory_format"] = memory_format
            return tensor.to(**options)

        return self._apply(convert)

    def to_empty(self, *, device: Any, recurse: bool = True) -> Self:
        """Give every tensor new memory on `device`, with unspecified values."""
        return self._apply(lambda tensor: tp.empty_like(tensor, device=device), recurse=recurse)

    def share_memory(self) -> Self:
        """Move the tree into memory that other processes can map."""
        return self._apply(lambda tensor: tensor.share_memory_())

    def cpu(self) -> Self:
        """Move the tree to the CPU."""
        return self._apply(lambda tensor: tensor.cpu())

    def cuda(self, device: Any = None) -> Self:
        """Move the tree to a CUDA device, by default the current one."""
        indexed = device is None or isinstance(device, int)
        target = tp.device("cuda", device) if indexed else tp.device(device)
        if target.type != "cuda":
            raise RuntimeError(f"Module.cuda() takes a cuda device, but got {target}")
        return self.to(target)

    def type(self, dst_type: Any) -> Self:
        """Cast every tensor, integer ones too."""
        return self._apply(lambda tensor: tensor.type(dst_type))

    def _cast_floats(self, dtype: Any) -> Self:
        return self._apply(lambda t: t.to(dtype) if t.is_floating_point() else t)

    def float(self) -> Self:
        """Cast the floating tensors to float32."""
        return self._cast_floats(tp.float32)

    def double(self) -> Self:
        """Cast the floating tensors to float64."""
        return self._cast_floats(tp.float64)

    def half(self) -> Self:
        """Cast the floating tensors to float16."""
        return self._cast_floats(tp.float16)

    def bfloat16(self) -> Self:
        """Cast the floating tensors to bfloat16."""
        return self._cast_floats(tp.bfloat16)
