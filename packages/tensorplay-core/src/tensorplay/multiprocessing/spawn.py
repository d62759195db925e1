"""Running one function in several processes, which fail together."""

from __future__ import annotations

import contextlib
import multiprocessing
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing import connection
from typing import Any

from tensorplay.multiprocessing import _lifetime

__all__ = [
    "ProcessContext",
    "ProcessException",
    "ProcessExitedException",
    "ProcessRaisedException",
    "SpawnContext",
    "spawn",
    "start_processes",
]


class ProcessException(Exception):
    """The failure of the process with that index and id."""

    def __init__(self, msg: str, error_index: int, error_pid: int) -> None:
        super().__init__(msg)
        self.msg, self.error_index, self.error_pid = msg, error_index, error_pid

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(vars(self)[name] for name in self._fields)

    _fields: tuple[str, ...] = ("msg", "error_index", "error_pid")


class ProcessRaisedException(ProcessException):
    """The function raised. The message has its traceback."""


class ProcessExitedException(ProcessException):
    """The process exited with a code other than zero, or was ended by a signal."""

    _fields = (*ProcessException._fields, "exit_code", "signal_name")

    def __init__(
        self,
        msg: str,
        error_index: int,
        error_pid: int,
        exit_code: int,
        signal_name: str | None = None,
    ) -> None:
        super().__init__(msg, error_index, error_pid)
        self.exit_code, self.signal_name = exit_code, signal_name


class ProcessContext:
    """Running processes, and for each the pipe on which it reports an exception."""

    def __init__(self, processes: Sequence[Any], error_files: Sequence[Any]) -> None:
        self.processes, self.error_files = processes, error_files
        self.sentinels = {process.sentinel: index for index, process in enumerate(processes)}
        self._tracebacks: dict[int, str] = {}

    def pids(self) -> list[int]:
        return [process.pid for process in self.processes]

    def join(self, timeout: float | None = None, grace_period: float | None = None) -> bool:
        """Wait until one more process ends, and say whether all have.

        If one failed, give the rest ``grace_period`` seconds, end them, and raise its error.
        """
        for index in self._wait(timeout):
            process = self.processes[index]
            del self.sentinels[process.sentinel]
            if process.exitcode:
                grace = grace_period or 0
                _lifetime.end_all(self.processes, grace, 30 if grace_period is None else grace)
                self._read_reports()
                raise self._failure(index)
        return not self.sentinels

    def _wait(self, timeout: float | None) -> list[int]:
        """The processes that have ended, with those that raised in the order they did."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while self.sentinels:
            # Reports are read as they come, or a long one would block its sender. The wait is
            # short because a process's own children can hold its sentinel open.
            pipes = [pipe for pipe in self.error_files if not pipe.closed]
            left = max(deadline - time.monotonic(), 0)
            ready = connection.wait([*self.sentinels, *pipes], min(left, 1))
            for sentinel in self.sentinels.keys() & ready:
                self.processes[self.sentinels[sentinel]].join(0.1)
            ended = [i for i in self.sentinels.values() if not self.processes[i].is_alive()]
            self._read_reports()
            if ended or not left:
                return list(dict.fromkeys([i for i in self._tracebacks if i in ended] + ended))
        return []

    def _read_reports(self) -> None:
        for index, pipe in enumerate(self.error_files):
            if not pipe.closed and pipe.poll():
                with pipe, contextlib.suppress(EOFError, OSError):
                    self._tracebacks[index] = pipe.recv()

    def _failure(self, index: int) -> ProcessException:
        pid, code = self.processes[index].pid, self.processes[index].exitcode
        if index in self._tracebacks:
            heading = f"\n\n-- Process {index} terminated with the following error:\n"
            return ProcessRaisedException(heading + self._tracebacks[index], index, pid)
        name = _lifetime.signal_name(-code) if code < 0 else None
        cause = f"signal {name}" if name else f"exit code {code}"
        message = f"process {index} terminated with {cause}"
        return ProcessExitedException(message, index, pid, code, name)


class SpawnContext(ProcessContext):
    """An older name of ``ProcessContext``."""


def _run(fn: Callable[..., Any], index: int, args: Sequence[Any], report: Any) -> None:
    _lifetime.die_with_parent()
    try:
        fn(index, *args)
    except KeyboardInterrupt:
        sys.exit(130)  # quietly, as the parent gets the same interrupt
    except Exception:
        with contextlib.suppress(BrokenPipeError):
            report.send(traceback.format_exc())
            sys.exit(1)
        raise  # nobody is listening, so let it be printed


def start_processes(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> ProcessContext | None:
    """Call ``fn(index, *args)`` in each of ``nprocs`` processes.

    With ``join``, wait for all and raise the first failure. Otherwise return their context.
    """
    context: Any = multiprocessing.get_context(start_method)
    processes, pipes = [], []
    try:
        for index in range(nprocs):
            pipe, report = context.Pipe(duplex=False)
            pipes.append(pipe)
            with report:
                process = context.Process(target=_run, args=(fn, index, args, report))
                process.daemon = daemon
                process.start()
            processes.append(process)
        group = ProcessContext(processes, pipes)
        while join and not group.join():
            pass
    except BaseException as error:
        _lifetime.end_all(processes, 5 if isinstance(error, KeyboardInterrupt) else 0, 5)
        raise
    return None if join else group


def spawn(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> ProcessContext | None:
    """The same as ``start_processes``."""
    return start_processes(fn, args, nprocs, join, daemon, start_method)
