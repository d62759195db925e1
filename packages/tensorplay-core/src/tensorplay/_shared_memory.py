"""Memory that several processes can map."""

from __future__ import annotations

import ctypes
import mmap
import os
import tempfile
import weakref
from typing import Any

from tensorplay._C import UntypedStorage

# Before Python 3.13, `mmap.mmap` keeps a descriptor open for each mapping.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_MAP_FAILED = ctypes.c_void_p(-1).value


def when_freed(owner: object, action: Any, *args: Any) -> None:
    """Run the action once the owner is gone, but not at exit, when it may still be in use."""
    weakref.finalize(owner, action, *args).atexit = False


def reserve(descriptor: int, nbytes: int) -> None:
    """Give an empty file its pages now, so that a shortage is an error and not a fatal signal."""
    try:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(descriptor, 0, nbytes)
        else:
            os.ftruncate(descriptor, nbytes)
    except OSError as error:
        raise RuntimeError(f"cannot allocate {nbytes} bytes of shared memory: {error}") from None


def create_file(nbytes: int) -> int:
    """The descriptor of a file with no name, so nothing is left however a process ends."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("tensorplay")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    try:
        reserve(descriptor, nbytes)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


class Mapping:
    """A whole file in memory. It needs no open descriptor, and lasts as long as its storages."""

    def __init__(self, descriptor: int, populate: bool = False) -> None:
        self.nbytes = os.fstat(descriptor).st_size
        flags = mmap.MAP_SHARED | (getattr(mmap, "MAP_POPULATE", 0) if populate else 0)
        protection = mmap.PROT_READ | mmap.PROT_WRITE
        self._address = _libc.mmap(None, self.nbytes, protection, flags, descriptor, 0)
        if self._address == _MAP_FAILED:
            reason = os.strerror(ctypes.get_errno())
            raise RuntimeError(f"cannot map {self.nbytes} bytes of shared memory: {reason}")
        when_freed(self, _libc.munmap, self._address, self.nbytes)

    def buffer(self, nbytes: int) -> Any:
        """A new object over the first bytes. Callers keep their own notes in its attributes."""
        buffer: Any = (ctypes.c_ubyte * min(nbytes, self.nbytes)).from_address(self._address)
        buffer.mapping, buffer.is_shared = self, True
        return buffer

    def storage(self, nbytes: int) -> UntypedStorage:
        """A new storage, whose ``_lender`` is a new ``buffer``."""
        return UntypedStorage._borrow(self.buffer(nbytes))
