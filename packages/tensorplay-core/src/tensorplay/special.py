"""Special functions: the error, gamma and Bessel families, and orthogonal polynomials."""

import typing as _typing

from tensorplay._registry import exports as _exports

if _typing.TYPE_CHECKING:
    from tensorplay._stubs.special import *  # noqa: F403

globals().update(_exports["special"])
