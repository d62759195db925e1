"""The older, per-device spelling of ``tensorplay.amp``."""

from tensorplay.cpu.amp.autocast_mode import autocast
from tensorplay.cpu.amp.grad_scaler import GradScaler

__all__ = ["GradScaler", "autocast"]
