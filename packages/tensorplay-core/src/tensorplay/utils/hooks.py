"""The handle that every `register_*_hook` returns."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from typing import Any, Self

__all__ = ["RemovableHandle"]


class RemovableHandle:
    """Takes a hook away again, on `remove()` or at the end of a `with` block.

    The caller stores the hook in `hooks_dict` under this handle's `id`. `extra_dict` is one or
    several more tables keyed by that id. All are held weakly, so none may be a plain `dict`.
    """

    next_id: int = 0

    def __init__(self, hooks_dict: Any, *, extra_dict: Any = None) -> None:
        self.id = RemovableHandle.next_id
        RemovableHandle.next_id += 1
        self._watch(hooks_dict, [extra_dict] if isinstance(extra_dict, dict) else extra_dict or ())

    def _watch(self, hooks: Any, extras: Any) -> None:
        self.hooks_dict_ref = weakref.ref(hooks)
        self.extra_dict_ref = tuple(map(weakref.ref, extras))

    def remove(self) -> None:
        """Unregister the hook. A second call does nothing."""
        for reference in (self.hooks_dict_ref, *self.extra_dict_ref):
            table = reference()
            if table is not None:
                table.pop(self.id, None)

    def __getstate__(self) -> tuple[Any, ...]:
        return self.hooks_dict_ref(), self.id, tuple(extra() for extra in self.extra_dict_ref)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        hooks, self.id, extras = state
        _reserve_id(self.id)
        self._watch(OrderedDict() if hooks is None else hooks, [e for e in extras if e is not None])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def _reserve_id(taken: int) -> None:
    """Keep new handles off an id that came from another process in a pickle."""
    RemovableHandle.next_id = max(RemovableHandle.next_id, taken + 1)


def _add_hook(
    table: OrderedDict[int, Any], hook: Any, prepend: bool = False, *marks: OrderedDict[int, bool]
) -> RemovableHandle:
    """Put `hook` in `table`, and its id in each table of `marks`."""
    if not callable(hook):
        raise TypeError(f"a hook must be callable, but got {type(hook).__name__}")
    handle = RemovableHandle(table, extra_dict=marks)
    table[handle.id] = hook
    for marked in marks:
        marked[handle.id] = True
    if prepend:
        table.move_to_end(handle.id, last=False)
    return handle
