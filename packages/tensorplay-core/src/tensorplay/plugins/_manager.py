"""Finds plugins, and turns what their hooks return into the engine's tables."""

from __future__ import annotations

import importlib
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


def _listed_in(path: str) -> list[tuple[str, str]]:
    """The names and targets under our group in an entry_points.txt, if there is one."""
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            lines = [line.strip() for line in file]
    except OSError:
        return []
    found, section = [], ""
    for line in lines:
        if line.startswith("["):
            section = line.strip("[]")
        elif section == _GROUP and line and not line.startswith("#"):
            name, _, target = line.partition("=")
            found.append((name.strip(), target))
    return found


def _entry_points() -> list[tuple[str, str]]:
    """Read by hand, because importlib.metadata would double the time of a bare import."""
    by_package: dict[str, list[tuple[str, str]]] = {}
    for folder in sys.path:
        try:
            names = os.listdir(folder or ".")
        except NotADirectoryError:  # an archive
            from importlib.metadata import entry_points

            return [(entry.name, entry.value) for entry in entry_points(group=_GROUP)]
        except OSError:
            continue
        for name in sorted(names):
            if name.endswith((".dist-info", ".egg-info")):
                package = name.rpartition(".")[0].partition("-")[0].replace(".", "_").lower()
                listed = _listed_in(os.path.join(folder, name, "entry_points.txt"))
                by_package.setdefault(package, listed)
    return [entry for listed in by_package.values() for entry in listed]


def _imported(target: str) -> object:
    module, _, attributes = target.partition("[")[0].partition(":")
    found = importlib.import_module(module.strip())
    for name in filter(None, attributes.strip().split(".")):
        found = getattr(found, name)
    return found


def register_builtin() -> None:
    register(_builtin, "builtin")


def register_installed() -> None:
    for name, target in _entry_points():
        try:
            register(_imported(target), name)
        except Exception as error:
            _failures[name] = error
            warnings.warn(f"TensorPlay plugin {name!r} was skipped: {error!r}", stacklevel=2)
