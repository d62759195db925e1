"""Layers that pad the last dimensions. `padding` is a pair for each, from the last one back."""

from __future__ import annotations

from collections.abc import Sequence

from tensorplay import Tensor
from tensorplay.nn import functional as F
from tensorplay.nn.modules._settings import settings
from tensorplay.nn.modules.module import Module
from tensorplay.nn.modules.utils import _repeated

__all__ = [
    "CircularPad1d",
    "CircularPad2d",
    "CircularPad3d",
    "ConstantPad1d",
    "ConstantPad2d",
    "ConstantPad3d",
    "ReflectionPad1d",
    "ReflectionPad2d",
    "ReflectionPad3d",
    "ReplicationPad1d",
    "ReplicationPad2d",
    "ReplicationPad3d",
    "ZeroPad1d",
    "ZeroPad2d",
    "ZeroPad3d",
]


class _PadNd(Module):
    _dims: int
    _mode: str

    def __init__(self, padding: int | Sequence[int]) -> None:
        super().__init__()
        self.padding = _repeated(2 * self._dims, padding)

    def forward(self, input: Tensor) -> Tensor:
        return F.pad(input, self.padding, self._mode)

    def extra_repr(self) -> str:
        return str(self.padding)


class _ConstantPadNd(_PadNd):
    def __init__(self, padding: int | Sequence[int], value: float) -> None:
        super().__init__(padding)
        self.value = value

    def forward(self, input: Tensor) -> Tensor:
        return F.pad(input, self.padding, "constant", self.value)

    def extra_repr(self) -> str:
        return settings(self, "padding", "value")


class _ZeroPadNd(_ConstantPadNd):
    def __init__(self, padding: int | Sequence[int]) -> None:
        super().__init__(padding, 0.0)

    extra_repr = _PadNd.extra_repr


class _ReflectionPadNd(_PadNd):
    _mode = "reflect"


class _ReplicationPadNd(_PadNd):
    _mode = "replicate"


class _CircularPadNd(_PadNd):
    def forward(self, input: Tensor) -> Tensor:
        if input.dim() - self._dims not in (1, 2):
            raise ValueError(
                f"expected {self._dims + 1}D or {self._dims + 2}D input (got {input.dim()}D input)"
            )
        return F.pad(input, self.padding, "circular")


class ConstantPad1d(_ConstantPadNd):
    """Pads sequences with `value`."""

    _dims = 1


class ConstantPad2d(_ConstantPadNd):
    """Pads images with `value`."""

    _dims = 2


class ConstantPad3d(_ConstantPadNd):
    """Pads volumes with `value`."""

    _dims = 3


class ReflectionPad1d(_ReflectionPadNd):
    """Pads sequences with their mirror image, not repeating the edge."""

    _dims = 1


class ReflectionPad2d(_ReflectionPadNd):
    """Pads images with their mirror image, not repeating the edge."""

    _dims = 2


class ReflectionPad3d(_ReflectionPadNd):
    """Pads volumes with their mirror image, not repeating the edge."""

    _dims = 3


class ReplicationPad1d(_ReplicationPadNd):
    """Pads sequences with copies of their edge."""

    _dims = 1


class ReplicationPad2d(_ReplicationPadNd):
    """Pads images with copies of their edge."""

    _dims = 2


class ReplicationPad3d(_ReplicationPadNd):
    """Pads volumes with copies of their edge."""

    _dims = 3


class CircularPad1d(_CircularPadNd):
    """Pads sequences with values from the opposite side."""

    _dims = 1


class CircularPad2d(_CircularPadNd):
    """Pads images with values from the opposite side."""

    _dims = 2


class CircularPad3d(_CircularPadNd):
    """Pads volumes with values from the opposite side."""

    _dims = 3


class ZeroPad1d(_ZeroPadNd, ConstantPad1d):
    """Pads sequences with zeros."""


class ZeroPad2d(_ZeroPadNd, ConstantPad2d):
    """Pads images with zeros."""


class ZeroPad3d(_ZeroPadNd, ConstantPad3d):
    """Pads volumes with zeros."""
