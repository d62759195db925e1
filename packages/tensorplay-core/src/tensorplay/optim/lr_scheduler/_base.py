"""The base class of schedulers, and what they share."""

from __future__ import annotations

import contextlib
import math
import types
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from tensorplay import Tensor
from tensorplay.optim.optimizer import Optimizer, StateDict

# One for each group: numbers, or tensors where the optimizer's are.
Rates = list[Any]

EPOCH_DEPRECATION_WARNING = (
    "The epoch parameter in `scheduler.step()` is deprecated: call `scheduler.step()` without it. "
    "With it, the rate comes from the schedule's closed form and ignores other schedulers."
)


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def group_values(optimizer: Optimizer, option: str) -> Rates:
    return [_copied(group[option]) for group in optimizer.param_groups]


def set_rates(optimizer: Optimizer, rates: Iterable[Any]) -> None:
    """A rate that is a tensor stays the same tensor, as others may hold it."""
    for group, rate in zip(optimizer.param_groups, rates, strict=False):
        if isinstance(group["lr"], Tensor):
            group["lr"].fill_(float(rate))
        else:
            group["lr"] = rate


def _format_param(name: str, optimizer: Optimizer, param: Any) -> list[Any]:
    """A value for each group, from a list of them or from one for all."""
    count = len(optimizer.param_groups)
    values = param if isinstance(param, list | tuple) else [param] * count
    if len(values) != count:
        raise ValueError(f"{name} has {len(values)} values for {count} parameter groups")
    return [_copied(value) for value in values]


def check_optimizer(optimizer: Any) -> None:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"{type(optimizer).__name__} is not an Optimizer")


def check_choice(name: str, value: Any, choices: Iterable[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, but got {value!r}")


def check_count(name: str, value: Any) -> None:
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"Expected positive integer {name}, but got {value!r}")


def cosine_between(start: Any, end: Any, progress: float) -> Any:
    """Half a cosine wave, from `start` at progress 0 to `end` at 1."""
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


def callable_state(function: Any) -> StateDict | None:
    """What a state dict keeps of a user's callable: an object's attributes, but no code."""
    if isinstance(function, types.FunctionType) or not hasattr(function, "__dict__"):
        return None
    return dict(vars(function))


@contextlib.contextmanager
def _flag_raised(scheduler: LRScheduler, flag: str) -> Iterator[None]:
    setattr(scheduler, flag, True)
    try:
        yield
    finally:
        setattr(scheduler, flag, False)


def _enable_get_lr_call(scheduler: LRScheduler) -> contextlib.AbstractContextManager[None]:
    return _flag_raised(scheduler, "_get_lr_called_within_step")


def _warn_get_lr_called_within_step(lr_scheduler: LRScheduler) -> None:
    if not lr_scheduler._get_lr_called_within_step:
        warnings.warn("get_lr() is for step() to call; use `get_last_lr()`", stacklevel=3)


class LRScheduler:
    """The base class of schedulers. A subclass defines `get_lr`.

    `last_epoch` counts the steps taken, and `base_lrs` holds each group's `"initial_lr"`.
    Construction takes step 0, or the step after a given `last_epoch`.
    """

    _get_lr_called_within_step = False
    _is_initial = False
    _last_lr: Rates

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        check_optimizer(optimizer)
        self.optimizer = optimizer
        for position, group in enumerate(optimizer.param_groups):
            if last_epoch == -1:
                group.setdefault("initial_lr", _copied(group["lr"]))
            elif "initial_lr" not in group:
                raise KeyError(
                    f"param 'initial_lr' is not specified in param_groups[{position}]; to resume "
                    f"from last_epoch={last_epoch}, load the optimizer's state first"
                )
        self.base_lrs = group_values(optimizer, "initial_lr")
        self.last_epoch = last_epoch
        self._initial_step()

    def _initial_step(self) -> None:
        self._step_count = 0
        with _flag_raised(self, "_is_initial"):
            self.step()

    def state_dict(self) -> StateDict:
        """Every attribute but the optimizer, whose state is saved on its own."""
        return {name: value for name, value in vars(self).items() if name != "optimizer"}

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Continue from a saved state. The current rates come with the optimizer's state."""
        vars(self).update(state_dict)

    def get_last_lr(self) -> Rates:
        """The rate that the last step gave each group."""
        return self._last_lr

    def get_lr(self) -> Rates:
        """Each group's rate for step `last_epoch`, while the groups still hold the one before."""
        raise NotImplementedError(f"{type(self).__name__} does not define get_lr()")

    def step(self, epoch: int | None = None) -> None:
        """Advance the schedule by one step, and set the optimizer's rates."""
        # Only a hooked step records that it ran.
        watched = getattr(self.optimizer.step, "hooked", False)
        if self._step_count == 1 and watched and not self.optimizer._opt_called:
            warnings.warn(
                "Detected call of `lr_scheduler.step()` before `optimizer.step()`, which skips "
                "the schedule's first rate",
                stacklevel=2,
            )
        self._step_count += 1
        if epoch is not None:
            warnings.warn(EPOCH_DEPRECATION_WARNING, stacklevel=2)
        self._update_lr(epoch)

    def _update_lr(self, epoch: int | None = None) -> None:
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        rates = self.get_lr if epoch is None else getattr(self, "_get_closed_form_lr", self.get_lr)
        with _enable_get_lr_call(self):
            self._publish(rates())

    def _publish(self, rates: Rates) -> None:
        set_rates(self.optimizer, rates)
        self._last_lr = group_values(self.optimizer, "lr")


class _LRScheduler(LRScheduler):
    """The former name of `LRScheduler`."""
