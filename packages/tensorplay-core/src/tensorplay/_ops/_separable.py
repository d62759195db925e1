"""The primitives under pooling and interpolation, which work along one dim at a time.

A filter, named in csrc/cpu/taps.cpp, says which source elements each target element reads, and
with what weights. ``_resample`` sums them and ``_max_pool`` takes the largest.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import tensorplay as tp
from tensorplay._C import Tensor
from tensorplay._dtypes import arithmetic_dtype
from tensorplay._families import shaped
from tensorplay._layouts import strides_for
from tensorplay._ops._common import widened
from tensorplay._registry import op
from tensorplay._types import DType, Ints


class Axis(NamedTuple):
    """One spatial dim. An op takes the fields of all its axes, laid end to end."""

    source: int
    target: int
    #: The most source elements that one target element reads.
    width: int
    #: ``per`` targets advance by ``stride`` source elements.
    stride: int = 1
    per: int = 1
    #: These three describe a sliding window.
    kernel: int = 0
    padding: int = 0
    dilation: int = 1


FIELDS = len(Axis._fields)


def joined(axes: Any) -> Ints:
    return tuple(field for axis in axes for field in axis)


@functools.lru_cache(1024)
def adaptive_axes(sources: Ints, targets: Ints) -> Ints:
    return joined(
        Axis(source, target, min(source, source // max(target, 1) + 2))
        for source, target in zip(sources, targets, strict=True)
    )


def channels_last_format(image: Tensor) -> Any:
    """The channels-last format that the strides are in the order of, if there is one."""
    strides = image.stride()
    if len(strides) not in (4, 5) or not 0 < strides[1] < strides[-1]:
        return None
    if list(strides[2:]) != sorted(strides[2:], reverse=True):
        return None
    return tp.channels_last if len(strides) == 4 else tp.channels_last_3d


def resized(image: Tensor, sizes: Ints, dtype: DType) -> tuple[Any, ...]:
    shape = tuple(image.shape)[: -len(sizes)] + sizes
    order = len(shape) == len(sizes) + 2 and channels_last_format(image)
    return (shape, dtype, strides_for(shape, order)) if order else (shape, dtype)


def _tap_tables(filter: str, axis: Ints, dtype: DType) -> list[Any]:
    return [(axis[1:3], tp.int64), (axis[1:3], tp.float64 if dtype.itemsize > 4 else tp.float32)]


@op(shaped(_tap_tables))
def _taps(filter: str, axis: Ints, dtype: DType) -> Any:
    """On the CPU, each target's source positions, padded with -1, and their weights."""


def _taps_by_dim(input: Tensor, filter: str, axes: Ints) -> Any:
    """For each axis, last first: its dim, its fields, and its taps on the input's device."""
    for dim in range(-1, -len(axes) // FIELDS - 1, -1):
        axis = axes[dim * FIELDS :][:FIELDS]
        places, weights = _taps(filter, axis, input.dtype)
        yield dim, Axis(*axis), places.to(input.device), weights.to(input.device)


def _resampled(input: Tensor, filter: str, axes: Ints, transposed: bool) -> Any:
    return resized(input, axes[not transposed :: FIELDS], input.dtype)


@op(shaped(_resampled))
def _resample(input: Tensor, filter: str, axes: Ints, transposed: bool) -> Tensor:
    """A linear map of the last dims, or its transpose. Bytes are rounded after each dim."""
    is_bytes = input.dtype is tp.uint8
    values = input.float() if is_bytes else widened(input)
    for dim, axis, places, weights in _taps_by_dim(input, filter, axes):
        rows, used, places = values.transpose(dim, -1), places >= 0, places.clamp(min=0).flatten()
        taps = rows[..., None] if transposed else rows[..., places].unflatten(-1, used.shape)
        terms = tp.where(used, taps * weights.to(rows.dtype), 0)
        if transposed:
            rows = rows.new_zeros((*rows.shape[:-1], axis.source))
            rows = rows.index_add(-1, places, terms.flatten(-2))
        else:
            rows = terms.sum(-1)
        values = ((rows + 0.5).floor().clamp(0, 255) if is_bytes else rows).transpose(dim, -1)
    return values.to(input.dtype)


_resample.vjp(
    input=lambda grad, filter, axes, transposed: _resample(grad, filter, axes, not transposed)
)


def _lowest(dtype: DType) -> Any:
    return -math.inf if dtype.is_floating_point else tp.iinfo(dtype).min


def index_of_maximum(windows: Tensor, indices: Tensor) -> Tensor:
    """Along the last dim, the index of the first maximum or the last NaN. -1 marks padding."""
    used, beyond = indices >= 0, 2**62
    peak = tp.where(used, windows, _lowest(windows.dtype)).amax(-1, True)
    first = tp.where(used & (windows == peak), indices, beyond).amin(-1)
    last_nan = tp.where(windows != windows, indices, -1).amax(-1)
    return tp.where(first < beyond, first, last_nan)


def pick(image: Tensor, indices: Tensor, dims: int, filler: Any) -> Tensor:
    """The elements at positions within each plane, and ``filler`` for a position of -1."""
    found = image.flatten(-dims).gather(-1, indices.flatten(-dims).long().clamp(min=0))
    return tp.where(indices >= 0, found.reshape(indices.shape), filler)


def _max_pooled(input: Tensor, filter: str, axes: Ints, index_dtype: DType | None) -> list[Any]:
    values = resized(input, axes[1::FIELDS], input.dtype)
    return [values, index_dtype and (values[0], index_dtype, *values[2:])]


@op(shaped(_max_pooled), differentiable=1)
def _max_pool(input: Tensor, filter: str, axes: Ints, index_dtype: DType | None) -> Any:
    """The maxima and, given a dtype, their positions in the plane: -1 for an empty window."""
    plane = axes[::FIELDS]
    indices = tp.arange(math.prod(plane), device=input.device).view(plane).expand(input.shape)
    values = input
    for dim, _, places, _ in _taps_by_dim(input, filter, axes):
        windows, found = (each.transpose(dim, -1)[..., places] for each in (values, indices))
        indices = index_of_maximum(windows, tp.where(places >= 0, found, -1)).transpose(dim, -1)
        values = pick(input, indices, len(plane), _lowest(input.dtype))
    return values, indices


@_max_pool.joint_vjp("input")
def _(grad: Tensor, input: Tensor, filter: str, axes: Ints, second_out: Tensor | None) -> Any:
    if second_out is None:
        second_out = _max_pool(input.detach(), filter, axes, tp.int64)[1]
    return (_unpool(grad, second_out, axes[::FIELDS], True),)


def _unpooled(input: Tensor, indices: Tensor, sizes: Ints, accumulate: bool) -> Any:
    # A gradient takes the layout of the forward pass, which the indices remember.
    return resized(indices if accumulate else input, sizes, input.dtype)


@op(shaped(_unpooled))
def _unpool(input: Tensor, indices: Tensor, sizes: Ints, accumulate: bool) -> Tensor:
    """Planes of zeros with the values put at the indices, or added there, skipping -1."""
    values, places = input.flatten(-len(sizes)), indices.flatten(-len(sizes)).long()
    planes = input.new_zeros((*values.shape[:-1], math.prod(sizes)))
    if not accumulate:
        return planes.scatter(-1, places, values).unflatten(-1, sizes)
    values = tp.where(places >= 0, values, 0)
    planes = planes.to(arithmetic_dtype(input.dtype))
    planes = planes.scatter_add(-1, places.clamp(min=0), widened(values))
    return planes.unflatten(-1, sizes).to(input.dtype)


_unpool.vjp(input=lambda grad, indices, sizes: pick(grad, indices, len(sizes), 0))
