"""Losses for classification and regression."""

from __future__ import annotations

import warnings
from typing import Any

import tensorplay as tp
from tensorplay._C import Tensor
from tensorplay._dtypes import arithmetic_dtype
from tensorplay._families import shaped
from tensorplay._ops._common import require_floating, widened
from tensorplay._ops.indexing import _index
from tensorplay._registry import op

_F = "nn.functional"


def chosen_reduction(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    """The reduction, which the two older arguments override if either is given."""
    if size_average is not None or reduce is not None:
        reduction = "none" if reduce is False else "sum" if size_average is False else "mean"
        warnings.warn(
            f"size_average and reduce are deprecated; use reduction='{reduction}'", stacklevel=3
        )
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"{reduction} is not a valid value for reduction")
    return reduction


def reduced(losses: Tensor, reduction: str, weights: Tensor | None = None) -> Tensor:
    """The mean divides by the sum of ``weights``, if there are any."""
    if reduction != "mean":
        return losses if reduction == "none" else losses.sum()
    return (
        losses.mean()
        if weights is None
        else (widened(losses).sum() / weights.sum()).to(losses.dtype)
    )


def _regression(
    errors: Tensor, input: Tensor, target: Tensor, weight: Tensor | None, reduction: str
) -> Tensor:
    if input.shape != target.shape:
        warnings.warn(
            f"the target's shape {tuple(target.shape)} differs from the input's "
            f"{tuple(input.shape)}, so they broadcast",
            stacklevel=3,
        )
    if weight is not None and weight.shape != input.shape:
        raise ValueError(
            f"weight has shape {tuple(weight.shape)}, but the input has {tuple(input.shape)}"
        )
    return reduced(errors if weight is None else errors * weight, reduction, weight)


@op(namespace=_F, autocast="float32")
def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """The squared error."""
    return _regression(
        (input - target).square(),
        input,
        target,
        weight,
        chosen_reduction(size_average, reduce, reduction),
    )


@op(namespace=_F, autocast="float32")
def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """The absolute error."""
    return _regression(
        (input - target).abs(),
        input,
        target,
        weight,
        chosen_reduction(size_average, reduce, reduction),
    )


def _picked(scores: Tensor, target: Tensor, ignore_index: int) -> Tensor:
    """From each row, the score of its target; 0 for an ignored row."""
    counted = target != ignore_index
    rows = tp.arange(len(target), device=target.device)
    return _index(scores, (rows, target.where(counted, 0)), 0, False).where(counted, 0)


@op(
    shaped(
        lambda input, target, ignore_index: [
            (target.shape, input.dtype),
            (target.shape, arithmetic_dtype(input.dtype)),
        ]
    ),
    differentiable=1,
)
def _cross_entropy(input: Tensor, target: Tensor, ignore_index: int) -> Any:
    logs = widened(input).log_softmax(1)
    return -_picked(logs, target, ignore_index).to(input.dtype), input.amax(1) - logs.amax(1)


@op(shaped(lambda grad, input, *rest: input))
def _cross_entropy_backward(
    grad: Tensor, input: Tensor, target: Tensor, logsumexp: Tensor, ignore_index: int
) -> Tensor:
    hit = tp.arange(input.size(1), device=input.device) == target.unsqueeze(1)
    slopes = (widened(input).softmax(1) - hit.to(input.dtype)) * grad.unsqueeze(1)
    return slopes.where((target != ignore_index).unsqueeze(1), 0).to(input.dtype)


_cross_entropy.vjp(
    input=lambda grad, input, target, outs, ignore_index: _cross_entropy_backward(
        grad, input, target, outs[1], ignore_index
    )
)


def _check_classes(input: Tensor, weight: Tensor | None) -> int:
    """Returns the dim that holds the classes."""
    if not input.ndim:
        raise ValueError("expected an input with 1 or more dimensions, but got a 0-dim tensor")
    require_floating(input)
    dim = 1 if input.ndim > 1 else 0
    if weight is not None and weight.shape != (input.size(dim),):
        raise RuntimeError(
            f"weight must have one entry for each of {input.size(dim)} classes, "
            f"but has shape {tuple(weight.shape)}"
        )
    return dim


def _as_rows(input: Tensor, target: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor]:
    """Scores as (rows, classes), and int64 targets as (rows,)."""
    dim, shape = _check_classes(input, weight), tuple(input.shape)
    if target.dtype is not tp.int64 and target.dtype is not tp.uint8:
        raise RuntimeError(f"expected a target of dtype int64 (Long), but got {target.dtype}")
    if target.shape != shape[:dim] + shape[dim + 1 :] and not (dim == 0 and target.shape == (1,)):
        error = (
            ValueError if (target.ndim and target.size(0) != shape[0]) or not dim else RuntimeError
        )
        raise error(
            f"a target of shape {tuple(target.shape)} does not match an input of shape {shape}"
        )
    if input.ndim == 2:
        return input, target.long()
    rows = input.permute(0, *range(2, input.ndim), 1) if dim else input
    return rows.reshape(target.numel(), shape[dim]), target.long().reshape(-1)


def _weighted(
    losses: Tensor,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    extra: Tensor | None = None,
) -> Tensor:
    """Weight each row's loss by its class, add ``extra``, and reduce over the rows not ignored."""
    labels = target if target.ndim == 1 else target.reshape(-1)
    weights = counted = labels != ignore_index
    if weight is not None:
        weights = weight[labels.long().where(counted, 0)].where(counted, 0)
        losses = losses * weights
    if extra is not None:
        losses = losses + extra.where(counted, 0)
    if reduction == "none":
        return losses.view(target.shape if input.ndim > 1 else ())
    return reduced(losses, reduction, weights)


@op(namespace=_F, autocast="float32")
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Minus the log-probability that ``input`` gives each target class."""
    losses = -_picked(*_as_rows(input, target, weight), ignore_index)
    return _weighted(
        losses,
        input,
        target,
        weight,
        ignore_index,
        chosen_reduction(size_average, reduce, reduction),
    )


@op(namespace=_F, autocast="float32")
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The cross entropy between the softmax of ``input`` and class indices or probabilities."""
    reduction = chosen_reduction(size_average, reduce, reduction)
    if not 0 <= label_smoothing <= 1:
        raise RuntimeError(
            f"label_smoothing must be between 0.0 and 1.0, but got {label_smoothing}"
        )
    if target.is_floating_point() and target.shape == input.shape:
        dim = _check_classes(input, weight)
        if ignore_index >= 0:
            raise RuntimeError(
                f"ignore_index {ignore_index} cannot apply to a target of probabilities"
            )
        terms = input.log_softmax(dim) * (
            target * (1 - label_smoothing) + label_smoothing / max(input.size(dim), 1)
        )
        if weight is not None:
            terms = terms * weight.view(-1, *(1,) * (input.ndim - dim - 1))
        return reduced(-terms.sum(dim), reduction)
    rows, labels = _as_rows(input, target, weight)
    losses, spread = _cross_entropy(rows, labels, ignore_index)[0], None
    if label_smoothing:
        logs = rows.log_softmax(1)
        spread = (logs if weight is None else logs * weight).mean(1) * -label_smoothing
        losses = losses * (1 - label_smoothing)
    return _weighted(losses, input, target, weight, ignore_index, reduction, spread)
