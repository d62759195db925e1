"""Helpers for layer settings and state dicts, which libraries import from this path."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

__all__ = ["consume_prefix_in_state_dict_if_present"]


def _repeated(count: int, x: Any) -> tuple[Any, ...]:
    """`x` as a tuple if it is a collection, else `count` copies of it."""
    return tuple(x) if isinstance(x, Iterable) else (x,) * count


def _ntuple(n: int, name: str = "parse") -> Callable[[Any], tuple[Any, ...]]:
    expand = functools.partial(_repeated, n)
    vars(expand)["__name__"] = name
    return expand


_single, _pair, _triple, _quadruple = (
    _ntuple(n, name) for n, name in enumerate(("_single", "_pair", "_triple", "_quadruple"), 1)
)


def _reverse_repeat_tuple(t: Sequence[int], n: int) -> tuple[int, ...]:
    return sum(((entry,) * n for entry in t[::-1]), ())


def _list_with_default(out_size: Any, defaults: Sequence[int]) -> Any:
    """`out_size`, with each None replaced by the matching one of the last `defaults`."""
    if isinstance(out_size, int):
        return out_size
    if len(out_size) >= len(defaults):
        raise ValueError(f"an output size of {out_size} needs more dimensions than {defaults}")
    return [defaults[i] if n is None else n for i, n in enumerate(out_size, -len(out_size))]


def consume_prefix_in_state_dict_if_present(state_dict: dict[str, Any], prefix: str) -> None:
    """Take `prefix` off the keys that have it, in place, and off those of the metadata."""
    metadata = getattr(state_dict, "_metadata", {})
    for table in (state_dict, metadata):
        # The metadata names the prefixed module itself without the final dot.
        ending = "." if table is metadata else ""
        keys = [key for key in table if key and (key + ending).startswith(prefix)]
        table.update({key[len(prefix) :]: table.pop(key) for key in keys})
