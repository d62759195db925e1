"""Tools around the core of the framework."""

from tensorplay.utils import hooks

__all__ = ["hooks"]
