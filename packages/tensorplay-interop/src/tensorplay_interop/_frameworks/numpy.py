"""NumPy's arrays and scalars."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from tensorplay_interop.plugins import Framework, is_instance


class NumPy(Framework):
    name = "numpy"
    mutable = False  # an array keeps its read-only flag

    def owns(self, value: object) -> bool:
        return isinstance(value, np.ndarray | np.generic) and not isinstance(value, str | bytes)

    def to_numpy(self, tensor: Any) -> np.ndarray:
        if is_instance(tensor, "numpy.ma", "MaskedArray") and np.ma.is_masked(tensor):
            raise ValueError("its mask would be lost; call filled() first")
        return np.asarray(tensor)

    def from_numpy(self, array: np.ndarray) -> np.ndarray:
        return array

    def export_obstacle(self, tensor: Any) -> str | None:
        return None if isinstance(tensor, np.ndarray) else "it is a NumPy scalar"

    def import_obstacle(self, array: np.ndarray) -> str | None:
        return None

    def identity(self, tensor: Any) -> Hashable:
        if not isinstance(tensor, np.ndarray) or not tensor.size:
            return id(tensor)
        return tensor.ctypes.data, tensor.dtype, tensor.shape, tensor.strides
