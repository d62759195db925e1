"""Settings that outlast one call. Formats get them through their options."""

from __future__ import annotations

import contextlib
import enum
import mmap
import threading
from collections.abc import Iterator


class LoadEndianness(enum.Enum):
    """The byte order to assume of a PyTorch zip that does not state its own."""

    NATIVE = 1
    LITTLE = 2
    BIG = 3


_endianness: LoadEndianness | None = None
_compute_crc32 = True
_mmap_flags: int | None = getattr(mmap, "MAP_PRIVATE", None)
_thread = threading.local()


def require_bool(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be a bool, but got {value!r}")


def get_default_load_endianness() -> LoadEndianness | None:
    """The byte order assumed of a PyTorch zip that states none. None means little-endian."""
    return _endianness


def set_default_load_endianness(endianness: LoadEndianness | None) -> None:
    """Choose the byte order to assume of a PyTorch zip that states none."""
    global _endianness
    if endianness is not None and not isinstance(endianness, LoadEndianness):
        raise TypeError(f"expected a LoadEndianness or None, but got {endianness!r}")
    _endianness = endianness


def get_crc32_options() -> bool:
    """Whether ``save`` computes CRC-32 checksums."""
    return _compute_crc32


def set_crc32_options(compute_crc32: bool) -> None:
    """With False, ``save`` leaves out CRC-32 checksums, and damage to its files goes unnoticed."""
    global _compute_crc32
    require_bool("compute_crc32", compute_crc32)
    _compute_crc32 = compute_crc32


def get_default_mmap_options() -> int | None:
    """How ``load(mmap=True)`` maps a file: ``mmap.MAP_PRIVATE`` or ``mmap.MAP_SHARED``."""
    return _mmap_flags


class set_default_mmap_options:
    """Choose how ``load(mmap=True)`` maps files. In a ``with``, the choice ends with the block.

    Under ``mmap.MAP_SHARED``, changes to the loaded tensors reach the file.
    """

    def __init__(self, flags: int) -> None:
        global _mmap_flags
        known = [getattr(mmap, name, None) for name in ("MAP_PRIVATE", "MAP_SHARED")]
        if type(flags) is not int or flags not in known:
            raise ValueError(f"expected mmap.MAP_PRIVATE or mmap.MAP_SHARED, but got {flags!r}")
        self._before, _mmap_flags = _mmap_flags, flags

    def __enter__(self) -> None:
        return None

    def __exit__(self, *error: object) -> None:
        global _mmap_flags
        _mmap_flags = self._before


def maps_shared() -> bool:
    return _mmap_flags is not None and _mmap_flags == mmap.MAP_SHARED


def skip_data(materialize_fake_tensors: bool = False) -> contextlib.AbstractContextManager[None]:
    """Within the block, this thread saves zeros for tensor data, and loads zeros, unverified.

    There are no fake tensors here, so the argument has nothing to act on.
    """
    require_bool("materialize_fake_tensors", materialize_fake_tensors)
    return _skipping()


@contextlib.contextmanager
def _skipping() -> Iterator[None]:
    before, _thread.skips_data = skips_data(), True
    try:
        yield
    finally:
        _thread.skips_data = before


def skips_data() -> bool:
    return getattr(_thread, "skips_data", False)
