"""Giving two models the same input, and measuring how far apart their outputs are."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tensorplay_interop import _registry
from tensorplay_interop._conversion import convert
from tensorplay_interop._porting import model as m
from tensorplay_interop._porting.model import Layer
from tensorplay_interop._porting.pairing import Pair
from tensorplay_interop._porting.report import refusal


class Layout(NamedTuple):
    """How a model takes images and sequences. None where it has no say."""

    channels_last: bool | None
    time_major: bool | None

    @classmethod
    def of_input(cls, layers: list[Layer]) -> Layout:
        first = next((layer for layer in layers if layer.kind != m.LOOSE), None)
        recurrent = next((layer for layer in layers if layer.time_major is not None), None)
        return cls(
            first.channels_last if first else None, recurrent.time_major if recurrent else None
        )

    def rearranged(self, value: Any, other: Layout) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        if {self.channels_last, other.channels_last} == {True, False} and value.ndim > 2:
            return np.moveaxis(value, 1, -1) if other.channels_last else np.moveaxis(value, -1, 1)
        if {self.time_major, other.time_major} == {True, False} and value.ndim > 1:
            return value.swapaxes(0, 1)
        return value


class Difference(NamedTuple):
    """Ordered from best to worst."""

    exceeds_tolerance: bool
    largest: float


def arguments(example: Any) -> tuple[Any, ...] | None:
    if example is None:
        return None
    return convert(example if isinstance(example, tuple) else (example,), "numpy")


def tensors_in(outputs: Any) -> list[np.ndarray]:
    if _registry.owner(outputs):
        array = convert(outputs, "numpy")
        return [array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)]
    if isinstance(outputs, Mapping):
        outputs = [outputs[key] for key in sorted(outputs, key=str)]
    if isinstance(outputs, list | tuple):
        return [array for item in outputs for array in tensors_in(item)]
    return []


def difference(
    expected: list[np.ndarray], actual: list[np.ndarray], pairs: list[Pair], tolerance: float
) -> Difference:
    """Of the outputs that both models give, each in the layout that suits it best."""
    if not any(array.size for array in expected) or not actual:
        raise refusal(["a model returned no values to compare"])
    moves = {
        (Layout(new.channels_last, new.time_major), Layout(old.channels_last, old.time_major))
        for old, new in pairs
    }
    differences = []
    for index, (want, got) in enumerate(zip(expected, actual, strict=False)):
        if np.isnan(want).any():
            raise refusal([f"the source's output {index} holds NaN, so it can confirm nothing"])
        views = [got, *(start.rearranged(got, end) for start, end in moves)]
        found = [_distance(want, view, tolerance) for view in views if view.shape == want.shape]
        if not found:
            shapes = f"{want.shape} in the source, but {got.shape} in the target"
            raise refusal([f"output {index} has the shape {shapes}"])
        differences.append(min(found))
    return Difference(*map(max, zip(*differences, strict=True)))


def _distance(want: np.ndarray, got: np.ndarray, tolerance: float) -> Difference:
    with np.errstate(invalid="ignore"):
        gaps = np.where(want == got, 0, np.abs(want - got))
    largest = float(np.where(np.isnan(gaps), np.inf, gaps).max(initial=0))
    scale = float(np.abs(want[np.isfinite(want)]).max(initial=1))
    return Difference(largest > tolerance * scale, largest)
