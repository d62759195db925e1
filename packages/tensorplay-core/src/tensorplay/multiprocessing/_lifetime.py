"""Making sure that child processes end."""

from __future__ import annotations

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Sequence
from typing import Any


def die_with_parent() -> None:
    """End this process soon after the one that started it, however that one ends.

    A thread watches, as Linux's own signal for this also fires when the starting *thread* ends.
    """
    parent: Any = multiprocessing.parent_process()
    first_parent_id = os.getppid()

    def watch() -> None:
        # A process forked from the parent keeps its sentinel open, hence the second check.
        while parent.is_alive() and os.getppid() == first_parent_id:
            parent.join(0.5)
        os._exit(1)

    threading.Thread(target=watch, name="parent-watch", daemon=True).start()


def end_all(processes: Sequence[Any], patience: float, after_terminate: float) -> None:
    """Wait for the processes, terminate those that remain, wait again, and kill the rest."""
    for seconds, stop in ((patience, "terminate"), (after_terminate, "kill")):
        deadline = time.monotonic() + seconds
        for process in processes:
            process.join(max(deadline - time.monotonic(), 0))
        for process in processes:
            if process.is_alive():
                getattr(process, stop)()
    for process in processes:
        process.join()


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"<Unknown signal {number}>"
