"""PaddlePaddle, through DLPack: its NumPy bridge copies, and confuses uint16 with bfloat16."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from tensorplay_interop import _arrays
from tensorplay_interop.plugins import DTYPES, Framework, is_instance


class Paddle(Framework):
    name = "paddlepaddle"
    requires = ("paddle",)
    dtypes = DTYPES - {"float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"}

    def owns(self, value: object) -> bool:
        return is_instance(value, "paddle", "Tensor")

    def describe(self, tensor: Any) -> tuple[str, tuple[int, ...]]:
        if not tensor.is_dense() or tensor.is_dist():
            raise TypeError("it is sparse or distributed; make it a dense, local tensor first")
        if 0 not in tensor.shape and not tensor._is_initialized():
            raise ValueError("it is uninitialized, and has no values")
        # Not str(dtype), which calls uint16 bfloat16.
        return tensor.dtype.name.lower(), tuple(tensor.shape)

    def export_obstacle(self, tensor: Any) -> str | None:
        return None if tensor.place.is_cpu_place() else f"it is on {tensor.place}"

    def to_numpy(self, tensor: Any) -> np.ndarray:
        import paddle

        dtype, shape = self.describe(tensor)
        if 0 in shape:
            return _arrays.aligned_empty(shape, dtype)
        host = tensor.detach().cpu() if self.export_obstacle(tensor) else tensor.detach()
        return _arrays.from_dlpack(paddle.utils.dlpack.to_dlpack(host), dtype)

    def from_numpy(self, array: np.ndarray) -> Any:
        import paddle

        return paddle.utils.dlpack.from_dlpack(_arrays.to_dlpack(array))

    def identity(self, tensor: Any) -> Hashable:
        if 0 in tensor.shape:
            return id(tensor)
        view = tuple(tensor.shape), tuple(tensor.strides)
        return str(tensor.place), tensor.data_ptr(), tensor.dtype.name, view

    def substitute(self, dtype: str) -> tuple[str, str] | None:
        return ("int32", "Paddle mistakes uint16 for bfloat16") if dtype == "uint16" else None
