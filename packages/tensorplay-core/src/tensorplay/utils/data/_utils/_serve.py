"""What a worker process does."""

from __future__ import annotations

import pickle
import random
import signal
import socket
import traceback
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import numpy.random  # here, so that forked workers need not import it each time

import tensorplay as tp
from tensorplay.multiprocessing import _lifetime
from tensorplay.utils.data._utils import worker
from tensorplay.utils.data._utils._channel import Channel, exchange
from tensorplay.utils.data._utils._segments import SegmentPool
from tensorplay.utils.data.dataloader import _DatasetKind

FETCH, RESTART = "fetch", "restart"


class Job:
    """The user's objects that a worker needs.

    Unless the worker is forked they follow over its channel. Python would send them while it starts
    the process, and there it blocks for good if the process dies before it has read them.
    """

    def __init__(self, contents: Any = None) -> None:
        self.contents = contents
        self.pickled: memoryview | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # Locks and shared values can only be pickled now, during the start.
        self.pickled = ForkingPickler.dumps(self.contents)
        return Job, ()


class EndOfStream:
    """The answer to every task once a worker's stream is used up."""


class _Text(str):
    def __repr__(self) -> str:
        return str(self)  # KeyError prints its argument's repr, which would be one long line


def _pickled_class(kind: type) -> bytes:
    """That of the nearest base, for a class that cannot be found by name."""
    try:
        return pickle.dumps(kind)
    except (pickle.PicklingError, AttributeError):
        return _pickled_class(next(base for base in kind.__bases__ if issubclass(base, Exception)))


class Failure(NamedTuple):
    """An exception as its class and text, since the object itself may not survive pickling."""

    kind: bytes
    message: str

    @classmethod
    def of(cls, error: Exception, worker_id: int) -> Failure:
        return cls(
            _pickled_class(type(error)),
            f"Caught {type(error).__name__} in DataLoader worker process {worker_id}.\n"
            f"Original {''.join(traceback.format_exception(error))}",
        )

    def exception(self) -> Exception:
        try:
            kind = pickle.loads(self.kind)
            return kind(_Text(self.message) if issubclass(kind, KeyError) else self.message)
        except Exception:  # its constructor wants something else
            return RuntimeError(self.message)


def _seed_everything(base_seed: int, worker_id: int) -> None:
    random.seed(base_seed + worker_id)
    tp.manual_seed(base_seed + worker_id)
    # These words give NumPy the state that it has in PyTorch's workers.
    words = [worker_id, base_seed % 2**32, base_seed // 2**32, 0]
    numpy.random.seed(numpy.random.SeedSequence(words).generate_state(4))


class _Server:
    def __init__(self, channel: Channel, worker_id: int) -> None:
        self._channel, self._id = channel, worker_id
        self._segments = worker._segments = SegmentPool(channel)
        self._arguments: Any = None  # of the fetcher, once the worker is set up
        self._fetcher: Any = None
        self._unready: Failure | None = None  # the answer to every task, if there is no fetcher

    def _next_message(self) -> bytearray:
        exchange([self._channel], 0)
        while not self._channel.messages and not self._channel.peer_is_gone:
            exchange([self._channel], None)
        if self._channel.peer_is_gone:
            raise SystemExit
        return self._channel.messages.popleft()

    def set_up(self, job: Job, num_workers: int, base_seed: int) -> None:
        try:
            arguments, init_fn = job.contents or pickle.loads(self._next_message())
            _seed_everything(base_seed, self._id)
            seed, dataset = base_seed + self._id, arguments[1]
            worker._worker_info = worker.WorkerInfo(self._id, num_workers, seed, dataset)
            if init_fn is not None:
                init_fn(self._id)
        except Exception as error:
            self._unready = Failure.of(error, self._id)
        else:
            self._arguments = arguments
            self._restart()

    def _restart(self) -> None:
        try:
            self._fetcher, self._unready = _DatasetKind.create_fetcher(*self._arguments), None
        except Exception as error:
            self._unready = Failure.of(error, self._id)

    def _answer(self, index: bytes) -> Any:
        try:
            return self._unready or self._fetcher.fetch(pickle.loads(index))
        except StopIteration:
            if self._arguments[0] == _DatasetKind.Iterable:
                return EndOfStream
            raise

    def run(self) -> None:
        while True:
            command, index, returns = pickle.loads(self._next_message())
            self._segments.take_back(returns)
            if command == FETCH:
                try:
                    self._segments.send(self._answer(index))
                except Exception as error:
                    self._segments.send(Failure.of(error, self._id))
            elif self._arguments is not None:
                self._restart()


def serve(end: socket.socket, job: Job, worker_id: int, num_workers: int, base_seed: int) -> None:
    """Answer each task with one message, in order, until the parent closes the channel."""
    _lifetime.die_with_parent()
    # Ctrl-C is the parent's to act on, and its handler for SIGTERM is not meant for us.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    tp.set_num_threads(1)
    server = _Server(Channel(end), worker_id)
    server.set_up(job, num_workers, base_seed)
    server.run()
