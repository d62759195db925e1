"""Reductions and normalisations of the elements that a mask chooses."""

import typing as _typing

from tensorplay._registry import exports as _exports
from tensorplay.masked._tensor import (
    MaskedTensor,
    as_masked_tensor,
    is_masked_tensor,
    masked_tensor,
)

if _typing.TYPE_CHECKING:
    from tensorplay._stubs.masked import *  # noqa: F403

globals().update(_exports["masked"])
