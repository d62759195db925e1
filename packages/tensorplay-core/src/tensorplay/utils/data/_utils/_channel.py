"""Messages and shared memory between a loader and one worker.

Neither end ever blocks on a read or a write, only in ``exchange``. So they cannot deadlock, and a
peer that dies in the middle of a message cannot hang the other.
"""

from __future__ import annotations

import collections
import contextlib
import errno
import itertools
import os
import select
import socket
import struct
import time
from collections.abc import Sequence

from tensorplay._shared_memory import Mapping

_LENGTH, _DESCRIPTOR = struct.Struct("Q"), struct.Struct("i")
_READ_BYTES, _CONTROL_BYTES = 1 << 16, socket.CMSG_SPACE(_DESCRIPTOR.size)
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)


class Channel:
    def __init__(self, end: socket.socket) -> None:
        end.setblocking(False)
        self._socket = end
        self.unsent: collections.deque[tuple[memoryview, int | None]] = collections.deque()
        self._partial = bytearray()
        self._file_numbers = itertools.count()
        self.messages: collections.deque[bytearray] = collections.deque()
        self.mappings: dict[int, Mapping] = {}  # of the peer's files, numbered as they came
        self.peer_is_gone = False

    def send(self, message: bytes | memoryview, descriptor: int | None = None) -> None:
        """Send what fits now, and the rest in ``exchange``."""
        self.unsent.append((memoryview(_LENGTH.pack(len(message)) + message), descriptor))
        self._write()

    def send_file(self, descriptor: int) -> None:
        """Have the peer map a file. The descriptor is closed once it is sent."""
        self.send(b"", descriptor)

    def _write(self) -> None:
        while self.unsent:
            data, descriptor = self.unsent[0]
            control = []
            if descriptor is not None:
                control = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, _DESCRIPTOR.pack(descriptor))]
            try:
                sent = self._socket.sendmsg([data], control, _NO_SIGNAL)
            except (BlockingIOError, ConnectionError):  # reading notices a lost peer
                return
            except OSError as error:
                if error.errno != errno.ETOOMANYREFS:
                    raise
                time.sleep(0.001)  # too many descriptors are in flight, which `poll` cannot see
                return
            if sent < len(data):
                self.unsent[0] = data[sent:], None
            else:
                self.unsent.popleft()
            if descriptor is not None:
                os.close(descriptor)

    def _read(self) -> None:
        while not self.peer_is_gone:
            try:
                data, control, flags, _ = self._socket.recvmsg(_READ_BYTES, _CONTROL_BYTES)
            except BlockingIOError:
                return
            except ConnectionError:
                data, control, flags = b"", [], 0
            self.peer_is_gone = not data
            if flags & socket.MSG_CTRUNC:
                raise RuntimeError("DataLoader: too many open files to receive a batch")
            for _, _, packed in control:
                (descriptor,) = _DESCRIPTOR.unpack(packed)
                try:
                    self.mappings[next(self._file_numbers)] = Mapping(descriptor, populate=True)
                finally:
                    os.close(descriptor)
            self._partial += data
            self._split_messages()

    def _split_messages(self) -> None:
        partial = self._partial
        while len(partial) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(partial)[0]
            if len(partial) < end:
                return
            if message := partial[_LENGTH.size : end]:  # an empty one only carried a file
                self.messages.append(message)
            del partial[:end]

    def close(self) -> None:
        # Shutting down reaches the peer even if forked processes have copies of this end.
        with contextlib.suppress(OSError):  # some systems refuse once the peer is gone
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        self.mappings.clear()


def exchange(channels: Sequence[Channel], timeout: float | None) -> None:
    """Wait until any channel can move, then read and write all that can be."""
    poller, by_number = select.poll(), {}
    for channel in channels:
        by_number[number := channel._socket.fileno()] = channel
        poller.register(number, select.POLLIN | (select.POLLOUT if channel.unsent else 0))
    for number, _ in poller.poll(None if timeout is None else timeout * 1000):
        by_number[number]._write()
        by_number[number]._read()
