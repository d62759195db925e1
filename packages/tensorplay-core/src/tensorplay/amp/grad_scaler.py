"""Scaling the loss, so that small float16 gradients do not round to zero."""

from __future__ import annotations

import enum
import math
import warnings
from collections.abc import Iterable
from typing import Any

import tensorplay as tp
from tensorplay import _devices
from tensorplay._C import Tensor

__all__ = ["GradScaler", "OptState"]


class OptState(enum.Enum):
    """How far an optimizer has come since the last ``update``."""

    READY = 0
    UNSCALED = 1
    STEPPED = 2


def _float32(value: float) -> float:
    return float(tp.tensor(value, dtype=tp.float32, device="cpu"))


def _all_finite(tensors: list[Tensor]) -> bool:
    # A sum is one quick pass, and is finite only if each term is. The reverse can fail by overflow.
    by_device: dict[Any, list[Tensor]] = {}
    for tensor in tensors:
        by_device.setdefault(tensor.device, []).append(tensor.sum())
    if all(tp.stack(sums).isfinite().all() for sums in by_device.values()):
        return True
    return all(tensor.isfinite().all() for tensor in tensors)


class GradScaler:
    """Multiplies the loss by a factor, and divides the gradients by it before each step.

    A step whose gradients are not all finite is skipped, and the factor shrinks by
    ``backoff_factor``. After ``growth_interval`` good steps in a row it grows by ``growth_factor``.
    """

    def __init__(
        self,
        device: str = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        self._device = _devices.device(device).type
        if enabled and not _devices.is_present(self._device):
            warnings.warn(f"Disabling GradScaler: there is no {self._device} device", stacklevel=2)
            enabled = False
        if enabled and not growth_factor > 1 > backoff_factor:
            raise AssertionError(
                "growth_factor must be above 1 and backoff_factor below it, "
                f"but got {growth_factor} and {backoff_factor}"
            )
        self._enabled = enabled
        self._factor = float(init_scale)
        self._growth_factor, self._backoff_factor = growth_factor, backoff_factor
        self._growth_interval, self._good_steps = growth_interval, 0
        self._has_scaled = False
        self._stages: dict[int, OptState] = {}
        self._overflowed: set[int] = set()

    def scale(self, outputs: Any) -> Any:
        """A tensor, or each tensor in an iterable, times the current factor."""
        if not self._enabled:
            return outputs
        if isinstance(outputs, Tensor):
            self._has_scaled = True
            return outputs * tp.tensor(self._factor, dtype=tp.float32, device=outputs.device)
        if isinstance(outputs, str) or not isinstance(outputs, Iterable):
            raise ValueError(f"outputs must be a Tensor or an iterable of them, not {outputs!r}")
        scaled = map(self.scale, outputs)
        return type(outputs)(scaled) if isinstance(outputs, list | tuple) else scaled

    def _require_scaled(self, caller: str) -> None:
        if not self._has_scaled:
            raise AssertionError(f"{caller}() was called before any loss went through scale()")

    def unscale_(self, optimizer: Any) -> None:
        """Divide the optimizer's gradients by the factor now, for instance to clip them."""
        if not self._enabled:
            return
        self._require_scaled("unscale_")
        if (stage := self._stages.get(id(optimizer))) is OptState.UNSCALED:
            raise RuntimeError(
                "this optimizer's gradients are unscaled already; call update() first"
            )
        if stage is OptState.STEPPED:
            raise RuntimeError("unscale_() must come before step(), not after it")
        grads = [each.grad for group in optimizer.param_groups for each in group["params"]]
        grads = [grad for grad in grads if grad is not None]
        if any(grad.dtype is tp.float16 for grad in grads):
            raise ValueError("cannot unscale FP16 gradients; keep the weights in float32")
        factor = _float32(self._factor)
        inverse = _float32(1 / factor) if factor else math.inf
        with tp.no_grad():
            values = [(grad._values() if grad.is_sparse else grad).mul_(inverse) for grad in grads]
            if not _all_finite(values):
                self._overflowed.add(id(optimizer))
        self._stages[id(optimizer)] = OptState.UNSCALED

    def step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """Unscale if that is still to do, and step unless a gradient is infinite or NaN."""
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        if "closure" in kwargs or any(map(callable, args)):
            raise RuntimeError("an enabled GradScaler cannot step with a closure")
        self._require_scaled("step")
        if (stage := self._stages.get(id(optimizer))) is OptState.STEPPED:
            raise RuntimeError("this optimizer has stepped already; call update() first")
        if stage is None:
            self.unscale_(optimizer)
        result = None if id(optimizer) in self._overflowed else optimizer.step(*args, **kwargs)
        self._stages[id(optimizer)] = OptState.STEPPED
        return result

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """End the iteration: adapt the factor to how the steps went, or set it."""
        if not self._enabled:
            return
        self._require_scaled("update")
        if new_scale is not None:
            self._factor = _float32(float(new_scale))
        elif not self._stages:
            raise AssertionError("update() has no gradients to judge by; call step() first")
        elif self._overflowed:
            self._factor, self._good_steps = _float32(self._factor * self._backoff_factor), 0
        else:
            self._good_steps += 1
            if self._good_steps >= self._growth_interval:
                grown, self._good_steps = _float32(self._factor * self._growth_factor), 0
                self._factor = grown if math.isfinite(grown) else self._factor
        self._stages, self._overflowed = {}, set()

    def get_scale(self) -> float:
        """The current factor; 1 if scaling is off."""
        return self._factor if self._enabled else 1.0

    def get_growth_factor(self) -> float:
        return self._growth_factor

    def set_growth_factor(self, new_factor: float) -> None:
        self._growth_factor = new_factor

    def get_backoff_factor(self) -> float:
        return self._backoff_factor

    def set_backoff_factor(self, new_factor: float) -> None:
        self._backoff_factor = new_factor

    def get_growth_interval(self) -> int:
        return self._growth_interval

    def set_growth_interval(self, new_interval: int) -> None:
        self._growth_interval = new_interval

    def is_enabled(self) -> bool:
        return self._enabled

    def state_dict(self) -> dict[str, Any]:
        """What ``load_state_dict`` needs to go on from here; empty if scaling is off."""
        if not self._enabled:
            return {}
        return {
            "scale": self._factor,
            "growth_factor": self._growth_factor,
            "backoff_factor": self._backoff_factor,
            "growth_interval": self._growth_interval,
            "_growth_tracker": self._good_steps,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from a saved state. Does nothing if scaling is off."""
        if not self._enabled:
            return
        if not state_dict:
            raise RuntimeError("the state is empty: it was saved by a disabled GradScaler")
        scale, *settings = (state_dict[key] for key in GradScaler.state_dict(self))
        self._factor = float(scale)
        self._growth_factor, self._backoff_factor, self._growth_interval = settings[:3]
        self._good_steps = int(settings[3])
