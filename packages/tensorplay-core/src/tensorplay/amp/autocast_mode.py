"""The ``autocast`` context."""

from __future__ import annotations

from tensorplay import _C, _devices, _dtypes, _state
from tensorplay._types import DType
from tensorplay.amp._policies import regions
from tensorplay.autograd.grad_mode import _Scope


def _install(dtypes: dict[str, DType]) -> None:
    regions.dtypes = dtypes
    _C.set_switches(_state.AUTOCAST, _state.AUTOCAST if dtypes else 0)


class autocast(_Scope):
    """Runs matrix products in a narrow float, and sensitive ops in float32, on one device type.

    Casts are never cached, so ``cache_enabled`` makes no difference to any result.
    """

    def __init__(
        self,
        device_type: str,
        dtype: DType | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        if not isinstance(device_type, str):
            raise ValueError(f"device_type must be a string, but got {device_type!r}")
        self.device = _devices.device(device_type).type
        default = _dtypes.bfloat16 if self.device == "cpu" else _dtypes.float16
        self.fast_dtype = dtype or regions.dtypes.get(self.device, default)
        if enabled and self.fast_dtype not in (_dtypes.bfloat16, _dtypes.float16):
            raise ValueError(f"autocast runs in bfloat16 or float16, not {self.fast_dtype}")
        self._enabled = enabled
        self._outer: list[dict[str, DType]] = []

    def __enter__(self) -> autocast:
        self._outer.append(regions.dtypes)
        others = {kind: dtype for kind, dtype in regions.dtypes.items() if kind != self.device}
        _install({**others, self.device: self.fast_dtype} if self._enabled else others)
        return self

    def __exit__(self, *error: object) -> None:
        _install(self._outer.pop())

    def clone(self) -> autocast:
        return autocast(self.device, self.fast_dtype, self._enabled)


def is_autocast_enabled(device_type: str = "cuda") -> bool:
    """Whether this thread is inside an enabled ``autocast`` for that device type."""
    return bool(_C.get_switches() & _state.AUTOCAST) and device_type in regions.dtypes
