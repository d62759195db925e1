"""How a framework joins: subclass ``Framework``, and return an instance from the hook below.

Name the module that implements the hook in the entry-point group ``tensorplay_interop``, or pass it
to ``register``. It should import its framework only inside methods. The built-in six join this way.
"""

from __future__ import annotations

import abc
import sys
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import pluggy

from tensorplay_interop import _codec

if TYPE_CHECKING:
    import numpy as np

__all__ = ["DTYPES", "GROUP", "Framework", "hookimpl", "is_instance", "register"]

GROUP = "tensorplay_interop"
DTYPES = frozenset(name for name, stored in _codec.DTYPES.items() if stored.bits >= 8)
"""Every dtype that can be exchanged, by its NumPy or ml_dtypes name."""

hookimpl = pluggy.HookimplMarker(GROUP)


@pluggy.HookspecMarker(GROUP)
def tensorplay_interop_frameworks() -> Iterable[Framework]:
    """The frameworks that this plugin adds. Called once."""


def register(plugin: object) -> None:
    """Add a module or object that implements the hook, without an entry point."""
    from tensorplay_interop import _registry

    _registry.register(plugin)


def is_instance(value: object, module: str, *class_names: str) -> bool:
    """``isinstance`` that imports nothing: before its module loads, a class has no instances."""
    loaded = sys.modules.get(module)
    return any(isinstance(value, getattr(loaded, name, ())) for name in class_names)


class Framework(abc.ABC):
    """Moves one framework's tensors to and from NumPy arrays, which stand for host memory.

    A method refuses a tensor with ``TypeError`` or ``ValueError``; the caller adds its name.
    """

    name: str
    """What users pass as the backend, in any case."""
    requires: Sequence[str] = ()
    """The modules to import before making a tensor."""
    dtypes: Collection[str] = DTYPES
    mutable: bool = True
    """Whether a tensor from ``from_numpy`` might write to a read-only array's memory."""

    @abc.abstractmethod
    def owns(self, value: object) -> bool:
        """Whether this is one of the framework's tensors. Imports nothing: see ``is_instance``."""

    @abc.abstractmethod
    def to_numpy(self, tensor: Any) -> np.ndarray:
        """The logical values, with any strides, in the tensor's own memory if possible.

        The array is read-only if the tensor is immutable. The tensor is left unchanged.
        """

    @abc.abstractmethod
    def from_numpy(self, array: np.ndarray) -> Any:
        """A tensor over the array's memory if possible.

        The array has no ``import_obstacle``, or is a private, contiguous, 64-byte-aligned copy.
        """

    def describe(self, tensor: Any) -> tuple[str, tuple[int, ...]]:
        """The dtype's name and the shape. Override this if ``to_numpy`` may copy."""
        array = self.to_numpy(tensor)
        return array.dtype.name, array.shape

    def export_obstacle(self, tensor: Any) -> str | None:
        """Why ``to_numpy`` has to copy this tensor, if it does."""
        return None

    def import_obstacle(self, array: np.ndarray) -> str | None:
        """Why ``from_numpy`` cannot safely share this array, if it cannot."""
        return None if array.flags.c_contiguous else "it is not contiguous"

    def lend(self, tensor: Any) -> np.ndarray:
        """``to_numpy`` for an array that will be kept, so its memory may never move."""
        return self.to_numpy(tensor)

    def identity(self, tensor: Any) -> Hashable:
        """A value that is equal for tied tensors: the same elements in the same memory."""
        return id(tensor)

    def accepts(self, value: object) -> bool:
        """Whether a caller who names this framework may serialize the value."""
        return self.owns(value)

    def substitute(self, dtype: str) -> tuple[str, str] | None:
        """For a dtype that has to become another: that other, and the reason."""
        return None

    def resolve(self) -> Framework:
        """The framework that this one's name stands for, once ``requires`` is imported."""
        return self
