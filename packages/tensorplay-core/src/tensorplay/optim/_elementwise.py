"""The frame of the optimizers that are a rule for one parameter, written in ordinary ops.

A rule, `rule(param, grad, state, options)`, updates the parameter and the state's tensors in
place. It gets real, dense tensors and a gradient to descend along, with `state["step"]` already
advanced and given as a number. Everything else is dealt with here.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorplay as tp
from tensorplay import Tensor
from tensorplay._ops.optimizers import _as_real
from tensorplay.optim._builtin import GroupwiseOptimizer, Options, State, host_scalar, number

Rule = Callable[[Tensor, Tensor, State, Options], None]


def add_scaled_(target: Tensor, scale: Any, tensor: Tensor) -> Tensor:
    """`target += scale * tensor`, where `scale` may be a tensor that needs a gradient."""
    if isinstance(scale, Tensor):
        return target.add_(tensor * scale)
    return target.add_(tensor, alpha=scale)


def descend_(param: Tensor, rate: Any, numerator: Tensor, denominator: Tensor) -> None:
    """`param -= rate * numerator / denominator`."""
    if isinstance(rate, Tensor):
        param.sub_(numerator / denominator * rate)
    else:
        param.addcdiv_(numerator, denominator, value=-rate)


def average_square_(average: Tensor, tensor: Tensor, decay: Any) -> Tensor:
    """Move a running mean towards the square of `tensor`."""
    return average.lerp_(tensor * tensor, 1 - decay)


def with_weight_decay(param: Tensor, grad: Tensor, options: Options) -> Tensor:
    """The gradient with an L2 penalty's added; decoupled decay shrinks `param` instead."""
    decay = options["weight_decay"]
    if not decay:
        return grad
    if options.get("decoupled_weight_decay"):
        param.mul_(1 - options["lr"] * decay)
        return grad
    if isinstance(decay, Tensor):
        return grad + decay * param.clone()
    return grad.add(param, alpha=decay)


def filled_like(param: Tensor, value: Any) -> Tensor:
    """`value` for each real number in `param`."""
    filled = tp.empty_like(param)
    _as_real(filled).fill_(number(value))
    return filled


def _run_on_copies(
    rule: Rule, param: Tensor, grad: Tensor, state: State, options: Options, index: Any
) -> None:
    """Run the rule on a copy of `tensor[index]` for each tensor, then write the copies back."""
    tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
    copies = {name: tensor[index].clone() for name, tensor in tensors.items()}
    updated = param[index].clone()
    rule(updated, grad, state | copies, options)
    param[index] = updated
    for name, tensor in tensors.items():
        tensor[index] = copies[name]


def _run(rule: Rule, param: Tensor, grad: Tensor, state: State, options: Options) -> None:
    index: Any = None
    if grad.is_sparse:
        grad = grad.coalesce()
        index, grad = tuple(grad.indices()), grad.values()
    elif options.get("differentiable"):
        # The graph saves tensors that the next step would overwrite.
        index = ...
    if param.is_complex():
        param, grad = _as_real(param), _as_real(grad)
        state = {k: _as_real(v) if isinstance(v, Tensor) else v for k, v in state.items()}
    if options.get("maximize"):
        grad = -grad
    if index is None:
        rule(param, grad, state, options)
    else:
        _run_on_copies(rule, param, grad, state, options, index)


def run_rule(
    rule: Rule,
    params: Sequence[Tensor],
    grads: Sequence[Any],
    states: Sequence[State],
    options: Options,
) -> None:
    """One step for each parameter. A sparse gradient updates only the elements that it lists."""
    options = {name: number(value) for name, value in options.items()}
    for param, grad, state in zip(params, grads, states, strict=True):
        if "step" in state:
            state["step"] += 1
            state = state | {"step": float(state["step"])}
        _run(rule, param, grad, state, options)


def states_from(params: Sequence[Tensor], **columns: Sequence[Any]) -> list[State]:
    """A state for each parameter, from a functional form's lists. An empty list is unused."""
    for name, column in columns.items():
        if len(column) not in (0, len(params)):
            raise ValueError(f"{len(params)} parameters need as many of {name}, not {len(column)}")
    return [
        {name: column[position] for name, column in columns.items() if column}
        for position in range(len(params))
    ]


class RuleOptimizer(GroupwiseOptimizer):
    """An optimizer given by its `_rule` and its initial state."""

    _rule: Any
    _zeroed: tuple[str, ...] = ()

    def _initial_state(self, param: Tensor, group: Options) -> State:
        return {"step": host_scalar(0)} | {name: tp.zeros_like(param) for name in self._zeroed}

    def _state_of(self, param: Tensor, group: Options) -> State:
        state: State = self.state[param]
        if not state:
            state.update(self._initial_state(param, group))
        return state

    def _update(self, group: Options, parameters: list[Tensor]) -> None:
        states = [self._state_of(parameter, group) for parameter in parameters]
        run_rule(self._rule, parameters, [p.grad for p in parameters], states, group)
