"""The ``cpu`` and ``meta`` devices, which register as any plugin does."""

from __future__ import annotations

from typing import Any

from tensorplay import _registry
from tensorplay.plugins._backend import Backend
from tensorplay.plugins.hookspecs import hookimpl


class _Cpu(Backend):
    name, memory, indexed = "cpu", "host", False


class _Meta(Backend):
    name, memory, indexed = "meta", "none", False


@hookimpl
def tensorplay_backends() -> list[Backend]:
    return [_Cpu(), _Meta()]


@hookimpl
def tensorplay_kernels() -> dict[str, dict[str, Any]]:
    return {"cpu": _registry.host_kernels()}
