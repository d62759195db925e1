"""``DataLoader`` and its iterators."""

from __future__ import annotations

import itertools
import operator
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, NoReturn, Self, TypeVar, cast

from tensorplay import Generator
from tensorplay.utils.data._utils import fetch, pin_memory
from tensorplay.utils.data._utils.collate import default_collate, default_convert
from tensorplay.utils.data._utils.worker import get_worker_info
from tensorplay.utils.data.dataset import Dataset, IterableDataset
from tensorplay.utils.data.sampler import (
    BatchSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    _draw_seed,
)

__all__ = ["DataLoader", "default_collate", "default_convert", "get_worker_info"]

_T_co = TypeVar("_T_co", covariant=True)
_collate_fn_t = Callable[[Any], Any]
_worker_init_fn_t = Callable[[int], None]

# These depend on one another, so none can change alone.
_FIXED = {"batch_size", "batch_sampler", "sampler", "drop_last", "dataset", "persistent_workers"}


class _DatasetKind:
    Map, Iterable = 0, 1

    @staticmethod
    def create_fetcher(kind: int, *args: Any) -> fetch._BaseDatasetFetcher:
        return (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher)[kind](*args)


class _InfiniteConstantSampler(Sampler[None]):
    """Stands in for the indices of a stream, which has none."""

    def __iter__(self) -> Iterator[None]:
        return itertools.repeat(None)


def _refuse(subject: str, **given: Any) -> None:
    if names := [name for name, is_given in given.items() if is_given]:
        raise ValueError(f"DataLoader: {subject} is mutually exclusive with {', '.join(names)}")


class DataLoader(Generic[_T_co]):
    """Batches of a dataset's samples, made in this process or in ``num_workers`` others.

    Indices come from ``batch_sampler``, or from ``sampler`` or ``shuffle`` in lists of
    ``batch_size``. ``collate_fn`` turns each list of samples into a batch; with
    ``batch_size=None`` it gets them one by one. Each worker calls ``worker_init_fn(id)`` and keeps
    ``prefetch_factor`` batches in hand. Waiting more than ``timeout`` seconds for one is an error,
    unless that is 0. Without ``in_order``, the first batch to be ready comes first.
    """

    __initialized = False

    def __init__(
        self,
        dataset: Dataset[_T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: _collate_fn_t | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: _worker_init_fn_t | None = None,
        multiprocessing_context: Any = None,
        generator: Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
    ) -> None:
        amounts = {"num_workers": num_workers, "timeout": timeout}
        for name, amount in (amounts | {"prefetch_factor": prefetch_factor or 0}).items():
            if not amount >= 0:
                raise ValueError(f"DataLoader: {name} should be non-negative, but got {amount}")
        if not num_workers:
            _refuse(
                "num_workers=0",
                prefetch_factor=prefetch_factor is not None,
                persistent_workers=persistent_workers,
            )
        elif prefetch_factor is None:
            prefetch_factor = 2

        is_stream = isinstance(dataset, IterableDataset)
        ordering = {"shuffle": shuffle, "sampler": sampler is not None}
        if is_stream:
            _refuse("an IterableDataset", **ordering, batch_sampler=batch_sampler is not None)
        if sampler is not None:
            _refuse("sampler", shuffle=shuffle)
        if batch_sampler is not None:
            _refuse("batch_sampler", **ordering, batch_size=batch_size != 1, drop_last=drop_last)
            batch_size = None
        elif batch_size is None:
            _refuse("batch_size=None", drop_last=drop_last)

        self.dataset = source = cast(Any, dataset)
        if is_stream:
            sampler = _InfiniteConstantSampler()
        elif shuffle:
            sampler = RandomSampler(source, generator=generator)
        elif sampler is None:
            sampler = SequentialSampler(source)
        if batch_size is not None:
            batch_sampler = BatchSampler(sampler, batch_size, drop_last)
        if collate_fn is None:
            collate_fn = default_convert if batch_sampler is None else default_collate

        self.batch_size, self.drop_last = batch_size, drop_last
        self.sampler, self.batch_sampler = sampler, batch_sampler
        self.collate_fn, self.generator = collate_fn, generator
        self.pin_memory, self.pin_memory_device = pin_memory, pin_memory_device
        self.num_workers, self.prefetch_factor = num_workers, prefetch_factor
        self.timeout, self.in_order = timeout, in_order
        self.worker_init_fn, self.persistent_workers = worker_init_fn, persistent_workers
        self.multiprocessing_context = multiprocessing_context
        self._dataset_kind = _DatasetKind.Iterable if is_stream else _DatasetKind.Map
        self._IterableDataset_len_called: int | None = None
        self._iterator: _MultiProcessingDataLoaderIter | None = None
        self.__initialized = True
        self.check_worker_number_rationality()

    def __setattr__(self, attr: str, val: Any) -> None:
        if self.__initialized and attr in _FIXED:
            raise ValueError(
                f"{attr} attribute should not be set after {type(self).__name__} is initialized"
            )
        super().__setattr__(attr, val)

    @property
    def multiprocessing_context(self) -> Any:
        """What starts the workers; None for the default. Takes a start method's name too."""
        return self.__multiprocessing_context

    @multiprocessing_context.setter
    def multiprocessing_context(self, context: Any) -> None:
        if context is not None:
            import multiprocessing

            if not self.num_workers:
                _refuse("num_workers=0", multiprocessing_context=True)
            if isinstance(context, str):
                context = multiprocessing.get_context(context)
            if not isinstance(context, multiprocessing.context.BaseContext):
                raise TypeError(
                    f"multiprocessing_context must be a context or its name, but got {context!r}"
                )
        self.__multiprocessing_context = context

    @property
    def _auto_collation(self) -> bool:
        return self.batch_sampler is not None

    @property
    def _index_sampler(self) -> Any:
        return self.batch_sampler if self._auto_collation else self.sampler

    def _get_iterator(self) -> Any:
        if self.num_workers:
            return _MultiProcessingDataLoaderIter(self)
        return _SingleProcessDataLoaderIter(self)

    def __iter__(self) -> _BaseDataLoaderIter:
        if not (self.persistent_workers and self.num_workers):
            return self._get_iterator()
        if self._iterator is not None and self._iterator._workers_are_usable():
            self._iterator._reset(self)
            return self._iterator
        iterator = self._iterator = self._get_iterator()
        return iterator

    def __len__(self) -> int:
        """The number of batches. For a stream it is an estimate from the stream's length."""
        if self._dataset_kind == _DatasetKind.Map:
            return len(self._index_sampler)
        length = self._IterableDataset_len_called = len(self.dataset)
        whole, rest = divmod(length, self.batch_size or 1)
        return whole + (rest > 0 and not self.drop_last)

    def check_worker_number_rationality(self) -> None:
        """Warn if there are more workers than processors to run them."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        if cores and self.num_workers > cores:
            warnings.warn(
                f"This DataLoader will create {self.num_workers} worker processes, but there are "
                f"only {cores} processors to run them",
                stacklevel=3,
            )


class _BaseDataLoaderIter:
    def __init__(self, loader: DataLoader[Any]) -> None:
        self._dataset, self._index_sampler = loader.dataset, loader._index_sampler
        self._fetcher_arguments = (
            loader._dataset_kind,
            loader.dataset,
            loader._auto_collation,
            loader.collate_fn,
            loader.drop_last,
        )
        self._num_workers = operator.index(loader.num_workers)
        self._pin_memory = loader.pin_memory and pin_memory._can_pin(loader.pin_memory_device)
        _BaseDataLoaderIter._reset(self, loader)
        self._base_seed = _draw_seed(loader.generator)

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        self._sampler_iter = iter(self._index_sampler)
        self._num_yielded = 0
        self._stated_length = loader._IterableDataset_len_called

    def _next_index(self) -> Any:
        return next(self._sampler_iter)

    def _next_data(self) -> Any:
        raise NotImplementedError

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        batch = self._next_data()
        self._num_yielded += 1
        if self._stated_length is not None and self._num_yielded == self._stated_length + 1:
            warnings.warn(
                f"Length of IterableDataset {type(self._dataset).__name__} was reported to be "
                f"{self._stated_length}, but it gave more. Each worker runs the whole stream, "
                "unless the stream divides itself by get_worker_info()",
                stacklevel=2,
            )
        return pin_memory.pin_memory(batch) if self._pin_memory else batch

    def __len__(self) -> int:
        return len(self._index_sampler)

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError(f"{type(self).__name__} cannot be pickled")


class _SingleProcessDataLoaderIter(_BaseDataLoaderIter):
    def __init__(self, loader: DataLoader[Any]) -> None:
        if loader.timeout:
            raise AssertionError(f"DataLoader: timeout={loader.timeout} needs num_workers > 0")
        super().__init__(loader)
        self._dataset_fetcher = _DatasetKind.create_fetcher(*self._fetcher_arguments)

    def _next_data(self) -> Any:
        return self._dataset_fetcher.fetch(self._next_index())


class _MultiProcessingDataLoaderIter(_BaseDataLoaderIter):
    def __init__(self, loader: DataLoader[Any]) -> None:
        from tensorplay.utils.data._utils import _pool

        if not loader.prefetch_factor or loader.prefetch_factor < 0:
            raise AssertionError(f"prefetch_factor must be positive, not {loader.prefetch_factor}")
        super().__init__(loader)
        self._prefetch_factor, self._persistent = loader.prefetch_factor, loader.persistent_workers
        self._pool = _pool.WorkerPool(loader, self._fetcher_arguments, self._base_seed)
        self._workers = self._pool.processes
        self._reset(loader, first_iter=True)

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        # So the first pass starts its sampler twice. PyTorch does too, and a sampler may draw.
        super()._reset(loader)
        if not first_iter:
            self._pool.restart()
        for _ in range(self._prefetch_factor):
            for worker in range(self._num_workers):
                self._assign(worker)

    def _assign(self, worker: int) -> None:
        try:
            index = self._next_index()
        except StopIteration:
            return
        self._pool.submit(worker, index)

    def _next_data(self) -> Any:
        # Whoever delivers gets the next task: turn by turn in order, else the quickest most.
        if (delivery := self._pool.next_delivery()) is None:
            if not self._persistent:
                self._shutdown_workers()
            raise StopIteration
        self._assign(delivery.worker)
        return delivery.result()

    def _workers_are_usable(self) -> bool:
        return self._pool.is_usable()

    def _shutdown_workers(self) -> None:
        self._pool.close()
