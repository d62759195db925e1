"""Checking a tensor's values. It is an op, so the meta device skips it and a trace keeps it."""

from __future__ import annotations

import math

from tensorplay._C import Tensor
from tensorplay._families import no_result
from tensorplay._registry import op


@op(no_result)
def _require_within(input: Tensor, low: float, high: float, name: str, value_error: bool) -> None:
    for value in (input.amin().item(), input.amax().item()) if input.numel() else ():
        if not low <= value <= high:
            limits = f"at least {low}" if high == math.inf else f"between {low} and {high}"
            error = ValueError if value_error else RuntimeError
            raise error(f"all elements of {name} should be {limits}, but one is {value}")


def require_within(
    name: str, tensor: Tensor, low: float, high: float = math.inf, *, value_error: bool = False
) -> None:
    """Refuse NaN and values outside ``[low, high]``, by default with a RuntimeError."""
    _require_within(tensor.detach(), low, high, name, value_error)
