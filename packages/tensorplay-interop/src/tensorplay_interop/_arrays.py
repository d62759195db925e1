"""NumPy arrays as the host memory that every framework can read and wrap."""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
import types
from collections.abc import Iterable, Iterator
from typing import Any

import ml_dtypes
import numpy as np

ALIGNMENT = 64  # TensorFlow aborts on less, and JAX copies
_CHUNK_BYTES = 1 << 20
_HUGE_PAGES_FROM = 4 << 20
_SLAB_BYTES = 32 << 20

# DLPack's codes for the dtypes that NumPy will not pass, and its code for their stand-ins.
_DLPACK_CODES = {
    "bfloat16": 4,
    "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11,
    "float8_e5m2": 12,
    "float8_e5m2fnuz": 13,
    "float8_e8m0fnu": 14,
}
_DLPACK_UNSIGNED = 1


@functools.cache
def dtype_named(name: str) -> np.dtype:
    return np.dtype(getattr(ml_dtypes, name) if name in _DLPACK_CODES else name)


@functools.cache
def name_of(dtype: np.dtype) -> str:
    """``dtype.name`` takes microseconds."""
    return dtype.name


def aligned_blocks(sizes: Iterable[int]) -> Iterator[np.ndarray]:
    """Aligned bytes of each size, allocated as they are reached.

    Small blocks share an allocation that is large enough for NumPy to ask for huge pages; faulting
    in small pages takes four times as long as copying into them.
    """
    for is_small, run in itertools.groupby(sizes, lambda size: size < _HUGE_PAGES_FROM):
        spans: list[tuple[int, int]] = []
        end = 0
        for size in run:
            spans.append((end, end + size))
            end += size + -size % ALIGNMENT
            if not is_small or end >= _SLAB_BYTES:
                yield from _carved(spans)
                spans, end = [], 0
        yield from _carved(spans)


def _carved(spans: list[tuple[int, int]]) -> list[np.ndarray]:
    slab = aligned_empty((spans[-1][1] if spans else 0,), "uint8")
    return [slab[start:end] for start, end in spans]


def aligned_empty(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    kind = dtype_named(dtype)
    memory = np.empty(math.prod(shape) * kind.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, kind, memory, -memory.ctypes.data % ALIGNMENT)


def aligned_copy(array: np.ndarray, dtype: str) -> np.ndarray:
    copy = aligned_empty(array.shape, dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        np.copyto(copy, array, casting="unsafe")
    return copy


def as_bytes(array: np.ndarray) -> np.ndarray:
    """A contiguous array's memory, in a form that the buffer protocol takes for every dtype."""
    return array.reshape(-1).view(np.uint8)


def chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    """The bytes in row-major, little-endian order. What must be rearranged comes in small parts."""
    stored = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("<")
    if array.flags.c_contiguous and array.dtype.isnative:
        yield as_bytes(array)
    elif array.nbytes <= _CHUNK_BYTES:
        yield as_bytes(array.astype(stored, order="C"))
    elif len(array) == 1:
        yield from chunks(array[0])
    else:
        rows = max(_CHUNK_BYTES * len(array) // array.nbytes, 1)
        for start in range(0, len(array), rows):
            yield from chunks(array[start : start + rows])


def stride_obstacle(array: np.ndarray) -> str | None:
    """The import obstacle of a framework that takes any forward strides."""
    if any(stride < 0 or stride % array.itemsize for stride in array.strides):
        return f"its strides {array.strides} are negative or not whole elements"
    return None


def block_obstacle(array: np.ndarray) -> str | None:
    """The import obstacle of a framework that takes only an aligned, contiguous block."""
    if not array.flags.c_contiguous:
        return "it is not contiguous"
    if array.ctypes.data % ALIGNMENT:
        return f"its memory is not aligned to {ALIGNMENT} bytes"
    return None


class _TensorStart(ctypes.Structure):
    """A ``DLManagedTensor``, as far as the code of its dtype."""

    _fields_ = [
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
    ]


_open_capsule = ctypes.PYFUNCTYPE(ctypes.POINTER(_TensorStart), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _plain(array: np.ndarray) -> np.ndarray:
    return array.view(f"u{array.itemsize}") if name_of(array.dtype) in _DLPACK_CODES else array


def unlocked(array: np.ndarray) -> np.ndarray:
    """The same memory without the read-only flag, which most consumers cannot carry."""
    if array.flags.writeable:
        return array
    interface = {**_plain(array).__array_interface__, "data": (array.ctypes.data, False)}
    holder = types.SimpleNamespace(__array_interface__=interface, keeps_alive=array)
    return np.asarray(holder).view(array.dtype)


def to_dlpack(array: np.ndarray) -> Any:
    """An unversioned capsule, which every framework takes, over an array of any dtype."""
    capsule = _plain(unlocked(array)).__dlpack__()
    if code := _DLPACK_CODES.get(name_of(array.dtype)):
        _open_capsule(capsule, b"dltensor").contents.code = code
    return capsule


def from_dlpack(capsule: Any, dtype: str) -> np.ndarray:
    """A writable array over an unversioned capsule of host memory."""
    if dtype in _DLPACK_CODES:
        _open_capsule(capsule, b"dltensor").contents.code = _DLPACK_UNSIGNED
    return unlocked(np.from_dlpack(_Producer(capsule))).view(dtype_named(dtype))


class _Producer:
    """NumPy takes no bare capsule."""

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **options: Any) -> Any:
        return self._capsule
