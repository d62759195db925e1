"""TensorFlow's eager tensors and variables, and Keras variables that hold them."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorplay_interop import _arrays
from tensorplay_interop.plugins import DTYPES, Framework, is_instance

_NOT_DENSE = ("SparseTensor", "RaggedTensor", "IndexedSlices")


def _unwrapped(value: Any) -> Any:
    return value.value if is_instance(value, "keras", "Variable") else value


class TensorFlow(Framework):
    name = "tensorflow"
    requires = ("tensorflow",)
    dtypes = DTYPES - {"float8_e8m0fnu"}
    mutable = False

    def owns(self, value: object) -> bool:
        return is_instance(_unwrapped(value), "tensorflow", "Tensor", "Variable", *_NOT_DENSE)

    def accepts(self, value: object) -> bool:
        return self.owns(value) or isinstance(value, np.ndarray | np.generic)

    def describe(self, tensor: Any) -> tuple[str, tuple[int, ...]]:
        import tensorflow as tf

        tensor = _unwrapped(tensor)
        if is_instance(tensor, "tensorflow", *_NOT_DENSE):
            raise TypeError(f"it is a {type(tensor).__name__}; make it a dense tensor first")
        if tf.is_symbolic_tensor(tensor):
            raise TypeError("it is symbolic, and has no values")
        return tensor.dtype.name, tuple(tensor.shape)

    def export_obstacle(self, tensor: Any) -> str | None:
        tensor = _unwrapped(tensor)
        if not tensor.shape.rank and tensor.dtype.name.startswith(("bfloat", "float8")):
            return f"TensorFlow gives out a {tensor.dtype.name} scalar only by value"
        return None if "CPU" in tensor.device else f"it is on {tensor.device}"

    def to_numpy(self, tensor: Any) -> np.ndarray:
        import tensorflow as tf

        # Called directly, because for some scalars it returns what NumPy would refuse.
        array = np.asarray(tf.convert_to_tensor(_unwrapped(tensor)).__array__()).view()
        array.flags.writeable = False
        return array

    def import_obstacle(self, array: np.ndarray) -> str | None:
        if array.dtype.name.startswith("float8"):
            return "TensorFlow takes no float8 through DLPack"
        return _arrays.block_obstacle(array)

    def from_numpy(self, array: np.ndarray) -> Any:
        import tensorflow as tf

        if not array.size or self.import_obstacle(array):
            return tf.constant(array)
        return tf.experimental.dlpack.from_dlpack(_arrays.to_dlpack(array))
