"""NAdam (Dozat, 2016)."""

from __future__ import annotations

from tensorplay import Tensor
from tensorplay.optim._builtin import (
    Options,
    State,
    check_not_capturable,
    check_options,
    host_scalar,
    number,
)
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

__all__ = ["NAdam", "nadam"]


def _rule(param: Tensor, grad: Tensor, state: State, options: Options) -> None:
    (beta1, beta2), step = options["betas"], state["step"]
    now, ahead = (
        beta1 * (1 - 0.5 * 0.96 ** (at * options["momentum_decay"])) for at in (step, step + 1)
    )
    product = number(state["mu_product"].mul_(now))
    grad = with_weight_decay(param, grad, options)
    average = state["exp_avg"].lerp_(grad, 1 - beta1)
    square = average_square_(state["exp_avg_sq"], grad, beta2)
    blend = add_scaled_(grad * ((1 - now) / (1 - product)), ahead / (1 - product * ahead), average)
    descend_(param, options["lr"], blend, (square / (1 - beta2**step)).sqrt() + options["eps"])


class NAdam(RuleOptimizer):
    """`Adam` with Nesterov's look-ahead, and a momentum that warms up at `momentum_decay`."""

    _rule = staticmethod(_rule)
    _zeroed = ("exp_avg", "exp_avg_sq")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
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
            "momentum_decay": momentum_decay,
            "decoupled_weight_decay": decoupled_weight_decay,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
        }
        check_options(defaults, "eps", "weight_decay", "momentum_decay")
        super().__init__(params, defaults)

    def _initial_state(self, param: Tensor, group: Options) -> State:
        numbers = {"step": host_scalar(0), "mu_product": host_scalar(1)}
        return numbers | super()._initial_state(param, group)


def nadam(
    params: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    mu_products: list[Tensor],
    state_steps: list[Tensor],
    decoupled_weight_decay: bool = False,
    foreach: bool | None = None,
    capturable: bool = False,
    differentiable: bool = False,
    has_complex: bool = False,
    maximize: bool = False,
    *,
    beta1: float,
    beta2: float,
    lr: float | Tensor,
    weight_decay: float,
    momentum_decay: float,
    eps: float,
) -> None:
    """One step of `NAdam` on lists of tensors."""
    check_not_capturable(capturable)
    states = states_from(
        params, step=state_steps, mu_product=mu_products, exp_avg=exp_avgs, exp_avg_sq=exp_avg_sqs
    )
    options = {
        "lr": lr,
        "betas": (beta1, beta2),
        "eps": eps,
        "weight_decay": weight_decay,
        "momentum_decay": momentum_decay,
        "decoupled_weight_decay": decoupled_weight_decay,
        "maximize": maximize,
        "differentiable": differentiable,
    }
    run_rule(_rule, params, grads, states, options)
