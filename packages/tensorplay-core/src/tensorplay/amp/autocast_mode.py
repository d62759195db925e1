"""The ``autocast`` context, and the functions that read and change its state on this thread."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from tensorplay import _C, _devices, _dtypes, _state
from tensorplay._registry import top_level
from tensorplay._types import DType
from tensorplay.amp._policies import dtype_for, is_eligible, regions
from tensorplay.autograd.grad_mode import _Scope

__all__ = ["autocast", "custom_bwd", "custom_fwd", "is_autocast_available"]


def is_autocast_available(device_type: str) -> bool:
    """Whether ``autocast`` accepts that device type."""
    return _devices.device(device_type).type != "meta"


def _kind(device_type: str) -> str:
    if not isinstance(device_type, str):
        raise ValueError(f"device_type must be a string, but got {device_type!r}")
    kind = _devices.device(device_type).type
    if kind == "meta":
        raise RuntimeError("unsupported autocast device_type 'meta'")
    return kind


def _active() -> frozenset[str]:
    # The engine turns the switch off in a backward pass, whatever region surrounds that.
    return regions.enabled if _C.get_switches() & _state.AUTOCAST else frozenset()


@top_level
def is_autocast_enabled(device_type: str = "cuda") -> bool:
    """Whether autocast is on for that device type."""
    return _kind(device_type) in _active()


@top_level
def set_autocast_enabled(device_type: str | bool, enabled: bool | None = None) -> None:
    """Turn autocast on or off for a device type, which is "cuda" if only a bool is given."""
    if enabled is None and isinstance(device_type, bool):
        return set_autocast_enabled("cuda", device_type)
    if not isinstance(enabled, bool) or not isinstance(device_type, str):
        raise TypeError(f"expected a device type and a bool, but got {device_type!r}, {enabled!r}")
    kinds = {_kind(device_type)}
    regions.enabled = _active() | kinds if enabled else _active() - kinds
    _C.set_switches(_state.AUTOCAST, _state.AUTOCAST if regions.enabled else 0)


@top_level
def get_autocast_dtype(device_type: str) -> DType:
    """The dtype that autocast lowers to on that device type."""
    return dtype_for(_kind(device_type))


@top_level
def set_autocast_dtype(device_type: str, dtype: DType) -> None:
    """Choose the dtype that autocast lowers to on that device type."""
    if not isinstance(dtype, _dtypes.dtype):
        raise TypeError(f"expected a dtype, but got {dtype!r}")
    regions.dtypes = {**regions.dtypes, _kind(device_type): dtype}


@top_level
def is_autocast_cache_enabled() -> bool:
    """Whether the uses of a weight in one region share one cast of it."""
    return regions.shares_casts


@top_level
def set_autocast_cache_enabled(enabled: bool) -> None:
    """Choose whether the uses of a weight in one region share one cast of it."""
    regions.shares_casts = bool(enabled)


@top_level
def clear_autocast_cache() -> None:
    """Give the next use of each weight a cast of its own."""
    regions.casts.clear()


@top_level
def autocast_increment_nesting() -> int:
    """Count one more open region, and return the count."""
    regions.depth += 1
    return regions.depth


@top_level
def autocast_decrement_nesting() -> int:
    """Count one open region fewer, and return the count."""
    regions.depth -= 1
    return regions.depth


@top_level
def is_autocast_cpu_enabled() -> bool:
    """The older spelling of ``is_autocast_enabled("cpu")``."""
    return is_autocast_enabled("cpu")


@top_level
def set_autocast_cpu_enabled(enabled: bool) -> None:
    """The older spelling of ``set_autocast_enabled("cpu", enabled)``."""
    set_autocast_enabled("cpu", enabled)


@top_level
def get_autocast_cpu_dtype() -> DType:
    """The older spelling of ``get_autocast_dtype("cpu")``."""
    return get_autocast_dtype("cpu")


@top_level
def set_autocast_cpu_dtype(dtype: DType) -> None:
    """The older spelling of ``set_autocast_dtype("cpu", dtype)``."""
    set_autocast_dtype("cpu", dtype)


@top_level
def get_autocast_gpu_dtype() -> DType:
    """The older spelling of ``get_autocast_dtype("cuda")``."""
    return get_autocast_dtype("cuda")


@top_level
def set_autocast_gpu_dtype(dtype: DType) -> None:
    """The older spelling of ``set_autocast_dtype("cuda", dtype)``."""
    set_autocast_dtype("cuda", dtype)


class _Snapshot:
    """This thread's autocast state. ``restore`` brings it back, on any thread."""

    def __init__(self) -> None:
        self._switch = _C.get_switches() & _state.AUTOCAST
        self._values = regions.enabled, regions.dtypes, regions.shares_casts

    def restore(self) -> None:
        regions.enabled, regions.dtypes, regions.shares_casts = self._values
        _C.set_switches(_state.AUTOCAST, self._switch)


class autocast(_Scope):
    """Runs matrix products in a narrow float, and sensitive ops in float32, on one device type.

    With ``cache_enabled``, a graph holds one cast of a CPU weight however often the region uses
    it. A weight that has changed, by any route, is never served from an old cast.
    """

    def __init__(
        self,
        device_type: str,
        dtype: DType | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        self.device = _kind(device_type)
        self.fast_dtype = dtype_for(self.device) if dtype is None else dtype
        if not isinstance(self.fast_dtype, _dtypes.dtype):
            raise TypeError(f"autocast(): dtype must be a dtype, but got {dtype!r}")
        obstacle = None
        if not _devices.is_present(self.device):
            obstacle = f"there is no {self.device} device"
        elif self.fast_dtype not in (_dtypes.bfloat16, _dtypes.float16):
            obstacle = f"it runs in bfloat16 or float16, not {self.fast_dtype}"
        if enabled and obstacle:
            warnings.warn(f"Disabling autocast: {obstacle}", stacklevel=2)
        self._enabled = bool(enabled) and not obstacle
        self._cache_enabled = regions.shares_casts if cache_enabled is None else cache_enabled
        self._outer: list[_Snapshot] = []

    def __enter__(self) -> autocast:
        self._outer.append(_Snapshot())
        set_autocast_enabled(self.device, self._enabled)
        set_autocast_dtype(self.device, self.fast_dtype)
        set_autocast_cache_enabled(self._cache_enabled)
        autocast_increment_nesting()
        return self

    def __exit__(self, *error: object) -> None:
        if not autocast_decrement_nesting():
            clear_autocast_cache()
        self._outer.pop().restore()

    def clone(self) -> autocast:
        return autocast(self.device, self.fast_dtype, self._enabled, self._cache_enabled)


def _cast_all(value: Any, kind: str, dtype: DType) -> Any:
    if is_eligible(value):
        return value.to(dtype) if value.device.type == kind else value
    if isinstance(value, Mapping):
        return {key: _cast_all(item, kind, dtype) for key, item in value.items()}
    if isinstance(value, tuple | list):
        build = getattr(type(value), "_make", type(value))
        return build([_cast_all(item, kind, dtype) for item in value])
    return value


def custom_fwd(
    fwd: Callable[..., Any] | None = None, *, device_type: str, cast_inputs: DType | None = None
) -> Any:
    """Decorate a ``Function``'s ``forward``, so that ``custom_bwd`` knows its autocast state.

    With ``cast_inputs``, inside a region it gets its tensors in that dtype, with autocast off.
    """
    kind = _kind(device_type)
    if fwd is None:
        return functools.partial(custom_fwd, device_type=kind, cast_inputs=cast_inputs)

    @functools.wraps(fwd)
    def forward(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        enabled = is_autocast_enabled(kind)
        ctx._dtype, ctx._fwd_used_autocast = dtype_for(kind), enabled and cast_inputs is None
        if not enabled or cast_inputs is None:
            return fwd(ctx, *args, **kwargs)
        args, kwargs = _cast_all((args, kwargs), kind, cast_inputs)
        with autocast(kind, enabled=False):
            return fwd(ctx, *args, **kwargs)

    return forward


def custom_bwd(bwd: Callable[..., Any] | None = None, *, device_type: str) -> Any:
    """Decorate a ``Function``'s ``backward`` to run in the autocast state of its ``forward``."""
    kind = _kind(device_type)
    if bwd is None:
        return functools.partial(custom_bwd, device_type=kind)

    @functools.wraps(bwd)
    def backward(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(ctx, "_fwd_used_autocast"):
            raise AttributeError("custom_bwd needs forward() to be decorated with custom_fwd")
        with autocast(kind, ctx._dtype, ctx._fwd_used_autocast):
            return bwd(ctx, *args, **kwargs)

    return backward
