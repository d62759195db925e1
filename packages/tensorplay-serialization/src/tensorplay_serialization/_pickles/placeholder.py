"""What stands in for an object that a safe load does not build."""

from __future__ import annotations

from typing import Any


class Placeholder:
    """An inert record of a global that a pickle names, and of what it would have done with it."""

    def __init__(
        self, name: str, args: tuple[Any, ...] | None = None, kwargs: dict[str, Any] | None = None
    ) -> None:
        #: The dotted name of the class or function.
        self.name = name
        #: The arguments of the call, or None if this stands for the global itself.
        self.args = args
        self.kwargs = kwargs or {}
        #: What ``__setstate__`` would have got: usually a dict of attributes.
        self.state: Any = None
        #: What would have been appended to it, and stored in it by key.
        self.elements: list[Any] = []
        self.entries: dict[Any, Any] = {}

    def __repr__(self) -> str:
        return f"<placeholder for {self.name}{'' if self.args is None else '(...)'}>"

    def __reduce__(self) -> Any:
        raise TypeError(f"cannot save {self!r}: the object that it stands for was never loaded")
