"""The CPU, with the interface of a device's module, for code that is written for any device."""

from __future__ import annotations

import contextlib
from typing import Any

from tensorplay import _streams
from tensorplay.cpu import amp

__all__ = [
    "Event",
    "Stream",
    "StreamContext",
    "amp",
    "current_device",
    "current_stream",
    "device_count",
    "is_available",
    "is_initialized",
    "set_device",
    "stream",
    "synchronize",
]


class Stream(_streams.Stream):
    def __init__(self, priority: int = -1) -> None:
        super().__init__("cpu", priority=priority)


class Event(_streams.Event):
    def __init__(self, *, enable_timing: bool = False) -> None:
        super().__init__("cpu", enable_timing=enable_timing)


class StreamContext(contextlib.nullcontext[None]):
    """Selects a stream. The CPU has only one."""

    def __init__(self, stream: Stream | None) -> None:
        super().__init__()
        self.stream = stream


stream = StreamContext


def is_available() -> bool:
    return True


is_initialized = is_available


def device_count() -> int:
    """1: all the cores together are one device."""
    return 1


def current_device() -> str:
    return "cpu"


def set_device(device: Any) -> None:
    """There is only one to choose."""


def current_stream(device: Any = None) -> Stream:
    return Stream()


def synchronize(device: Any = None) -> None:
    """A CPU op has finished when it returns, so there is nothing to wait for."""
