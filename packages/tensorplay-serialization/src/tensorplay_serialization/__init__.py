"""Checkpoints that open everywhere and are never lost. The names are listed in ``api``.

They load on first use, since every ``import tensorplay`` imports this package for its plugin.
"""

import importlib as _importlib
import typing as _typing

__version__ = "0.1.0+tp"

if _typing.TYPE_CHECKING:
    from tensorplay_serialization.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if name == "__all__" or not name.startswith("_"):
            api = _importlib.import_module(f"{__name__}.api")
            if name == "api":
                return api
            if hasattr(api, name):
                return getattr(api, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__getattr__("__all__")})
