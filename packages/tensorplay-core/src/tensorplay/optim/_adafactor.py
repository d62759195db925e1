"""Adafactor (Shazeer and Stern, 2018)."""

from __future__ import annotations

import math

import tensorplay as tp
from tensorplay import Tensor
from tensorplay.linalg import vector_norm
from tensorplay.optim._builtin import Options, State, check_options, check_range, host_scalar
from tensorplay.optim._elementwise import RuleOptimizer
from tensorplay.optim.optimizer import ParamsT

__all__ = ["Adafactor"]


def _root_mean_square(tensor: Tensor) -> Tensor:
    """In at least float32, because the norm of many halves overflows."""
    dtype = tp.promote_types(tensor.dtype, tp.float32)
    return vector_norm(tensor, dtype=dtype) / math.sqrt(tensor.numel())


def _rule(param: Tensor, grad: Tensor, state: State, options: Options) -> None:
    lr, step = options["lr"], state["step"]
    floor, least_scale = options["eps"]
    if floor is None:
        floor = tp.finfo(param.dtype).eps
    rate = _root_mean_square(param).clamp(min=least_scale) * min(lr, step**-0.5)
    if options["weight_decay"]:
        param.mul_(1 - lr * options["weight_decay"])
    square, weight = grad * grad, step ** options["beta2_decay"]
    if grad.ndim > 1:
        rows = state["row_var"].lerp_(square.mean(-1, keepdim=True), weight)
        columns = state["col_var"].lerp_(square.mean(-2, keepdim=True), weight)
        variance = rows / rows.mean(-2, keepdim=True).clamp(min=floor) * columns
    else:
        variance = state["variance"].lerp_(square, weight)
    update = variance.clamp(min=floor * floor).rsqrt_().mul_(grad)
    param.sub_(update.mul_(rate / (_root_mean_square(update) / options["d"]).clamp(min=1)))


class Adafactor(RuleOptimizer):
    """Saves memory by keeping a matrix's mean square gradient for each row and column only.

    Step `n` has the weight `n ** beta2_decay` in those means. The update is clipped to a root mean
    square of `d`, then scaled by `min(lr, n ** -0.5)` and by the parameter's own root mean square,
    or `eps[1]` if that is more. `eps[0]`, by default the dtype's, keeps divisors from zero.
    """

    _rule = staticmethod(_rule)
    _takes_complex = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "beta2_decay": beta2_decay,
            "eps": eps,
            "d": d,
            "weight_decay": weight_decay,
            "foreach": foreach,
            "maximize": maximize,
        }
        check_options(defaults, "weight_decay")
        check_range("epsilon1", eps[0] or 0)
        check_range("epsilon2", eps[1])
        if not beta2_decay <= 0:
            raise ValueError(f"Invalid beta2_decay: {beta2_decay}; it must be at most 0")
        if not d >= 1:
            raise ValueError(f"Invalid clipping threshold d: {d}; it must be at least 1")
        super().__init__(params, defaults)

    def _initial_state(self, param: Tensor, group: Options) -> State:
        if param.ndim < 2:
            return {"step": host_scalar(0), "variance": tp.zeros_like(param)}
        *batch, rows, columns = param.shape
        return {
            "step": host_scalar(0),
            "row_var": param.new_zeros((*batch, rows, 1)),
            "col_var": param.new_zeros((*batch, 1, columns)),
        }
