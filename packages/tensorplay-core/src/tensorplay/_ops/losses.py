"""Losses that compare each element of the input with its target."""

from __future__ import annotations

import math
import warnings

import tensorplay as tp
from tensorplay._C import Tensor
from tensorplay._dtypes import is_inexact
from tensorplay._families import like_input, pointwise
from tensorplay._ops._checks import require_within
from tensorplay._ops._common import require_floating, require_same_dtype, widened
from tensorplay._ops._loss_reduction import chosen_reduction, loss_dtype, reduced
from tensorplay._registry import op
from tensorplay._types import Operand

_F = "nn.functional"


def _compared(input: Tensor, target: Tensor, weight: Tensor | None = None) -> tuple[Tensor, Tensor]:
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
    return widened(input), widened(target)


def _weighted(losses: Tensor, weight: Tensor | None) -> Tensor:
    return losses if weight is None else losses * weight


def _require_floating_error(input: Tensor, target: Tensor) -> None:
    require_floating(target if target.is_complex() or not is_inexact(input.dtype) else input)


@op(pointwise())
def _squared_error(input: Tensor, target: Tensor) -> Tensor:
    return (input - target).square()


@op(pointwise())
def _squared_error_backward(grad: Tensor, input: Tensor, target: Tensor) -> Tensor:
    return 2 * (input - target) * grad


_squared_error.vjp(
    input=lambda grad, input, target: _squared_error_backward(grad, input, target),
    target=lambda grad, input, target: _squared_error_backward(grad, target, input),
)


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
    _require_floating_error(input, target)
    losses = _weighted(_squared_error(*_compared(input, target, weight)), weight)
    reduction = chosen_reduction(size_average, reduce, reduction)
    return reduced(losses, reduction, loss_dtype(losses, input, target), weight)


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
    losses = _weighted(tp.sub(*_compared(input, target, weight)).abs(), weight)
    reduction = chosen_reduction(size_average, reduce, reduction)
    return reduced(losses, reduction, loss_dtype(losses, input, target), weight)


@op(pointwise())
def _huber(input: Tensor, target: Tensor, delta: float) -> Tensor:
    errors = input - target
    slopes = errors.clamp(-delta, delta)
    return slopes * errors.sub(slopes, alpha=0.5)


@op(pointwise())
def _huber_backward(grad: Tensor, input: Tensor, target: Tensor, delta: float) -> Tensor:
    return grad * (input - target).clamp(-delta, delta)


_huber.vjp(
    input=lambda grad, input, target, delta: _huber_backward(grad, input, target, delta),
    target=lambda grad, input, target, delta: _huber_backward(grad, target, input, delta),
)


@op(namespace=_F, autocast="float32")
def huber_loss(
    input: Tensor,
    target: Tensor,
    reduction: str = "mean",
    delta: float = 1.0,
    weight: Tensor | None = None,
) -> Tensor:
    """Half the squared error up to ``delta``, and a straight line from there."""
    if not delta > 0:
        raise RuntimeError(f"delta must be positive, but got {delta}")
    require_floating(input)
    losses = _weighted(_huber(*_compared(input, target, weight), delta), weight)
    return reduced(losses, reduction, input.dtype)


@op(namespace=_F, autocast="float32")
def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor:
    """The absolute error, rounded off to a parabola within ``beta`` of zero."""
    if not beta >= 0:
        raise RuntimeError(f"beta cannot be negative, but got {beta}")
    if not beta:
        return l1_loss(input, target, size_average, reduce, reduction)
    _require_floating_error(input, target)
    losses = _huber(*_compared(input, target), beta)
    reduction = chosen_reduction(size_average, reduce, reduction)
    losses = reduced(losses, reduction, losses.dtype)
    return (losses if beta == 1 else losses / beta).to(loss_dtype(losses, input, target))


def _require_same_shape(input: Tensor, target: Tensor) -> None:
    if input.shape != target.shape:
        raise ValueError(
            f"the target's size {tuple(target.shape)} must be the input's {tuple(input.shape)}"
        )


def _require_no_larger(name: str, factor: Tensor | None, input: Tensor) -> None:
    if factor is not None and tp._C.broadcast(factor.shape, input.shape) != tuple(input.shape):
        raise RuntimeError(
            f"{name} of shape {tuple(factor.shape)} does not broadcast to {tuple(input.shape)}"
        )


@op(like_input)
def _binary_cross_entropy(input: Tensor, target: Tensor) -> Tensor:
    return (target - 1) * (-input).log1p().clamp(min=-100) - target * input.log().clamp(min=-100)


# The floor on the divisor keeps the gradient finite, and non-zero where the logarithm is clamped.
_binary_cross_entropy.vjp(
    input=lambda grad, input, target: (
        grad * (input - target) / (input * (1 - input)).clamp(min=1e-12)
    ),
    target=lambda grad, input: grad * ((-input).log1p() - input.log()),
)


@op(namespace=_F, autocast="float32")
def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The cross entropy between two probabilities of a yes. Logarithms stop at -100."""
    _require_same_shape(input, target)
    _require_no_larger("weight", weight, input)
    require_same_dtype(input, target)
    require_floating(input)
    require_within("input", input, 0, 1)
    require_within("target", target, 0, 1)
    losses = _weighted(_binary_cross_entropy(widened(input), widened(target)), weight)
    return reduced(losses, chosen_reduction(size_average, reduce, reduction), input.dtype)


def _softplus(input: Tensor) -> Tensor:
    # Past 40 it equals its input even in float64.
    return input.softplus(1, 40)


def _logistic_losses(input: Tensor, target: Tensor, pos_weight: Tensor | None = None) -> Tensor:
    logits, target = widened(input), widened(target)
    surprise = _softplus(-logits)
    if pos_weight is not None:
        surprise = surprise * ((widened(pos_weight) - 1) * target + 1)
    return surprise.addcmul(1 - target, logits)


@op(namespace=_F, autocast="float32")
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """``binary_cross_entropy`` of ``sigmoid(input)``; ``pos_weight`` scales the term for a yes."""
    _require_same_shape(input, target)
    _require_no_larger("weight", weight, input)
    _require_no_larger("pos_weight", pos_weight, input)
    require_floating(input)
    require_floating(target)
    losses = _weighted(_logistic_losses(input, target, pos_weight), weight)
    return reduced(losses, chosen_reduction(size_average, reduce, reduction), target.dtype)


@op(namespace=_F)
def multilabel_soft_margin_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """``binary_cross_entropy_with_logits``, first averaged over the classes in the last dim."""
    losses = _weighted(_logistic_losses(input, target), weight).mean(-1)
    reduction = chosen_reduction(size_average, reduce, reduction)
    return reduced(losses, reduction, loss_dtype(losses, input, target))


@op(namespace=_F, autocast="float32")
def soft_margin_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """``log(1 + exp(-target * input))``, for targets of 1 or -1."""
    require_floating(input)
    _require_no_larger("target", target, input)
    losses = _softplus(-widened(input) * target)
    return reduced(losses, chosen_reduction(size_average, reduce, reduction), input.dtype)


@op(namespace=_F, autocast="float32")
def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    """The Kullback-Leibler divergence of ``target`` from the log-probabilities in ``input``.

    The reduction "batchmean" divides the sum by the first dim's size, which gives a divergence for
    each sample; "mean" divides by the number of elements.
    """
    require_floating(input)
    require_floating(target)
    logs, wanted = widened(input), widened(target)
    losses = wanted.exp() * (wanted - logs) if log_target else wanted.xlogy(wanted) - wanted * logs
    dtype = loss_dtype(losses, input, target)
    if reduction == "batchmean" and size_average is None and reduce is None:
        return (losses.sum() / (input.size(0) if input.ndim else 1)).to(dtype)
    reduction = chosen_reduction(size_average, reduce, reduction)
    return reduced(losses, reduction, dtype)


@op(namespace=_F, autocast="float32")
def poisson_nll_loss(
    input: Tensor,
    target: Tensor,
    log_input: bool = True,
    full: bool = False,
    size_average: bool | None = None,
    eps: float = 1e-8,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Minus the log-likelihood of counts, given Poisson rates or their logarithms.

    ``full`` adds Stirling's approximation of ``log(target!)``.
    """
    rates, counts = widened(input), widened(target)
    losses = rates.exp() - counts * rates if log_input else rates - counts * (rates + eps).log()
    if full:
        few = counts <= 1
        many = counts.masked_fill(few, 1)
        stirling = many * many.log() - many + 0.5 * (2 * math.pi * many).log()
        losses = losses + stirling.masked_fill(few, 0)
    reduction = chosen_reduction(size_average, reduce, reduction)
    return reduced(losses, reduction, loss_dtype(losses, input, target))


@op(like_input)
def _floored(input: Tensor, least: float) -> Tensor:
    """``clamp(min=least)``, except that the gradient passes everywhere."""
    return input.clamp(min=least)


_floored.vjp(input=lambda grad: grad)


@op(namespace=_F)
def gaussian_nll_loss(
    input: Tensor,
    target: Tensor,
    var: Operand,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    """Minus the log-likelihood of ``target`` under normals of mean ``input`` and variance ``var``.

    ``var`` is a number, or has the input's shape, but for a missing last dim or one dim of size 1.
    ``full`` adds the constant term.
    """
    if not isinstance(var, Tensor):
        var = input.new_full((), var).expand(input.shape)
    if var.shape != input.shape:
        differing = [size for size, own in zip(var.shape, input.shape, strict=False) if size != own]
        if var.shape == input.shape[:-1]:
            var = var.unsqueeze(-1)
        elif var.ndim != input.ndim or differing != [1]:
            raise ValueError(
                f"var of shape {tuple(var.shape)} does not suit an input of {tuple(input.shape)}"
            )
    require_within("var", var.detach().clamp(max=0).nan_to_num(0), 0, value_error=True)
    spread = _floored(widened(var), eps)
    losses = 0.5 * (spread.log() + (widened(input) - widened(target)).square() / spread)
    if full:
        losses = losses + 0.5 * math.log(2 * math.pi)
    return reduced(losses, reduction, loss_dtype(losses, input, target, var))
