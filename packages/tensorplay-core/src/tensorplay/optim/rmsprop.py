"""RMSprop (Tieleman and Hinton, 2012; centered by Graves, 2013)."""

from __future__ import annotations

import tensorplay as tp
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

__all__ = ["RMSprop", "rmsprop"]


def _rule(param: Tensor, grad: Tensor, state: State, options: Options) -> None:
    grad = with_weight_decay(param, grad, options)
    spread = average_square_(state["square_avg"], grad, options["alpha"])
    if options["centered"]:
        mean = state["grad_avg"].lerp_(grad, 1 - options["alpha"])
        spread = spread.addcmul(mean, mean, value=-1)
    scale = spread.sqrt() + options["eps"]
    if options["momentum"]:
        velocity = state["momentum_buffer"].mul_(options["momentum"]).addcdiv_(grad, scale)
        add_scaled_(param, -options["lr"], velocity)
    else:
        descend_(param, options["lr"], grad, scale)


class RMSprop(RuleOptimizer):
    """Divides the gradient by the root of its running mean square, which decays by `alpha`.

    If `centered`, the variance takes the place of the mean square.
    """

    _rule = staticmethod(_rule)
    _zeroed = ("square_avg",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "alpha": alpha,
            "eps": eps,
            "centered": centered,
            "weight_decay": weight_decay,
            "capturable": capturable,
            "foreach": foreach,
            "maximize": maximize,
            "differentiable": differentiable,
        }
        check_options(defaults, "eps", "momentum", "weight_decay", "alpha")
        super().__init__(params, defaults)

    def _state_of(self, param: Tensor, group: Options) -> State:
        state = super()._state_of(param, group)
        # Checked at each step, because a scheduler may turn momentum on later.
        for option, name in (("momentum", "momentum_buffer"), ("centered", "grad_avg")):
            if group[option] and name not in state:
                state[name] = tp.zeros_like(param)
        return state


def rmsprop(
    params: list[Tensor],
    grads: list[Tensor],
    square_avgs: list[Tensor],
    grad_avgs: list[Tensor],
    momentum_buffer_list: list[Tensor],
    state_steps: list[Tensor],
    foreach: bool | None = None,
    maximize: bool = False,
    differentiable: bool = False,
    capturable: bool = False,
    has_complex: bool = False,
    *,
    lr: float | Tensor,
    alpha: float,
    eps: float,
    weight_decay: float,
    momentum: float,
    centered: bool,
) -> None:
    """One step of `RMSprop` on lists of tensors."""
    check_not_capturable(capturable)
    states = states_from(
        params,
        step=state_steps,
        square_avg=square_avgs,
        grad_avg=grad_avgs,
        momentum_buffer=momentum_buffer_list,
    )
    options = {
        "lr": lr,
        "alpha": alpha,
        "eps": eps,
        "weight_decay": weight_decay,
        "momentum": momentum,
        "centered": centered,
        "maximize": maximize,
        "differentiable": differentiable,
    }
    run_rule(_rule, params, grads, states, options)
