"""Sharing memory with NumPy. This module is imported on first use, as NumPy is slow to import."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from tensorplay import _C, _dtypes
from tensorplay._C import Tensor
from tensorplay._types import DType


@functools.cache
def numpy_dtype(dtype: DType) -> Any:
    if dtype is _dtypes.bfloat16 or dtype._name.startswith("float8"):
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, dtype._name))
    return np.dtype(dtype._name)


@functools.cache
def _tensor_dtype(dtype: Any) -> DType:
    if dtype.name not in _dtypes.BY_NAME:
        raise TypeError(
            f"can't convert an array of dtype {dtype}; supported: {', '.join(_dtypes.BY_NAME)}"
        )
    return _dtypes.BY_NAME[dtype.name]


def _obstacle(array: Any) -> str | None:
    """Why a tensor cannot use this array's memory."""
    if not array.dtype.isnative:
        return f"its byte order ({array.dtype.str}) is not this machine's"
    steps = [stride for stride, size in zip(array.strides, array.shape, strict=True) if size > 1]
    if array.size and any(step < 0 or step % array.itemsize for step in steps):
        return f"its strides {array.strides} are negative or not whole elements"
    return None if array.flags.aligned else "its memory is not aligned"


def share(array: Any) -> Tensor:
    if not isinstance(array, np.ndarray):
        raise TypeError(f"expected np.ndarray (got {type(array).__name__})")
    dtype = _tensor_dtype(array.dtype)
    if obstacle := _obstacle(array):
        raise ValueError(f"a tensor cannot share this array: {obstacle}; pass array.copy()")
    # The buffer protocol has no codes for the ml_dtypes types, so lend them as integers.
    lender = (
        array
        if array.dtype.isbuiltin == 1
        else array.view(f"u{array.itemsize}")
        if array.itemsize < 4
        else array
    )
    strides = tuple(max(stride, 0) // array.itemsize for stride in array.strides)
    return _C.from_storage(_C.UntypedStorage._borrow(lender), dtype, 0, array.shape, strides)


def to_tensor(value: Any, may_share: bool) -> Tensor:
    """A tensor with the values of any array or NumPy scalar."""
    array = np.asarray(value)
    _tensor_dtype(array.dtype)
    if _obstacle(array):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    made = share(array)
    return made if may_share and array.flags.writeable else made.clone()


def as_array(tensor: Tensor) -> Any:
    """An array over a CPU tensor's memory."""
    size, dtype = tensor.element_size(), numpy_dtype(tensor.dtype)
    if not tensor.numel():
        return np.empty(tensor.shape, dtype)
    strides = [stride * size for stride in tensor.stride()]
    storage: Any = tensor.untyped_storage()
    return np.ndarray(tensor.shape, dtype, storage, tensor.storage_offset() * size, strides)
