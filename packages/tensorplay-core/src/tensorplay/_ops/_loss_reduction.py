"""What the losses share: choosing a reduction and applying it."""

from __future__ import annotations

import warnings

from tensorplay._C import Tensor
from tensorplay._dtypes import promote_types
from tensorplay._ops._common import widened
from tensorplay._types import DType

#: In the order of the numbers that the top-level losses take.
REDUCTIONS = ("none", "mean", "sum")


def _checked(reduction: str) -> str:
    if reduction not in REDUCTIONS:
        raise ValueError(f"{reduction} is not a valid value for reduction")
    return reduction


def chosen_reduction(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    """The reduction, which the two older arguments override if either is given."""
    if size_average is not None or reduce is not None:
        reduction = "none" if reduce is False else "sum" if size_average is False else "mean"
        warnings.warn(
            f"size_average and reduce are deprecated; use reduction='{reduction}'", stacklevel=3
        )
    return _checked(reduction)


def reduced(losses: Tensor, reduction: str, dtype: DType, weights: Tensor | None = None) -> Tensor:
    """Reduce, and only then round to ``dtype``. The mean divides by the sum of any ``weights``."""
    if _checked(reduction) == "sum":
        losses = losses.sum()
    elif reduction == "mean":
        losses = losses.mean() if weights is None else widened(losses).sum() / weights.sum()
    return losses if losses.dtype is dtype else losses.to(dtype)


def loss_dtype(losses: Tensor, first: Tensor, *others: Tensor) -> DType:
    """The dtype that ``losses`` would have, had these inputs not been widened."""
    dtype = first.dtype
    for other in others:
        if other.dtype is not dtype:
            dtype = promote_types(dtype, other.dtype)
    return dtype if dtype.is_floating_point and dtype.itemsize < 4 else losses.dtype
