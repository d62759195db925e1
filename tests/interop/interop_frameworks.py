"""Making and reading each framework's tensors through its own API, as the oracle for ours."""

import jax
import ml_dtypes
import numpy as np
import paddle
import tensorflow as tf
import torch

import tensorplay as tp

CLASSES = {
    "numpy": np.ndarray,
    "torch": torch.Tensor,
    "tensorflow": tf.Tensor,
    "paddle": paddle.Tensor,
    "flax": jax.Array,
    "tensorplay": tp.Tensor,
}
NAMES = list(CLASSES)
FLOAT8 = [f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")]
DTYPES = [
    "bool",
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    *FLOAT8,
]
# The refusals that docs/interop.md lists.
LACKS = {
    ("paddle", "float8_e4m3fnuz"),
    ("paddle", "float8_e5m2fnuz"),
    ("paddle", "float8_e8m0fnu"),
    ("tensorflow", "float8_e8m0fnu"),
}


def numpy_dtype(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def sample(dtype, shape=(4, 6)):
    """Random bits, so NaN payloads, subnormals and huge integers are all among them."""
    random = np.random.default_rng(0)
    if dtype == "bool":
        return np.asarray(random.random(shape) < 0.5)
    count = int(np.prod(shape)) * numpy_dtype(dtype).itemsize
    return random.integers(0, 256, count, np.uint8).view(numpy_dtype(dtype)).reshape(shape)


def aligned(array, past=0):
    """A copy that starts `past` bytes after a 64-byte boundary."""
    memory = np.zeros(array.nbytes + 128, np.uint8)
    copy = np.ndarray(array.shape, array.dtype, memory, -memory.ctypes.data % 64 + past)
    copy[...] = array
    return copy


def make(framework, array):
    array = aligned(array)
    if framework in ("torch", "tensorplay"):
        module = torch if framework == "torch" else tp
        dtype = getattr(module, array.dtype.name)
        if not array.size:
            return module.empty(array.shape, dtype=dtype)
        raw = module.tensor(array.reshape(-1).view(np.uint8))
        return raw.view(dtype).reshape(array.shape)
    if framework == "paddle":
        if array.dtype.name in ("bfloat16", "uint16", "uint32", "uint64", *FLOAT8):
            return paddle.from_dlpack(make("torch", array))
        return paddle.to_tensor(array)
    if framework == "flax":
        with jax.enable_x64():
            return jax.numpy.array(array)
    return tf.constant(array) if framework == "tensorflow" else array


def values(tensor):
    if isinstance(tensor, paddle.Tensor):
        dtype = numpy_dtype(tensor.dtype.name.lower())
        return tensor.numpy().view(dtype)
    if isinstance(tensor, torch.Tensor | tp.Tensor):
        module = torch if isinstance(tensor, torch.Tensor) else tp
        dtype = numpy_dtype(str(tensor.dtype).rpartition(".")[2])
        if not tensor.numel():
            return np.empty(tuple(tensor.shape), dtype)
        plain = tensor.detach().clone(memory_format=module.contiguous_format)
        return plain.reshape(-1).view(module.uint8).numpy().view(dtype).reshape(tensor.shape)
    return np.asarray(tensor.numpy() if isinstance(tensor, tf.Tensor) else tensor)


def address(tensor):
    return tensor.data_ptr() if hasattr(tensor, "data_ptr") else np.asarray(tensor).ctypes.data


def assert_exact(tensor, framework, expected):
    assert isinstance(tensor, CLASSES[framework])
    actual = values(tensor)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes()
