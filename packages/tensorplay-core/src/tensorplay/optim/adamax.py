"""Adamax (Kingma and Ba, 2015)."""

from __future__ import annotations

from tensorplay import Tensor
from tensorplay.optim._builtin import Options, State, check_not_capturable, check_options
from tensorplay.optim._elementwise import (
    RuleOptimizer,
    descend_,
    run_rule,
    states_from,
    with_weight_decay,
)
from tensorplay.optim.optimizer import ParamsT

__all__ = ["Adamax", "adamax"]


def _rule(param: Tensor, grad: Tensor, state: State, options: Options) -> None:
    beta1, beta2 = options["betas"]
    grad = with_weight_decay(param, grad, options)
    average, peak = state["exp_avg"].lerp_(grad, 1 - beta1), state["exp_inf"]
    peak.mul_(beta2).clamp_(min=grad.abs() + options["eps"])
    descend_(param, options["lr"] / (1 - beta1 ** state["step"]), average, peak)


class Adamax(RuleOptimizer):
    """`Adam` that divides by a decaying maximum of the gradient's size."""

    _rule = staticmethod(_rule)
    _zeroed = ("exp_avg", "exp_inf")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "foreach": foreach,
            "maximize": maximize,
            "differentiable": differentiable,
            "capturable": capturable,
        }
        check_options(defaults, "eps", "weight_decay")
        super().__init__(params, defaults)


def adamax(
    params: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_infs: list[Tensor],
    state_steps: list[Tensor],
    foreach: bool | None = None,
    maximize: bool = False,
    differentiable: bool = False,
    capturable: bool = False,
    has_complex: bool = False,
    *,
    eps: float,
    beta1: float,
    beta2: float,
    lr: float | Tensor,
    weight_decay: float,
) -> None:
    """One step of `Adamax` on lists of tensors."""
    check_not_capturable(capturable)
    states = states_from(params, step=state_steps, exp_avg=exp_avgs, exp_inf=exp_infs)
    options = {
        "lr": lr,
        "betas": (beta1, beta2),
        "eps": eps,
        "weight_decay": weight_decay,
        "maximize": maximize,
        "differentiable": differentiable,
    }
    run_rule(_rule, params, grads, states, options)
