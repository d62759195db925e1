"""Tensors from one framework to another, in the same memory where that is safe."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from tensorplay_interop import _arrays, _registry, _tensors, _trees
from tensorplay_interop.plugins import Framework

_PLAIN = (type(None), bool, int, float, complex, str, bytes)


def convert(x: Any, to: str, *, copy: bool | None = None, narrow: bool = False) -> Any:
    """A tensor, or nested dicts, lists and tuples of them, in the framework ``to``.

    ``copy=None`` shares memory where that is safe and otherwise copies once; ``True`` always
    copies; ``False`` never does, and raises ``ValueError`` with the reason if it would have to.
    ``narrow=True`` lets values change to fit a smaller dtype, as JAX needs without 64-bit mode.
    Tied tensors stay tied, and Python numbers, strings and None inside a tree pass through.
    """
    if copy is not None and not isinstance(copy, bool | np.bool_):
        raise TypeError(f"copy must be None, True or False, not {copy!r}")
    copy = None if copy is None else bool(copy)
    target = _registry.named(to)
    # The source is kept with its result, so that its address cannot be reused meanwhile.
    done: dict[Hashable, tuple[Any, Any]] = {}

    def leaf(value: Any, name: str | None) -> Any:
        if name is not None and isinstance(value, _PLAIN) and not _registry.owner(value):
            return value
        with _tensors.naming(name):
            source = _tensors.owner(value)
            if source is target and not copy:
                return value
            _tensors.check_dtype(target, _tensors.describe(source, value)[0])
            identity = source.name, source.identity(value)
            if identity not in done:
                array = _array_for(value, source, target, copy, narrow, name)
                done[identity] = value, target.from_numpy(array)
            return done[identity][1]

    return _trees.map_leaves(leaf, x)


def _array_for(
    tensor: Any,
    source: Framework,
    target: Framework,
    copy: bool | None,
    narrow: bool,
    name: str | None,
) -> np.ndarray:
    def refuse_if_sharing(obstacle: str | None) -> None:
        if obstacle and copy is False:
            raise ValueError(f"copy=False, but {target.name} cannot share its memory: {obstacle}")

    already_copied = source.export_obstacle(tensor)
    refuse_if_sharing(already_copied)
    array = source.to_numpy(tensor)
    dtype = array.dtype.name
    if substitute := target.substitute(dtype):
        refuse_if_sharing(f"it must become {substitute[0]}, as {substitute[1]}")
        return _tensors.fitted(array, target, narrow, name)
    if not array.size:
        return _arrays.aligned_empty(array.shape, dtype)
    obstacle = _layout_obstacle(array) or target.import_obstacle(array)
    refuse_if_sharing(obstacle)
    exposes_read_only = target.mutable and not array.flags.writeable and copy is None
    # A framework may cache its copy from a device, and then marks it read-only.
    is_private = already_copied and array.flags.writeable
    if obstacle or exposes_read_only or (copy and not is_private):
        return _arrays.aligned_copy(array, dtype)
    return array if already_copied else source.lend(tensor)


def _layout_obstacle(array: np.ndarray) -> str | None:
    if not array.dtype.isnative:
        return f"its byte order ({array.dtype.str}) is not this machine's"
    if array.ctypes.data % array.itemsize:
        return f"its memory is not aligned to its {array.itemsize}-byte elements"
    return None
