"""Muon (Jordan and others, 2024)."""

from __future__ import annotations

import math
from typing import Any

import tensorplay as tp
from tensorplay import Tensor
from tensorplay.linalg import vector_norm
from tensorplay.optim._builtin import Options, State, check_options
from tensorplay.optim._elementwise import RuleOptimizer
from tensorplay.optim.optimizer import ParamsT

__all__ = ["Muon"]

_RATE_SCALES = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / max(columns, 1))),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
}


def _orthogonalized(matrix: Tensor, options: Options) -> Tensor:
    """Newton-Schulz iteration: an odd polynomial drives each singular value towards 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalized(matrix.t(), options).t()
    linear, cubic, quintic = options["ns_coefficients"]
    x = matrix.to(tp.bfloat16)
    x = x / vector_norm(x).clamp(min=options["eps"])
    for _ in range(options["ns_steps"]):
        gram = x @ x.t()
        x = x.addmm(gram.addmm(gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x


def _check_group(group: Options) -> None:
    for parameter in group["params"]:
        if parameter.ndim != 2:
            shape = tuple(parameter.shape)
            raise ValueError(f"Muon only supports 2D parameters, but one has shape {shape}")
    if (name := group["adjust_lr_fn"]) is not None and name not in _RATE_SCALES:
        raise ValueError(f"adjust_lr_fn must be one of {list(_RATE_SCALES)}, but got {name!r}")


def _rule(param: Tensor, grad: Tensor, state: State, options: Options) -> None:
    lr, momentum = options["lr"], options["momentum"]
    velocity = state["momentum_buffer"].lerp_(grad, 1 - momentum)
    direction = grad.lerp(velocity, momentum) if options["nesterov"] else velocity
    scale = _RATE_SCALES[options["adjust_lr_fn"] or "original"](*param.shape)
    update = _orthogonalized(direction, options)
    param.mul_(1 - lr * options["weight_decay"]).add_(update, alpha=-lr * scale)


class Muon(RuleOptimizer):
    """Momentum for matrices, whose update is made nearly orthogonal in bfloat16.

    `adjust_lr_fn` scales the rate by the matrix's shape: `"original"`, the default, or
    `"match_rms_adamw"`, which lets the rates tuned for `AdamW` serve. Weight decay is decoupled.
    """

    _rule = staticmethod(_rule)
    _takes_complex = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
        }
        check_options(defaults, "momentum", "weight_decay")
        super().__init__(params, defaults)
        for group in self.param_groups:
            _check_group(group)

    def _check_gradients(self, group: Options, parameters: list[Any]) -> None:
        super()._check_gradients(group, parameters)
        _check_group(group)
        if (steps := group["ns_steps"]) >= 100:
            raise ValueError(f"ns_steps must be less than 100, but got {steps}")
        if len(coefficients := group["ns_coefficients"]) != 3:
            raise ValueError(f"ns_coefficients must be three numbers, but got {coefficients}")

    def _initial_state(self, param: Tensor, group: Options) -> State:
        return {"momentum_buffer": tp.zeros_like(param)}
