"""Safetensors as base64, for channels that carry only text."""

from __future__ import annotations

import binascii
import string
from collections.abc import Mapping
from typing import Any

from tensorplay_interop import _loading, _registry, _saving
from tensorplay_interop._codec import FormatError

_ALPHABET = (string.ascii_letters + string.digits + "+/").encode()
_CHECKED_BYTES = 1 << 20


def decoded_size(encoded: bytes) -> int:
    """Check base64 without decoding it."""
    padding = 2 if encoded.endswith(b"==") else int(encoded.endswith(b"="))
    end = len(encoded) - padding
    for at in range(0, end, _CHECKED_BYTES):
        if strays := encoded[at : min(at + _CHECKED_BYTES, end)].translate(None, _ALPHABET):
            raise FormatError(f"invalid base64: {strays[:1]!r} at {encoded.index(strays[0], at)}")
    if len(encoded) % 4:
        raise FormatError(f"invalid base64: its length, {len(encoded)}, is not a multiple of 4")
    return len(encoded) // 4 * 3 - padding


def decode(encoded: bytes | str) -> bytes:
    try:
        return binascii.a2b_base64(encoded, strict_mode=True)
    except ValueError as error:
        raise FormatError(f"invalid base64: {error}") from None
    except TypeError:
        raise TypeError(f"expected base64 bytes or text, not {type(encoded).__name__}") from None


class TensorProcessor:
    """Turns a dict of tensors into base64 and back."""

    @staticmethod
    def serialize(
        tensors: Mapping[Any, Any],
        metadata: Mapping[str, str] | None = None,
        backend: str | None = None,
    ) -> tuple[bytes, int]:
        """The base64 of the safetensors bytes, and their decoded size."""
        _saving.check_is_dict(tensors)
        if not tensors:
            raise ValueError("tensors is an empty dict; there is nothing to share")
        data = _saving.serialize(tensors, metadata, backend)
        return binascii.b2a_base64(data, newline=False), len(data)

    @staticmethod
    def deserialize(data: bytes | str, backend: str, *, narrow: bool = False) -> dict[Any, Any]:
        """The tensors in base64 ``data``. See ``convert`` for ``narrow``."""
        _registry.named(backend)  # refuse a bad name before the slow part
        return _loading.deserialize(decode(data), backend, narrow=narrow)
