"""Fetchers: from what a sampler yields to a batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorplay as tp
from tensorplay.utils.data._utils import collate
from tensorplay.utils.data.dataset import Subset, TensorDataset, _samples_at

_ROW_OF = TensorDataset.__getitem__


class _BaseDatasetFetcher:
    def __init__(
        self, dataset: Any, auto_collation: bool, collate_fn: Callable[[Any], Any], drop_last: bool
    ) -> None:
        self.dataset, self.auto_collation = dataset, auto_collation
        self.collate_fn, self.drop_last = collate_fn, drop_last

    def fetch(self, possibly_batched_index: Any) -> Any:
        raise NotImplementedError


class _IterableDatasetFetcher(_BaseDatasetFetcher):
    def __init__(self, dataset: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(dataset, *args, **kwargs)
        self.dataset_iter = iter(dataset)
        self.ended = False

    def fetch(self, possibly_batched_index: Any) -> Any:
        wanted = len(possibly_batched_index) if self.auto_collation else 1
        samples: list[Any] = []
        while len(samples) < wanted and not self.ended:
            try:
                samples.append(next(self.dataset_iter))
            except StopIteration:
                self.ended = True
        if not samples or (self.drop_last and len(samples) < wanted):
            raise StopIteration
        return self.collate_fn(samples if self.auto_collation else samples[0])


class _MapDatasetFetcher(_BaseDatasetFetcher):
    def fetch(self, possibly_batched_index: Any) -> Any:
        index = possibly_batched_index
        if not self.auto_collation:
            return self.collate_fn(self.dataset[index])
        if self.collate_fn is collate.default_collate and (rows := _gather(self.dataset, index)):
            return rows
        return self.collate_fn(_samples_at(self.dataset, index))


def _gather(dataset: Any, indices: Any) -> list[tp.Tensor] | None:
    """What ``default_collate`` would make of a ``TensorDataset``'s rows, in one op per tensor.

    None unless that is sure to be the same.
    """
    source, subsets = dataset, []
    while type(source) is Subset:
        subsets.append(source.indices)
        source = source.dataset
    table = collate.default_collate_fn_map
    if (
        getattr(type(source), "__getitem__", None) is not _ROW_OF
        or hasattr(source, "__getitems__")
        or type(indices) is not list
        or not all(map(collate._is_plain, source.tensors))
        or table.get(tp.Tensor) is not collate.collate_tensor_fn
        or tuple in table
    ):
        return None
    for subset in subsets:
        indices = [subset[index] for index in indices]
    if set(map(type, indices)) != {int}:
        return None
    rows = tp.tensor(indices, device="cpu")
    return [tensor[rows].contiguous() for tensor in source.tensors]
