"""Bitwise and logical ops."""

from __future__ import annotations

from tensorplay._C import Tensor
from tensorplay._families import BOOL_RESULT, pointwise
from tensorplay._registry import op
from tensorplay._types import Operand


@op(pointwise(), method=True, inplace=True, operator="invert", differentiable=0)
def bitwise_not(input: Tensor) -> Tensor:
    """``~input``."""


@op(pointwise(), method=True, inplace=True, operator="and", differentiable=0)
def bitwise_and(input: Operand, other: Operand) -> Tensor:
    """``input & other``."""


@op(pointwise(), method=True, inplace=True, operator="or", differentiable=0)
def bitwise_or(input: Operand, other: Operand) -> Tensor:
    """``input | other``."""


@op(pointwise(), method=True, inplace=True, operator="xor", differentiable=0)
def bitwise_xor(input: Operand, other: Operand) -> Tensor:
    """``input ^ other``."""


@op(pointwise(), method=True, inplace=True, operator="lshift", differentiable=0)
def bitwise_left_shift(input: Operand, other: Operand) -> Tensor:
    """``input << other``."""


@op(pointwise(), method=True, inplace=True, operator="rshift", differentiable=0)
def bitwise_right_shift(input: Operand, other: Operand) -> Tensor:
    """``input >> other``."""


@op(pointwise(BOOL_RESULT), method=True, inplace=True, differentiable=0)
def logical_not(input: Tensor) -> Tensor:
    """Which elements are zero."""
    return input == 0


@op(method=True, inplace=True)
def logical_and(input: Tensor, other: Tensor) -> Tensor:
    """Where both are non-zero."""
    return input.bool() & other.bool()


@op(method=True, inplace=True)
def logical_or(input: Tensor, other: Tensor) -> Tensor:
    """Where either is non-zero."""
    return input.bool() | other.bool()


@op(method=True, inplace=True)
def logical_xor(input: Tensor, other: Tensor) -> Tensor:
    """Where exactly one is non-zero."""
    return input.bool() ^ other.bool()
