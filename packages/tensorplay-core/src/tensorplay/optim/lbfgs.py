"""Limited-memory BFGS (Liu and Nocedal, 1989)."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorplay as tp
from tensorplay import Tensor
from tensorplay._ops.optimizers import _as_real
from tensorplay.optim._builtin import State, check_options
from tensorplay.optim._line_search import Point, strong_wolfe
from tensorplay.optim.optimizer import Optimizer, ParamsT

__all__ = ["LBFGS"]

_HISTORY = ("old_dirs", "old_stps", "ro")


def _largest(vector: Tensor) -> float:
    return float(vector.abs().max())


def _remember(state: State, grad: Tensor, history_size: int) -> None:
    """Record the last move and how it changed the gradient, if the loss curved upwards there."""
    change, move = grad - state["prev_flat_grad"], state["d"] * state["t"]
    curvature = change.dot(move)
    if curvature > 1e-10:
        for name, newest in zip(_HISTORY, (change, move, 1 / curvature), strict=True):
            state[name].append(newest)
            del state[name][: max(len(state[name]) - history_size, 0)]
        state["H_diag"] = curvature / change.dot(change)


def _direction(state: State, grad: Tensor) -> Tensor:
    """Minus the estimated inverse Hessian times the gradient, by the two-loop recursion."""
    history = list(zip(*(state[name] for name in _HISTORY), strict=True))
    direction, weights = -grad, []
    for change, move, inverse_curvature in reversed(history):
        weights.append(move.dot(direction) * inverse_curvature)
        direction.sub_(change, alpha=float(weights[-1]))
    direction.mul_(state["H_diag"])
    for change, move, inverse_curvature in history:
        direction.add_(move, alpha=float(weights.pop() - change.dot(direction) * inverse_curvature))
    return direction


class LBFGS(Optimizer):
    """A quasi-Newton method that estimates curvature from its last `history_size` moves.

    One `step` makes up to `max_iter` moves and `max_eval` calls of its closure. It stops sooner
    when the gradient is within `tolerance_grad`, or the progress within `tolerance_change`.
    `line_search_fn` is None or `"strong_wolfe"`. The parameters form one group on one device.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "max_iter": max_iter,
            "max_eval": max_iter * 5 // 4 if max_eval is None else max_eval,
            "tolerance_grad": tolerance_grad,
            "tolerance_change": tolerance_change,
            "history_size": history_size,
            "line_search_fn": line_search_fn,
        }
        check_options(defaults)
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_groups:
            raise ValueError("LBFGS doesn't support per-parameter options (parameter groups)")
        super().add_param_group(param_group)

    @property
    def _params(self) -> list[Tensor]:
        return list(self.param_groups[0]["params"])

    def _gather_flat_grad(self) -> Tensor:
        grads = (tp.zeros_like(p) if p.grad is None else p.grad for p in self._params)
        return tp.cat([_as_real(g.to_dense() if g.is_sparse else g).reshape(-1) for g in grads])

    def _add_grad(self, step_size: float, update: Tensor) -> None:
        params = [_as_real(parameter) for parameter in self._params]
        for param, part in zip(params, update.split([p.numel() for p in params]), strict=True):
            param.add_(part.view(param.shape), alpha=step_size)

    def _evaluate(self, closure: Callable[[], Any], state: State) -> tuple[Any, Tensor]:
        with tp.enable_grad():
            loss = closure()
        state["func_evals"] += 1
        return loss, self._gather_flat_grad()

    def _search(
        self, closure: Callable[[], Any], state: State, start: Point, retries: int
    ) -> Point:
        direction, origin = state["d"], [parameter.clone() for parameter in self._params]

        def evaluate(t: float) -> Point:
            self._add_grad(t, direction)
            try:
                loss, grad = self._evaluate(closure, state)
            finally:
                for parameter, saved in zip(self._params, origin, strict=True):
                    parameter.copy_(saved)
            return Point(t, float(loss), float(grad.dot(direction)), grad)

        return strong_wolfe(evaluate, start, state["t"], _largest(direction), retries)

    @tp.no_grad()
    def step(self, closure: Callable[[], Any]) -> Any:  # type: ignore[override]
        """Minimize `closure`, which computes the loss and its gradients; return its first loss."""
        group, state = self.param_groups[0], self.state[self._params[0]]
        if (search := group["line_search_fn"]) not in (None, "strong_wolfe"):
            raise RuntimeError(f"only 'strong_wolfe' is supported as a line search, not {search!r}")
        state.setdefault("func_evals", 0)
        state.setdefault("n_iter", 0)
        last_eval, tolerance = state["func_evals"] + group["max_eval"], group["tolerance_change"]
        first_loss, grad = self._evaluate(closure, state)
        loss = float(first_loss)
        for moves_left in reversed(range(group["max_iter"])):
            if _largest(grad) <= group["tolerance_grad"]:
                break
            t = float(group["lr"])
            if state["n_iter"]:
                _remember(state, grad, group["history_size"])
            else:
                state.update(old_dirs=[], old_stps=[], ro=[], H_diag=1)
                t /= max(1.0, float(grad.abs().sum()))
            direction = _direction(state, grad)
            state["n_iter"] += 1
            state.update(d=direction, t=t, prev_flat_grad=grad, prev_loss=loss)
            if (slope := float(grad.dot(direction))) > -tolerance:
                break
            if search:
                retries = last_eval - state["func_evals"]
                t, loss, _, grad = self._search(
                    closure, state, Point(0, loss, slope, grad), retries
                )
                state["t"] = t
            self._add_grad(t, direction)
            if moves_left and not search:
                value, grad = self._evaluate(closure, state)
                loss = float(value)
            if (
                state["func_evals"] >= last_eval
                or _largest(direction) * abs(t) <= tolerance
                or abs(loss - state["prev_loss"]) < tolerance
            ):
                break
        return first_loss
