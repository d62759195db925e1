"""Gradient clipping.

`foreach` picks between two implementations in PyTorch that give the same result. There is
one here, which serves both values.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable

import tensorplay as tp
from tensorplay import Tensor
from tensorplay.linalg import vector_norm

_Tensors = Tensor | Iterable[Tensor]


def _listed(tensors: _Tensors) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _gradients(parameters: _Tensors) -> list[Tensor]:
    return [grad for parameter in _listed(parameters) if (grad := parameter.grad) is not None]


def _norm(tensor: Tensor, order: float) -> Tensor:
    """The norm of the elements, in at least float32 so that half precision cannot overflow."""
    values = tensor.coalesce().values() if tensor.is_sparse else tensor
    return vector_norm(values, order, dtype=tp.promote_types(values.dtype, tp.float32))


def get_total_norm(
    tensors: _Tensors,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """The norm of all the tensors' elements, taken as one vector."""
    tensors, order = _listed(tensors), float(norm_type)
    if not tensors:
        return tp.tensor(0.0)
    device = tensors[0].device
    with tp.no_grad():
        total = _norm(tp.stack([_norm(tensor, order).to(device) for tensor in tensors]), order)
    dtypes = {tensor.dtype for tensor in tensors}
    if dtypes in ({tp.float16}, {tp.bfloat16}):
        total = total.to(*dtypes)
    if error_if_nonfinite and not math.isfinite(total.item()):
        raise RuntimeError(
            f"the total norm of order {order} is non-finite ({total.item()}), so it cannot be "
            "clipped; pass error_if_nonfinite=False to scale by it anyway"
        )
    return total


def clip_grads_with_norm_(
    parameters: _Tensors, max_norm: float, total_norm: Tensor, foreach: bool | None = None
) -> None:
    """Scale the gradients, whose norm is `total_norm`, down to a norm of at most `max_norm`."""
    with tp.no_grad():
        scale = (float(max_norm) / (total_norm + 1e-6)).clamp(max=1.0)
        # On the CPU, reading the scale waits for nothing and may save a pass over every gradient.
        if scale.device.type == "cpu" and scale.item() == 1:
            return
        for grad in _gradients(parameters):
            grad.mul_(scale.to(grad.device))


def clip_grad_norm_(
    parameters: _Tensors,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the gradients down to a total norm of at most `max_norm`; return the norm they had."""
    listed = _listed(parameters)
    if not listed and iter(parameters) is parameters:
        warnings.warn("clip_grad_norm_() got an exhausted iterator of parameters", stacklevel=2)
    total = get_total_norm(_gradients(listed), norm_type, error_if_nonfinite, foreach)
    clip_grads_with_norm_(listed, max_norm, total, foreach)
    return total


def clip_grad_norm(
    parameters: _Tensors,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """The deprecated name of `clip_grad_norm_`."""
    warnings.warn("clip_grad_norm is now clip_grad_norm_", FutureWarning, stacklevel=2)
    return clip_grad_norm_(parameters, max_norm, norm_type, error_if_nonfinite, foreach)


def clip_grad_value_(parameters: _Tensors, clip_value: float, foreach: bool | None = None) -> None:
    """Clamp every element of the gradients to within `clip_value` of zero."""
    limit = float(clip_value)
    with tp.no_grad():
        for grad in _gradients(parameters):
            grad.clamp_(-limit, limit)
