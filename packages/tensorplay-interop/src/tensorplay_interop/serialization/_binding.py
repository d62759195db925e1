"""The two functions of each framework's module."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensorplay_interop import _loading, _saving


class Binding:
    def __init__(self, backend: str) -> None:
        self._backend = backend

    def serialize(
        self, tensors: Mapping[Any, Any], metadata: Mapping[str, str] | None = None
    ) -> bytes:
        """Safetensors bytes of a dict, perhaps nested, of this framework's tensors."""
        return _saving.serialize(tensors, metadata, self._backend)

    def deserialize(self, data: Any, *, narrow: bool = False) -> dict[Any, Any]:
        """This framework's tensors from safetensors bytes. See ``convert`` for ``narrow``."""
        return _loading.deserialize(data, self._backend, narrow=narrow)
