"""PyTorch, and TensorPlay, which has its API."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Hashable
from typing import Any

import numpy as np

from tensorplay_interop import _arrays
from tensorplay_interop.plugins import DTYPES, Framework, is_instance


class _TorchApi(Framework):
    @functools.cached_property
    def _module(self) -> Any:
        return importlib.import_module(self.name)

    def owns(self, value: object) -> bool:
        return is_instance(value, self.name, "Tensor")

    def describe(self, tensor: Any) -> tuple[str, tuple[int, ...]]:
        if getattr(tensor, "is_nested", False):
            raise TypeError("a nested tensor has no one shape; pass the list that unbind() gives")
        if tensor.layout is not self._module.strided:
            raise TypeError(f"its layout is {tensor.layout}; call to_dense() first")
        if tensor.is_meta:
            raise ValueError("a tensor on the meta device has no values")
        if isinstance(tensor, self._module.nn.parameter.UninitializedTensorMixin):
            raise ValueError("it is uninitialized; run its lazy module once first")
        return self._dtype_name(tensor), tuple(tensor.shape)

    @staticmethod
    def _dtype_name(tensor: Any) -> str:
        return str(tensor.dtype).rpartition(".")[2]

    def export_obstacle(self, tensor: Any) -> str | None:
        if not tensor.is_cpu:
            return f"it is on {tensor.device}"
        if tensor.is_conj() or tensor.is_neg():
            return "it is a conjugated or negated view"
        return None if self._address(tensor) or not tensor.numel() else "it has no plain memory"

    @staticmethod
    def _address(tensor: Any) -> int:
        """Zero for a wrapper around other tensors, or a tensor inside a transform."""
        try:
            return tensor.data_ptr() if tensor.untyped_storage().data_ptr() else 0
        except RuntimeError:
            return 0

    def _on_host(self, tensor: Any) -> Any:
        tensor = tensor.detach()
        if self.export_obstacle(tensor) is None:
            return tensor
        return self._module.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)

    def import_obstacle(self, array: np.ndarray) -> str | None:
        return _arrays.stride_obstacle(array)

    def identity(self, tensor: Any) -> Hashable:
        address = self._address(tensor)
        if not address or not tensor.numel():
            return id(tensor)
        view = tuple(tensor.shape), tensor.stride(), tensor.is_conj(), tensor.is_neg()
        return tensor.device, address, tensor.dtype, view


class TensorPlay(_TorchApi):
    name = "tensorplay"
    requires = ("tensorplay",)

    def to_numpy(self, tensor: Any) -> np.ndarray:
        return self._on_host(tensor).numpy()

    def from_numpy(self, array: np.ndarray) -> Any:
        return self._module.from_numpy(array)


class Torch(_TorchApi):
    name = "torch"
    requires = ("torch",)

    def __init__(self, tensorplay: TensorPlay) -> None:
        self._tensorplay = tensorplay

    @functools.cached_property
    def dtypes(self) -> frozenset[str]:  # type: ignore[override]
        return frozenset(name for name in DTYPES if hasattr(self._module, name))

    def resolve(self) -> Framework:
        """Under ``tensorplay run``, the module ``torch`` is TensorPlay."""
        ours = getattr(sys.modules.get("tensorplay"), "Tensor", None)
        return self._tensorplay if self._module.Tensor is ours else self

    def owns(self, value: object) -> bool:
        return super().owns(value) and not self._tensorplay.owns(value)

    def to_numpy(self, tensor: Any) -> np.ndarray:
        # Tensor.numpy() would change its input, by making the storage unresizable for good.
        capsule = self._module.to_dlpack(self._on_host(tensor))
        return _arrays.from_dlpack(capsule, self._dtype_name(tensor))

    def lend(self, tensor: Any) -> np.ndarray:
        # Here that is wanted: resize_() would otherwise free the memory under the borrower.
        host = self._on_host(tensor)
        handle = self._module.empty(0, dtype=self._module.uint8, device="cpu")
        handle.set_(host.untyped_storage()).numpy()
        return self.to_numpy(host)

    def from_numpy(self, array: np.ndarray) -> Any:
        # This is quicker than DLPack, but lacks the types of ml_dtypes and C's long long.
        if array.dtype.isbuiltin == 1 and array.dtype.char not in "qQ":
            return self._module.from_numpy(_arrays.unlocked(array))
        return self._module.from_dlpack(_arrays.to_dlpack(array))
