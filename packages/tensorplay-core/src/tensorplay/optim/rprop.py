"""Resilient backpropagation (Riedmiller and Braun, 1993)."""

from __future__ import annotations

import tensorplay as tp
from tensorplay import Tensor
from tensorplay.optim._builtin import Options, State, check_not_capturable, check_options
from tensorplay.optim._elementwise import RuleOptimizer, filled_like, run_rule, states_from
from tensorplay.optim.optimizer import ParamsT

__all__ = ["Rprop", "rprop"]


def _rule(param: Tensor, grad: Tensor, state: State, options: Options) -> None:
    shrink, grow = options["etas"]
    agreement = grad.detach() * state["prev"].detach()
    flipped = agreement < 0
    factor = tp.ones_like(agreement).masked_fill_(agreement > 0, grow).masked_fill_(flipped, shrink)
    size = state["step_size"].mul_(factor).clamp_(*options["step_sizes"])
    # An element that overshot rests for a step.
    grad = grad.masked_fill(flipped, 0)
    param.addcmul_(grad.sign(), size, value=-1)
    state["prev"].copy_(grad)


class Rprop(RuleOptimizer):
    """Steps against the gradient's sign, by a size of each element's own that starts at `lr`.

    The size is multiplied by `etas[0]` when the sign flips and by `etas[1]` when it holds, within
    the bounds `step_sizes`.
    """

    _rule = staticmethod(_rule)
    _zeroed = ("prev",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "etas": etas,
            "step_sizes": step_sizes,
            "foreach": foreach,
            "maximize": maximize,
            "differentiable": differentiable,
            "capturable": capturable,
        }
        check_options(defaults)
        if not 0 < etas[0] < 1 < etas[1]:
            raise ValueError(f"Invalid eta values: {etas}; expected 0 < etas[0] < 1 < etas[1]")
        super().__init__(params, defaults)

    def _initial_state(self, param: Tensor, group: Options) -> State:
        return super()._initial_state(param, group) | {"step_size": filled_like(param, group["lr"])}


def rprop(
    params: list[Tensor],
    grads: list[Tensor],
    prevs: list[Tensor],
    step_sizes: list[Tensor],
    state_steps: list[Tensor],
    foreach: bool | None = None,
    capturable: bool = False,
    maximize: bool = False,
    differentiable: bool = False,
    has_complex: bool = False,
    *,
    step_size_min: float,
    step_size_max: float,
    etaminus: float,
    etaplus: float,
) -> None:
    """One step of `Rprop` on lists of tensors."""
    check_not_capturable(capturable)
    states = states_from(params, step=state_steps, prev=prevs, step_size=step_sizes)
    options = {
        "etas": (etaminus, etaplus),
        "step_sizes": (step_size_min, step_size_max),
        "maximize": maximize,
        "differentiable": differentiable,
    }
    run_rule(_rule, params, grads, states, options)
