"""Tensors that a hook computes from other parameters before each call of their module."""

from __future__ import annotations

from typing import Any

from tensorplay.nn.modules.module import Module
from tensorplay.nn.parameter import Parameter, is_lazy


def find_hook(module: Module, kind: type, name: str, field: str = "name") -> int | None:
    """The key of the module's forward pre-hook of this kind whose `field` holds `name`."""
    for key, hook in module._forward_pre_hooks.items():
        if isinstance(hook, kind) and getattr(hook, field) == name:
            return key
    return None


def replaced_parameter(module: Module, kind: type, name: str) -> Parameter:
    """The parameter that a new hook of this kind is to replace."""
    if find_hook(module, kind, name) is not None:
        raise RuntimeError(f"'{name}' already has a {kind.__name__} hook")
    parameter: Any = module._parameters.get(name)
    if parameter is None:
        raise ValueError(f"{module._get_name()} has no parameter '{name}'")
    if is_lazy(parameter):
        raise ValueError(f"'{name}' is uninitialized; run the module once before {kind.__name__}")
    return parameter


def remove_hook(module: Module, kind: type, name: str, field: str = "name") -> None:
    """Let the hook put an ordinary parameter back, and drop it."""
    if (key := find_hook(module, kind, name, field)) is None:
        raise ValueError(f"'{name}' of {module._get_name()} has no {kind.__name__} hook")
    hook: Any = module._forward_pre_hooks[key]
    hook.remove(module)
    del module._forward_pre_hooks[key]
