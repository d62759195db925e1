"""The top-level twins of the losses, whose reduction is a number: 0 none, 1 mean, 2 sum.

The default is 0, which is what a call from Python gets in PyTorch, whatever its schemas say.
"""

from __future__ import annotations

from typing import Any

from tensorplay._C import Tensor
from tensorplay._ops import ctc, losses, metric_losses
from tensorplay._ops._loss_reduction import REDUCTIONS
from tensorplay._registry import op


def _named(reduction: int) -> str:
    if not 0 <= reduction < len(REDUCTIONS):
        raise ValueError(f"reduction must be 0 (none), 1 (mean) or 2 (sum), but got {reduction}")
    return REDUCTIONS[reduction]


@op(autocast="float32")
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    pos_weight: Tensor | None = None,
    reduction: int = 0,
) -> Tensor:
    """As in ``nn.functional``, with a number as the reduction."""
    return losses.binary_cross_entropy_with_logits(
        input, target, weight, reduction=_named(reduction), pos_weight=pos_weight
    )


@op(autocast="float32")
def kl_div(
    input: Tensor, target: Tensor, reduction: int = 0, *, log_target: bool = False
) -> Tensor:
    """As in ``nn.functional``, with a number as the reduction."""
    return losses.kl_div(input, target, reduction=_named(reduction), log_target=log_target)


@op(autocast="float32")
def poisson_nll_loss(
    input: Tensor, target: Tensor, log_input: bool, full: bool, eps: float, reduction: int
) -> Tensor:
    """As in ``nn.functional``, with a number as the reduction."""
    return losses.poisson_nll_loss(
        input, target, log_input, full, eps=eps, reduction=_named(reduction)
    )


@op(autocast="float32")
def hinge_embedding_loss(
    input: Tensor, target: Tensor, margin: float = 1.0, reduction: int = 0
) -> Tensor:
    """As in ``nn.functional``, with a number as the reduction."""
    return metric_losses.hinge_embedding_loss(input, target, margin, reduction=_named(reduction))


@op(autocast="float32")
def margin_ranking_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0.0, reduction: int = 0
) -> Tensor:
    """As in ``nn.functional``, with a number as the reduction."""
    return metric_losses.margin_ranking_loss(
        input1, input2, target, margin, reduction=_named(reduction)
    )


@op(autocast="float32")
def cosine_embedding_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0.0, reduction: int = 0
) -> Tensor:
    """As in ``nn.functional``, with a number as the reduction."""
    return metric_losses.cosine_embedding_loss(
        input1, input2, target, margin, reduction=_named(reduction)
    )


@op(autocast="float32")
def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2.0,
    eps: float = 1e-6,
    swap: bool = False,
    reduction: int = 0,
) -> Tensor:
    """As in ``nn.functional``, with a number as the reduction."""
    return metric_losses.triplet_margin_loss(
        anchor, positive, negative, margin, p, eps, swap, reduction=_named(reduction)
    )


@op(autocast="float32")
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: int = 0,
    zero_infinity: bool = False,
) -> Tensor:
    """As in ``nn.functional``, with a number as the reduction."""
    return ctc.ctc_loss(
        log_probs, targets, input_lengths, target_lengths, blank, _named(reduction), zero_infinity
    )
