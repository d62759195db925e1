"""Linear algebra on matrices and batches of matrices."""

import typing as _typing

from tensorplay._errors import LinAlgError as LinAlgError
from tensorplay._registry import exports as _exports

if _typing.TYPE_CHECKING:
    from tensorplay._stubs.linalg import *  # noqa: F403

globals().update(_exports["linalg"])
