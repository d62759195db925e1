"""Sharing a dataset out among the processes of a distributed run."""

from __future__ import annotations

import importlib
import itertools
from collections.abc import Iterator
from typing import Any, TypeVar

import tensorplay as tp
from tensorplay.utils.data.sampler import Sampler, _permutation

__all__ = ["DistributedSampler"]

_T_co = TypeVar("_T_co", covariant=True)


def _process_group() -> Any:
    distributed: Any = importlib.import_module("tensorplay.distributed")
    if not distributed.is_available() or not distributed.is_initialized():
        raise ValueError(
            "Default process group has not been initialized, so DistributedSampler needs "
            "num_replicas and rank"
        )
    return distributed


class DistributedSampler(Sampler[_T_co]):
    """One rank's share of the indices. All ranks get equally many.

    To even them out, the first indices are repeated, or with ``drop_last`` the last are left out.
    The shuffle depends on ``seed`` and on what ``set_epoch`` was last given.
    """

    def __init__(
        self,
        dataset: Any,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        self.num_replicas = (
            _process_group().get_world_size() if num_replicas is None else num_replicas
        )
        self.rank = _process_group().get_rank() if rank is None else rank
        if not 0 <= self.rank < self.num_replicas:
            raise ValueError(f"Invalid rank {self.rank}; expected 0 to {self.num_replicas - 1}")
        self.dataset, self.shuffle, self.seed, self.drop_last = dataset, shuffle, seed, drop_last
        self.epoch = 0
        whole, rest = divmod(len(dataset), self.num_replicas)
        self.num_samples = whole + (rest > 0 and not drop_last)
        self.total_size = self.num_samples * self.num_replicas

    def __iter__(self) -> Iterator[Any]:
        order: Any = range(len(self.dataset))
        if self.shuffle:
            order = _permutation(len(order), tp.Generator().manual_seed(self.seed + self.epoch))
        repeated = itertools.cycle(order)
        return iter(list(itertools.islice(repeated, self.rank, self.total_size, self.num_replicas)))

    def __len__(self) -> int:
        return self.num_samples

    def set_epoch(self, epoch: int) -> None:
        """Choose the shuffle of the next pass. Every rank must give the same number."""
        self.epoch = epoch
