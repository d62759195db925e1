"""Applying a Python function to each element, which is slow by nature."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorplay as tp
from tensorplay._C import Tensor
from tensorplay._registry import tensor_method


def _overwrite(name: str, function: Callable[..., Any], target: Tensor, *others: Tensor) -> Tensor:
    columns = []
    for each in (target, *others):
        if not isinstance(each, Tensor) or each.dtype is not target.dtype:
            found = getattr(each, "dtype", type(each).__name__)
            raise TypeError(f"{name}(): expected a tensor of {target.dtype}, but got {found}")
        if each.requires_grad:
            raise RuntimeError(f"{name}(): a tensor requires grad; call detach() on it first")
        columns.append(each.expand(target.shape).reshape(-1).tolist())
    results = tp.tensor(list(map(function, *columns)), dtype=target.dtype, device=target.device)
    return target.copy_(results.view(target.shape))


@tensor_method
def apply_(self: Tensor, callable: Callable[[Any], Any]) -> Tensor:
    """Replace each element with ``callable(element)``."""
    return _overwrite("apply_", callable, self)


@tensor_method
def map_(self: Tensor, tensor: Tensor, callable: Callable[[Any, Any], Any]) -> Tensor:
    """Replace each element with ``callable`` of it and of its counterpart in ``tensor``."""
    return _overwrite("map_", callable, self, tensor)


@tensor_method
def map2_(self: Tensor, x: Tensor, y: Tensor, callable: Callable[[Any, Any, Any], Any]) -> Tensor:
    """Replace each element with ``callable`` of it and of its counterparts in ``x`` and ``y``."""
    return _overwrite("map2_", callable, self, x, y)
