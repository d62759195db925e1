"""A loader's worker processes, as the parent sees them."""

from __future__ import annotations

import collections
import math
import multiprocessing
import pickle
import socket
import time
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

    def send(self, command: str, index: Any = None) -> None:
        # Pickled apart, so that an index which the worker cannot load fails only its own task.
        pickled = pickle.dumps(index)
        self.channel.send(pickle.dumps((command, pickled, self.borrower.returns())))

    def has_answer(self) -> bool:
        while self.unwanted and self.channel.messages:
            self.borrower.receive()
            self.unwanted -= 1
        return bool(self.channel.messages)


def _stop(workers: list[_Worker], patience: float) -> None:
    processes = [worker.process for worker in workers]
    while workers:
        worker = workers.pop()
        worker.channel.close()
        worker.borrower.close()
    _lifetime.end_all(processes, patience, 1)


class WorkerPool:
    """Each worker answers its tasks in order, so its channel is all the queue that is needed."""

    def __init__(self, loader: Any, fetcher_arguments: tuple[Any, ...], base_seed: int) -> None:
        self._timeout, self._in_order = loader.timeout, loader.in_order
        self._workers: list[_Worker] = []
        self._awaited: collections.deque[int] = collections.deque()  # the worker of each task
        self._fault: str | None = None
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

    def submit(self, worker: int, index: Any) -> None:
        self._workers[worker].send(_serve.FETCH, index)
        self._awaited.append(worker)

    def restart(self) -> None:
        """Forget the tasks that are under way, and begin streams anew."""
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
        while self._awaited:
            number = self._wait(deadline)
            try:
                parcel = self._workers[number].borrower.receive()
                self._awaited.remove(number)
            except BaseException as error:  # what is lent, and to which task, is now unknown
                self._fail(f"DataLoader stopped while it received a batch: {error!r}")
                raise
            try:
                value = parcel.open()
            except Exception as error:
                return Delivery(number, None, error)
            if value is not _serve.EndOfStream:
                return Delivery(number, value)
            self._abandon_tasks(number)
        return None

    def _wait(self, deadline: float) -> int:
        channels = [worker.channel for worker in self._workers]
        seconds, next_check = 0.0, time.monotonic() + _CHECK_SECONDS
        while True:
            try:
                exchange(channels, seconds)
            except RuntimeError as error:
                self._fail(str(error))
                raise
            now = time.monotonic()
            for number, worker in enumerate(self._workers):
                is_dead = now > next_check and not worker.process.is_alive()
                if is_dead or worker.channel.peer_is_gone:
                    raise self._fail(_obituary(number, worker.process))
            for number in [self._awaited[0]] if self._in_order else self._awaited:
                if self._workers[number].has_answer():
                    return number
            if now > next_check:
                next_check = now + _CHECK_SECONDS
            if now > deadline:
                raise RuntimeError(f"DataLoader timed out after {self._timeout} seconds")
            seconds = min(deadline - now, _CHECK_SECONDS)

    def _fail(self, message: str) -> RuntimeError:
        self._fault = message
        _stop(self._workers, patience=0)
        return RuntimeError(message)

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
