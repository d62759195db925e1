"""Adadelta (Zeiler, 2012)."""

from __future__ import annotations

from tensorplay import Tensor
from tensorplay.optim._builtin import Options, State, check_not_capturable, check_options
from tensorplay.optim._elementwise import (
    RuleOptimizer,
    add_scaled_,
    average_square_,
    run_rule,
    states_from,
    with_weight_decay,
)
from tensorplay.optim.optimizer import ParamsT

__all__ = ["Adadelta", "adadelta"]


def _rule(param: Tensor, grad: Tensor, state: State, options: Options) -> None:
    rho, eps = options["rho"], options["eps"]
    grad = with_weight_decay(param, grad, options)
    square = average_square_(state["square_avg"], grad, rho)
    delta = ((state["acc_delta"] + eps) / (square + eps)).sqrt() * grad
    average_square_(state["acc_delta"], delta, rho)
    add_scaled_(param, -options["lr"], delta)


class Adadelta(RuleOptimizer):
    """Scales the gradient by the size of recent updates over the size of recent gradients.

    Both sizes are roots of running mean squares, which decay by `rho`.
    """

    _rule = staticmethod(_rule)
    _zeroed = ("square_avg", "acc_delta")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "rho": rho,
            "eps": eps,
            "weight_decay": weight_decay,
            "maximize": maximize,
            "capturable": capturable,
            "foreach": foreach,
            "differentiable": differentiable,
        }
        check_options(defaults, "eps", "weight_decay")
        if not 0 <= rho <= 1:
            raise ValueError(f"Invalid rho value: {rho}; it must be from 0 to 1")
        super().__init__(params, defaults)


def adadelta(
    params: list[Tensor],
    grads: list[Tensor],
    square_avgs: list[Tensor],
    acc_deltas: list[Tensor],
    state_steps: list[Tensor],
    capturable: bool = False,
    foreach: bool | None = None,
    differentiable: bool = False,
    has_complex: bool = False,
    *,
    lr: float | Tensor,
    rho: float,
    eps: float,
    weight_decay: float,
    maximize: bool,
) -> None:
    """One step of `Adadelta` on lists of tensors."""
    check_not_capturable(capturable)
    states = states_from(params, step=state_steps, square_avg=square_avgs, acc_delta=acc_deltas)
    options = {
        "lr": lr,
        "rho": rho,
        "eps": eps,
        "weight_decay": weight_decay,
        "maximize": maximize,
        "differentiable": differentiable,
    }
    run_rule(_rule, params, grads, states, options)
