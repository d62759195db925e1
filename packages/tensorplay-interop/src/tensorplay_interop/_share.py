"""Tensors as a pydantic model, to send as JSON."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ByteSize, ConfigDict, Field, model_validator

from tensorplay_interop import _processor
from tensorplay_interop._loading import TensorFile
from tensorplay_interop._processor import TensorProcessor


class TensorShare(BaseModel):
    """Safetensors data as base64 in ``tensors``, with its decoded ``size``."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    tensors: bytes = Field(repr=False)
    size: ByteSize

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        actual = _processor.decoded_size(self.tensors)
        if self.size != actual:
            raise ValueError(f"size is {int(self.size)}, but tensors decodes to {actual} bytes")
        return self

    @classmethod
    def from_dict(
        cls,
        tensors: Mapping[Any, Any],
        metadata: Mapping[str, str] | None = None,
        backend: str | None = None,
    ) -> Self:
        """Pack a dict, which may be nested and, without a ``backend``, may mix frameworks."""
        encoded, size = TensorProcessor.serialize(tensors, metadata, backend)
        return cls(tensors=encoded, size=ByteSize(size))

    def to_tensors(self, backend: str, *, narrow: bool = False) -> dict[Any, Any]:
        """Unpack into that framework. See ``convert`` for ``narrow``."""
        return TensorProcessor.deserialize(self.tensors, backend, narrow=narrow)

    def open(self) -> TensorFile:
        """Decode the payload, for its metadata, names, shapes and dtypes, or for single tensors."""
        return TensorFile(_processor.decode(self.tensors))

    @property
    def size_as_str(self) -> str:
        """The size for people, such as ``"1.5KiB"``."""
        return self.size.human_readable()
