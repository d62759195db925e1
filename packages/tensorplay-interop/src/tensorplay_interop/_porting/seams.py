"""Where an image is flattened for a linear layer, or a linear layer's output becomes an image.

Flattening channels-first and channels-last images gives the same features in different orders.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from tensorplay_interop._porting import model as m
from tensorplay_interop._porting.model import Layer
from tensorplay_interop._porting.pairing import Pair


@dataclasses.dataclass(frozen=True)
class Seam:
    """Features that run through a linear layer of the source, and perhaps norms beside it."""

    linear: Layer
    axis: int
    """Of the linear layer's weight: 1 for its inputs, 0 for its outputs."""
    norms: tuple[Layer, ...]
    channels: int
    to_channels_last: bool

    def reordered(self, layer: Layer, role: str, array: np.ndarray) -> np.ndarray | None:
        """A source layer's array in the target's order, or None if the seam does not touch it."""
        if layer is self.linear and (role == "weight" or self.axis == 0):
            axis = self.axis
        elif layer in self.norms and array.ndim == 1:
            axis = 0
        else:
            return None
        grid = (self.channels, -1) if self.to_channels_last else (-1, self.channels)
        return array.take(np.arange(array.shape[axis]).reshape(grid).T.ravel(), axis)

    def __str__(self) -> str:
        side, end = ("outputs", "inputs")[self.axis], ("first", "last")[self.to_channels_last]
        return f"{side} reordered to put {self.channels} channels {end}"


def possible_seams(pairs: list[Pair], target_order: list[Layer]) -> list[Seam]:
    """Only the outputs can tell whether a model really flattens at each of these."""
    position = {layer: index for index, layer in enumerate(target_order)}
    found: dict[tuple[Layer, int], Seam] = {}
    for ordered in (pairs, sorted(pairs, key=lambda pair: position[pair[1]])):
        for seam in _seams_along(ordered):
            found.setdefault((seam.linear, seam.axis), seam)
    return list(found.values())


def _seams_along(pairs: list[Pair]) -> Iterator[Seam]:
    main = [at for at, (old, _) in enumerate(pairs) if old.kind not in (*m.NORMS, m.LOOSE)]
    for before, after in itertools.pairwise(main):
        for axis, (conv, partner), (linear, _) in (
            (1, pairs[before], pairs[after]),
            (0, pairs[after], pairs[before]),
        ):
            if conv.kind not in m.CONVS or linear.kind != m.LINEAR:
                continue
            channels, features = conv.channels[axis], linear.shape[axis]
            mixes = 1 < channels < features and features % channels == 0
            if mixes and conv.channels_last != partner.channels_last:
                norms = tuple(
                    old for old, _ in pairs[before + 1 : after] if old.shape == (features,)
                )
                yield Seam(linear, axis, norms, channels, bool(partner.channels_last))
