"""Reading the header at once, and each tensor when it is asked for."""

from __future__ import annotations

import io
import os
import threading
from typing import Any, Self

from tensorplay_interop._codec import header
from tensorplay_interop._codec.header import FormatError, TensorInfo, brief

_COMPARED_BYTES = 1 << 18


class Reader:
    """Checked safetensors data in a path, a buffer, or a seekable binary file from its position.

    Threads may share a reader. Files are read, not mapped, so one that shrinks meanwhile gives an
    error and not a bus fault.
    """

    tensors: dict[str, TensorInfo]
    metadata: dict[str, str]

    def __init__(self, source: Any) -> None:
        self._lock = threading.Lock()
        self._file: Any = None
        self._memory: memoryview | None = None
        self._owns_file = isinstance(source, str | os.PathLike)
        self._start = 0
        try:
            total = self._open(source)
            prefix = self._bytes(0, min(total, 8))
            raw = self._bytes(8, header.length(prefix, total))
            self.tensors, self.metadata = header.parse(raw, total)
        except BaseException:
            self.close()
            raise

    def _open(self, source: Any) -> int:
        if self._owns_file:
            self._file = open(source, "rb", buffering=0)  # noqa: SIM115
        elif hasattr(source, "readinto"):
            self._file = source
        else:
            try:
                view = memoryview(source)
            except TypeError:
                raise TypeError(
                    f"expected a path, bytes or a binary file, not {type(source).__name__}"
                ) from None
            self._memory = view.cast("B") if view.nbytes else memoryview(b"")
            return view.nbytes
        if not self._file.seekable():
            raise ValueError(f"cannot seek in {source!r}; pass the bytes that its read() gives")
        self._start = self._file.tell()
        return self._file.seek(0, io.SEEK_END) - self._start

    def read_into(self, name: str, buffer: Any) -> None:
        """Fill a writable, contiguous buffer of exactly the tensor's size."""
        info, view = self.tensors[name], memoryview(buffer)
        if view.nbytes != info.nbytes:
            raise ValueError(f"tensor {brief(name)} has {info.nbytes} bytes, not {view.nbytes}")
        if info.nbytes:
            self._fill(view.cast("B"), info.offset)

    def tie(self, name: str) -> str | None:
        """The earlier tensor that this one was tied to, if their bytes are still equal."""
        info = self.tensors[name]
        if info.tied_to is None:
            return None
        other = self.tensors[info.tied_to]
        for at in range(0, info.nbytes, _COMPARED_BYTES):
            size = min(_COMPARED_BYTES, info.nbytes - at)
            if self._bytes(info.offset + at, size) != self._bytes(other.offset + at, size):
                return None
        return info.tied_to

    def _bytes(self, offset: int, size: int) -> bytearray:
        data = bytearray(size)
        self._fill(memoryview(data), offset)
        return data

    def _fill(self, view: memoryview, offset: int) -> None:
        if (memory := self._memory) is not None:
            view[:] = memory[offset : offset + len(view)]
            return
        with self._lock:
            if self._file is None:
                raise ValueError("the safetensors data has been closed")
            self._file.seek(self._start + offset)
            while view:
                count = self._file.readinto(view)
                if not count:
                    raise FormatError(f"truncated data: the file ends {len(view)} bytes early")
                view = view[count:]

    def close(self) -> None:
        """Let go of the source. A file object that was passed in stays open."""
        with self._lock:
            if self._owns_file and self._file is not None:
                self._file.close()
            self._file = self._memory = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
