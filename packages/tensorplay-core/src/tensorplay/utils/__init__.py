"""Tools around the core of the framework."""

from tensorplay import _lazy

__getattr__ = _lazy.submodules_of(__name__)
