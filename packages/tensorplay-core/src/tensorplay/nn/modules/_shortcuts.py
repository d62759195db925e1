"""Fast reads of a module's parameters, buffers and children.

Those live in three dicts that other libraries edit directly, so they cannot be cached. But to
reach `__getattr__`, Python 3.11 first builds an AttributeError, which costs more than a small
op. A descriptor on the class reads the same dicts without that detour, and holds no value.
"""

from __future__ import annotations

from typing import Any


class Shortcut:
    """Reads `name` from one table of an instance of exactly `owner`; else acts as if absent."""

    __slots__ = ("name", "owner", "table")

    def __init__(self, owner: type, table: str, name: str) -> None:
        self.owner, self.table, self.name = owner, table, name

    def __get__(self, module: Any, cls: type) -> Any:
        if cls is self.owner and module is not None:
            try:
                return module.__dict__[self.table][self.name]
            except KeyError:
                pass
        # A base later in a subclass's order may define the name. If none does, the
        # AttributeError sends Python on to __getattr__.
        return getattr(super(self.owner, cls if module is None else module), self.name)


def add_shortcut(cls: type, table: str, name: str) -> None:
    """Speed up `name` on `cls`, unless the class gives it a meaning of its own."""
    if name not in vars(cls) and name.isidentifier() and not hasattr(cls, name):
        type.__setattr__(cls, name, Shortcut(cls, table, name))


def class_attributes(cls: type) -> set[str]:
    """The names that `cls` and its bases define themselves."""
    return {
        name
        for base in cls.__mro__
        for name, value in vars(base).items()
        if not isinstance(value, Shortcut)
    }
