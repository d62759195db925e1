"""Window functions."""

import typing as _typing

from tensorplay._registry import exports as _exports

if _typing.TYPE_CHECKING:
    from tensorplay._stubs.signal_windows import *  # noqa: F403

globals().update(_exports["signal.windows"])
