"""Adagrad (Duchi, Hazan and Singer, 2011)."""

from __future__ import annotations

from typing import Any

from tensorplay import Tensor
from tensorplay.optim._builtin import Options, State, check_options, host_scalar, unscaled
from tensorplay.optim._elementwise import (
    RuleOptimizer,
    descend_,
    filled_like,
    run_rule,
    states_from,
    with_weight_decay,
)
from tensorplay.optim.optimizer import ParamsT

__all__ = ["Adagrad", "adagrad"]


def _check_sparse_decay(grads: list[Any], weight_decay: Any) -> None:
    if weight_decay and any(grad.is_sparse for grad in grads):
        raise RuntimeError(f"weight_decay={weight_decay} is not compatible with sparse gradients")


def _rule(param: Tensor, grad: Tensor, state: State, options: Options) -> None:
    grad = with_weight_decay(param, grad, options)
    rate = options["lr"] / (1 + (state["step"] - 1) * options["lr_decay"])
    descend_(param, rate, grad, state["sum"].addcmul_(grad, grad).sqrt() + options["eps"])


class Adagrad(RuleOptimizer):
    """Divides the gradient by the root of the sum of all its squares so far.

    The rate after `n` steps is `lr / (1 + n * lr_decay)`. Gradients may be sparse if there is no
    `weight_decay`.
    """

    _rule = staticmethod(_rule)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "lr_decay": lr_decay,
            "eps": eps,
            "weight_decay": weight_decay,
            "initial_accumulator_value": initial_accumulator_value,
            "foreach": foreach,
            "maximize": maximize,
            "differentiable": differentiable,
            "fused": fused,
        }
        check_options(defaults, "lr_decay", "weight_decay", "initial_accumulator_value", "eps")
        super().__init__(params, defaults)
        # The sums exist from the start, so that share_memory() can be called before forking.
        for group in self.param_groups:
            for parameter in group["params"]:
                self._state_of(parameter, group)

    def _initial_state(self, param: Tensor, group: Options) -> State:
        start = filled_like(param, self.defaults["initial_accumulator_value"])
        return {"step": host_scalar(0), "sum": start}

    def _check_gradients(self, group: Options, parameters: list[Any]) -> None:
        _check_sparse_decay([parameter.grad for parameter in parameters], group["weight_decay"])

    def share_memory(self) -> None:
        """Move the sums to shared memory, for several processes to update."""
        for group in self.param_groups:
            for parameter in group["params"]:
                self._state_of(parameter, group)["sum"].share_memory_()


def adagrad(
    params: list[Tensor],
    grads: list[Tensor],
    state_sums: list[Tensor],
    state_steps: list[Tensor],
    fused: bool | None = None,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
    has_sparse_grad: bool = False,
    foreach: bool | None = None,
    differentiable: bool = False,
    has_complex: bool = False,
    *,
    lr: float | Tensor,
    weight_decay: float,
    lr_decay: float,
    eps: float,
    maximize: bool,
) -> None:
    """One step of `Adagrad` on lists of tensors."""
    _check_sparse_decay(grads, weight_decay)
    if (ready := unscaled(grads, grad_scale, found_inf)) is None:
        return
    states = states_from(params, step=state_steps, sum=state_sums)
    options = {
        "lr": lr,
        "weight_decay": weight_decay,
        "lr_decay": lr_decay,
        "eps": eps,
        "maximize": maximize,
        "differentiable": differentiable,
    }
    run_rule(_rule, params, ready, states, options)
