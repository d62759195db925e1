"""A group's collectives, as generators over MPI's non-blocking sends and receives.

MPI's own reductions know no bfloat16, cannot time out, and take several times as long on large
tensors. Every tensor here is flat, contiguous and in host memory.
"""

from __future__ import annotations

import functools
import json
import threading
import zlib
from collections import deque
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

import tensorplay as tp
from tensorplay import Tensor, _devices
from tensorplay.distributed import _progress, _runtime
from tensorplay.distributed._errors import DistBackendError
from tensorplay.distributed._progress import SHORTEST_NAP, Lane, Peer, Steps, Work
from tensorplay.distributed._staging import check_storage

Transfers = Sequence[tuple[Tensor, int]]

_SMALL = 1 << 17  # bytes that a rank would rather receive at once than have a second round
_SEGMENT = 1 << 22  # bytes reduced at a time, which stay in the cache from their sum to their send
COMBINE = {
    "sum": tp.add,
    "avg": tp.add,
    "product": tp.mul,
    "min": tp.minimum,
    "max": tp.maximum,
    "band": tp.bitwise_and,
    "bor": tp.bitwise_or,
    "bxor": tp.bitwise_xor,
}
_DEBUG_HINT = "set TORCH_DISTRIBUTED_DEBUG=DETAIL to see each rank's call"
_BULK_NAP = 5e-4  # seconds; each poll may move only a queue's worth of a large send


class _Posted(NamedTuple):
    request: Any
    storage: Any
    peer: int
    is_bulky: bool


#: Requests that were given up on, with the memory that MPI may yet touch.
_abandoned: list[_Posted] = []


def empty(count: int, dtype: Any = tp.uint8) -> Tensor:
    return tp.empty(count, dtype=dtype, device=_devices.HOST)


def from_bytes(data: bytes) -> Tensor:
    return tp.frombuffer(bytearray(data), dtype=tp.uint8) if data else empty(0)


def to_bytes(tensor: Tensor) -> memoryview:
    storage: Any = tensor.untyped_storage()
    start = tensor.storage_offset()
    return (
        memoryview(storage)[start : start + tensor.numel()] if tensor.numel() else memoryview(b"")
    )


class Channel:
    """For each rank of the group, ``members`` has MPI's rank and ``names`` the user's."""

    def __init__(
        self, rank: int, members: Sequence[int], names: Sequence[int], timeout: float
    ) -> None:
        self.rank, self.size = rank, len(members)
        self.others = [(rank + step) % self.size for step in range(1, self.size)]
        self.lane, self.mail_lanes = Lane(is_timed=True), set[Lane]()
        self.failure: BaseException | None = None
        self.tag, self.has_carried_mail = 0, False
        self.collective: Any = None
        self.mail: Any = None
        self._turns: dict[tuple[int, int], deque[object]] = {}
        self._turns_lock = threading.Lock()
        if self.size == 1:
            return
        self.runtime = runtime = _runtime.started()
        self.mpi = runtime.mpi
        self.peers = {
            peer: Peer(f"rank {name}", functools.partial(runtime.has_left, member))
            for peer, (member, name) in enumerate(zip(members, names, strict=True))
        }
        self.peers[self.mpi.ANY_SOURCE] = Peer(
            "any rank", lambda: all(self.peers[peer].has_left() for peer in self.others)
        )
        self.is_local = [member in runtime.local_pids for member in members]
        self._connect(members, timeout)

    def _connect(self, members: Sequence[int], timeout: float) -> None:
        control = self.runtime.control
        tag = 1 + zlib.crc32(repr(list(members)).encode()) % 32767

        def meet() -> Steps:  # first, since MPI's constructors spin and cannot time out
            sends = [control.Isend(b"", members[peer], tag) for peer in self.others]
            for peer, send in zip(self.others, sends, strict=True):
                while not (send.Test() and control.Iprobe(members[peer], tag)):
                    yield self.peers[peer]
                control.Recv(bytearray(), members[peer], tag)

        self.lane.submit(Work("new_group", meet(), None, timeout), wait=True)
        whole = control.Get_group()
        part = whole.Incl(members)
        self.collective, self.mail = (control.Create_group(part, tag) for _ in range(2))
        for each in (self.collective, self.mail):
            each.Set_errhandler(self.mpi.ERRORS_RETURN)
        part.Free()
        whole.Free()

    def close(self) -> None:
        self.lane.drain()
        _progress.forget(self.lane)
        for lane in list(self.mail_lanes):
            lane.cancel("its process group was destroyed")
            _progress.forget(lane)
        # A later communicator could be given what is still addressed to a freed one.
        if self.collective is not None and self.failure is None:
            self.collective.Free()
            if not self.has_carried_mail:
                self.mail.Free()

    def announce(self, call: str) -> None:
        """Tag what follows by the call, so that a rank that makes another one is found out."""
        if self.size > 1:
            self.tag = zlib.crc32(call.encode()) % self.runtime.largest_tag

    def exchange(self, sends: Transfers, receives: Transfers) -> Steps:
        remote = [each for each in receives if each[1] != self.rank]
        if len(remote) < len(receives):
            source, target = (
                next(tensor for tensor, peer in side if peer == self.rank)
                for side in (sends, receives)
            )
            target.copy_(source)
            sends = [each for each in sends if each[1] != self.rank]
        if sends or remote:
            yield from self.transfer(self.collective, sends, remote, self.tag, self.mpi.ANY_TAG)
            self.lane.rounds += 1

    def transfer(
        self, comm: Any, sends: Transfers, receives: Transfers, tag: int, wanted: int
    ) -> Steps:
        """Returns the rank that the last receive was from.

        A receive is posted only for a message that has arrived. So its size is checked first, a
        timeout leaves nothing to cancel, and we know when data flows. Besides, MPICH can lose a
        message that a posted receive matches both through shared memory and through the network.
        """
        status, source, problem = self.mpi.Status(), None, None
        outgoing, incoming = list[_Posted](), list[_Posted]()
        try:
            for tensor, peer in sends:
                outgoing.append(self._post(tensor, peer, comm.Isend, peer, tag))
            while receives and not problem:
                absent = []
                for tensor, peer in receives:
                    if (message := comm.Improbe(peer, wanted, status)) is None:
                        absent.append((tensor, peer))
                        continue
                    source, count, expected = status.source, status.count, tensor.nbytes
                    if status.tag != tag or count != expected:
                        what = f"{count} bytes, not {expected}"
                        what = what if status.tag == tag else "data for another call"
                        problem, tensor = self._mismatch(comm, source, what), empty(count)
                    incoming.append(self._post(tensor, source, message.Irecv))
                if (receives := absent) and not problem:
                    yield self.peers[absent[0][1]]
            for each in incoming:
                # Unless ranks may read each other's memory, MPICH takes in 8 KB for each poll.
                polls = range(64 if self.is_local[each.peer] else 1)
                while not (each.request.Test() or any(each.request.Test() for _ in polls)):
                    yield self.peers[each.peer]._replace(longest_nap=SHORTEST_NAP)
            if problem:
                raise problem
            for each in outgoing:
                while not each.request.Test():
                    waited = self.peers[each.peer]
                    yield waited._replace(longest_nap=_BULK_NAP) if each.is_bulky else waited
        except self.mpi.Exception as error:
            raise DistBackendError(f"MPI failed: {error}") from None
        finally:
            for each in outgoing + incoming:
                if each.request and not self._has_ended(each.request):
                    _abandoned.append(each)
                else:
                    each.storage._claim(-1)
        return source

    def _post(self, tensor: Tensor, peer: int, start: Any, *address: int) -> _Posted:
        check_storage(tensor)
        storage, count = tensor.untyped_storage(), tensor.nbytes
        first = storage._claim(1) + tensor.storage_offset() * tensor.element_size()
        request = start((self.mpi.buffer.fromaddress(first, count), self.mpi.BYTE), *address)
        return _Posted(request, storage, peer, count > 4 * _SMALL)

    def _has_ended(self, request: Any) -> bool:
        try:
            return not _progress.is_halted() and request.Test()
        except self.mpi.Exception:
            return False

    def receive_mail(self, tensor: Tensor, peer: int, tag: int) -> Steps:
        """Receives of one tag from one rank take turns, so they are filled in order."""
        turn = object()
        with self._turns_lock:
            (turns := self._turns.setdefault((peer, tag), deque())).append(turn)
        try:
            while turns[0] is not turn:
                yield self.peers[peer]
            return (yield from self.transfer(self.mail, [], [(tensor, peer)], tag, tag))
        finally:
            with self._turns_lock:
                turns.remove(turn)
                if not turns:
                    del self._turns[peer, tag]

    def _mismatch(self, comm: Any, peer: int, what: str) -> DistBackendError:
        problem = f"{self.peers[peer].title} sent {what}"
        if comm is self.mail:
            return DistBackendError(f"recv(): the tensors differ in size: {problem}")
        return DistBackendError(f"the ranks' collectives do not match: {problem}; {_DEBUG_HINT}")

    def compare(self, call: str) -> Generator[Peer, None, str | None]:
        """Returns a report if the ranks are not all making this call."""
        self.announce("compare")
        own = from_bytes(json.dumps(call[:500]).encode().ljust(1024))
        calls = [empty(1024) for _ in range(self.size)]
        yield from self.all_gather(calls, own)
        texts = [json.loads(bytes(to_bytes(each))) for each in calls]
        if len(set(texts)) == 1:
            return None
        lines = [f"\n  {self.peers[peer].title}: {text}" for peer, text in enumerate(texts)]
        return "Detected mismatch between collectives on ranks:" + "".join(lines)

    def barrier(self) -> Steps:
        token = empty(0)
        if self.size <= 8:  # one round, which also lets a timeout name the missing rank
            everyone = [(token, peer) for peer in self.others]
            yield from self.exchange(everyone, everyone)
            return
        for step in (1 << power for power in range((self.size - 1).bit_length())):
            yield from self.exchange(
                [(token, self.others[step - 1])], [(token, self.others[-step])]
            )

    def broadcast(self, tensor: Tensor, root: int) -> Steps:
        place = (self.rank - root) % self.size  # in a binomial tree
        if place:
            parent = place - (1 << (place.bit_length() - 1))
            yield from self.exchange([], [(tensor, (parent + root) % self.size)])
        steps = (1 << power for power in range(place.bit_length(), self.size.bit_length()))
        children = [place + step for step in steps if place + step < self.size]
        yield from self.exchange([(tensor, (child + root) % self.size) for child in children], [])

    def all_gather(self, outputs: Sequence[Tensor], input: Tensor) -> Steps:
        if outputs[self.rank] is not input:
            outputs[self.rank].copy_(input)
        yield from self.exchange(
            [(outputs[self.rank], peer) for peer in self.others],
            [(outputs[peer], peer) for peer in self.others],
        )

    def reduce_scatter(self, output: Tensor, inputs: Sequence[Tensor], op: str) -> Steps:
        parts = [
            inputs[peer] if peer == self.rank else empty(output.numel(), output.dtype)
            for peer in range(self.size)
        ]
        yield from self.exchange(
            [(inputs[peer], peer) for peer in self.others],
            [(parts[peer], peer) for peer in self.others],
        )
        self._combine(output, parts, op)

    def all_reduce(self, tensor: Tensor, op: str) -> Steps:
        if tensor.numel() * tensor.element_size() * (self.size - 1) <= _SMALL:
            yield from self.reduce_scatter(tensor, [tensor] * self.size, op)
            return
        for segment in tensor.split(_SEGMENT // tensor.element_size()):
            shares = segment.tensor_split(self.size)
            yield from self.reduce_scatter(shares[self.rank], shares, op)
            yield from self.all_gather(shares, shares[self.rank])

    def reduce(self, tensor: Tensor, root: int, op: str) -> Steps:
        for segment in tensor.split(_SEGMENT // tensor.element_size()):
            shares = segment.tensor_split(self.size)
            own = shares[self.rank]
            total = own if self.rank == root else empty(own.numel(), own.dtype)
            yield from self.reduce_scatter(total, shares, op)
            if self.rank == root:
                yield from self.exchange([], [(shares[peer], peer) for peer in self.others])
            else:
                yield from self.exchange([(total, root)], [])

    def _combine(self, output: Tensor, parts: Sequence[Tensor], op: str) -> None:
        """In the order of the ranks, so that all get the same bits. Only our part is preserved."""
        combine, total = COMBINE[op], parts[0]
        width = output.element_size() if output.is_floating_point() else 4
        if self.size == 1:
            output.copy_(total)
        elif width == 1 or (width == 2 and (self.size > 2 or op == "avg")):
            total = total.float()  # to round once, and not overflow on the way
            for part in parts[1:]:
                combine(total, part.float(), out=total)
            output.copy_(total.div_(self.size) if op == "avg" else total)
        else:
            for part in parts[1:-1]:
                total = combine(total, part, out=parts[0 if self.rank else 1])
            combine(total, parts[-1], out=output)
            if op == "avg":
                is_exact = output.is_floating_point() or output.is_complex()
                output.div_(self.size, rounding_mode=None if is_exact else "trunc")
