"""``Variable``, the old name for a tensor that records gradients."""

from __future__ import annotations

from typing import Any

from tensorplay._C import Tensor
from tensorplay.autograd import _passes

__all__ = ["Variable"]


class _AnyTensor(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Tensor)


class Variable(metaclass=_AnyTensor):
    """``Variable(tensor)`` is a new leaf over the same memory. Every tensor is an instance."""

    _execution_engine = _passes

    def __new__(cls, data: Tensor | None = None, requires_grad: bool = False) -> Any:
        if data is not None and not isinstance(data, Tensor):
            raise TypeError(f"Variable data has to be a tensor, but got {type(data).__name__}")
        return (Tensor() if data is None else data.detach()).requires_grad_(requires_grad)
