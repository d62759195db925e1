"""A loader's worker processes, as the parent sees them."""

from __future__ import annotations

import collections
import contextlib
import math
import multiprocessing
import pickle
import socket
import time
from collections.abc import Iterator
from multiprocessing import util
from typing import Any, NamedTuple

from tensorplay.multiprocessing import _lifetime
from tensorplay.utils.data._utils import _serve
from tensorplay.utils.data._utils._channel import Channel, exchange
from tensorplay.utils.data._utils._segments import Borrower

_CHECK_SECONDS = 0.5  # a dead worker's channel stays open if it had forked, so we also ask
_EXIT_SECONDS = 5.0  # for a worker to finish its batch when it is no longer needed


class Delivery(NamedTuple):
    worker: int
    value: Any
    error: Exception | None = None

    def result(self) -> Any:
        if isinstance(self.value, _serve.Failure):
            raise self.value.exception()
        if self.error is not None:
            raise self.error
        return self.value


class _Worker:
    def __init__(self, context: Any, job: _serve.Job, *details: int) -> None:
        ours, theirs = socket.socketpair()
        self.channel = Channel(ours)
        self.borrower = Borrower(self.channel)
        self.unwanted = 0  # answers still to come that belong to an abandoned pass
        with theirs:
            try:
                self.process = context.Process(target=_serve.serve, args=(theirs, job, *details))
                self.process.daemon = True
                self.process.start()
            except BaseException:
                self.channel.close()
                raise
        if job.pickled is not None:
            self.channel.send(job.pickled)

    def send(self, command: str, index: bytes = b"") -> None:
        self.channel.send(pickle.dumps((command, index, self.borrower.returns())))

    def has_answer(self) -> bool:
        while self.unwanted and self.channel.messages:
            self.borrower.receive()
            self.unwanted -= 1
        return bool(self.channel.messages)


def _stop(workers: list[_Worker], patience: float) -> None:
    processes = [worker.process for worker in workers]
    while workers:
        workers.pop().channel.close()
    _lifetime.end_all(processes, patience, 1)


class WorkerPool:
    """Each worker answers its tasks in order, so its channel is all the queue that is needed."""

    def __init__(self, loader: Any, fetcher_arguments: tuple[Any, ...], base_seed: int) -> None:
        self._timeout, self._in_order = loader.timeout, loader.in_order
        self._workers: list[_Worker] = []
        self._awaited: collections.deque[int] = collections.deque()  # the worker of each task
        self._fault: str | None = None
        self._next_check = 0.0
        # Runs when the pool is freed or the process exits, and never in a forked child.
        self._finalizer = util.Finalize(
            self, _stop, (self._workers, _EXIT_SECONDS), exitpriority=10
        )
        context = loader.multiprocessing_context or multiprocessing
        try:
            for number in range(loader.num_workers):
                job = _serve.Job((fetcher_arguments, loader.worker_init_fn))
                self._workers.append(_Worker(context, job, number, loader.num_workers, base_seed))
        except BaseException:
            self.close()
            raise
        self.processes = [worker.process for worker in self._workers]
        self._starter = multiprocessing.current_process()

    @contextlib.contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """After an interruption, such as Ctrl-C, answers could be matched to the wrong tasks."""
        try:
            yield
        except BaseException as error:
            self._fault = f"this DataLoader's workers were stopped after {error!r}"
            _stop(self._workers, patience=0)
            raise

    def submit(self, worker: int, index: Any) -> None:
        # Pickled apart, so that an index which cannot travel fails only its own task.
        pickled = pickle.dumps(index)
        with self._all_or_nothing():
            self._workers[worker].send(_serve.FETCH, pickled)
            self._awaited.append(worker)

    def restart(self) -> None:
        """Forget the tasks that are under way, and begin streams anew."""
        with self._all_or_nothing():
            for number, worker in enumerate(self._workers):
                self._abandon_tasks(number)
                worker.send(_serve.RESTART)

    def _abandon_tasks(self, number: int) -> None:
        self._workers[number].unwanted += self._awaited.count(number)
        self._awaited = collections.deque(each for each in self._awaited if each != number)

    def next_delivery(self) -> Delivery | None:
        """The answer to a task, or None if no task is left."""
        if self._fault is not None:
            raise RuntimeError(self._fault)
        deadline = time.monotonic() + (self._timeout or math.inf)
        with self._all_or_nothing():
            while self._awaited and (number := self._wait(deadline)) is not None:
                self._awaited.remove(number)
                parcel = self._workers[number].borrower.receive()
                try:
                    value = parcel.open()
                except Exception as error:
                    return Delivery(number, None, error)
                if value is not _serve.EndOfStream:
                    return Delivery(number, value)
                self._abandon_tasks(number)
        if self._awaited:
            raise RuntimeError(f"DataLoader timed out after {self._timeout} seconds")
        return None

    def _wait(self, deadline: float) -> int | None:
        """The worker whose answer is next, once it has come. None if time runs out."""
        channels = [worker.channel for worker in self._workers]
        seconds = 0.0
        while True:
            exchange(channels, seconds)
            now = time.monotonic()
            if is_due := now > self._next_check:
                self._next_check = now + _CHECK_SECONDS
            for number, worker in enumerate(self._workers):
                if worker.channel.peer_is_gone or (is_due and not worker.process.is_alive()):
                    raise RuntimeError(_obituary(number, worker.process))
            for number in [self._awaited[0]] if self._in_order else self._awaited:
                if self._workers[number].has_answer():
                    return number
            if now > deadline:
                return None
            seconds = min(deadline - now, _CHECK_SECONDS)

    def is_usable(self) -> bool:
        return bool(self._workers) and self._starter is multiprocessing.current_process()

    def close(self) -> None:
        self._awaited.clear()
        self._finalizer()


def _obituary(number: int, process: Any) -> str:
    process.join(1)
    code = process.exitcode
    if code is None:
        cause = "it closed its connection"
    elif code >= 0:
        cause = f"exit code {code}"
    else:
        cause = f"it was killed by signal {_lifetime.signal_name(-code)}"
        cause += ", perhaps for lack of memory" if code == -9 else ""
    return f"DataLoader worker (pid {process.pid}) exited unexpectedly: worker {number}, {cause}"
