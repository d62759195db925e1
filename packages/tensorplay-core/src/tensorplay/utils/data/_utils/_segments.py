"""How a batch gets from a worker to the parent.

A worker owns segments of shared memory, and lends one for each large storage. The parent maps a
segment once, and gives it back when the storage is freed. Reusing them saves faulting fresh pages
in, which costs more than the copy. Small storages go in the message.
"""

from __future__ import annotations

import collections
import io
import itertools
import math
import os
import pickle
import threading
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import Any

from tensorplay import _C, Tensor, UntypedStorage, _shared_memory
from tensorplay._types import DType
from tensorplay.multiprocessing.reductions import reduce_tensor
from tensorplay.utils.data._utils._channel import Channel
from tensorplay.utils.data._utils.collate import _is_plain

_LARGE = 1 << 15  # bytes, from which a segment beats the socket
_MOST_BORROWED = 512  # per worker; later batches are copied, as mappings are a limited resource
_MOST_SEGMENTS = 1024  # past this, and the next, even large storages go in the message
_MOST_UNSENT = 128  # new segments keep a descriptor open until the channel has taken them
_IDLE_BATCHES = 16  # a segment that has not been needed for this many is freed

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_count_fork)


class _Segment:
    def __init__(self, number: int, mapping: _shared_memory.Mapping) -> None:
        self.number, self.mapping = number, mapping
        self.user: Any = lambda: None  # a weak reference to the worker's own buffer
        self.last_used = 0


class SegmentPool:
    """The worker's side."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._lent: dict[int, _Segment] = {}
        self._at_home: dict[int, _Segment] = {}  # the last to come back is likeliest to be cached
        self._numbers = itertools.count()
        self._batches = 0
        self._thread = os.getpid(), threading.get_ident()

    def _new_segment(self, nbytes: int) -> _Segment:
        step = 1 << (nbytes.bit_length() - 4)  # rounded up, to suit batches that vary a little
        descriptor = _shared_memory.create_file(-(-nbytes // step) * step)
        try:
            mapping = _shared_memory.Mapping(descriptor, populate=True)
        except BaseException:
            os.close(descriptor)
            raise
        self._channel.send_file(descriptor)
        number = next(self._numbers)
        return self._at_home.setdefault(number, _Segment(number, mapping))

    def _storage(self, nbytes: int) -> UntypedStorage:
        for segment in reversed(self._at_home.values()):
            if nbytes <= segment.mapping.nbytes <= 2 * nbytes and segment.user() is None:
                break
        else:
            segment = self._new_segment(nbytes)
        buffer = segment.mapping.buffer(nbytes)
        buffer.number, segment.user = segment.number, weakref.ref(buffer)
        segment.last_used = self._batches
        return UntypedStorage._borrow(buffer)

    def suits(self, nbytes: int) -> bool:
        return (
            nbytes >= _LARGE
            and len(self._lent) + len(self._at_home) < _MOST_SEGMENTS
            and len(self._channel.unsent) < _MOST_UNSENT
        )

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Tensor | None:
        """A tensor in a segment, if one suits it. A dataset's own threads get none."""
        count = math.prod(shape)
        nbytes = count * dtype.itemsize
        if not self.suits(nbytes) or self._thread != (os.getpid(), threading.get_ident()):
            return None
        return _C.from_storage(self._storage(nbytes), dtype, 0, (count,), (1,)).view(shape).detach()

    def lend(self, storage: UntypedStorage) -> tuple[int, int]:
        """The number and size of a loan: of the storage's own segment if possible, else a copy."""
        segment = self._at_home.get(getattr(storage._lender, "number", -1))
        if segment is None or segment.user() is not storage._lender:
            return self.lend(self._storage(storage.nbytes()).copy_(storage))
        self._lent[segment.number] = self._at_home.pop(segment.number)
        return segment.number, storage.nbytes()

    def send(self, value: Any) -> None:
        """Send a value to the parent. If this raises, nothing was sent."""
        loans: list[tuple[int, int]] = []
        try:
            file = io.BytesIO()
            _BatchPickler(file, self, loans).dump(value)
            body: bytes | None = file.getvalue()
            if body and len(body) >= _LARGE:
                loans.append(self.lend(UntypedStorage._borrow(body)))
                body = None
        except BaseException:
            self.take_back([(number, True) for number, _ in loans])
            raise
        self._batches += 1
        idle = [
            segment.number
            for segment in self._at_home.values()
            if self._batches - segment.last_used > _IDLE_BATCHES and segment.user() is None
        ]
        for number in idle:
            del self._at_home[number]
        self._channel.send(pickle.dumps((loans, idle, body)))

    def take_back(self, returns: list[tuple[int, bool]]) -> None:
        for number, is_reusable in returns:
            segment = self._lent.pop(number)
            if is_reusable:
                self._at_home[number], segment.last_used = segment, self._batches


def _loan(position: int) -> UntypedStorage:
    """Stands for a lent storage in a pickle. ``_BatchUnpickler`` looks it up instead."""
    raise pickle.UnpicklingError(f"storage {position} of this batch is in shared memory")


def _storage_from(data: bytes) -> UntypedStorage:
    return UntypedStorage(len(data), device="cpu").copy_(UntypedStorage._borrow(data))


class _BatchPickler(pickle.Pickler):
    def __init__(self, file: Any, pool: SegmentPool, loans: list[tuple[int, int]]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.dispatch_table = ForkingPickler(file).dispatch_table
        self._pool, self._loans = pool, loans

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is UntypedStorage:
            nbytes = obj.nbytes()
            if obj.device.type != "cpu" or not nbytes:
                return obj.__reduce__()
            if not self._pool.suits(nbytes):
                return _storage_from, (bytes(obj),)
            self._loans.append(self._pool.lend(obj))
            return _loan, (len(self._loans) - 1,)
        if type(obj) is Tensor and _is_plain(obj):
            # A row of a dataset must not bring the whole dataset along.
            if obj.untyped_storage().nbytes() > 2 * obj.nbytes:
                row = obj.clone()
                vars(row).update(vars(obj))
                obj = row
            storage = obj.untyped_storage()
            layout = storage, obj.dtype, obj.storage_offset(), tuple(obj.shape), obj.stride()
            return _C.from_storage, layout, vars(obj) or None
        return reduce_tensor(obj) if type(obj) is Tensor else NotImplemented


class _BatchUnpickler(pickle.Unpickler):
    storages: list[UntypedStorage]

    def find_class(self, module: str, name: str) -> Any:
        if name == _loan.__name__ and module == __name__:
            return self.storages.__getitem__
        return super().find_class(module, name)


class Parcel:
    """A value that has arrived. Dropping it, opened or not, lets its segments go back."""

    def __init__(self, body: Any, storages: list[UntypedStorage]) -> None:
        self._body, self._storages = body, storages

    def open(self) -> Any:
        if not self._storages:
            return pickle.loads(self._body)
        unpickler = _BatchUnpickler(io.BytesIO(self._body))
        unpickler.storages = self._storages
        return unpickler.load()


class Borrower:
    """The parent's side, for one worker."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._mappings = channel, channel.mappings
        self._freed: collections.deque[tuple[int, int]] = collections.deque()  # by any thread

    def receive(self) -> Parcel:
        """Take the channel's first message."""
        loans, idle, body = pickle.loads(self._channel.messages.popleft())
        for number in idle:
            del self._mappings[number]
        storages = [self._borrow(number, nbytes) for number, nbytes in loans]
        return Parcel(bytes(storages.pop()) if body is None else body, storages)

    def _borrow(self, number: int, nbytes: int) -> UntypedStorage:
        storage = self._mappings[number].storage(nbytes)
        _shared_memory.when_freed(storage._lender, self._freed.append, (number, _forks))
        return storage.clone() if len(self._mappings) > _MOST_BORROWED else storage

    def returns(self) -> list[tuple[int, bool]]:
        """The segments freed since the last call, and whether each may be written again."""
        returns = []
        while self._freed:
            number, forks = self._freed.popleft()
            if forks != _forks:  # a process forked during the loan may still be reading it
                del self._mappings[number]
            returns.append((number, forks == _forks))
        return returns
