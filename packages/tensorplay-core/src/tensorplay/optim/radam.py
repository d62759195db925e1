"""Rectified Adam (Liu and others, 2020)."""

from __future__ import annotations

from tensorplay import Tensor
from tensorplay.optim._builtin import Options, State, check_not_capturable, check_options
from tensorplay.optim._elementwise import (
    RuleOptimizer,
    add_scaled_,
    average_square_,
    descend_,
    run_rule,
    states_from,
    with_weight_decay,
)
from tensorplay.optim.optimizer import ParamsT

__all__ = ["RAdam", "radam"]


def _rule(param: Tensor, grad: Tensor, state: State, options: Options) -> None:
    (beta1, beta2), step = options["betas"], state["step"]
    grad = with_weight_decay(param, grad, options)
    average = state["exp_avg"].lerp_(grad, 1 - beta1)
    square = average_square_(state["exp_avg_sq"], grad, beta2)
    rate, filled = options["lr"] / (1 - beta1**step), 1 - beta2**step
    # The length of the plain moving average that the exponential one resembles, at last and now.
    limit = 2 / (1 - beta2) - 1
    length = limit - 2 * step * beta2**step / filled
    if length > 5:
        trust = (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)
        descend_(param, rate * (trust * filled) ** 0.5, average, square.sqrt() + options["eps"])
    else:
        add_scaled_(param, -rate, average)


class RAdam(RuleOptimizer):
    """`Adam` that uses momentum alone until the mean square rests on enough samples to trust."""

    _rule = staticmethod(_rule)
    _zeroed = ("exp_avg", "exp_avg_sq")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "decoupled_weight_decay": decoupled_weight_decay,
            "differentiable": differentiable,
        }
        check_options(defaults, "eps", "weight_decay")
        super().__init__(params, defaults)


def radam(
    params: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    state_steps: list[Tensor],
    decoupled_weight_decay: bool = False,
    foreach: bool | None = None,
    differentiable: bool = False,
    capturable: bool = False,
    has_complex: bool = False,
    maximize: bool = False,
    *,
    beta1: float,
    beta2: float,
    lr: float | Tensor,
    weight_decay: float,
    eps: float,
) -> None:
    """One step of `RAdam` on lists of tensors."""
    check_not_capturable(capturable)
    states = states_from(params, step=state_steps, exp_avg=exp_avgs, exp_avg_sq=exp_avg_sqs)
    options = {
        "lr": lr,
        "betas": (beta1, beta2),
        "eps": eps,
        "weight_decay": weight_decay,
        "decoupled_weight_decay": decoupled_weight_decay,
        "maximize": maximize,
        "differentiable": differentiable,
    }
    run_rule(_rule, params, grads, states, options)
