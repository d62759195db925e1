"""What saving, loading and converting share: knowing a tensor, and fitting it to a framework."""

from __future__ import annotations

import os
import sys
import warnings
from typing import Any

import numpy as np

from tensorplay_interop import _arrays, _registry
from tensorplay_interop.plugins import DTYPES, Framework

_PACKAGE = os.path.dirname(__file__) + os.sep


def label(name: str | None) -> str:
    return "the tensor" if name is None else f"tensor {name!r}"


class naming:
    """Makes an error inside the block say which tensor it concerns."""

    def __init__(self, name: str | None) -> None:
        self._name = name

    def __enter__(self) -> None: ...

    def __exit__(self, kind: type | None, error: Any, traceback: object) -> None:
        if kind in (TypeError, ValueError, RuntimeError):
            error.args = (f"{label(self._name)}: {error}",)
        elif isinstance(error, Exception):
            error.add_note(f"while handling {label(self._name)}")


def owner(value: object) -> Framework:
    framework = _registry.owner(value)
    if framework is None:
        raise TypeError(f"expected a tensor of a known framework, not {type(value).__name__}")
    return framework


def describe(framework: Framework, tensor: object) -> tuple[str, tuple[int, ...]]:
    dtype, shape = framework.describe(tensor)
    if dtype not in DTYPES:
        raise TypeError(f"the dtype {dtype} cannot be exchanged")
    return dtype, shape


def check_dtype(target: Framework, dtype: str) -> None:
    if dtype not in DTYPES or dtype not in target.dtypes:
        raise TypeError(f"{target.name} has no dtype {dtype}")


def fitted(array: np.ndarray, target: Framework, narrow: bool, name: str | None) -> np.ndarray:
    """The array itself, or an aligned copy in the dtype that the target holds in place of its."""
    dtype = _arrays.name_of(array.dtype)
    substitute = target.substitute(dtype)
    if substitute is None:
        return array
    held, reason = substitute
    change = f"from {dtype} to {held}, as {reason}"
    if np.can_cast(array.dtype, _arrays.dtype_named(held)):
        _warn(f"{label(name)}: widened {change}")
    elif array.dtype.kind not in "iu":
        if not narrow:
            raise ValueError(f"it would lose digits {change}; pass narrow=True to allow that")
    elif (outlier := _outlier(array, held)) is None:
        if not narrow:
            _warn(f"{label(name)}: narrowed {change}; every value fits")
    elif narrow:
        _warn(f"{label(name)}: {outlier} wrapped around {change}")
    else:
        raise ValueError(f"{outlier} would wrap around {change}; pass narrow=True to allow that")
    return _arrays.aligned_copy(array, held)


def _outlier(array: np.ndarray, dtype: str) -> int | None:
    limits = np.iinfo(dtype)
    extremes = int(array.max(initial=0)), int(array.min(initial=0))
    return next((value for value in extremes if not limits.min <= value <= limits.max), None)


def _warn(message: str) -> None:
    level, frame = 1, sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)
