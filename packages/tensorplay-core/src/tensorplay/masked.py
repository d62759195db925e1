"""Reductions and normalisations of the elements that a mask chooses."""

import typing as _typing

from tensorplay._registry import exports as _exports

if _typing.TYPE_CHECKING:
    from tensorplay._stubs.masked import *  # noqa: F403

globals().update(_exports["masked"])
