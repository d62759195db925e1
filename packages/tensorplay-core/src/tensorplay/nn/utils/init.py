"""Making a module without the cost of initializing it."""

from __future__ import annotations

from typing import Any

from tensorplay.nn.modules.module import Module

__all__ = ["skip_init"]


def skip_init(module_cls: Any, *args: Any, **kwargs: Any) -> Any:
    """A `module_cls(*args, **kwargs)` with unspecified values. It must take a `device`."""
    import inspect

    if not issubclass(module_cls, Module):
        raise RuntimeError(f"skip_init(): expected a subclass of Module, but got {module_cls}")
    if "device" not in inspect.signature(module_cls).parameters:
        raise RuntimeError(f"skip_init(): {module_cls.__name__} must take a 'device' argument")
    device = kwargs.get("device", "cpu")
    return module_cls(*args, **kwargs | {"device": "meta"}).to_empty(device=device or "cpu")
