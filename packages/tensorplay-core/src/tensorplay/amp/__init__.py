"""Automatic mixed precision."""

from tensorplay.amp.autocast_mode import autocast, custom_bwd, custom_fwd, is_autocast_available
from tensorplay.amp.grad_scaler import GradScaler

__all__ = ["GradScaler", "autocast", "custom_bwd", "custom_fwd", "is_autocast_available"]
