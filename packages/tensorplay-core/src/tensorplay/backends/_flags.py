"""Changing a module's settings for a while."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any


def exchange(settings: dict[str, Any], **values: Any) -> dict[str, Any]:
    """Assign the values that are not None, and return what all of them were."""
    previous = {name: settings[name] for name in values}
    settings.update((name, value) for name, value in values.items() if value is not None)
    return previous


@contextlib.contextmanager
def assigned(settings: dict[str, Any], **values: Any) -> Iterator[None]:
    previous = exchange(settings, **values)
    try:
        yield
    finally:
        settings.update(previous)
