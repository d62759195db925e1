"""Storages that several processes can map."""

from __future__ import annotations

import mmap
import os
import tempfile
from typing import Any

from tensorplay._C import UntypedStorage


class SharedMemory(mmap.mmap):
    """A mapping of a file that has no name, so nothing is left behind however a process ends."""

    descriptor: int

    def __del__(self, close: Any = os.close) -> None:  # `os` may be gone at exit
        if hasattr(self, "descriptor"):
            close(self.descriptor)


def map_descriptor(descriptor: int, nbytes: int) -> UntypedStorage:
    """A storage over an open file. It takes over the descriptor."""
    try:
        memory = SharedMemory(descriptor, nbytes)
    except BaseException:
        os.close(descriptor)
        raise
    memory.descriptor = descriptor
    return UntypedStorage._borrow(memory)


def allocate(nbytes: int) -> UntypedStorage:
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("tensorplay")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    try:
        # Reserving the pages now makes a shortage an error here, not a fatal signal later.
        getattr(os, "posix_fallocate", lambda file, _, size: os.ftruncate(file, size))(
            descriptor, 0, nbytes
        )
    except BaseException:
        os.close(descriptor)
        raise
    return map_descriptor(descriptor, nbytes)
