"""Stochastic gradient descent."""

from __future__ import annotations

from typing import Any

import tensorplay as tp
from tensorplay import Tensor
from tensorplay._ops.optimizers import _sgd_step
from tensorplay.optim._builtin import (
    GroupwiseOptimizer,
    check_implementation,
    check_range,
    run_update,
)
from tensorplay.optim.optimizer import ParamsT

__all__ = ["SGD"]


def _momentum_buffer(parameter: Any, weight_decay: Any) -> Tensor:
    """Sparse for a sparse gradient, unless weight decay adds every element to that."""
    sparse = parameter.grad.is_sparse and not weight_decay
    return tp.empty_like(parameter.grad if sparse else parameter)


class SGD(GroupwiseOptimizer):
    """Gradient descent, with optional momentum and L2 `weight_decay`.

    The momentum buffer starts as the first gradient, then becomes
    `momentum * buffer + (1 - dampening) * gradient`. The update is one fused op whatever
    `foreach` and `fused` say, unless it must be `differentiable`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        check_range("learning rate", lr)
        check_range("momentum value", momentum)
        check_range("weight_decay value", weight_decay)
        check_implementation(foreach, fused, differentiable)
        if nesterov and (momentum == 0 or dampening != 0):
            raise ValueError(
                f"Nesterov momentum requires a momentum and zero dampening, "
                f"but got {momentum=} and {dampening=}"
            )
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
            "foreach": foreach,
            "differentiable": differentiable,
            "fused": fused,
        }
        super().__init__(params, defaults)

    def _update(self, group: dict[str, Any], parameters: list[Tensor]) -> None:
        numbers = (group["lr"], group["momentum"], group["dampening"], group["weight_decay"])

        def run(chosen: list[Tensor], buffers: list[Tensor], first: bool) -> None:
            tensors = (chosen, [parameter.grad for parameter in chosen], buffers)
            flags = (bool(group["nesterov"]), bool(group["maximize"]), first)
            run_update(_sgd_step, group, tensors, numbers, *flags)

        if group["momentum"] == 0:
            run(parameters, [], first=False)
            return
        new, moving, buffers = [], [], []
        for parameter in parameters:
            if (buffer := self.state[parameter].get("momentum_buffer")) is None:
                new.append(parameter)
                continue
            moving.append(parameter)
            buffers.append(buffer)
        if moving:
            run(moving, buffers, first=False)
        if new:
            buffers = [_momentum_buffer(parameter, group["weight_decay"]) for parameter in new]
            run(new, buffers, first=True)
            for parameter, buffer in zip(new, buffers, strict=True):
                self.state[parameter]["momentum_buffer"] = buffer
