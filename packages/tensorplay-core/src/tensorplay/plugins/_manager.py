"""Finds plugins, and turns what their hooks return into the engine's tables."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

import pluggy

from tensorplay import _devices, _registry
from tensorplay.plugins import _builtin, hookspecs
from tensorplay.plugins._backend import Backend

_GROUP = "tensorplay"
_manager = pluggy.PluginManager(_GROUP)
_manager.add_hookspecs(hookspecs)
_failures: dict[str, Exception] = {}
commands: dict[str, Callable[[list[str]], int | None]] = {}


def names() -> list[str]:
    return [name for name, _ in _manager.list_name_plugin()]


def failures() -> dict[str, Exception]:
    """The installed plugins that could not be loaded, each with its error."""
    return dict(_failures)


def register(plugin: object, name: str | None = None) -> None:
    """Add a plugin. If it is at fault this raises, and none of it is added."""
    _manager.register(plugin, name)
    try:
        _manager.check_pending()
        backends = [item for items in _ask(plugin, "tensorplay_backends") for item in items]
        tables = [pair for answer in _ask(plugin, "tensorplay_kernels") for pair in answer.items()]
        offered = [pair for given in _ask(plugin, "tensorplay_commands") for pair in given.items()]
        _check(backends, tables)
        _check_commands(offered)
    except BaseException:
        _manager.unregister(plugin)
        raise
    commands.update(offered)
    _devices.backends.update((backend.name, backend) for backend in backends)
    for kind, kernels in tables:
        for op, kernel in kernels.items():
            _registry.add_kernel(op, _devices.slot_of(kind), kernel)


def _ask(plugin: object, hook: str) -> list[Any]:
    others = _manager.get_plugins() - {plugin}
    return list(_manager.subset_hook_caller(hook, others)())


def _check(backends: list[Backend], tables: list[tuple[str, Any]]) -> None:
    names = list(_devices.backends)
    for backend in backends:
        if not isinstance(backend, Backend) or not getattr(backend, "name", "").isidentifier():
            raise TypeError(f"expected a Backend whose name is an identifier, but got {backend!r}")
        if backend.name in names:
            raise ValueError(f"there is already a device type named {backend.name!r}")
        names.append(backend.name)
    for kind, kernels in tables:
        if kind not in names:
            raise ValueError(f"kernels were given for the unknown device type {kind!r}")
        for op in kernels:
            if op not in _registry.primitives:
                raise ValueError(f"a kernel was given for {op!r}, which is not a primitive op")


def _check_commands(offered: list[tuple[str, Any]]) -> None:
    for name, command in offered:
        if not isinstance(name, str) or not name[:1].isalpha() or not callable(command):
            raise TypeError(
                f"expected a command's name and function, but got {name!r}: {command!r}"
            )
        if name in commands:
            raise ValueError(f"there is already a command named {name!r}")


def _may_have_plugins() -> bool:
    """Whether to pay for importlib.metadata, which would double the time of a bare import."""
    for folder in sys.path:
        try:
            names = os.listdir(folder or ".")
        except NotADirectoryError:
            return True  # an archive
        except OSError:
            continue
        for name in names:
            if not name.endswith((".dist-info", ".egg-info")):
                continue
            try:
                with open(os.path.join(folder, name, "entry_points.txt"), "rb") as file:
                    if f"[{_GROUP}]".encode() in file.read():
                        return True
            except OSError:
                continue
    return False


def register_builtin() -> None:
    register(_builtin, "builtin")


def register_installed() -> None:
    if not _may_have_plugins():
        return
    from importlib.metadata import entry_points

    for entry in entry_points(group=_GROUP):
        try:
            register(entry.load(), entry.name)
        except Exception as error:
            _failures[entry.name] = error
            warnings.warn(f"TensorPlay plugin {entry.name!r} was skipped: {error!r}", stacklevel=2)
