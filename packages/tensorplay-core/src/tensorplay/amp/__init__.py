"""Automatic mixed precision."""

from tensorplay.amp.autocast_mode import autocast

__all__ = ["autocast"]
