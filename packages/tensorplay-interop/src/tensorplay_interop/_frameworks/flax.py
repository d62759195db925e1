"""JAX arrays, and the Flax and Keras variables that hold them."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorplay_interop import _arrays
from tensorplay_interop.plugins import Framework, is_instance


def _unwrapped(value: Any) -> Any:
    if is_instance(value, "flax.nnx", "Variable"):
        return value.get_value() if hasattr(type(value), "get_value") else value.value
    if is_instance(value, "flax.core.meta", "AxisMetadata"):
        return value.unbox()
    return value.value if is_instance(value, "keras", "Variable") else value


class Flax(Framework):
    name = "flax"
    requires = ("jax",)
    mutable = False

    def owns(self, value: object) -> bool:
        inner = _unwrapped(value)
        holds_array = inner is not value and isinstance(inner, np.ndarray)
        return holds_array or is_instance(inner, "jax", "Array")

    def accepts(self, value: object) -> bool:
        return self.owns(value) or isinstance(value, np.ndarray | np.generic)

    def describe(self, tensor: Any) -> tuple[str, tuple[int, ...]]:
        array = _unwrapped(tensor)
        if is_instance(array, "jax.core", "Tracer"):
            raise TypeError("it is being traced, and has no values")
        return array.dtype.name, tuple(array.shape)

    def export_obstacle(self, tensor: Any) -> str | None:
        array = _unwrapped(tensor)
        if isinstance(array, np.ndarray):
            return None
        platforms = [device.platform for device in array.devices()]
        return None if platforms == ["cpu"] else f"it is on the devices {platforms}"

    def to_numpy(self, tensor: Any) -> np.ndarray:
        return np.asarray(_unwrapped(tensor))

    def import_obstacle(self, array: np.ndarray) -> str | None:
        import jax

        if jax.default_backend() != "cpu":
            return f"JAX's default device is a {jax.default_backend()}"
        return _arrays.block_obstacle(array)

    def from_numpy(self, array: np.ndarray) -> Any:
        import jax

        return jax.device_put(array)

    def substitute(self, dtype: str) -> tuple[str, str] | None:
        import jax

        held = jax.dtypes.canonicalize_dtype(_arrays.dtype_named(dtype)).name
        return None if held == dtype else (held, "JAX's 64-bit mode (jax_enable_x64) is off")
