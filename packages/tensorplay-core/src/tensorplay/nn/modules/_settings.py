"""The text that layers show in their `repr`."""

from __future__ import annotations

from typing import Any


def settings(module: object, *names: str) -> str:
    """The named attributes, as `a=1, b=2`."""
    return ", ".join(f"{name}={getattr(module, name)}" for name in names)


def changed_settings(module: object, **defaults: object) -> list[str]:
    """`name=value` for each attribute that differs from its default."""
    return [settings(module, k) for k, usual in defaults.items() if getattr(module, k) != usual]


def has_bias(module: Any) -> str:
    return f"bias={module.bias is not None}"
