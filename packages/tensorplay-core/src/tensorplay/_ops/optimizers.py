"""Optimizer updates over many parameters at once."""

from __future__ import annotations

import tensorplay as tp
from tensorplay._C import Tensor
from tensorplay._families import no_result
from tensorplay._registry import op
from tensorplay._types import Tensors


def _as_real(tensor: Tensor) -> Tensor:
    return tp.view_as_real(tensor) if tensor.is_complex() else tensor


@op(no_result, mutates=("params", "exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs", "steps"))
def _adam_step(
    params: Tensors,
    grads: Tensors,
    exp_avgs: Tensors,
    exp_avg_sqs: Tensors,
    max_exp_avg_sqs: Tensors,
    steps: Tensors,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    decoupled: bool,
    maximize: bool,
) -> None:
    """One step of Adam, or of AdamW if ``decoupled``. Without amsgrad there are no maxima."""
    for position, tensors in enumerate(zip(params, grads, exp_avgs, exp_avg_sqs, strict=True)):
        param, grad, average, square = map(_as_real, tensors)
        step = steps[position].add_(1).item()
        grad = -grad if maximize else grad
        if weight_decay and decoupled:
            param.mul_(1 - lr * weight_decay)
        elif weight_decay:
            grad = grad + weight_decay * param
        average.lerp_(grad, 1 - beta1)
        square.mul_(beta2).add_(grad * grad * (1 - beta2))
        if max_exp_avg_sqs:
            peak = _as_real(max_exp_avg_sqs[position])
            square = peak.copy_(peak.clone().maximum(square.clone()))
        denominator = (square / (1 - beta2**step)).sqrt() + eps
        param.sub_(average.clone() / denominator * (lr / (1 - beta1**step)))


@op(no_result, mutates=("params", "momentum_buffers"))
def _sgd_step(
    params: Tensors,
    grads: Tensors,
    momentum_buffers: Tensors,
    lr: float,
    momentum: float,
    dampening: float,
    weight_decay: float,
    nesterov: bool,
    maximize: bool,
    first: bool,
) -> None:
    """One step of SGD. On the ``first``, the momentum buffers start from the gradient."""
    for position, (param, grad) in enumerate(zip(params, grads, strict=True)):
        grad = -grad if maximize else grad
        if weight_decay:
            grad = grad + weight_decay * param
        if momentum_buffers:
            buffer = momentum_buffers[position]
            # A clone, because a differentiable step may save it and the next one overwrites it.
            velocity = grad if first else buffer.clone() * momentum + grad * (1 - dampening)
            buffer.copy_(velocity)
            grad = grad + momentum * velocity if nesterov else velocity
        param.sub_(grad * lr)
