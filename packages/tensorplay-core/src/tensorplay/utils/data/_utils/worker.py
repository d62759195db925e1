"""What code that runs in a worker can learn about it."""

from __future__ import annotations

from typing import Any, NamedTuple


class WorkerInfo(NamedTuple):
    """A worker's number, how many there are, its seed, and its own copy of the dataset."""

    id: int
    num_workers: int
    seed: int
    dataset: Any
    rng: None = None
    worker_method: str = "multiprocessing"


_worker_info: WorkerInfo | None = None
_segments: Any = None  # the worker's `SegmentPool`


def get_worker_info() -> WorkerInfo | None:
    """About the worker that calls it, or None outside a worker."""
    return _worker_info
