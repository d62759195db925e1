"""Activation functions that are made of straight pieces."""

from __future__ import annotations

import math
from typing import Any

import tensorplay as tp
from tensorplay._C import Tensor
from tensorplay._families import REFUSES_BOOL, pointwise
from tensorplay._ops._common import require_floating, require_same_dtype, widened
from tensorplay._registry import export, op
from tensorplay._types import Operand

_F = "nn.functional"


@op(pointwise(REFUSES_BOOL), method=True, inplace=True)
def relu(input: Tensor) -> Tensor:
    """``max(input, 0)``."""
    return tp.where(input <= 0, 0, input)


@op(pointwise())
def _relu_backward(grad: Tensor, output: Tensor) -> Tensor:
    return tp.where(output <= 0, 0, grad)


relu.vjp(input=lambda grad, out: _relu_backward(grad, out))


@op(namespace=_F, name="relu")
def _functional_relu(input: Tensor, inplace: bool = False) -> Tensor:
    """``max(input, 0)``."""
    return (relu.inplace if inplace else relu)(input)


@op(pointwise(), namespace=None, method=True)
def leaky_relu(input: Tensor, negative_slope: float = 0.01) -> Tensor:
    """``input`` where it is positive, and ``negative_slope * input`` elsewhere."""
    return tp.where(input > 0, input, input * negative_slope)


@op(pointwise())
def _leaky_relu_backward(grad: Tensor, input: Tensor, slope: Operand) -> Tensor:
    return tp.where(input > 0, grad, grad * slope)


leaky_relu.vjp(
    input=lambda grad, input, negative_slope: _leaky_relu_backward(grad, input, negative_slope)
)


@op(namespace=_F, name="leaky_relu")
def _functional_leaky_relu(
    input: Tensor, negative_slope: float = 0.01, inplace: bool = False
) -> Tensor:
    """``input`` where it is positive, and ``negative_slope * input`` elsewhere."""
    return (leaky_relu.inplace if inplace else leaky_relu)(input, negative_slope)


@op(pointwise())
def _prelu(input: Tensor, weight: Tensor) -> Tensor:
    return tp.where(input > 0, input, input * weight)


_prelu.vjp(
    input=lambda grad, input, weight: _leaky_relu_backward(grad, input, weight),
    weight=lambda grad, input: grad * input.clamp(max=0),
)


@op(method=True, aliases=[f"{_F}.prelu"], autocast="lower")
def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """``leaky_relu`` with a learnt slope: one in all, or one for each channel along dim 1."""
    require_same_dtype(input, weight)
    channels = input.shape[1] if input.ndim > 1 else 1
    if weight.ndim > 1 or weight.numel() not in (1, channels):
        raise RuntimeError(
            f"an input of shape {tuple(input.shape)} needs a weight of shape (1,) or "
            f"({channels},), but got {tuple(weight.shape)}"
        )
    return _prelu(input, weight.reshape((-1, *[1] * (input.ndim - 2)) if input.ndim else ()))


@op(pointwise())
def _hardtanh_backward(grad: Tensor, input: Tensor, low: float, high: float) -> Tensor:
    """``grad`` strictly between the bounds, and 0 elsewhere. A NaN bound excludes nothing."""
    return tp.where((input <= low) | (input >= high), 0, grad)


@op(pointwise())
def _threshold(input: Tensor, threshold: float, value: float) -> Tensor:
    return tp.where(input <= threshold, value, input)


_threshold.vjp(
    input=lambda grad, input, threshold: _hardtanh_backward(grad, input, threshold, math.nan)
)


def _suited(input: Tensor, *numbers: float) -> tuple[float, ...]:
    """Rounded toward zero, if the input is made of integers."""
    if input.is_floating_point():
        return numbers
    return tuple(int(each) if math.isfinite(each) else each for each in numbers)


@op(inplace=True, prepares=_threshold)
def threshold(input: Tensor, threshold: float, value: float) -> Any:
    """``input`` where it is above the threshold, and ``value`` elsewhere."""
    return input, *_suited(input, threshold, value)


@op(namespace=_F, name="threshold")
def _functional_threshold(
    input: Tensor, threshold: float, value: float, inplace: bool = False
) -> Tensor:
    """``input`` where it is above the threshold, and ``value`` elsewhere."""
    return (tp.threshold_ if inplace else tp.threshold)(input, threshold, value)


@op(pointwise())
def _hardtanh(input: Tensor, min_val: float, max_val: float) -> Tensor:
    return input.clamp(min_val, max_val)


_hardtanh.vjp(
    input=lambda grad, input, min_val, max_val: _hardtanh_backward(grad, input, min_val, max_val)
)


@op(namespace=None, method=True, prepares=_hardtanh)
def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0) -> Any:
    """Each element held between two numbers."""
    low, high = _suited(input, min_val, max_val)
    if not input.dtype.is_signed and min(low, high) < 0:
        raise RuntimeError(f"the limits {low} and {high} must not be negative for {input.dtype}")
    return input, low, high


@op(namespace=_F, name="hardtanh")
def _functional_hardtanh(
    input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    """Each element held between two numbers."""
    if min_val > max_val:
        raise ValueError(f"min_val ({min_val}) cannot be greater than max_val ({max_val})")
    return (hardtanh.inplace if inplace else hardtanh)(input, min_val, max_val)


for _activation in (relu, leaky_relu, threshold, hardtanh):
    export(_F, _activation.inplace.__name__, _activation.inplace)


@op(namespace=_F, method=True)
def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """Each element held between 0 and 6."""
    return (_hardtanh.inplace if inplace else _hardtanh)(input, 0, 6)


@op(pointwise())
def _hardsigmoid(input: Tensor) -> Tensor:
    return (widened(input) + 3).clamp(0, 6) / 6


@op(pointwise())
def _hardsigmoid_backward(grad: Tensor, input: Tensor) -> Tensor:
    return tp.where(input.abs() < 3, grad / 6, 0)


_hardsigmoid.vjp(input=lambda grad, input: _hardsigmoid_backward(grad, input))


@op(namespace=_F, method=True)
def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """``relu6(input + 3) / 6``."""
    return (_hardsigmoid.inplace if inplace else _hardsigmoid)(input)


@op(pointwise())
def _hardswish(input: Tensor) -> Tensor:
    return input * _hardsigmoid(widened(input))


@op(pointwise())
def _hardswish_backward(grad: Tensor, input: Tensor) -> Tensor:
    return tp.where(input <= -3, 0, tp.where(input < 3, grad * (input / 3 + 0.5), grad))


_hardswish.vjp(input=lambda grad, input: _hardswish_backward(grad, input))


@op(namespace=_F, method=True)
def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """``input * hardsigmoid(input)``."""
    return (_hardswish.inplace if inplace else _hardswish)(input)


@op(pointwise(), method=True, aliases=[f"{_F}.hardshrink"])
def hardshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """``input`` where its size is above ``lambd``, and 0 elsewhere."""
    return tp.where(input.abs() <= lambd, 0, input)


@op(pointwise())
def _softshrink(input: Tensor, lambd: float) -> Tensor:
    return input - input.clamp(-lambd, lambd)


for _shrink in (hardshrink, _softshrink):
    _shrink.vjp(input=lambda grad, input, lambd: tp.where(input.abs() <= lambd, 0, grad))


@op(namespace=_F, method=True)
def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """Each element moved ``lambd`` toward 0, and no further than 0."""
    require_floating(input)
    if not 0 <= lambd <= tp.finfo(input.dtype).max:
        raise RuntimeError(f"lambda must be from 0 to the largest {input.dtype}, but is {lambd}")
    return _softshrink(input, lambd)
