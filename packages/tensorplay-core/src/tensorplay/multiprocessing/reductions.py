"""How ``multiprocessing`` pickles tensors: their storages move to shared memory."""

from __future__ import annotations

import os
import time
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import Any

from tensorplay import Tensor, UntypedStorage, _shared_memory, _storage
from tensorplay.multiprocessing import _files
from tensorplay.nn.parameter import Parameter

__all__ = ["ForkingPickler", "init_reductions", "reduce_storage", "reduce_tensor"]

# By file, so that a storage which arrives twice, or comes back, is still one storage.
_storages: weakref.WeakValueDictionary[tuple[int, int], UntypedStorage]
_storages = weakref.WeakValueDictionary()


def _storage_over(hold: _files.Hold, moving: UntypedStorage | None = None) -> UntypedStorage:
    """The storage of a file. For a new file, ``moving`` becomes that storage."""
    descriptor = hold.open()
    try:
        status = os.fstat(descriptor)
        key = status.st_dev, status.st_ino
        if moving is None and (known := _storages.get(key)) is not None:
            return known
        mapping = _shared_memory.Mapping(descriptor, populate=moving is not None)
    finally:
        os.close(descriptor)
    buffer = mapping.buffer(mapping.nbytes)
    buffer.hold = hold
    storage = UntypedStorage._borrow(buffer)
    if moving is not None:
        # Queues pickle in threads of their own, while others may compute with or send the storage.
        while _hold_of(moving) is None:
            if moving._move_to(storage):
                _storage.keep_if_lent(moving, storage)
                _storages[key] = moving
                break
            time.sleep(1e-4)
        return moving
    _storages[key] = storage
    return storage


def _hold_of(storage: UntypedStorage) -> _files.Hold | None:
    hold = getattr(storage._lender, "hold", None)
    return None if isinstance(hold, _files.NameHold) and hold.is_lost() else hold


def _share(storage: UntypedStorage) -> None:
    if _hold_of(storage) is None:
        _storage_over(_files.create(storage.nbytes()), storage)


def reduce_storage(storage: UntypedStorage) -> Any:
    """Share a CPU storage. That of any other device is copied."""
    if storage.device.type != "cpu" or not storage.nbytes():
        return storage.__reduce__()
    _share(storage)
    return _storage_over, (_hold_of(storage),)


def reduce_tensor(tensor: Tensor) -> Any:
    """As for any pickle, but a tensor that would lose its history is refused."""
    if tensor.requires_grad and not tensor.is_leaf:
        raise RuntimeError(
            f"cannot send a non-leaf tensor which requires_grad (made by {tensor.grad_fn}): "
            "autograd does not cross processes. Call detach() first"
        )
    return tensor.__reduce_ex__(2)


def init_reductions() -> None:
    """Register the above. Importing the package does it."""
    ForkingPickler.register(UntypedStorage, reduce_storage)
    ForkingPickler.register(Tensor, reduce_tensor)
    ForkingPickler.register(Parameter, reduce_tensor)
