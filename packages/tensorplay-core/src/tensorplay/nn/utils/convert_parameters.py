"""A model's parameters as one vector."""

from __future__ import annotations

from collections.abc import Iterable

import tensorplay as tp
from tensorplay import Tensor

__all__ = ["parameters_to_vector", "vector_to_parameters"]


def _on_one_device(parameters: Iterable[Tensor]) -> list[Tensor]:
    tensors = list(parameters)
    if len(devices := {str(tensor.device) for tensor in tensors}) > 1:
        raise TypeError(f"expected parameters on one device, but got {sorted(devices)}")
    return tensors


def parameters_to_vector(parameters: Iterable[Tensor]) -> Tensor:
    """All the elements, one parameter after another. The result is differentiable."""
    return tp.cat([parameter.reshape(-1) for parameter in _on_one_device(parameters)])


def vector_to_parameters(vec: Tensor, parameters: Iterable[Tensor]) -> None:
    """Make the parameters views of consecutive parts of `vec`."""
    if not isinstance(vec, Tensor):
        raise TypeError(f"vector_to_parameters(): expected a Tensor, got {type(vec).__name__}")
    tensors = _on_one_device(parameters)
    sizes = [tensor.numel() for tensor in tensors]
    if vec.numel() < sum(sizes):
        raise RuntimeError(f"the parameters have {sum(sizes)} elements, but vec has {vec.numel()}")
    parts = vec.detach().reshape(-1)[: sum(sizes)].split(sizes) if sizes else ()
    for tensor, part in zip(tensors, parts, strict=True):
        tensor.data = part.view_as(tensor)
