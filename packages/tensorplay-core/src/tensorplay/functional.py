"""The top-level functions of ``tensorplay``, and nothing else."""

import typing as _typing

from tensorplay._registry import exports as _exports

if _typing.TYPE_CHECKING:
    from tensorplay._stubs.tensorplay import *  # noqa: F403

globals().update(_exports[""])
