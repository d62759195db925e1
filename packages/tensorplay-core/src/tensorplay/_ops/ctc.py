"""The loss of connectionist temporal classification."""

from __future__ import annotations

from typing import Any

import tensorplay as tp
from tensorplay._C import Tensor
from tensorplay._families import shaped
from tensorplay._ops._common import require_floating, widened
from tensorplay._ops._loss_reduction import reduced
from tensorplay._registry import op


@op(shaped(lambda log_probs, *rest: ((log_probs.size(1),), log_probs.dtype)))
def _ctc_loss(
    log_probs: Tensor, targets: Tensor, steps: Tensor, lengths: Tensor, blank: int, finite: bool
) -> Tensor: ...


@op(shaped(lambda grad, log_probs, *rest: log_probs))
def _ctc_loss_backward(
    grad: Tensor,
    log_probs: Tensor,
    targets: Tensor,
    steps: Tensor,
    lengths: Tensor,
    blank: int,
    finite: bool,
) -> Tensor: ...


_ctc_loss.vjp(
    log_probs=lambda grad, log_probs, targets, steps, lengths, blank, finite: _ctc_loss_backward(
        grad, log_probs, targets, steps, lengths, blank, finite
    )
)


def _as_lengths(name: str, given: Any, log_probs: Tensor) -> Tensor:
    lengths = tp.as_tensor(given, device=log_probs.device).reshape(-1)
    if lengths.is_floating_point() or lengths.is_complex() or lengths.dtype is tp.bool:
        raise RuntimeError(f"{name} must be integral, but has dtype {lengths.dtype}")
    if len(lengths) != log_probs.size(1):
        raise RuntimeError(f"{name} has {len(lengths)} entries for a batch of {log_probs.size(1)}")
    return lengths


@op(namespace="nn.functional", autocast="float32")
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """Minus the log-probability of each target, summed over all its alignments with the input.

    ``log_probs`` is a log-softmax of shape (steps, [batch,] classes). ``targets`` has a padded row
    for each sample, or all of them end to end. The mean first divides each loss by its target's
    length. ``zero_infinity`` gives no loss or gradient to a target too long to align.
    """
    if log_probs.ndim not in (2, 3) or not log_probs.numel():
        raise RuntimeError(
            f"log_probs must be 2-D or 3-D and not empty, but has shape {tuple(log_probs.shape)}"
        )
    require_floating(log_probs)
    batch = log_probs if log_probs.ndim == 3 else log_probs.unsqueeze(1)
    if not 0 <= blank < batch.size(2):
        raise RuntimeError(f"blank must be one of the {batch.size(2)} classes, but is {blank}")
    if targets.ndim != 1 and targets.shape[:-1] != (batch.size(1),):
        raise RuntimeError(
            f"targets of shape {tuple(targets.shape)} do not suit a batch of {batch.size(1)}"
        )
    steps = _as_lengths("input_lengths", input_lengths, batch)
    lengths = _as_lengths("target_lengths", target_lengths, batch)
    labels = targets.to(batch.device, tp.int64)
    losses = _ctc_loss(widened(batch), labels, steps, lengths, blank, zero_infinity)
    if reduction == "mean":
        losses = losses / lengths.clamp(min=1)
    return reduced(losses.view(log_probs.shape[1:-1]), reduction, log_probs.dtype)
