"""The older, per-device spelling of ``tensorplay.amp``."""

from tensorplay.cuda.amp.autocast_mode import autocast, custom_bwd, custom_fwd
from tensorplay.cuda.amp.grad_scaler import GradScaler

__all__ = ["GradScaler", "autocast", "custom_bwd", "custom_fwd"]
