"""NNPACK, which is not used. Its setting is kept, and changes no result."""

from __future__ import annotations

from contextlib import AbstractContextManager

from tensorplay.backends import _flags

_enabled = True


def is_available() -> bool:
    return False


def set_flags(_enabled: bool) -> tuple[bool]:
    """Assign the setting, and return the old one."""
    return (_flags.exchange(globals(), _enabled=_enabled)["_enabled"],)


def flags(enabled: bool = False) -> AbstractContextManager[None]:
    """Assign the setting for a ``with`` block."""
    return _flags.assigned(globals(), _enabled=enabled)
