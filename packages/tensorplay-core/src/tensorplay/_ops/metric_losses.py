"""Losses that pull similar things together and push others apart."""

from __future__ import annotations

from typing import Any

import tensorplay as tp
from tensorplay._C import Tensor
from tensorplay._ops._common import widened
from tensorplay._ops._loss_reduction import chosen_reduction, loss_dtype, reduced
from tensorplay._registry import op

_F = "nn.functional"


def _require_same_rank(*tensors: Tensor) -> None:
    if len({tensor.ndim for tensor in tensors}) > 1:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in tensors)
        raise RuntimeError(f"expected the same number of dimensions, but got shapes {shapes}")


@op(namespace=_F, autocast="float32")
def hinge_embedding_loss(
    input: Tensor,
    target: Tensor,
    margin: float = 1.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The distance ``input`` for a target of 1, and how far it is short of ``margin`` for -1."""
    distances = widened(input)
    apart = (margin - distances).clamp(min=0).where(target != 1, 0)
    losses = apart + distances.where(target != -1, 0)
    reduction = chosen_reduction(size_average, reduce, reduction)
    return reduced(losses, reduction, loss_dtype(losses, input))


@op(namespace=_F, autocast="float32")
def margin_ranking_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """By how much ``input1`` fails to lead by ``margin`` (target 1), or to trail by it (-1)."""
    _require_same_rank(input1, input2, target)
    losses = (float(margin) - target * (widened(input1) - widened(input2))).clamp(min=0)
    reduction = chosen_reduction(size_average, reduce, reduction)
    return reduced(losses, reduction, loss_dtype(losses, input1, input2, target))


@op(namespace=_F, autocast="float32")
def cosine_embedding_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """One less the vectors' cosine for a target of 1, and its excess over ``margin`` for -1."""
    if target.ndim > 1 or not input1.ndim == input2.ndim == target.ndim + 1:
        raise RuntimeError(
            "expected two vectors and one target, or a batch of each, but got shapes "
            f"{tuple(input1.shape)}, {tuple(input2.shape)} and {tuple(target.shape)}"
        )
    first, second = widened(input1), widened(input2)
    squares = ((first * first).sum(-1) + 1e-12) * ((second * second).sum(-1) + 1e-12)
    cosines = (first * second).sum(-1) / squares.sqrt()
    apart = (cosines - margin).clamp(min=0).where(target == -1, 0)
    losses = apart + (1 - cosines).where(target == 1, 0)
    reduction = chosen_reduction(size_average, reduce, reduction)
    return reduced(losses, reduction, loss_dtype(losses, input1, input2))


def _triplet_losses(
    anchor: Tensor, positive: Tensor, negative: Tensor, distance: Any, margin: float, swap: bool
) -> Tensor:
    if not margin > 0:
        raise ValueError(f"margin must be greater than 0, but got {margin}")
    _require_same_rank(anchor, positive, negative)
    near, far = distance(anchor, positive), distance(anchor, negative)
    if swap:
        far = tp.minimum(far, distance(positive, negative))
    return (margin + near - far).clamp(min=0)


@op(namespace=_F, autocast="float32")
def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2.0,
    eps: float = 1e-6,
    swap: bool = False,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """By how much ``negative`` fails to be ``margin`` further from ``anchor`` than ``positive`` is.

    With ``swap``, the negative's distance is from whichever of the other two is nearer.
    """

    def distance(first: Tensor, second: Tensor) -> Tensor:
        return tp.pairwise_distance(widened(first), widened(second), p, eps)

    losses = _triplet_losses(anchor, positive, negative, distance, margin, swap)
    reduction = chosen_reduction(size_average, reduce, reduction)
    return reduced(losses, reduction, loss_dtype(losses, anchor, positive, negative))


@op(namespace=_F)
def triplet_margin_with_distance_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    *,
    distance_function: Any = None,
    margin: float = 1.0,
    swap: bool = False,
    reduction: str = "mean",
) -> Tensor:
    """``triplet_margin_loss`` under any distance; by default ``pairwise_distance``."""
    distance = tp.pairwise_distance if distance_function is None else distance_function
    losses = _triplet_losses(anchor, positive, negative, distance, margin, swap)
    return reduced(losses, reduction, losses.dtype)
