"""Adam with decoupled weight decay."""

from __future__ import annotations

from typing import Any

from tensorplay import Tensor
from tensorplay.optim.adam import Adam
from tensorplay.optim.optimizer import ParamsT

__all__ = ["AdamW"]


class AdamW(Adam):
    """`Adam` that multiplies each parameter by `1 - lr * weight_decay` before its update."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            maximize=maximize,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # Loading a checkpoint of plain Adam must not turn this optimizer into one.
        for group in self.param_groups:
            group["decoupled_weight_decay"] = True
