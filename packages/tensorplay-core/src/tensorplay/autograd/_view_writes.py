"""The gradient of a write through a view."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorplay._C import Node, Op, Tensor

#: View ops that lead from a base to a view: each with its arguments, and which output to take.
Steps = Sequence[tuple[Op[Any], tuple[Any, ...], int]]


def replay(tensor: Tensor, steps: Steps) -> Tensor:
    for op, args, index in steps:
        result = op.redispatch(tensor, *args)
        tensor = result if index < 0 else result[index]
    return tensor


class CopySlices(Node):
    """The base after the write: the view's new value inside the view, and the old base outside."""

    steps: Steps
    strides: tuple[int, ...]

    def apply(self, grad: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        if grad is None:
            return None, None
        # The steps are valid only for a tensor with the base's strides.
        outside = grad.new_empty_strided(grad.shape, self.strides).copy_(grad)
        region = replay(outside, self.steps)
        inside = region.clone()
        region.zero_()
        return outside, inside


def record(base: Tensor, view: Tensor, steps: Steps) -> None:
    node = CopySlices()
    node.steps, node.strides = steps, base.stride()
    node._connect((base, view))
    node._adopt((base,), ())
