"""The base class of a type of device."""

from __future__ import annotations

import threading
from typing import Any, Literal

_current = threading.local()


class Backend:
    """A type of device: its name and its memory.

    ``allocate`` returns any object. It is dropped when the last tensor over it dies, so it frees
    its memory in its own finalizer. Kernels find it as ``tensor.untyped_storage().handle``.
    """

    name: str
    #: "device" for memory from ``allocate``; "host" for TensorPlay's own; "none" for shapes alone.
    memory: Literal["device", "host", "none"] = "device"
    #: Whether its devices are numbered, as in "cuda:0".
    indexed: bool = True

    def device_count(self) -> int:
        """How many devices of this type there are."""
        return 1

    def current_device(self) -> int:
        """The index meant when a name gives none, on this thread."""
        return getattr(_current, self.name, 0)

    def set_device(self, index: int) -> None:
        """Change what ``current_device`` returns. Override both or neither."""
        setattr(_current, self.name, index)

    def allocate(self, index: int, nbytes: int) -> Any:
        """Return a handle to that many uninitialised bytes on one device."""
        raise NotImplementedError(f"backend {self.name!r} must define allocate()")

    def copy_to_device(self, handle: Any, offset: int, source: memoryview) -> None:
        """Write the bytes of ``source`` at a byte offset. They may change once this returns."""
        raise NotImplementedError(f"backend {self.name!r} must define copy_to_device()")

    def copy_to_host(self, target: memoryview, handle: Any, offset: int) -> None:
        """Fill ``target`` with the bytes at a byte offset, after all work queued before it."""
        raise NotImplementedError(f"backend {self.name!r} must define copy_to_host()")

    def synchronize(self, index: int) -> None:
        """Wait until a device has finished its queued work."""

    def empty_cache(self) -> None:
        """Give back the memory that is kept for reuse, if any is."""

    def memory_stats(self, index: int) -> dict[str, int]:
        """Counters under PyTorch's keys, such as "allocated_bytes.all.current"."""
        raise NotImplementedError(f"backend {self.name!r} does not count its memory")

    def reset_memory_stats(self, index: int, which: Literal["peak", "accumulated"]) -> None:
        """Restart that kind of counter."""
        raise NotImplementedError(f"backend {self.name!r} does not count its memory")

    def memory_info(self, index: int) -> tuple[int, int]:
        """A device's free and total bytes."""
        raise NotImplementedError(f"backend {self.name!r} does not report its memory's size")
