"""Operations in flight, and the polling that moves them.

MPI does nothing between calls, and its own waits spin for ever. So an operation is a generator that
yields whenever it must wait, and gives the peer that it waits for. A ``Lane`` runs operations one
after another. A thread that waits for one polls its lane, and a background thread polls them all.
"""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Generator
from datetime import timedelta
from typing import Any, NamedTuple

from tensorplay import _C, _state
from tensorplay.distributed._errors import DistBackendError, seconds
from tensorplay.futures import Future

NEVER = float("inf")
_THREAD_NAME = "tensorplay-progress"
_SPIN, _YIELD = 50e-6, 1e-3  # seconds without progress, after which a waiter yields, then sleeps
SHORTEST_NAP, _LONGEST_NAP = 1e-4, 4e-3
_BUSY_POLL = 1e-4  # a poll that takes this much CPU time has moved data
_LAST_WORDS = 1.0  # seconds for which a rank's messages may arrive after it has gone
# Whichever thread polls, its modes must not reach the arithmetic.
_QUIET = _state.NO_GRAD | _state.INFERENCE | _state.NO_OVERRIDES
_SWITCHES = _QUIET | _state.AUTOCAST


class Peer(NamedTuple):
    title: str
    has_left: Callable[[], bool]
    longest_nap: float = _LONGEST_NAP


Steps = Generator[Peer, None, Any]


class Work:
    """An operation that may still be running. Leave its tensors alone until it has completed."""

    def __init__(self, name: str, steps: Steps | None, result: Any, timeout: float = NEVER) -> None:
        self._name, self._steps, self._result, self._timeout = name, steps, result, timeout
        self._lane: Lane | None = None
        self._started = self._next_check = self._peer_left = NEVER
        self._error: Exception | None = None
        self._source: int | None = None
        self._future: Future[Any] = Future()
        if steps is None:
            self._future.set_result(result)

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Block until it completes. If ``timeout`` passes first, raise and leave it running."""
        limit = NEVER if timeout is None else seconds(timeout)
        self._drive(limit)
        if not self._future.done():
            raise DistBackendError(f"{self._name}(): Timed out after waiting {limit:g} s")
        self._future.value()
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        if self._lane is not None and not self._future.done():
            self._lane.advance()
        return self._future.done()

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> Exception | None:
        return self._error

    def result(self) -> Any:
        """The list of tensors that it wrote."""
        return self._future.value()

    def get_future(self) -> Future[Any]:
        """A future of ``result()``. Its callbacks run on the thread that completes the work."""
        return self._future

    def source_rank(self) -> int:
        """For a receive that has completed: the sender's rank in the group."""
        if self._source is None:
            raise RuntimeError(f"source_rank(): this {self._name} is not a completed receive")
        return self._source

    _source_rank = source_rank

    def _drive(self, limit: float = NEVER) -> None:
        lane, done, clock = self._lane, self._future.done, time.monotonic
        if lane is None or done():
            return
        begun = active = clock()
        if not lane.is_timed and limit == NEVER:
            self._started = min(self._started, begun)
        try:
            while True:
                longest_nap = lane.advance()
                if done() or (now := clock()) - begun > limit:
                    return
                if not longest_nap:
                    active = now
                elif now - active > _SPIN:
                    if _background.advance_mail():
                        active = now
                    elif now - active > _YIELD:
                        time.sleep(min((now - active) / 16, longest_nap))
                    else:
                        os.sched_yield()
        finally:
            if lane.works:
                _background.wake()

    def _step(self) -> Peer | None:
        """Go as far as possible without waiting, and return whom it waits for if not done."""
        steps: Any = self._steps
        switches = _C.set_switches(_SWITCHES, _QUIET)
        try:
            if problem := self._problem(peer := next(steps)):
                steps.throw(DistBackendError(f"{self._name}(): {problem}"))
            return peer
        except StopIteration as end:
            self._source = end.value
        except Exception as error:
            self._error = error
        except BaseException:
            self._error = DistBackendError(f"{self._name}(): it was interrupted")
            raise
        finally:
            _C.set_switches(_SWITCHES, switches)
        return None

    def _problem(self, peer: Peer) -> str | None:
        now = time.monotonic()
        if now - self._started > self._timeout:
            return f"Timed out after {self._timeout:g} s of waiting for {peer.title}"
        if self._next_check == NEVER:
            self._next_check = now + 0.2
        elif now > self._next_check:
            self._next_check = now + 0.2
            self._peer_left = min(self._peer_left, now) if peer.has_left() else NEVER
            if now - self._peer_left > _LAST_WORDS and self._started != NEVER:
                return f"Connection closed by peer: {peer.title} has exited"
        return None


class Lane:
    """Runs its operations in order.

    Args:
        is_timed: Whether a timeout counts from an operation's start, or from the first wait for it.
    """

    def __init__(self, is_timed: bool) -> None:
        self.is_timed, self.works, self.lock = is_timed, deque[Work](), threading.Lock()
        #: An operation counts its rounds here, since many quick ones would look like a wait.
        self.rounds = 0

    def submit(self, work: Work, wait: bool) -> Work:
        work._lane, work._future._drive = self, work._drive
        self.works.append(work)
        _background.lanes.add(self)
        if wait:
            work.wait()
            return work
        if len(self.works) <= 1:
            self.advance()
        if self.works:
            _background.wake()
        return work

    def drain(self) -> None:
        for work in list(self.works):
            work._drive()

    def cancel(self, reason: str) -> None:
        """Fail whatever is left."""
        with self.lock:
            works, self.works = self.works, deque()
            for work in works:
                work._error = DistBackendError(f"{work._name}(): {reason}")
                if work._steps is not None:
                    work._steps.close()
        for work in works:
            work._future._settle(None, work._error)

    def advance(self) -> float:
        """Poll the first operation. Returns how long the next poll can wait: 0 after progress."""
        if _background.is_halted or self.lock.locked():
            return SHORTEST_NAP
        with self.lock:
            if not self.works:
                return _LONGEST_NAP
            work, rounds, before = self.works[0], self.rounds, time.thread_time()
            if self.is_timed and work._started == NEVER:
                work._started = time.monotonic()
            if peer := work._step():
                has_moved = self.rounds != rounds or time.thread_time() - before > _BUSY_POLL
                return 0 if has_moved else peer.longest_nap
            self.works.popleft()
            if not self.is_timed:
                _background.lanes.discard(self)
        work._steps = None
        work._future._settle(work._result, work._error)  # unlocked, as a callback may wait
        return 0


class _Background:
    def __init__(self) -> None:
        self.lanes: set[Lane] = set()
        self.is_halted = False
        self._alarm, self._unstarted = threading.Event(), threading.Lock()

    def wake(self) -> None:
        self._alarm.set()
        if self._unstarted.acquire(blocking=False):
            threading.Thread(target=self._run, name=_THREAD_NAME, daemon=True).start()

    def advance_mail(self) -> bool:
        """A send waits for its receive to be polled, even while this thread is in a callback."""
        if threading.current_thread().name != _THREAD_NAME:
            return False
        return 0 in [lane.advance() for lane in list(self.lanes) if not lane.is_timed]

    def _run(self) -> None:
        active = time.monotonic()
        while not self.is_halted:
            self._alarm.clear()
            lanes = [lane for lane in list(self.lanes) if lane.works]
            if not (longest := min([lane.advance() for lane in lanes], default=_LONGEST_NAP)):
                active = time.monotonic()
                continue
            nap = min(max((time.monotonic() - active) / 8, SHORTEST_NAP), longest)
            if self._alarm.wait(nap if lanes else None):
                active = time.monotonic()


_background = _Background()


def forget(lane: Lane) -> None:
    _background.lanes.discard(lane)


def halt() -> None:
    """Stop all polling for good, since a call after MPI's end aborts the process."""
    _background.is_halted = True
    for lane in list(_background.lanes):
        if lane.lock.acquire(timeout=5):
            lane.lock.release()


def is_halted() -> bool:
    return _background.is_halted
