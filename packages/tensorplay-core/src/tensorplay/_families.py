"""Op families. A family decides a primitive's output shapes and dtypes; see csrc/rules/."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple


class Family(NamedTuple):
    name: str
    option: Any = 0
    is_view: bool = False


INT_TO_FLOAT, BOOL_RESULT, REAL_RESULT, FIRST_IS_CONDITION, DIVIDES = 1, 2, 4, 8, 16
NEEDS_NO_TENSOR, REFUSES_BOOL = 32, 64


def pointwise(flags: int = 0) -> Family:
    """``Tensor`` and ``Operand`` parameters broadcast and promote; the others are attributes."""
    return Family("pointwise", flags)


WIDENS_INTEGERS, NEEDS_INEXACT, TRUTH_RESULT, INDEX_RESULT, NO_IDENTITY, EMPTY_MEANS_NONE = (
    1 << bit for bit in range(6)
)


def reduction(flags: int = 0) -> Family:
    """The parameters are (input, dim, keepdim) and perhaps dtype."""
    return Family("reduction", flags)


def shaped(rule: Callable[..., Any]) -> Family:
    """``rule`` gets the arguments, checks them, and describes one output or a list of outputs.

    An output is a tensor to take the shape and dtype of, ``(shape, dtype)``,
    ``(shape, dtype, strides)``, or None for one that is not wanted. In place of the strides, a
    tensor gives the order of the dims in memory.
    """
    return Family("python", rule)


def view_by(rule: str | Callable[..., Any]) -> Family:
    """A view of the first argument.

    ``rule`` names one in csrc/rules/views.cpp, or gets the arguments and returns the shape, the
    strides, the storage offset and perhaps a dtype.
    """
    return Family(rule, 0, True) if isinstance(rule, str) else Family("python_view", rule, True)


#: Contiguous, with the first argument's shape and dtype.
like_input = shaped(lambda input, *rest: input)
#: No output: the op changes the arguments named in ``mutates``.
no_result = shaped(lambda *args: None)
#: Like the first argument, whose values are not read. In place, it is the output.
overwrite = Family("overwrite")
#: Starts as a copy of the first argument, and the kernel changes some elements. In place, no copy.
update = Family("update")
