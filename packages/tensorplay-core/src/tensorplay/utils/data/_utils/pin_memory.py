"""Putting batches where an accelerator can copy straight from them."""

from __future__ import annotations

import warnings
from typing import Any

import tensorplay as tp
from tensorplay.utils.data._utils.collate import _map_items


def _can_pin(device: str) -> bool:
    if device:
        message = f"pin_memory_device={device!r} is deprecated: the current accelerator is used"
        warnings.warn(message, stacklevel=2)
    try:
        tp.empty(1, device="cpu").pin_memory()
    except RuntimeError as error:
        warnings.warn(f"'pin_memory' argument is set as true but {error}", stacklevel=2)
        return False
    return True


def pin_memory(data: Any, device: Any = None) -> Any:
    """The data with ``pin_memory()`` called on whatever has it, however nested.

    Pinned memory serves every device of the accelerator, so ``device`` makes no difference.
    """
    if hasattr(data, "pin_memory"):
        return data.pin_memory()
    if type(data) is tuple:
        return tuple(map(pin_memory, data))
    return _map_items(pin_memory, data)
