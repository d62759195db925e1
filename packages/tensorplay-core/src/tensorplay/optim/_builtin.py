"""What the built-in optimizers share: checks of their options, and the frame of a step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorplay as tp
from tensorplay import Tensor
from tensorplay.optim.optimizer import Optimizer


def check_range(name: str, value: Any, below: float | None = None) -> None:
    """Require one number that is at least zero and, if given, less than `below`."""
    if isinstance(value, Tensor) and value.numel() != 1:
        raise ValueError(f"Invalid {name}: a Tensor must have 1 element, not {value.numel()}")
    if not (value >= 0 and (below is None or value < below)):
        limit = "" if below is None else f" and less than {below}"
        raise ValueError(f"Invalid {name}: {value}; it must be at least 0{limit}")


def check_implementation(foreach: bool | None, fused: bool | None, differentiable: bool) -> None:
    """Refuse the combinations that PyTorch does."""
    if fused and (foreach or differentiable):
        other = "foreach" if foreach else "differentiable"
        raise RuntimeError(f"`fused` and `{other}` cannot both be True")


def run_update(
    update: Any, group: dict[str, Any], tensors: Any, numbers: Any, *flags: bool
) -> None:
    """Run a fused update, or the ordinary ops behind it if the step must be differentiable."""
    if group["differentiable"]:
        numbers = [n.reshape(()) if isinstance(n, Tensor) else n for n in numbers]
        update.decomposition(*tensors, *numbers, *flags)
    else:
        update(*tensors, *map(float, numbers), *flags)


class GroupwiseOptimizer(Optimizer):
    """An optimizer that calls its closure once, then updates each group on its own."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # A checkpoint from an older PyTorch lacks the newer options.
        for group in self.param_groups:
            for option, default in self.defaults.items():
                group.setdefault(option, default)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters that have a gradient, and return the loss from `closure`."""
        loss = None
        if closure is not None:
            with tp.enable_grad():
                loss = closure()
        for group in self.param_groups:
            parameters = [p for p in group["params"] if p.grad is not None]
            if parameters:
                with tp.set_grad_enabled(bool(group["differentiable"])):
                    self._update(group, parameters)
        return loss

    def _update(self, group: dict[str, Any], parameters: list[Tensor]) -> None:
        raise NotImplementedError
