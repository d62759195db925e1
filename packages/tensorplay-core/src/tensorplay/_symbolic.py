"""What code written for symbolic sizes calls. Sizes here are always plain numbers."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tensorplay._registry import export, top_level

for _name in ("SymInt", "SymFloat", "SymBool"):
    _members = {"__module__": "tensorplay", "__doc__": "For ``isinstance``: no size is ever one."}
    export("", _name, type(_name, (), _members))


@top_level
def sym_int(a: Any) -> int:
    return int(a)


@top_level
def sym_float(a: Any) -> float:
    return float(a)


@top_level
def sym_not(a: Any) -> bool:
    return not a


@top_level
def sym_ite(b: bool, t: Any, f: Any) -> Any:
    return t if b else f


@top_level
def sym_sum(args: Iterable[Any]) -> Any:
    return sum(args)


def _promoted(chosen: Any, a: Any, b: Any) -> Any:
    return float(chosen) if isinstance(a, float) or isinstance(b, float) else chosen


@top_level
def sym_max(a: Any, b: Any) -> Any:
    """The larger, as a float if either is one."""
    return _promoted(max(a, b), a, b)


@top_level
def sym_min(a: Any, b: Any) -> Any:
    """The smaller, as a float if either is one."""
    return _promoted(min(a, b), a, b)
