"""Adam."""

from __future__ import annotations

from typing import Any

import tensorplay as tp
from tensorplay import Tensor
from tensorplay._ops.optimizers import _adam_step
from tensorplay.optim._builtin import (
    GroupwiseOptimizer,
    check_implementation,
    check_range,
    run_update,
)
from tensorplay.optim.optimizer import ParamsT

__all__ = ["Adam"]


def _step_counter(value: Any) -> Tensor:
    return tp.tensor(float(value), dtype=tp.float32, device="cpu")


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
        check_range("learning rate", lr)
        check_range("epsilon value", eps)
        check_range("weight_decay value", weight_decay)
        if len(betas) != 2:
            raise ValueError(f"betas must be two numbers, but got {betas}")
        for index, beta in enumerate(betas):
            check_range(f"beta parameter at index {index}", beta, below=1)
        check_implementation(foreach, fused, differentiable)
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
        super().__init__(params, defaults)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # Checkpoints hold the count as an int, or as a tensor of any dtype and device.
        for saved in self.state.values():
            if isinstance(saved, dict) and "step" in saved:
                saved["step"] = _step_counter(saved["step"])

    def _update(self, group: dict[str, Any], parameters: list[Tensor]) -> None:
        if group["capturable"]:
            raise AssertionError("capturable=True is not supported: steps are counted on the CPU")
        states = [self.state[parameter] for parameter in parameters]
        amsgrad = group["amsgrad"]
        for parameter, state in zip(parameters, states, strict=True):
            if "step" not in state:
                state["step"] = _step_counter(0)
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
