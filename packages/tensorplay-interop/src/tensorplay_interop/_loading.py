"""Safetensors bytes and files to the tensors of any framework."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from tensorplay_interop import _arrays, _codec, _registry, _tensors, _trees
from tensorplay_interop.plugins import Framework


class TensorFile:
    """Safetensors data in a path, a buffer or a seekable file. Opening reads only the header."""

    tensors: dict[str, _codec.TensorInfo]
    """The ``dtype``, ``shape`` and ``nbytes`` of each tensor, by name, in the order saved."""
    metadata: dict[str, str]

    def __init__(self, source: str | os.PathLike[str] | Any) -> None:
        self._reader = _codec.Reader(source)
        self.tensors, self.metadata = dict(self._reader.tensors), self._reader.metadata
        self._outline = self.metadata.pop(_trees.METADATA_KEY, None)

    def get_tensor(self, name: str, backend: str = "numpy", *, narrow: bool = False) -> Any:
        """Read one tensor into memory of its own. A nested tensor's name is dotted."""
        if name not in self._reader.tensors:
            raise KeyError(f"there is no tensor named {name!r}")
        (tensor,) = self._read([name], _registry.named(backend), narrow)
        return tensor

    def to_tensors(self, backend: str = "numpy", *, narrow: bool = False) -> dict[Any, Any]:
        """Read every tensor, with the nesting and the ties that they were saved with."""
        target, names = _registry.named(backend), self._reader.tensors
        skeleton = None if self._outline is None else _trees.skeleton(self._outline, names)
        ties = {name: self._reader.tie(name) for name in names}
        untied = self._read([name for name in names if ties[name] is None], target, narrow)
        loaded: dict[str, Any] = {}
        for name, first in ties.items():
            loaded[name] = next(untied) if first is None else loaded[first]
        if skeleton is None:
            return loaded
        return _trees.map_leaves(lambda name, _: loaded[name], skeleton)

    def _read(self, names: list[str], target: Framework, narrow: bool) -> Iterator[Any]:
        infos = [self._reader.tensors[name] for name in names]
        blocks = _arrays.aligned_blocks(info.nbytes for info in infos)
        for name, info, memory in zip(names, infos, blocks, strict=True):
            with _tensors.naming(name):
                _tensors.check_dtype(target, info.dtype)
                self._reader.read_into(name, memory)
                if info.dtype == "bool":
                    np.minimum(memory, 1, out=memory)  # kernels count on 0 or 1
                array = np.ndarray(info.shape, _arrays.dtype_named(info.dtype), memory)
                tensor = target.from_numpy(_tensors.fitted(array, target, narrow, name))
            yield tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)

    def close(self) -> None:
        self._reader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def load(
    source: str | os.PathLike[str] | Any, backend: str = "numpy", *, narrow: bool = False
) -> dict[Any, Any]:
    """Every tensor in a path, a buffer or a seekable file. See ``convert`` for ``narrow``."""
    with TensorFile(source) as file:
        return file.to_tensors(backend, narrow=narrow)


def deserialize(data: Any, backend: str = "numpy", *, narrow: bool = False) -> dict[Any, Any]:
    """Every tensor in safetensors bytes. Unlike ``load``, it never takes its input for a path."""
    try:
        view = memoryview(data)
    except TypeError:
        raise TypeError(f"expected safetensors bytes, not {type(data).__name__}") from None
    return load(view, backend, narrow=narrow)
