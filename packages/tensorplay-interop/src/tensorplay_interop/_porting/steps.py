"""Reversible changes to an array's layout."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np


@dataclasses.dataclass(frozen=True)
class Transpose:
    axes: tuple[int, ...]

    def __call__(self, array: np.ndarray) -> np.ndarray:
        return array.transpose(self.axes)

    def inverse(self) -> Transpose:
        return Transpose(tuple(map(self.axes.index, range(len(self.axes)))))

    def __str__(self) -> str:
        return f"transposed {self.axes}"


@dataclasses.dataclass(frozen=True)
class Flip:
    axes: tuple[int, ...]

    def __call__(self, array: np.ndarray) -> np.ndarray:
        return np.flip(array, self.axes)

    def inverse(self) -> Flip:
        return self

    def __str__(self) -> str:
        return f"flipped along {self.axes}"


@dataclasses.dataclass(frozen=True)
class Reshape:
    old: tuple[int, ...]
    new: tuple[int, ...]

    def __call__(self, array: np.ndarray) -> np.ndarray:
        return array.reshape(self.new)

    def inverse(self) -> Reshape:
        return Reshape(self.new, self.old)

    def __str__(self) -> str:
        return f"reshaped to {self.new}"


Step = Transpose | Flip | Reshape
SWAP = Transpose((1, 0))


def kernel_to_back(rank: int) -> Transpose:
    """From (*kernel, a, b) to (b, a, *kernel)."""
    return Transpose((rank + 1, rank, *range(rank)))


def applied(steps: Iterable[Step], array: np.ndarray) -> np.ndarray:
    for step in steps:
        array = step(array)
    return array


def inverted(steps: Sequence[Step]) -> list[Step]:
    return [step.inverse() for step in reversed(steps)]


def described(steps: Iterable[Step]) -> list[str]:
    """The steps in words, without those that cancel."""
    kept: list[Step] = []
    for step in steps:
        if kept and kept[-1] == step.inverse():
            kept.pop()
        elif not isinstance(step, Reshape) or step.old != step.new:
            kept.append(step)
    return [str(step) for step in kept]
