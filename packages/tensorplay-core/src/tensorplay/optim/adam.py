"""Adam."""

from __future__ import annotations

from typing import Any

import tensorplay as tp
from tensorplay import Tensor
from tensorplay._ops.optimizers import _adam_step
from tensorplay.optim._builtin import (
    GroupwiseOptimizer,
    check_not_capturable,
    check_options,
    host_scalar,
    run_update,
    unscaled,
)
from tensorplay.optim.optimizer import ParamsT

__all__ = ["Adam", "adam"]


class Adam(GroupwiseOptimizer):
    """Steps by the running mean of the gradient, over the root of the running mean of its square.

    `betas` are the decay rates of those two means, and `amsgrad` divides by the largest mean
    square so far. `weight_decay` joins the gradient, or shrinks the parameter directly with
    `decoupled_weight_decay`. The update is one fused op whatever `foreach` and `fused` say,
    unless it must be `differentiable`. Steps are counted on the CPU, so none is `capturable`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": tuple(betas),
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        check_options(defaults, "eps", "weight_decay")
        super().__init__(params, defaults)

    def _update(self, group: dict[str, Any], parameters: list[Tensor]) -> None:
        states = [self.state[parameter] for parameter in parameters]
        amsgrad = group["amsgrad"]
        for parameter, state in zip(parameters, states, strict=True):
            if "step" not in state:
                state["step"] = host_scalar(0)
                state["exp_avg"] = tp.zeros_like(parameter)
                state["exp_avg_sq"] = tp.zeros_like(parameter)
            if amsgrad and "max_exp_avg_sq" not in state:
                state["max_exp_avg_sq"] = tp.zeros_like(parameter)
        tensors = (
            parameters,
            [parameter.grad for parameter in parameters],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [state["max_exp_avg_sq"] for state in states] if amsgrad else [],
            [state["step"] for state in states],
        )
        numbers = (group["lr"], *group["betas"], group["eps"], group["weight_decay"])
        flags = (bool(group["decoupled_weight_decay"]), bool(group["maximize"]))
        run_update(_adam_step, group, tensors, numbers, *flags)


def adam(
    params: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    max_exp_avg_sqs: list[Tensor],
    state_steps: list[Tensor],
    foreach: bool | None = None,
    capturable: bool = False,
    differentiable: bool = False,
    fused: bool | None = None,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
    has_complex: bool = False,
    decoupled_weight_decay: bool = False,
    *,
    amsgrad: bool,
    beta1: float,
    beta2: float,
    lr: float | Tensor,
    weight_decay: float,
    eps: float,
    maximize: bool,
) -> None:
    """One step of `Adam` on lists of tensors."""
    check_not_capturable(capturable)
    if params and (ready := unscaled(grads, grad_scale, found_inf)) is not None:
        peaks = max_exp_avg_sqs if amsgrad else []
        tensors = (params, ready, exp_avgs, exp_avg_sqs, peaks, state_steps)
        numbers = (lr, beta1, beta2, eps, weight_decay)
        flags = (decoupled_weight_decay, maximize)
        run_update(_adam_step, {"differentiable": differentiable}, tensors, numbers, *flags)
