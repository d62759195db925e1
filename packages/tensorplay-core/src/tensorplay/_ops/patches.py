"""Between images and the columns that list what a sliding window sees."""

from __future__ import annotations

from math import prod
from typing import Any

import tensorplay as tp
from tensorplay._C import Tensor
from tensorplay._families import shaped
from tensorplay._ops._common import widened
from tensorplay._ops._sliding import per_axis, window_counts
from tensorplay._registry import op
from tensorplay._types import Device, Ints


def _places(size: Ints, device: Device, *windows: Ints) -> Tensor:
    """The flat index that each tap of each window reads; one past the last for the padding."""
    dims = len(size)
    flat: Any = 0
    inside: Any = True
    for axis, (length, taps, count, step, margin, gap) in enumerate(
        zip(size, *windows, strict=True)
    ):
        offsets = tp.arange(taps, device=device).view(taps, *[1] * (2 * dims - axis - 1))
        starts = tp.arange(count, device=device).view(count, *[1] * (dims - axis - 1))
        place = offsets * gap + (starts * step - margin)
        flat, inside = place + flat * length, (place >= 0) & (place < length) & inside
    return flat.masked_fill(~inside, prod(size)).flatten()


def _columns(input: Tensor, kernel: Ints, counts: Ints, *settings: Ints) -> Any:
    return (input.shape[0], input.shape[1] * prod(kernel), prod(counts)), input.dtype


@op(shaped(_columns))
def _to_patches(
    input: Tensor, kernel: Ints, counts: Ints, stride: Ints, padding: Ints, dilation: Ints
) -> Tensor:
    """(batch, channels, *size) as (batch, channels * taps, windows), with zeros outside it."""
    places = _places(input.shape[2:], input.device, kernel, counts, stride, padding, dilation)
    pixels = tp.constant_pad_nd(input.flatten(2), (0, 1))
    return pixels.index_select(2, places).reshape(_columns(input, kernel, counts)[0])


def _images(input: Tensor, size: Ints, kernel: Ints, *settings: Ints) -> Any:
    return (input.shape[0], input.shape[1] // prod(kernel), *size), input.dtype


@op(shaped(_images))
def _from_patches(
    input: Tensor,
    size: Ints,
    kernel: Ints,
    counts: Ints,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
) -> Tensor:
    """The transpose of ``_to_patches``: each pixel is the sum of its appearances."""
    places = _places(size, input.device, kernel, counts, stride, padding, dilation)
    shape = _images(input, size, kernel)[0]
    values = widened(input).reshape(*shape[:2], places.numel())
    sums = values.new_zeros((*shape[:2], prod(size) + 1)).index_add(2, places, values)
    return sums[..., :-1].reshape(shape).to(input.dtype)


_to_patches.vjp(
    input=lambda grad, input_shape, kernel, counts, stride, padding, dilation: _from_patches(
        grad, input_shape[2:], kernel, counts, stride, padding, dilation
    )
)
_from_patches.vjp(
    input=lambda grad, kernel, counts, stride, padding, dilation: _to_patches(
        grad, kernel, counts, stride, padding, dilation
    )
)


def _windows(size: Ints, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints) -> list[Ints]:
    kernel = per_axis("kernel_size", kernel, 2, 1)
    settings = [
        per_axis("stride", stride, 2, 1),
        per_axis("padding", padding, 2, 0),
        per_axis("dilation", dilation, 2, 1),
    ]
    return [kernel, window_counts(size, kernel, *settings), *settings]


def _check_sample(input: Tensor, dims: int) -> None:
    if input.ndim not in (dims, dims + 1) or 0 in input.shape[-dims:]:
        raise RuntimeError(
            f"expected a {dims}D or {dims + 1}D (batched) input in which only the batch may be "
            f"empty, but got shape {tuple(input.shape)}"
        )


@op(namespace="nn.functional")
def unfold(
    input: Tensor,
    kernel_size: Ints,
    dilation: Ints = (1,),
    padding: Ints = (0,),
    stride: Ints = (1,),
) -> Tensor:
    """Each window of an image as a column: (batch, channels * window area, windows)."""
    _check_sample(input, 3)
    windows = _windows(input.shape[-2:], kernel_size, stride, padding, dilation)
    if input.ndim == 4:
        return _to_patches(input, *windows)
    return _to_patches(input.unsqueeze(0), *windows).squeeze(0)


@op(namespace="nn.functional")
def fold(
    input: Tensor,
    output_size: Ints,
    kernel_size: Ints,
    dilation: Ints = (1,),
    padding: Ints = (0,),
    stride: Ints = (1,),
) -> Tensor:
    """Put columns such as ``unfold`` makes back in an image, adding where windows overlap."""
    _check_sample(input, 2)
    size = per_axis("output_size", output_size, 2, 0)
    windows = _windows(size, kernel_size, stride, padding, dilation)
    area, count = prod(windows[0]), prod(windows[1])
    if input.shape[-2] % area or input.shape[-1] != count:
        raise RuntimeError(
            f"expected a multiple of {area} rows and {count} columns, one for each window, "
            f"but got shape {tuple(input.shape)}"
        )
    if input.ndim == 3:
        return _from_patches(input, size, *windows)
    return _from_patches(input.unsqueeze(0), size, *windows).squeeze(0)
