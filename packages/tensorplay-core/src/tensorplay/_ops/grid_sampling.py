"""Sampling images at given points, and the grids of points that affine maps make."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import tensorplay as tp
from tensorplay._C import Tensor
from tensorplay._dtypes import arithmetic_dtype
from tensorplay._families import shaped
from tensorplay._ops._common import require_floating, require_same_dtype, widened
from tensorplay._ops._separable import resized
from tensorplay._registry import op
from tensorplay._types import Ints

_MODES, _PADDINGS = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")
_LINEAR, _NEAREST, _CUBIC = _ZEROS, _BORDER, _REFLECTION = range(3)


class _Tap(NamedTuple):
    """Along one dim, for every point: a pixel, its weight, and that weight's derivative."""

    place: Tensor
    weight: Any
    slope: Any


def _confined(place: Tensor, slope: Any, size: int, padding: int, aligned: bool) -> Any:
    if padding == _ZEROS:
        return place, slope
    low, span = 0 if aligned else -0.5, size - aligned
    if padding == _REFLECTION and span:
        phase = (place - low).abs() % (2 * span)
        slope = tp.where((place < low) != (phase > span), -slope, slope)
        place = low + tp.where(phase > span, 2 * span - phase, phase)
    within = (place > 0) & (place < size - 1)
    return tp.where(within, place, (place > 0) * (size - 1)), slope * within


def _taps(coordinate: Tensor, size: int, mode: int, padding: int, aligned: bool) -> list[_Tap]:
    scale = (size - aligned) / 2
    place = (coordinate + 1) * scale - (0 if aligned else 0.5)
    rate = coordinate.new_full((), scale)
    if mode != _CUBIC:
        place, rate = _confined(place, rate, size, padding, aligned)
    if mode == _NEAREST:
        return [_Tap(place.detach().round(), 1, 0)]
    below = place.detach().floor()
    fraction = place - below
    if mode == _LINEAR:
        return [_Tap(below, 1 - fraction, -rate), _Tap(below + 1, fraction, rate)]

    def tap(offset: int, weight: Tensor, slope: Tensor) -> _Tap:
        return _Tap(_confined(below + offset, rate, size, padding, aligned)[0], weight, slope)

    taps = []
    # Keys' cubic with a sharpness of -3/4, from each side.
    for outer, inner, x, dx in ((-1, 0, fraction, rate), (2, 1, 1 - fraction, -rate)):
        taps.append(tap(outer, -0.75 * x * (1 - x) * (1 - x), -0.75 * (1 - x) * (1 - 3 * x) * dx))
        taps.append(tap(inner, (1.25 * x - 2.25) * x * x + 1, (3.75 * x - 4.5) * x * dx))
    return taps


def _corners(input: Tensor, grid: Tensor, *how: Any) -> Iterator[tuple[Tensor, Tensor, Any]]:
    """For each corner around the points: its pixels, which are in the image, and a tap per dim."""
    sizes, points = input.shape[2:], widened(grid).flatten(1, -2)[:, None]
    axes = [_taps(points[..., -1 - dim], size, *how) for dim, size in enumerate(sizes)]
    for taps in itertools.product(*axes):
        pixel: Any = 0
        inside: Any = True
        for tap, size in zip(taps, sizes, strict=True):
            inside = (tap.place >= 0) & (tap.place < size) & inside
            pixel = pixel * size + tp.where(inside, tap.place, 0).long()
        yield pixel.expand(-1, input.shape[1], -1), inside, taps


def _sampled(input: Tensor, grid: Tensor, *how: Any) -> Any:
    return (*input.shape[:2], *grid.shape[1:-1]), input.dtype


@op(shaped(_sampled))
def _grid_sample(input: Tensor, grid: Tensor, mode: int, padding: int, aligned: bool) -> Tensor:
    planes, total = widened(input).flatten(2), input.new_zeros(())
    for pixel, inside, taps in _corners(input, grid, mode, padding, aligned):
        weight = math.prod(tap.weight for tap in taps)
        total = total + tp.where(inside, planes.gather(2, pixel), 0) * weight
    return total.reshape(_sampled(input, grid)[0]).to(input.dtype)


def _gradients(grad: Tensor, input: Tensor, grid: Tensor, *rest: Any) -> list[Any]:
    needs = rest[-1]
    image = resized(input, tuple(input.shape)[2:], input.dtype)
    return [image if needs[0] else None, grid if needs[1] else None]


@op(shaped(_gradients))
def _grid_sample_backward(
    grad: Tensor, input: Tensor, grid: Tensor, mode: int, padding: int, aligned: bool, needs: Any
) -> Any:
    planes, incoming = widened(input).flatten(2), widened(grad).flatten(2)
    to_planes = tp.zeros_like(planes)
    to_points: list[Any] = [0] * grid.shape[-1]
    for pixel, inside, taps in _corners(input, grid, mode, padding, aligned):
        weights = [tap.weight for tap in taps]
        share = tp.where(inside, incoming * math.prod(weights), 0)
        to_planes = to_planes.scatter_add(2, pixel, share)
        pull = (incoming * tp.where(inside, planes.gather(2, pixel), 0)).sum(1, True)
        for dim, tap in enumerate(taps):
            to_points[dim] += pull * tap.slope * math.prod(weights[:dim] + weights[dim + 1 :])
    return to_planes.reshape(input.shape), tp.stack(to_points[::-1], -1).reshape(grid.shape)


@_grid_sample.joint_vjp("input", "grid")
def _(
    grad: Tensor, input: Tensor, grid: Tensor, mode: int, padding: int, aligned: bool, needs: Any
) -> Any:
    return _grid_sample_backward(grad, input, grid, mode, padding, aligned, needs)


def _declare_sampler(name: str, ranks: Ints) -> Any:
    @op(name=name, autocast="float32")
    def sampler(
        input: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
    ) -> Tensor:
        """``nn.functional.grid_sample``, with each mode given by its position in the list."""
        shape, points = tuple(input.shape), tuple(grid.shape)
        if len(shape) not in ranks or 0 in shape[2:]:
            raise RuntimeError(
                f"expected an input of {' or '.join(map(str, ranks))} dims with non-empty spatial "
                f"dims, but got shape {shape}"
            )
        if len(points) != len(shape) or (points[0], points[-1]) != (shape[0], len(shape) - 2):
            raise RuntimeError(
                f"an input of shape {shape} needs a grid of {len(shape)} dims with shape "
                f"({shape[0]}, ..., {len(shape) - 2}), but got {points}"
            )
        if interpolation_mode not in range(3) or padding_mode not in range(3):
            raise RuntimeError(f"modes are 0, 1 or 2: got {interpolation_mode} and {padding_mode}")
        if interpolation_mode == _CUBIC and len(shape) != 4:
            raise RuntimeError(f"bicubic interpolation only supports 4D input, but got {shape}")
        require_floating(input)
        require_same_dtype(input, grid)
        return _grid_sample(input, grid, interpolation_mode, padding_mode, align_corners)

    return sampler


_grid_sampler = _declare_sampler("grid_sampler", (4, 5))
_declare_sampler("grid_sampler_2d", (4,))
_declare_sampler("grid_sampler_3d", (5,))


@op(namespace="nn.functional")
def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """Read a 4D or 5D input at the grid's (x, y) or (x, y, z) points; -1 and 1 are its edges.

    ``mode`` is bilinear, nearest or bicubic, and ``padding_mode`` zeros, border or reflection.
    With ``align_corners``, -1 and 1 are the centres of the corner pixels.
    """
    if mode not in _MODES or padding_mode not in _PADDINGS:
        raise ValueError(
            f"expected a mode among {_MODES} and a padding_mode among {_PADDINGS}, "
            f"but got {mode!r} and {padding_mode!r}"
        )
    modes = _MODES.index(mode), _PADDINGS.index(padding_mode)
    return _grid_sampler(input, grid, *modes, bool(align_corners))


@op(autocast="lower")
def affine_grid_generator(theta: Tensor, size: Ints, align_corners: bool) -> Tensor:
    """``nn.functional.affine_grid``, with fewer checks."""
    dims = len(size) - 2
    if dims not in (2, 3) or theta.shape != (size[0], dims, dims + 1):
        raise RuntimeError(f"theta of shape {tuple(theta.shape)} does not suit size {size}")
    # Each dim adds its own term, so only the last sum is as large as the grid.
    columns = widened(theta).reshape(size[0], *[1] * dims, dims, dims + 1).unbind(-1)
    grid = columns[dims]
    for dim, count in enumerate(size[2:]):
        steps = tp.arange(
            1 - count, count, 2, dtype=arithmetic_dtype(theta.dtype), device=theta.device
        )
        steps = steps / max(count - align_corners, 1)
        grid = grid + steps.view(count, *[1] * (dims - dim)) * columns[dims - 1 - dim]
    return grid.to(theta.dtype)


@op(namespace="nn.functional")
def affine_grid(theta: Tensor, size: Ints, align_corners: bool | None = None) -> Tensor:
    """The grid for ``grid_sample`` that applies each affine matrix to an image of that size."""
    dims = len(size) - 2
    if not theta.is_floating_point():
        raise ValueError(f"expected a floating point theta, but got {theta.dtype}")
    if dims not in (2, 3):
        raise NotImplementedError(f"expected the size of a 4D or 5D tensor, but got {size}")
    if theta.shape[1:] != (dims, dims + 1):
        raise ValueError(
            f"size {size} needs theta of shape (N, {dims}, {dims + 1}), "
            f"but got {tuple(theta.shape)}"
        )
    if min(size) < 1:
        raise ValueError(f"expected a positive size, but got {size}")
    if align_corners and 1 in size[2:]:
        warnings.warn("a dim of size 1 has no corners to align; its centre is used", stacklevel=2)
    return affine_grid_generator(theta, size, bool(align_corners))
