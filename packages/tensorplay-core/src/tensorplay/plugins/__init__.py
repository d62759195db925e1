"""What a plugin uses to add devices and kernels. The hooks are listed in ``hookspecs``."""

from tensorplay.plugins._backend import Backend
from tensorplay.plugins._manager import failures, register
from tensorplay.plugins.hookspecs import hookimpl

__all__ = ["Backend", "failures", "hookimpl", "register"]
