"""Averaged stochastic gradient descent (Polyak and Juditsky, 1992)."""

from __future__ import annotations

import tensorplay as tp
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
    run_rule,
    states_from,
    with_weight_decay,
)
from tensorplay.optim.optimizer import ParamsT

__all__ = ["ASGD", "asgd"]


def _rule(param: Tensor, grad: Tensor, state: State, options: Options) -> None:
    lr, lambd, step = options["lr"], options["lambd"], state["step"]
    rate = number(state["eta"])
    grad = with_weight_decay(param, grad, options)
    add_scaled_(param.mul_(1 - lambd * rate), -rate, grad)
    state["ax"].lerp_(param, number(state["mu"]))
    state["eta"].fill_(lr / (1 + lambd * lr * step) ** options["alpha"])
    state["mu"].fill_(1 / max(1, step - options["t0"]))


class ASGD(RuleOptimizer):
    """Gradient descent that keeps, as the state `"ax"`, each parameter's mean since step `t0`.

    The rate after `n` steps is `lr / (1 + lambd * lr * n) ** alpha`, and `lambd` also shrinks the
    parameters.
    """

    _rule = staticmethod(_rule)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "lambd": lambd,
            "alpha": alpha,
            "t0": t0,
            "weight_decay": weight_decay,
            "foreach": foreach,
            "maximize": maximize,
            "differentiable": differentiable,
            "capturable": capturable,
        }
        check_options(defaults, "weight_decay")
        super().__init__(params, defaults)

    def _initial_state(self, param: Tensor, group: Options) -> State:
        return {
            "step": host_scalar(0),
            "eta": host_scalar(0).fill_(number(group["lr"])),
            "mu": host_scalar(1),
            "ax": tp.zeros_like(param),
        }


def asgd(
    params: list[Tensor],
    grads: list[Tensor],
    axs: list[Tensor],
    mus: list[Tensor],
    etas: list[Tensor],
    state_steps: list[Tensor],
    foreach: bool | None = None,
    maximize: bool = False,
    differentiable: bool = False,
    capturable: bool = False,
    has_complex: bool = False,
    *,
    lambd: float,
    lr: float | Tensor,
    t0: float,
    alpha: float,
    weight_decay: float,
) -> None:
    """One step of `ASGD` on lists of tensors."""
    check_not_capturable(capturable)
    states = states_from(params, step=state_steps, ax=axs, mu=mus, eta=etas)
    options = {
        "lr": lr,
        "lambd": lambd,
        "t0": t0,
        "alpha": alpha,
        "weight_decay": weight_decay,
        "maximize": maximize,
        "differentiable": differentiable,
    }
    run_rule(_rule, params, grads, states, options)
