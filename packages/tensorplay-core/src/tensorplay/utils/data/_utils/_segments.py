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
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import Any

from tensorplay import _C, Tensor, UntypedStorage, _shared_memory
from tensorplay._types import DType
from tensorplay.multiprocessing.reductions import reduce_tensor
from tensorplay.utils.data._utils._channel import MOST_DESCRIPTORS, Channel
from tensorplay.utils.data._utils.collate import _is_plain

_LARGE = 1 << 15  # bytes, from which a segment beats the socket
_MOST_BORROWED = 256  # per worker; later batches are copied, as mappings are a limited resource
_IDLE_BATCHES = 16  # a segment that has not been needed for this many is freed

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_count_fork)


class _Segment:
    def __init__(self, number: int, nbytes: int) -> None:
        self.number = number
        self.descriptor: int | None = _shared_memory.create_file(nbytes)  # until the parent has it
        try:
            self.mapping = _shared_memory.Mapping(self.descriptor, populate=True)
        except BaseException:
            os.close(self.descriptor)
            raise
        self.user: Any = lambda: None  # a weak reference to the worker's own buffer
        self.is_lent, self.last_used = False, 0

    def is_free(self) -> bool:
        return not self.is_lent and self.user() is None


class SegmentPool:
    """The worker's side."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._segments: dict[int, _Segment] = {}
        self._numbers = itertools.count()
        self._batches = 0
        self._process = os.getpid()

    def _storage(self, nbytes: int) -> UntypedStorage:
        fitting = [
            segment
            for segment in self._segments.values()
            if segment.is_free() and nbytes <= segment.mapping.nbytes <= 2 * nbytes
        ]
        if fitting:
            segment = max(fitting, key=lambda each: each.last_used)  # the likeliest to be cached
        else:
            step = 1 << (nbytes.bit_length() - 4)  # rounded up, to suit batches that vary a little
            segment = _Segment(next(self._numbers), -(-nbytes // step) * step)
            self._segments[segment.number] = segment
        buffer = segment.mapping.buffer(nbytes)
        buffer.number, segment.user = segment.number, weakref.ref(buffer)
        segment.last_used = self._batches
        return UntypedStorage._borrow(buffer)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Tensor | None:
        """A tensor in a segment, if it is large enough to be worth one."""
        nbytes = math.prod(shape) * dtype.itemsize
        # Each segment that was never sent holds a descriptor, and a dataset may collate and keep.
        unsent = sum(each.descriptor is not None for each in self._segments.values())
        if nbytes < _LARGE or unsent >= MOST_DESCRIPTORS or os.getpid() != self._process:
            return None
        return _C.from_storage(self._storage(nbytes), dtype, 0, (math.prod(shape),), (1,)).view(
            shape
        )

    def _segment_with(self, storage: UntypedStorage) -> _Segment:
        """Lend the storage's own segment if possible, and otherwise a copy."""
        segment = self._segments.get(getattr(storage._lender, "number", -1))
        if segment is None or segment.is_lent or segment.user() is not storage._lender:
            return self._segment_with(self._storage(storage.nbytes()).copy_(storage))
        segment.is_lent = True
        return segment

    def send(self, value: Any) -> None:
        """Send a value to the parent. If this raises, nothing was sent."""
        loans: list[tuple[_Segment, int]] = []
        try:
            file = io.BytesIO()
            _BatchPickler(file, self, loans).dump(value)
            body: bytes | None = file.getvalue()
            if body and len(body) >= _LARGE:
                loans.append((self._segment_with(UntypedStorage._borrow(body)), len(body)))
                body = None
        except BaseException:
            for segment, _ in loans:
                segment.is_lent = False
            raise
        descriptors = [each.descriptor for each, _ in loans if each.descriptor is not None]
        for segment, _ in loans:
            segment.descriptor = None
        described = [(segment.number, nbytes) for segment, nbytes in loans]
        self._channel.send(pickle.dumps((described, self._free_idle(), body)), descriptors)

    def _free_idle(self) -> list[int]:
        self._batches += 1
        idle = [
            segment.number
            for segment in self._segments.values()
            if segment.is_free() and self._batches - segment.last_used > _IDLE_BATCHES
        ]
        for number in idle:
            if (descriptor := self._segments.pop(number).descriptor) is not None:
                os.close(descriptor)
        return idle

    def take_back(self, returns: list[tuple[int, bool]]) -> None:
        for number, is_reusable in returns:
            if is_reusable:
                self._segments[number].is_lent = False
                self._segments[number].last_used = self._batches
            else:
                del self._segments[number]


def _loan(position: int) -> UntypedStorage:
    """Stands for a lent storage in a pickle. ``_BatchUnpickler`` looks it up instead."""
    raise pickle.UnpicklingError(f"storage {position} of this batch is in shared memory")


def _storage_from(data: bytes) -> UntypedStorage:
    return UntypedStorage(len(data), device="cpu").copy_(UntypedStorage._borrow(data))


class _BatchPickler(pickle.Pickler):
    def __init__(self, file: Any, pool: SegmentPool, loans: list[tuple[_Segment, int]]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.dispatch_table = ForkingPickler(file).dispatch_table
        self._pool, self._loans = pool, loans

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is UntypedStorage:
            nbytes = obj.nbytes()
            if obj.device.type != "cpu" or not nbytes:
                return obj.__reduce__()
            if nbytes < _LARGE or len(self._loans) >= MOST_DESCRIPTORS - 1:
                return _storage_from, (bytes(obj),)
            self._loans.append((self._pool._segment_with(obj), nbytes))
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
        self._channel = channel
        self._mappings: dict[int, _shared_memory.Mapping] = {}
        self._freed: collections.deque[tuple[int, int]] = collections.deque()  # by any thread

    def receive(self) -> Parcel:
        """Take the channel's first message."""
        loans, idle, body = pickle.loads(self._channel.messages.popleft())
        for number in idle:
            self._mappings.pop(number, None)
        storages = [self._borrow(number, nbytes) for number, nbytes in loans]
        return Parcel(bytes(storages.pop()) if body is None else body, storages)

    def _borrow(self, number: int, nbytes: int) -> UntypedStorage:
        if number not in self._mappings:
            descriptor = self._channel.descriptors.popleft()
            try:
                self._mappings[number] = _shared_memory.Mapping(descriptor, populate=True)
            finally:
                os.close(descriptor)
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

    def close(self) -> None:
        self._mappings.clear()
