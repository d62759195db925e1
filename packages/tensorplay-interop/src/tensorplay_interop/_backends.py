"""The names of the built-in frameworks, and the error for one that is not installed."""

from __future__ import annotations

import enum
import functools
import importlib
import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])

ALIASES = {"jax": "flax", "paddle": "paddlepaddle", "tf": "tensorflow", "pytorch": "torch"}
_HOW_TO_INSTALL = {
    "paddle": "`pip install paddlepaddle`",
    # The name `tensorplay` on PyPI belongs to another project.
    "tensorplay": "`pip install ./packages/tensorplay-core` in TensorPlay's repository",
}


class Backend(enum.StrEnum):
    """A built-in framework. Strings serve too: in any case, as an alias, or naming a plugin."""

    FLAX = "flax"
    NUMPY = "numpy"
    PADDLEPADDLE = "paddlepaddle"
    TENSORFLOW = "tensorflow"
    TORCH = "torch"
    TENSORPLAY = "tensorplay"

    @classmethod
    def _missing_(cls, value: object) -> Backend | None:
        name = value.lower() if isinstance(value, str) else ""
        return next((member for member in cls if member == ALIASES.get(name, name)), None)


def import_required(module_names: Iterable[str], user: str) -> None:
    missing = []
    for name in module_names:
        module = "paddle" if name == "paddlepaddle" else name
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):
                raise  # it is installed, and lacks something itself
            missing.append(module.partition(".")[0])
    if missing:
        commands = " and ".join(_HOW_TO_INSTALL.get(m, f"`pip install {m}`") for m in missing)
        raise ImportError(f"{user} requires {', '.join(missing)}; run {commands}", name=missing[0])


def require_backend(*module_names: str) -> Callable[[_Function], _Function]:
    """Make a function raise an ``ImportError`` that says what to install, if a module is absent."""
    for name in module_names:
        if not isinstance(name, str):
            raise TypeError(f"require_backend() takes the names of modules, but got {name!r}")

    def decorate(function: _Function) -> _Function:
        user = f"`{getattr(function, '__name__', function)}`"

        def checked(*args: Any, **kwargs: Any) -> Any:
            import_required(module_names, user)
            return function(*args, **kwargs)

        async def awaited(*args: Any, **kwargs: Any) -> Any:
            return await checked(*args, **kwargs)

        wrapper = awaited if inspect.iscoroutinefunction(function) else checked
        return cast(_Function, functools.wraps(function)(wrapper))

    return decorate
