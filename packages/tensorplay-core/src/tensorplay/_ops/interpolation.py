"""Resizing images, and moving their elements between channels and pixels."""

from __future__ import annotations

import functools
import math
import operator
import warnings
from typing import Any

import tensorplay as tp
from tensorplay._C import Tensor
from tensorplay._ops._common import require_floating
from tensorplay._ops._separable import FIELDS, Axis, _resample, channels_last_format, joined
from tensorplay._ops.pooling import adaptive_average
from tensorplay._registry import op
from tensorplay._types import Ints

#: Up to this height plus width, PyTorch treats a nearest scale that rounds to 1 or 2 as exact.
_SMALL_IMAGE = 128
_WITHOUT_CORNERS = ("nearest", "nearest-exact", "area")
#: Each other mode's number of spatial dims, its filter, and that filter's radius.
_CURVES = {
    **{"linear": (1, "linear", 1), "bilinear": (2, "linear", 1), "trilinear": (3, "linear", 1)},
    **{"bicubic": (2, "cubic", 2), "lanczos": (2, "lanczos", 3)},
}


def _filter_for(mode: str, dims: int, align_corners: bool | None, antialias: bool) -> Any:
    """The filter's name and radius."""
    if mode in _WITHOUT_CORNERS and align_corners is not None:
        raise ValueError(f"align_corners can only be set with {', '.join(_CURVES)}, not {mode!r}")
    if antialias and (dims != 2 or mode not in ("bilinear", "bicubic", "lanczos")):
        raise ValueError(
            "antialias needs a 4D input and the mode bilinear, bicubic or lanczos, "
            f"but got {dims + 2}D and {mode!r}"
        )
    if not 1 <= dims <= 3 or (mode not in _WITHOUT_CORNERS and mode not in _CURVES):
        raise NotImplementedError(
            f"expected a 3D, 4D or 5D input and a mode among "
            f"{', '.join((*_WITHOUT_CORNERS, *_CURVES))}, but got {dims + 2}D and {mode!r}"
        )
    if mode in _WITHOUT_CORNERS:
        return mode, 0
    needed, curve, radius = _CURVES[mode]
    if dims != needed:
        raise NotImplementedError(f"got {dims + 2}D input, but {mode} mode needs {needed + 2}D")
    if mode == "lanczos" and (align_corners or not antialias):
        raise ValueError("lanczos mode requires antialias=True, and does not take align_corners")
    return ("smooth " if antialias else "aligned " if align_corners else "") + curve, radius


def _axis(source: int, target: int, factor: Any, filter: str, radius: int, aligned: bool) -> Axis:
    if aligned:
        stride, per = (source - 1, target - 1) if target > 1 else (0, 1)
    elif factor is None or (source == target and radius and filter != "cubic"):
        stride, per = source, target
    else:
        per, stride = factor.as_integer_ratio()
        excess = max(stride.bit_length() - 62, 0)
        per, stride = per >> excess, stride >> excess
    width = max(2 * radius, 1)
    if filter.startswith("smooth"):
        width = 2 * math.ceil(radius * max(stride / per, 1)) + 1
    return Axis(source, target, min(width, source), stride, per)


@functools.lru_cache(1024)
def _plan(
    shape: Ints, sizes: Any, factors: Any, mode: str, aligned: Any, recompute: Any, antialias: bool
) -> tuple[str, Ints]:
    plane = tuple(shape[2:])
    if (sizes is None) == (factors is None):
        raise ValueError(f"expected one of size and scale_factor, but got {sizes} and {factors}")
    if sizes is not None and recompute:
        raise ValueError("recompute_scale_factor means nothing when size is given")
    given = factors if sizes is None else sizes
    if len(given) != len(plane):
        raise ValueError(f"expected a size or scale for each of the dims {plane}, but got {given}")
    filter, radius = _filter_for(mode, len(shape) - 2, aligned, antialias)
    if sizes is None:
        if not all(map(math.isfinite, factors)):
            raise RuntimeError(f"scale_factor must be finite, but got {factors}")
        sizes = tuple(int(size * factor) for size, factor in zip(plane, factors, strict=True))
    if 0 in shape[1:] or min(sizes) < (mode != "area"):
        raise RuntimeError(
            f"input and output sizes should be greater than 0, but got {tuple(shape)} and {sizes}"
        )
    if factors is None or recompute or mode == "area":
        factors = (None,) * len(plane)
    elif mode == "nearest" and len(sizes) == 2 and sum(sizes) <= _SMALL_IMAGE:
        whole = [new in (old, 2 * old) for old, new in zip(plane, sizes, strict=True)]
        factors = [None if whole[dim] else factors[dim] for dim in range(2)]
    ends = zip(plane, sizes, factors, strict=True)
    return filter, joined(_axis(*each, filter, radius, aligned) for each in ends)


def _spread(name: str, value: Any, dims: int, convert: Any) -> Any:
    if value is None:
        return None
    try:
        if isinstance(value, tuple | list):
            return tuple(map(convert, value))
        return (convert(value),) * dims
    except TypeError:
        kind = "a number" if convert is float else "an int"
        raise TypeError(f"{name} must be {kind} or one for each dim, but got {value!r}") from None


def _autocast_policy(input: Tensor, size: Any, factor: Any, mode: str, *_: Any) -> str | None:
    return "float32" if mode == "area" and input.ndim == 5 else None


@op(namespace="nn.functional", autocast=_autocast_policy)
def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resize the dims after the batch and the channels, to ``size`` or by ``scale_factor``.

    The modes are nearest, nearest-exact and area for any input; linear for 3D; bilinear, bicubic
    and lanczos for 4D; and trilinear for 5D. ``align_corners`` lines up the centres of the corner
    pixels rather than their outer edges. ``recompute_scale_factor`` samples by the ratio of the
    rounded sizes rather than by ``scale_factor``. ``antialias`` widens the filter when shrinking.
    """
    dims = input.ndim - 2
    sizes = _spread("size", size, dims, operator.index)
    factors = _spread("scale_factor", scale_factor, dims, float)
    filter, axes = _plan(
        input.shape, sizes, factors, mode, align_corners, recompute_scale_factor, antialias
    )
    if input.dtype is not tp.uint8 or mode in ("area", "linear", "trilinear"):
        require_floating(input)
    if mode == "area":
        return adaptive_average(input, axes[::FIELDS], axes[1::FIELDS])
    return _resample(input, filter, axes, False)


def _deprecated(name: str) -> None:
    warnings.warn(f"{name} is deprecated; use interpolate", stacklevel=3)


@op(namespace="nn.functional")
def upsample(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> Tensor:
    """A deprecated name for ``interpolate``."""
    _deprecated("upsample")
    return interpolate(input, size, scale_factor, mode, align_corners)


@op(namespace="nn.functional")
def upsample_nearest(input: Tensor, size: Any = None, scale_factor: Any = None) -> Tensor:
    """A deprecated form of ``interpolate`` in nearest mode."""
    _deprecated("upsample_nearest")
    return interpolate(input, size, scale_factor)


@op(namespace="nn.functional")
def upsample_bilinear(input: Tensor, size: Any = None, scale_factor: Any = None) -> Tensor:
    """A deprecated form of ``interpolate`` in bilinear mode, with aligned corners."""
    _deprecated("upsample_bilinear")
    return interpolate(input, size, scale_factor, "bilinear", True)


def _shuffled(input: Tensor, parts: Ints, order: Ints, merged: Ints) -> Tensor:
    """A copy whose last dims are split into ``parts``, reordered and merged, in the same format."""
    batch = tuple(input.shape)[: -len(merged)]
    moved = input.reshape(batch + parts).permute(
        *range(len(batch)), *(len(batch) + dim for dim in order)
    )
    format = channels_last_format(input)
    if format is None or len(batch) != 1:
        return moved.clone(memory_format=tp.contiguous_format).view(batch + merged)
    out = tp.empty(batch + merged, dtype=input.dtype, device=input.device, memory_format=format)
    out.view(moved.shape).copy_(moved)
    return out


def _check_shuffle(input: Tensor, name: str, value: int) -> None:
    if input.ndim < 3:
        raise RuntimeError(f"expected at least 3 dims, but got shape {tuple(input.shape)}")
    if value < 1:
        raise RuntimeError(f"{name} must be positive, but got {value}")


@op(aliases=["nn.functional.pixel_shuffle"])
def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """Turn each ``r * r`` channels into a square of pixels: (C r r, H, W) to (C, H r, W r)."""
    _check_shuffle(input, "upscale_factor", side := upscale_factor)
    channels, height, width = input.shape[-3:]
    if channels % side**2:
        raise RuntimeError(f"{channels} channels are not divisible by the square of {side}")
    channels //= side**2
    parts, merged = (channels, side, side, height, width), (channels, height * side, width * side)
    return _shuffled(input, parts, (0, 3, 1, 4, 2), merged)


@op(aliases=["nn.functional.pixel_unshuffle"])
def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    """Turn each square of ``r * r`` pixels into channels: (C, H r, W r) to (C r r, H, W)."""
    _check_shuffle(input, "downscale_factor", side := downscale_factor)
    channels, height, width = input.shape[-3:]
    if height % side or width % side:
        raise RuntimeError(f"height {height} and width {width} must be divisible by {side}")
    height, width = height // side, width // side
    parts, merged = (channels, height, side, width, side), (channels * side**2, height, width)
    return _shuffled(input, parts, (0, 2, 4, 1, 3), merged)


@op(
    method=True,
    aliases=[
        ".native_channel_shuffle",
        "nn.functional.channel_shuffle",
        "nn.functional.native_channel_shuffle",
    ],
)
def channel_shuffle(input: Tensor, groups: int) -> Tensor:
    """Split dim 1 into ``groups`` runs, and interleave them."""
    _check_shuffle(input, "groups", groups)
    channels, *plane = input.shape[1:]
    if channels % groups:
        raise RuntimeError(f"{channels} channels are not divisible by {groups} groups")
    parts = (groups, channels // groups, *plane)
    return _shuffled(input, parts, (1, 0, *range(2, len(parts))), (channels, *plane))
