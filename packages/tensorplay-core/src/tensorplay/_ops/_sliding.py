"""The arithmetic of sliding windows, and the layout of tensors that have channels."""

from __future__ import annotations

from typing import Any

from tensorplay import _layouts
from tensorplay._types import DType, Ints

_LARGEST_SETTING = 2**31 - 1


def per_axis(name: str, values: Ints, dims: int, least: int) -> Ints:
    """A setting for each spatial dim, from one for all or one for each."""
    if len(values) not in (1, dims):
        raise RuntimeError(f"expected {name} to be one integer or {dims}, but got {values}")
    if min(values) < least or max(values) > _LARGEST_SETTING:
        raise RuntimeError(f"expected {name} from {least} to {_LARGEST_SETTING}, but got {values}")
    return values * (dims // len(values))


def window_counts(size: Ints, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints) -> Ints:
    """How many windows fit along each spatial dim."""
    padded = tuple(length + 2 * margin for length, margin in zip(size, padding, strict=True))
    spans = tuple((taps - 1) * gap + 1 for taps, gap in zip(kernel, dilation, strict=True))
    axes = list(zip(padded, spans, stride, strict=True))
    if any(length < span for length, span, _ in axes):
        raise RuntimeError(
            f"the kernel spans {spans}, which is greater than the padded input size {padded}"
        )
    return tuple((length - span) // step + 1 for length, span, step in axes)


def lies_channels_last(shape: Ints, strides: Ints) -> bool:
    """Whether the dims lie in that order in memory, gaps or not. A tie counts as contiguous."""
    if len(shape) not in (4, 5) or not 0 < strides[1] <= strides[-1] or strides[0] == strides[1]:
        return False
    least = 0
    for dim in (1, *range(len(shape) - 1, 1, -1), 0):
        if strides[dim] < least or not shape[dim]:
            return False
        least = strides[dim] * shape[dim]
    return True


def laid_out(shape: Ints, dtype: DType, channels_last: bool) -> tuple[Any, ...]:
    """An output for a shape rule."""
    if not channels_last:
        return shape, dtype
    order = _layouts.channels_last if len(shape) == 4 else _layouts.channels_last_3d
    return shape, dtype, _layouts.strides_for(shape, order)
