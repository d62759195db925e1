"""Adam for sparse gradients."""

from __future__ import annotations

from typing import Any

from tensorplay import Tensor
from tensorplay.optim._builtin import Options, State, check_options
from tensorplay.optim._elementwise import (
    RuleOptimizer,
    average_square_,
    descend_,
    run_rule,
    states_from,
)
from tensorplay.optim.optimizer import ParamsT

__all__ = ["SparseAdam"]


def _rule(param: Tensor, grad: Tensor, state: State, options: Options) -> None:
    (beta1, beta2), step = options["betas"], state["step"]
    average = state["exp_avg"].lerp_(grad, 1 - beta1)
    square = average_square_(state["exp_avg_sq"], grad, beta2)
    rate = options["lr"] * (1 - beta2**step) ** 0.5 / (1 - beta1**step)
    descend_(param, rate, average, square.sqrt() + options["eps"])


class SparseAdam(RuleOptimizer):
    """`Adam` that updates only the elements, and their means, that a sparse gradient lists."""

    _rule = staticmethod(_rule)
    _zeroed = ("exp_avg", "exp_avg_sq")
    _takes_complex = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "maximize": maximize}
        check_options(defaults, "eps")
        if not (lr > 0 and eps > 0):
            raise ValueError(f"Invalid learning rate or epsilon: {lr} and {eps} must exceed 0")
        super().__init__(params, defaults)
        for parameter in (p for group in self.param_groups for p in group["params"]):
            if parameter.is_sparse or parameter.is_complex():
                raise ValueError(
                    "SparseAdam requires dense, real parameters, but one is "
                    f"{parameter.layout} and {parameter.dtype}"
                )

    def _step_counter(self, count: Any) -> Any:
        return int(count)

    def _initial_state(self, param: Tensor, group: Options) -> State:
        return super()._initial_state(param, group) | {"step": 0}

    def _check_gradients(self, group: Options, parameters: list[Any]) -> None:
        if not all(parameter.grad.is_sparse for parameter in parameters):
            raise RuntimeError("SparseAdam does not support dense gradients; Adam does")


def sparse_adam(
    params: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    state_steps: list[int],
    *,
    eps: float,
    beta1: float,
    beta2: float,
    lr: float,
    maximize: bool,
) -> None:
    """One step of `SparseAdam` on lists of tensors. `state_steps` already count this step."""
    taken = [step - 1 for step in state_steps]
    states = states_from(params, step=taken, exp_avg=exp_avgs, exp_avg_sq=exp_avg_sqs)
    options = {"lr": lr, "betas": (beta1, beta2), "eps": eps, "maximize": maximize}
    run_rule(_rule, params, grads, states, options)
