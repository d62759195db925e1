"""Averages of weights: stochastic weight averaging (Izmailov and others, 2018) and EMA."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorplay as tp
from tensorplay import Tensor
from tensorplay.nn.modules.batchnorm import _BatchNorm
from tensorplay.nn.modules.module import Module
from tensorplay.optim.lr_scheduler._base import (
    LRScheduler,
    Rates,
    _format_param,
    _warn_get_lr_called_within_step,
    check_choice,
    cosine_between,
)
from tensorplay.optim.optimizer import Optimizer

__all__ = [
    "SWALR",
    "AveragedModel",
    "get_ema_avg_fn",
    "get_ema_multi_avg_fn",
    "get_swa_avg_fn",
    "get_swa_multi_avg_fn",
    "update_bn",
]

_Average = Callable[[Tensor, Tensor, Any], Tensor]
_MultiAverage = Callable[[Sequence[Tensor], Sequence[Tensor], Any], None]


class _Blend:
    """Moves an average towards the latest value. A class, so that a model can be pickled."""

    def __init__(self, decay: float | None) -> None:
        if decay is not None and not 0 <= decay <= 1:
            raise ValueError(f"Invalid decay value {decay}; it must be from 0 to 1")
        self.decay = decay

    def one(self, average: Tensor, latest: Tensor, count: Any) -> Tensor:
        with tp.no_grad():
            if self.decay is None:
                return average + (latest - average) / (count + 1)
            return self.decay * average + (1 - self.decay) * latest

    def many(self, averages: Sequence[Tensor], latests: Sequence[Tensor], count: Any) -> None:
        weight = 1 / (float(count) + 1) if self.decay is None else 1 - self.decay
        with tp.no_grad():
            for average, latest in zip(averages, latests, strict=True):
                if average.is_floating_point() or average.is_complex():
                    average.lerp_(latest, weight)
                else:
                    average.copy_(self.one(average, latest, count))


def get_ema_avg_fn(decay: float = 0.999) -> _Average:
    """An `avg_fn` for the exponential moving average."""
    return _Blend(decay).one


def get_ema_multi_avg_fn(decay: float = 0.999) -> _MultiAverage:
    """A `multi_avg_fn` for the exponential moving average."""
    return _Blend(decay).many


def get_swa_avg_fn() -> _Average:
    """An `avg_fn` for the plain mean."""
    return _Blend(None).one


def get_swa_multi_avg_fn() -> _MultiAverage:
    """A `multi_avg_fn` for the plain mean."""
    return _Blend(None).many


class AveragedModel(Module):
    """A copy of `model`, as `module`, whose parameters are the mean of those it has been shown.

    For another average, `avg_fn(average, latest, count)` returns the new value of one tensor, or
    `multi_avg_fn` updates a list of them in place. Buffers are averaged too with `use_buffers`,
    and are otherwise copied.
    """

    n_averaged: Tensor

    def __init__(
        self,
        model: Module,
        device: Any = None,
        avg_fn: _Average | None = None,
        multi_avg_fn: _MultiAverage | None = None,
        use_buffers: bool = False,
    ) -> None:
        super().__init__()
        if avg_fn is not None and multi_avg_fn is not None:
            raise AssertionError("give avg_fn or multi_avg_fn, but not both")
        self.module = copy.deepcopy(model)
        if device is not None:
            self.module.to(device)
        self.register_buffer("n_averaged", tp.tensor(0, device=device))
        self.avg_fn, self.multi_avg_fn, self.use_buffers = avg_fn, multi_avg_fn, use_buffers

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def update_parameters(self, model: Module) -> None:
        """Take the current weights of `model` into the average."""
        averaged = _paired("parameters", self.module.parameters(), model.parameters())
        copied = _paired("buffers", self.module.buffers(), model.buffers())
        if not self.n_averaged:
            averaged, copied = [], averaged + copied
        elif self.use_buffers:
            averaged, copied = averaged + copied, []
        for ours, theirs in copied:
            ours.copy_(theirs)
        alike = defaultdict(list)
        for ours, theirs in averaged:
            alike[ours.device, ours.dtype].append((ours, theirs))
        for (device, _), pairs in alike.items():
            count = self.n_averaged.to(device)
            if self.avg_fn is None:
                update = self.multi_avg_fn or get_swa_multi_avg_fn()
                update([ours for ours, _ in pairs], [theirs for _, theirs in pairs], count)
            else:
                for ours, theirs in pairs:
                    ours.copy_(self.avg_fn(ours, theirs, count))
        self.n_averaged += 1


def _paired(
    kind: str, averages: Iterable[Tensor], latests: Iterable[Tensor]
) -> list[tuple[Tensor, Tensor]]:
    ours, theirs = list(averages), list(latests)
    if len(ours) != len(theirs):
        raise ValueError(f"the average has {len(ours)} {kind}, but the model has {len(theirs)}")
    return [(a.detach(), b.detach().to(a.device)) for a, b in zip(ours, theirs, strict=True)]


def update_bn(loader: Iterable[Any], model: Module, device: Any = None) -> None:
    """Recompute the statistics of every batch norm in `model` by one pass over `loader`.

    A batch is the model's input, or a list or tuple that starts with it.
    """
    momenta = {norm: norm.momentum for norm in model.modules() if isinstance(norm, _BatchNorm)}
    if not momenta:
        return
    training = model.training
    try:
        model.train()
        for norm in momenta:
            norm.reset_running_stats()
            norm.momentum = None
        with tp.no_grad():
            for batch in loader:
                given = batch[0] if isinstance(batch, list | tuple) else batch
                model(given if device is None else given.to(device))
    finally:
        for norm, momentum in momenta.items():
            norm.momentum = momentum
        model.train(training)


class SWALR(LRScheduler):
    """Moves the rate to `swa_lr` in `anneal_epochs` steps (`"cos"` or `"linear"`), then holds."""

    def __init__(
        self,
        optimizer: Optimizer,
        swa_lr: float | list[float],
        anneal_epochs: int = 10,
        anneal_strategy: str = "cos",
        last_epoch: int = -1,
    ) -> None:
        targets = _format_param("swa_lr", optimizer, swa_lr)
        check_choice("anneal_strategy", anneal_strategy, ("cos", "linear"))
        if not isinstance(anneal_epochs, int) or anneal_epochs < 0:
            raise ValueError(f"anneal_epochs must be an integer from 0, but got {anneal_epochs!r}")
        for group, target in zip(optimizer.param_groups, targets, strict=True):
            group["swa_lr"] = target
        self._anneal_strategy, self.anneal_epochs = anneal_strategy, anneal_epochs
        super().__init__(optimizer, last_epoch)

    def anneal_func(self, t: float) -> float:
        """How much of the way is covered after the fraction `t` of the steps."""
        return float(cosine_between(0, 1, t)) if self._anneal_strategy == "cos" else t

    def get_lr(self) -> Rates:
        _warn_get_lr_called_within_step(self)
        # The steps are this object's own, whatever last_epoch it was given.
        step, steps = self._step_count - 1, self.anneal_epochs
        kept = 0.0
        if step < steps:
            before, now = (1 - self.anneal_func(max(at, 0) / steps) for at in (step - 1, step))
            kept = now / before
        return [g["lr"] * kept + g["swa_lr"] * (1 - kept) for g in self.optimizer.param_groups]
