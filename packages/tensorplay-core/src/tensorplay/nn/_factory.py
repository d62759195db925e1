"""Collecting the arguments that a layer passes on to tensor factories."""

from __future__ import annotations

from typing import Any


def factory_kwargs(kwargs: dict[str, Any] | None) -> dict[str, Any]:
    """`device`, `dtype` and `memory_format`, merged with the entries of `factory_kwargs`."""
    plain = dict(kwargs or {})
    nested = plain.pop("factory_kwargs", {})
    if unknown := plain.keys() - {"device", "dtype", "memory_format"}:
        raise TypeError(f"factory_kwargs(): unexpected arguments {sorted(unknown)}")
    if twice := plain.keys() & nested.keys():
        raise TypeError(f"factory_kwargs(): {sorted(twice)} given twice")
    return {**nested, **plain}
