"""Streams and events for any device, over its one queue of work."""

from __future__ import annotations

import time
from typing import Any, Self

from tensorplay import _devices


def _place(device: Any) -> _devices.device:
    if device is None:
        backend = _devices.accelerator()
        device = backend.name if backend and backend.device_count() else "cpu"
    return _devices.resolve(device)


class Stream:
    """A device's queue. Work runs in the order it was given, so every wait is already met."""

    __module__ = "tensorplay"

    def __init__(self, device: Any = None, *, priority: int = 0) -> None:
        self.device, self.priority = _place(device), priority

    def synchronize(self) -> None:
        """Wait for the queued work."""
        self.device._backend.synchronize(self.device.index or 0)

    def query(self) -> bool:
        """Wait for the queued work, and return True."""
        self.synchronize()
        return True

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event(self.device)
        event.record(self)
        return event

    def wait_event(self, event: Event) -> None:
        event.wait(self)

    def wait_stream(self, stream: Stream) -> None:
        if stream.device is not self.device:
            stream.synchronize()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None: ...

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and other.device is self.device

    def __hash__(self) -> int:
        return hash(self.device)

    def __repr__(self) -> str:
        return f"tensorplay.Stream(device='{self.device}')"


class Event:
    """A point in a stream. Recording waits for that point, so an event is always complete."""

    __module__ = "tensorplay"

    def __init__(
        self,
        device: Any = None,
        *,
        enable_timing: bool = False,
        blocking: bool = False,
        interprocess: bool = False,
    ) -> None:
        if interprocess:
            raise NotImplementedError("this event cannot be shared between processes")
        self.device, self._is_timed = _place(device), enable_timing
        self._time: float | None = None

    def record(self, stream: Stream | None = None) -> None:
        (stream or Stream(self.device)).synchronize()
        self._time = time.perf_counter()

    def query(self) -> bool:
        return True

    def synchronize(self) -> None: ...

    def wait(self, stream: Stream | None = None) -> None: ...

    def elapsed_time(self, end_event: Event) -> float:
        """The milliseconds from this event to that one."""
        if not (self._is_timed and end_event._is_timed):
            raise ValueError("both events must be made with enable_timing=True")
        if self._time is None or end_event._time is None:
            raise ValueError("both events must be recorded before elapsed_time()")
        return (end_event._time - self._time) * 1000
