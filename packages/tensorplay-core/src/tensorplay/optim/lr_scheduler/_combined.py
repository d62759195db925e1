"""Schedulers made of other schedulers."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence

from tensorplay.optim.lr_scheduler._base import LRScheduler, group_values, set_rates
from tensorplay.optim.lr_scheduler._plateau import ReduceLROnPlateau
from tensorplay.optim.optimizer import Optimizer, StateDict


class _Combination(LRScheduler):
    def __init__(self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None) -> None:
        name = type(self).__name__
        if not schedulers:
            raise ValueError(f"{name} expects at least one scheduler, but got none")
        for position, scheduler in enumerate(schedulers):
            which = f"scheduler {position} ({type(scheduler).__name__})"
            if not hasattr(scheduler, "optimizer"):
                raise TypeError(f"{name}: {which} has no optimizer")
            if isinstance(scheduler, ReduceLROnPlateau):
                raise ValueError(f"{name} does not support {which}, whose step needs a metric")
            optimizer = optimizer or scheduler.optimizer
            if scheduler.optimizer != optimizer:
                raise ValueError(f"{name}: {which} belongs to another optimizer")
        self.optimizer, self._schedulers = schedulers[0].optimizer, schedulers

    def state_dict(self) -> StateDict:
        return super().state_dict() | {"_schedulers": [s.state_dict() for s in self._schedulers]}

    def load_state_dict(self, state_dict: StateDict) -> None:
        saved, schedulers = state_dict["_schedulers"], self._schedulers
        if len(saved) != len(schedulers):
            raise ValueError(f"the state is for {len(saved)} schedulers, not {len(schedulers)}")
        super().load_state_dict(state_dict | {"_schedulers": schedulers})
        for scheduler, state in zip(schedulers, saved, strict=True):
            scheduler.load_state_dict(state)


class ChainedScheduler(_Combination):
    """Steps all the `schedulers` in order, so that their effects compound."""

    def __init__(
        self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None = None
    ) -> None:
        super().__init__(schedulers, optimizer)
        self._last_lr = group_values(self.optimizer, "lr")

    def step(self) -> None:  # type: ignore[override]
        for scheduler in self._schedulers:
            scheduler.step()
        self._last_lr = group_values(self.optimizer, "lr")


class SequentialLR(_Combination):
    """Runs the `schedulers` one after another; each step in `milestones` starts the next."""

    def __init__(
        self,
        optimizer: Optimizer,
        schedulers: list[LRScheduler],
        milestones: list[int],
        last_epoch: int = -1,
    ) -> None:
        super().__init__(schedulers, optimizer)
        if len(milestones) != len(schedulers) - 1:
            raise ValueError(
                f"{len(schedulers)} schedulers need {len(schedulers) - 1} milestones, "
                f"but got {milestones}"
            )
        self._milestones, self.last_epoch = milestones, last_epoch + 1
        # Each scheduler took a step when it was made, but only the first is due one.
        set_rates(optimizer, group_values(optimizer, "initial_lr"))
        self.recursive_undo()
        schedulers[0]._initial_step()
        self._last_lr = schedulers[0].get_last_lr()

    def recursive_undo(self, sched: LRScheduler | None = None) -> None:
        """Take one step off the count of every scheduler inside `sched`, or inside this one."""
        scheduler = self if sched is None else sched
        if hasattr(scheduler, "_schedulers"):
            for inner in scheduler._schedulers:
                self.recursive_undo(inner)
        elif hasattr(scheduler, "last_epoch"):
            scheduler.last_epoch -= 1

    def step(self) -> None:  # type: ignore[override]
        self.last_epoch += 1
        current = self._schedulers[bisect_right(self._milestones, self.last_epoch)]
        if self.last_epoch in self._milestones:
            current._update_lr(0)
        else:
            current.step()
        self._last_lr = current.get_last_lr()
