"""The globals that the user has added to what a safe load may use."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

_ALWAYS_REFUSED = frozenset({"os", "posix", "nt", "subprocess", "sys"})

#: By dotted name: the object, and the item as the user gave it.
_added: dict[str, tuple[Any, Any]] = {}


def _named(item: Any) -> tuple[str, Any]:
    if isinstance(item, tuple):
        if len(item) != 2:
            raise ValueError(f"expected an (object, name) pair, but got {len(item)} items")
        value, name = item
        if not isinstance(name, str) or "." not in name or not all(name.split(".")):
            raise TypeError(f"expected a name such as 'module.Class', but got {name!r}")
        return name, value
    module, name = getattr(item, "__module__", None), getattr(item, "__qualname__", None)
    if not isinstance(module, str) or not isinstance(name, str):
        raise TypeError(
            f"expected a class, a function or an (object, 'module.name') pair, but got {item!r}"
        )
    return f"{module}.{name}", item


def add_safe_globals(values: Iterable[Any]) -> None:
    """Let safe loads use these classes and functions, in every thread.

    An item is an object, known as ``module.qualname``, or a pair of an object and a dotted name. A
    file can call what is added with arguments of its own choosing.
    """
    if isinstance(values, str | bytes):
        raise TypeError(f"expected a list of classes or functions, but got {values!r}")
    named = [(*_named(item), item) for item in values]
    _added.update({name: (value, item) for name, value, item in named})


def get_safe_globals() -> list[Any]:
    """What ``add_safe_globals`` has added."""
    return [item for _, item in _added.values()]


def clear_safe_globals() -> None:
    """Forget what ``add_safe_globals`` has added."""
    _added.clear()


@contextlib.contextmanager
def safe_globals(values: Iterable[Any]) -> Iterator[None]:
    """``add_safe_globals`` for the length of a ``with`` block."""
    earlier = dict(_added)
    add_safe_globals(values)
    try:
        yield
    finally:
        _added.clear()
        _added.update(earlier)


def is_always_refused(name: str) -> bool:
    return name.partition(".")[0] in _ALWAYS_REFUSED


def added(name: str) -> Any:
    """What the user allows under a dotted name, or None. Nothing is imported to find it."""
    if is_always_refused(name):
        return None
    if name in _added:
        return _added[name][0]
    # Our classes answer to PyTorch's names, though the modules that define them may differ.
    parts = name.split(".")
    if parts[0] == "torch":
        for known, (value, _) in list(_added.items()):
            ours = known.split(".")
            if ours[0] == "tensorplay" and (ours[1], ours[-1]) == (parts[1], parts[-1]):
                return value
    return None
