"""Messages and descriptors between a loader and one worker.

Neither end ever blocks on a read or a write, only in ``exchange``. So they cannot deadlock, and a
peer that dies in the middle of a message cannot hang the other.
"""

from __future__ import annotations

import array
import collections
import os
import select
import socket
import struct
from collections.abc import Iterable, Sequence

_LENGTH = struct.Struct("Q")
_READ_BYTES = 1 << 16
MOST_DESCRIPTORS = 32  # in one message
_CONTROL_BYTES = socket.CMSG_SPACE(MOST_DESCRIPTORS * array.array("i").itemsize)


class Channel:
    def __init__(self, end: socket.socket) -> None:
        end.setblocking(False)
        self._socket = end
        self._unsent: collections.deque[tuple[memoryview, list[int]]] = collections.deque()
        self._partial = bytearray()
        self.messages: collections.deque[bytearray] = collections.deque()
        self.descriptors: collections.deque[int] = collections.deque()
        self.peer_is_gone = False

    def send(self, message: bytes | memoryview, descriptors: Sequence[int] = ()) -> None:
        """Send what fits now and the rest in ``exchange``. The descriptors are closed once sent."""
        self._unsent.append((memoryview(_LENGTH.pack(len(message)) + message), list(descriptors)))
        self._write()

    def _write(self) -> None:
        while self._unsent:
            data, descriptors = self._unsent[0]
            control = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))]
            flags = getattr(socket, "MSG_NOSIGNAL", 0)
            try:
                sent = self._socket.sendmsg([data], control if descriptors else [], flags)
            except (BlockingIOError, ConnectionError):  # reading notices a lost peer
                return
            if sent < len(data):
                self._unsent[0] = data[sent:], []
            else:
                self._unsent.popleft()
            _close_all(descriptors)

    def _read(self) -> None:
        while not self.peer_is_gone:
            try:
                data, control, flags, _ = self._socket.recvmsg(_READ_BYTES, _CONTROL_BYTES)
            except BlockingIOError:
                return
            except ConnectionError:
                data, control, flags = b"", [], 0
            self.peer_is_gone = not data
            for _, _, numbers in control:
                self.descriptors.extend(array.array("i", numbers))
            if flags & socket.MSG_CTRUNC:
                raise RuntimeError("DataLoader: too many open files to receive a batch")
            partial = self._partial
            partial += data
            while len(partial) >= _LENGTH.size:
                end = _LENGTH.size + _LENGTH.unpack_from(partial)[0]
                if len(partial) < end:
                    break
                self.messages.append(partial[_LENGTH.size : end])
                del partial[:end]

    def close(self) -> None:
        # Shutting down reaches the peer even if forked processes have copies of this end.
        try:
            self._socket.shutdown(socket.SHUT_RDWR)
        except OSError:  # some systems refuse once the peer is gone
            self.peer_is_gone = True
        self._socket.close()
        _close_all(self.descriptors)
        self.descriptors.clear()
        while self._unsent:
            _close_all(self._unsent.pop()[1])


def _close_all(descriptors: Iterable[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def exchange(channels: Sequence[Channel], timeout: float | None) -> None:
    """Wait until any channel can move, then read and write all that can be."""
    poller, by_number = select.poll(), {}
    for channel in channels:
        by_number[number := channel._socket.fileno()] = channel
        poller.register(number, select.POLLIN | (select.POLLOUT if channel._unsent else 0))
    for number, _ in poller.poll(None if timeout is None else timeout * 1000):
        by_number[number]._write()
        by_number[number]._read()
