"""Choosing how `scaled_dot_product_attention` runs."""

from __future__ import annotations

import contextlib
import enum
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from tensorplay import _lazy
from tensorplay._ops.attention import FUSED_BACKENDS, enabled_backends

__all__ = [
    "SDPBackend",
    "activate_flash_attention_impl",
    "current_flash_attention_impl",
    "list_flash_attention_impls",
    "register_flash_attention_impl",
    "restore_flash_attention_impl",
    "sdpa_kernel",
]

__getattr__ = _lazy.submodules_of(__name__)


class SDPBackend(enum.Enum):
    """`MATH` is attention in plain ops. The three named for attention all mean the fused kernel."""

    ERROR = -1
    MATH = 0
    FLASH_ATTENTION = 1
    EFFICIENT_ATTENTION = 2
    CUDNN_ATTENTION = 3
    OVERRIDEABLE = 4

    def __index__(self) -> int:
        return self.value


@contextlib.contextmanager
def sdpa_kernel(
    backends: list[SDPBackend] | SDPBackend, set_priority: bool = False
) -> Iterator[dict[str, Any]]:
    """Inside the block, attention on every thread uses one of these backends, or raises.

    The fused kernel is preferred, unless `set_priority` makes the list an order of preference.
    """
    chosen = backends if isinstance(backends, list) else [backends]
    if not all(isinstance(backend, SDPBackend) for backend in chosen):
        raise AssertionError(f"expected an SDPBackend or a list of them, but got {backends!r}")
    names = [backend.name for backend in chosen]
    if not set_priority:
        names.sort(key=lambda name: name not in FUSED_BACKENDS)
    previous, enabled_backends[:] = enabled_backends[:], names
    try:
        yield {}
    finally:
        enabled_backends[:] = previous


_installers: dict[str, Callable[[], Any]] = {}
#: The name of the active implementation, if any, with what its installer returned.
_active: dict[str, Any] = {}


def register_flash_attention_impl(impl: str, *, register_fn: Callable[[], Any]) -> None:
    """Names a function that installs attention kernels, and may return a handle with `remove()`."""
    _installers[impl] = register_fn


def list_flash_attention_impls() -> list[str]:
    """The registered names. None is built in."""
    return sorted(_installers)


def activate_flash_attention_impl(impl: str) -> None:
    """Removes the active implementation, and installs this one."""
    if impl not in _installers:
        raise ValueError(f"no implementation is named {impl!r}; there are {sorted(_installers)}")
    restore_flash_attention_impl(False)
    _active[impl] = _installers[impl]()


def current_flash_attention_impl() -> str | None:
    """The name of the active implementation, or None for the built-in kernel."""
    return next(iter(_active), None)


def restore_flash_attention_impl(_raise_warn: bool = True) -> None:
    """Removes the active implementation."""
    if _active:
        if (handle := _active.popitem()[1]) is not None:
            handle.remove()
    elif _raise_warn:
        warnings.warn("there is no active attention implementation to remove", stacklevel=2)
