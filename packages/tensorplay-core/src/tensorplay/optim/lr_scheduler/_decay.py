"""Schedules that scale the rate, by a formula or by the user's function."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from tensorplay.optim.lr_scheduler._base import (
    LRScheduler,
    Rates,
    _format_param,
    _warn_get_lr_called_within_step,
    callable_state,
    cosine_between,
    group_values,
)
from tensorplay.optim.optimizer import Optimizer, StateDict

_Function = Callable[[int], float]


class _UserSchedule(LRScheduler):
    def __init__(
        self, optimizer: Optimizer, lr_lambda: _Function | list[_Function], last_epoch: int = -1
    ) -> None:
        self.lr_lambdas = _format_param("lr_lambda", optimizer, lr_lambda)
        for function in self.lr_lambdas:
            if not callable(function):
                raise TypeError(f"lr_lambda should be a function, but got {function!r}")
        super().__init__(optimizer, last_epoch)

    def state_dict(self) -> StateDict:
        return super().state_dict() | {"lr_lambdas": list(map(callable_state, self.lr_lambdas))}

    def load_state_dict(self, state_dict: StateDict) -> None:
        for function, saved in zip(self.lr_lambdas, state_dict["lr_lambdas"], strict=False):
            if saved:
                vars(function).update(saved)
        super().load_state_dict(state_dict | {"lr_lambdas": self.lr_lambdas})

    def _scaled(self, rates: Rates) -> Rates:
        pairs = zip(rates, self.lr_lambdas, strict=True)
        return [rate * function(self.last_epoch) for rate, function in pairs]


class LambdaLR(_UserSchedule):
    """The initial rate times `lr_lambda(step)`. A list gives each group its own function."""

    def get_lr(self) -> Rates:
        _warn_get_lr_called_within_step(self)
        return self._scaled(self.base_lrs)


class MultiplicativeLR(_UserSchedule):
    """The previous rate times `lr_lambda(step)`. A list gives each group its own function."""

    def get_lr(self) -> Rates:
        _warn_get_lr_called_within_step(self)
        rates = group_values(self.optimizer, "lr")
        return rates if self._is_initial else self._scaled(rates)


class _FactorSchedule(LRScheduler):
    """The initial rate times `_factor(step)`.

    A step multiplies the current rate by `_ratio(step)`, so other changes to the rate carry on.
    """

    def _factor(self, step: int) -> Any:
        raise NotImplementedError

    def _ratio(self, step: int) -> Any:
        raise NotImplementedError

    def get_lr(self) -> Rates:
        _warn_get_lr_called_within_step(self)
        ratio = self._ratio(self.last_epoch)
        return [group["lr"] * ratio for group in self.optimizer.param_groups]

    def _get_closed_form_lr(self) -> Rates:
        return [rate * self._factor(self.last_epoch) for rate in self.base_lrs]


class StepLR(_FactorSchedule):
    """Multiplies the rate by `gamma` every `step_size` steps."""

    def __init__(
        self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer, last_epoch)

    def _factor(self, step: int) -> Any:
        return self.gamma ** (step // self.step_size)

    def _ratio(self, step: int) -> Any:
        return self.gamma if step and step % self.step_size == 0 else 1


class MultiStepLR(_FactorSchedule):
    """Multiplies the rate by `gamma` at each step in `milestones`, as often as it is listed."""

    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Iterable[int],
        gamma: float = 0.1,
        last_epoch: int = -1,
    ) -> None:
        self.milestones, self.gamma = Counter(milestones), gamma
        super().__init__(optimizer, last_epoch)

    def _factor(self, step: int) -> Any:
        return self.gamma ** sum(count for at, count in self.milestones.items() if at <= step)

    def _ratio(self, step: int) -> Any:
        return self.gamma ** self.milestones[step] if step in self.milestones else 1


class ConstantLR(_FactorSchedule):
    """Holds the rate at `factor` times its value for the first `total_iters` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        factor: float = 1.0 / 3,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        if not 0 <= factor <= 1:
            raise ValueError(f"factor must be from 0 to 1, but got {factor}")
        self.factor, self.total_iters = factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _factor(self, step: int) -> Any:
        return self.factor if step < self.total_iters else 1

    def _ratio(self, step: int) -> Any:
        if step == 0:
            return self.factor
        return 1 / self.factor if step == self.total_iters else 1


class LinearLR(_FactorSchedule):
    """Scales the rate by a factor that moves evenly to `end_factor` in `total_iters` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1.0 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        if not 0 < start_factor <= 1:
            raise ValueError(f"start_factor must be above 0 and at most 1, but got {start_factor}")
        if not 0 <= end_factor <= 1:
            raise ValueError(f"end_factor must be from 0 to 1, but got {end_factor}")
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _factor(self, step: int) -> Any:
        progress = min(step / self.total_iters, 1)
        return self.start_factor * (1 - progress) + self.end_factor * progress

    def _ratio(self, step: int) -> Any:
        if step == 0:
            return self.start_factor
        if self._is_initial or step > self.total_iters:
            return 1
        return self._factor(step) / self._factor(step - 1)


class ExponentialLR(_FactorSchedule):
    """Multiplies the rate by `gamma` at every step."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def _factor(self, step: int) -> Any:
        return self.gamma**step

    def _ratio(self, step: int) -> Any:
        return 1 if self._is_initial else self.gamma


class PolynomialLR(_FactorSchedule):
    """Scales the rate by the fraction of `total_iters` that is left, raised to `power`."""

    def __init__(
        self, optimizer: Optimizer, total_iters: int = 5, power: float = 1.0, last_epoch: int = -1
    ) -> None:
        self.total_iters, self.power = total_iters, power
        super().__init__(optimizer, last_epoch)

    def _factor(self, step: int) -> Any:
        return max(1 - step / self.total_iters, 0) ** self.power

    def _ratio(self, step: int) -> Any:
        left = self.total_iters - step
        return 1 if self._is_initial or left < 0 else (left / (left + 1)) ** self.power


class CosineAnnealingLR(LRScheduler):
    """Follows a cosine down to `eta_min` in `T_max` steps, and up again after that."""

    def __init__(
        self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> Rates:
        _warn_get_lr_called_within_step(self)
        rates, step = group_values(self.optimizer, "lr"), self.last_epoch
        if self._is_initial:
            return rates
        if self._step_count == 1 and step > 0:
            return self._get_closed_form_lr()
        before, now = (1 + math.cos(math.pi * at / self.T_max) for at in (step - 1, step))
        if (step - 1) % (2 * self.T_max) == self.T_max:
            # At the bottom there is no height left to scale.
            pairs = zip(rates, self.base_lrs, strict=True)
            return [rate + (base - self.eta_min) * now / 2 for rate, base in pairs]
        return [self.eta_min + (rate - self.eta_min) * (now / before) for rate in rates]

    def _get_closed_form_lr(self) -> Rates:
        progress = self.last_epoch / self.T_max
        return [cosine_between(base, self.eta_min, progress) for base in self.base_lrs]
