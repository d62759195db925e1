"""Schedules whose rate rises as well as falls."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

from tensorplay.optim.lr_scheduler._base import (
    LRScheduler,
    Rates,
    _enable_get_lr_call,
    _format_param,
    _warn_get_lr_called_within_step,
    callable_state,
    check_choice,
    check_count,
    check_optimizer,
    cosine_between,
    set_rates,
)
from tensorplay.optim.optimizer import Optimizer, StateDict

_PerGroup = float | list[float]


class CosineAnnealingWarmRestarts(LRScheduler):
    """Follows a cosine down to `eta_min`, then jumps back up (Loshchilov and Hutter, 2017).

    The first descent takes `T_0` steps, and each is `T_mult` times as long as the one before.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        T_0: int,
        T_mult: int = 1,
        eta_min: float = 0.0,
        last_epoch: int = -1,
    ) -> None:
        check_count("T_0", T_0)
        check_count("T_mult", T_mult)
        if not isinstance(eta_min, float | int):
            raise ValueError(f"eta_min must be a number, but got {eta_min!r}")
        self.T_0, self.T_i, self.T_mult, self.eta_min = T_0, T_0, T_mult, eta_min
        self.T_cur: float = last_epoch
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> Rates:
        _warn_get_lr_called_within_step(self)
        return [cosine_between(base, self.eta_min, self.T_cur / self.T_i) for base in self.base_lrs]

    def step(self, epoch: float | None = None) -> None:
        """Advance by one step, or go to `epoch`, which may be fractional."""
        if epoch is None and self.last_epoch >= 0:
            epoch, position, length = self.last_epoch + 1, self.T_cur + 1, self.T_i
            if position >= length:
                position, length = position % length, length * self.T_mult
        else:
            epoch = position = epoch or 0
            length = self.T_0
        if not 0 <= epoch < math.inf:
            raise ValueError(f"Expected non-negative epoch, but got {epoch}")
        while self.T_mult > 1 and position >= length:
            position, length = position - length, length * self.T_mult
        self.T_cur, self.T_i, self.last_epoch = position % length, length, math.floor(epoch)
        with _enable_get_lr_call(self):
            self._publish(self.get_lr())


class _MomentumCycle(LRScheduler):
    """A schedule that can move the momentum, or Adam's first beta, against the rate."""

    def _start_momentum(self, optimizer: Optimizer, lowest: Any, highest: Any, fresh: bool) -> None:
        self.use_beta1 = "betas" in optimizer.defaults
        if not self.use_beta1 and "momentum" not in optimizer.defaults:
            raise ValueError(
                f"cycle_momentum needs an optimizer with momentum or betas, but "
                f"{type(optimizer).__name__} has neither"
            )
        lowest = _format_param("base_momentum", optimizer, lowest)
        highest = _format_param("max_momentum", optimizer, highest)
        if fresh:
            for group, low, high in zip(optimizer.param_groups, lowest, highest, strict=True):
                group.update(max_momentum=high, base_momentum=low)

    def _set_momentum(self, group: dict[str, Any], momentum: float) -> None:
        if self.use_beta1:
            group["betas"] = (momentum, *group["betas"][1:])
        else:
            group["momentum"] = momentum


class CyclicLR(_MomentumCycle):
    """Moves the rate from `base_lr` up to `max_lr` and back, over and over (Smith, 2017).

    `mode` keeps the peaks level (`"triangular"`), halves them each cycle (`"triangular2"`), or
    scales them by `gamma ** step` (`"exp_range"`). A `scale_fn` of the cycle's number, or of the
    step if `scale_mode` is `"iterations"`, takes its place.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        base_lr: _PerGroup,
        max_lr: _PerGroup,
        step_size_up: int = 2000,
        step_size_down: int | None = None,
        mode: str = "triangular",
        gamma: float = 1.0,
        scale_fn: Callable[[float], float] | None = None,
        scale_mode: str = "cycle",
        cycle_momentum: bool = True,
        base_momentum: _PerGroup = 0.8,
        max_momentum: _PerGroup = 0.9,
        last_epoch: int = -1,
    ) -> None:
        check_optimizer(optimizer)
        if scale_fn is None:
            check_choice("mode", mode, ("triangular", "triangular2", "exp_range"))
            scale_mode = "iterations" if mode == "exp_range" else "cycle"
        base_lrs = _format_param("base_lr", optimizer, base_lr)
        self.max_lrs = _format_param("max_lr", optimizer, max_lr)
        down = step_size_up if step_size_down is None else step_size_down
        self.total_size = float(step_size_up + down)
        self.step_ratio = step_size_up / self.total_size
        self.mode, self.gamma, self.scale_mode = mode, gamma, scale_mode
        self._scale_fn_custom, self.cycle_momentum = scale_fn, cycle_momentum
        if cycle_momentum:
            self._start_momentum(optimizer, base_momentum, max_momentum, last_epoch == -1)
            self.base_momentums = _format_param("base_momentum", optimizer, base_momentum)
            self.max_momentums = _format_param("max_momentum", optimizer, max_momentum)
        if last_epoch == -1:
            set_rates(optimizer, base_lrs)
        super().__init__(optimizer, last_epoch)
        self.base_lrs = base_lrs

    def scale_fn(self, x: float) -> float:
        """The height of the peak at cycle or step `x`, as a fraction of the full range."""
        if self._scale_fn_custom is not None:
            return self._scale_fn_custom(x)
        decay = {"triangular": 1.0, "triangular2": 0.5, "exp_range": self.gamma}[self.mode]
        return float(decay ** (x if self.mode == "exp_range" else x - 1))

    def get_lr(self) -> Rates:
        _warn_get_lr_called_within_step(self)
        cycles, into = divmod(self.last_epoch, self.total_size)
        progress, peak = into / self.total_size, self.step_ratio
        height = progress / peak if progress < peak else (1 - progress) / (1 - peak)
        height *= self.scale_fn(int(cycles) + 1 if self.scale_mode == "cycle" else self.last_epoch)
        if self.cycle_momentum:
            ranges = (self.optimizer.param_groups, self.base_momentums, self.max_momentums)
            for group, low, high in zip(*ranges, strict=True):
                self._set_momentum(group, high - (high - low) * height)
        pairs = zip(self.base_lrs, self.max_lrs, strict=True)
        return [low + (high - low) * height for low, high in pairs]

    def state_dict(self) -> StateDict:
        return super().state_dict() | {"_scale_fn_custom": callable_state(self._scale_fn_custom)}

    def load_state_dict(self, state_dict: StateDict) -> None:
        if saved := state_dict["_scale_fn_custom"]:
            vars(self._scale_fn_custom).update(saved)
        super().load_state_dict(state_dict | {"_scale_fn_custom": self._scale_fn_custom})


def _phases(total_steps: int, pct_start: float, three_phase: bool) -> list[dict[str, Any]]:
    """When each phase ends, and the options of a group that it moves between."""
    rise = float(pct_start * total_steps) - 1
    stops = [(0.0, "initial_lr", "max_momentum"), (rise, "max_lr", "base_momentum")]
    if three_phase:
        stops.append((2 * rise, "initial_lr", "max_momentum"))
    stops.append((total_steps - 1, "min_lr", "max_momentum"))
    return [
        {
            "end_step": end[0],
            "start_lr": start[1],
            "end_lr": end[1],
            "start_momentum": start[2],
            "end_momentum": end[2],
        }
        for start, end in itertools.pairwise(stops)
    ]


class OneCycleLR(_MomentumCycle):
    """One rise to `max_lr` and one long fall (Smith and Topin, 2018), stepped at every batch.

    The rate starts at `max_lr / div_factor`, peaks after the fraction `pct_start` of the steps,
    and ends `final_div_factor` times below its start. With `three_phase` it first falls back to
    its start as fast as it rose. Give `total_steps`, or `epochs` and `steps_per_epoch`.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: _PerGroup,
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: _PerGroup = 0.85,
        max_momentum: _PerGroup = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        check_optimizer(optimizer)
        if total_steps is None:
            if epochs is None or steps_per_epoch is None:
                raise ValueError("give either total_steps, or both epochs and steps_per_epoch")
            check_count("epochs", epochs)
            check_count("steps_per_epoch", steps_per_epoch)
            total_steps = epochs * steps_per_epoch
        check_count("total_steps", total_steps)
        if not isinstance(pct_start, float) or not 0 <= pct_start <= 1:
            raise ValueError(f"pct_start must be a float from 0 to 1, but got {pct_start!r}")
        check_choice("anneal_strategy", anneal_strategy, ("cos", "linear"))
        self.total_steps, self._anneal_func_type = total_steps, anneal_strategy
        self._schedule_phases = _phases(total_steps, pct_start, three_phase)
        peaks = _format_param("max_lr", optimizer, max_lr)
        if last_epoch == -1:
            for group, peak in zip(optimizer.param_groups, peaks, strict=True):
                start = peak / div_factor
                group.update(initial_lr=start, max_lr=peak, min_lr=start / final_div_factor)
        self.cycle_momentum = cycle_momentum
        if cycle_momentum:
            self._start_momentum(optimizer, base_momentum, max_momentum, last_epoch == -1)
        super().__init__(optimizer, last_epoch)

    def _anneal_func(self, start: Any, end: Any, pct: float) -> Any:
        if self._anneal_func_type == "cos":
            return cosine_between(start, end, pct)
        return start + (end - start) * pct

    def get_lr(self) -> Rates:
        _warn_get_lr_called_within_step(self)
        step, began = self.last_epoch, 0
        if step > self.total_steps:
            raise ValueError(f"Tried to step {step} times, but total_steps is {self.total_steps}")
        *earlier, phase = self._schedule_phases
        for candidate in earlier:
            if step <= candidate["end_step"]:
                phase = candidate
                break
            began = candidate["end_step"]
        length = phase["end_step"] - began
        progress = (step - began) / length if length else 1.0

        def value(group: dict[str, Any], option: str) -> Any:
            start, end = group[phase[f"start_{option}"]], group[phase[f"end_{option}"]]
            return self._anneal_func(start, end, progress)

        if self.cycle_momentum:
            for group in self.optimizer.param_groups:
                self._set_momentum(group, value(group, "momentum"))
        return [value(group, "lr") for group in self.optimizer.param_groups]
