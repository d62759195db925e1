"""What autocast does to an op's arguments, by the policy in the op's declaration.

"lower" casts to the region's dtype, "float32" to float32, and "promote" to the widest present.
"""

from __future__ import annotations

import threading
from typing import Any

from tensorplay import _dtypes
from tensorplay._C import Op, Tensor
from tensorplay._types import DType


class _Regions(threading.local):
    def __init__(self) -> None:
        #: The dtype of each device type on which autocast is enabled.
        self.dtypes: dict[str, DType] = {}


regions = _Regions()


def _is_eligible(value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and value.is_floating_point()
        and value.dtype is not _dtypes.float64
        and value.device.type in regions.dtypes
    )


def cast_arguments(op: Op[Any], args: tuple[Any, ...]) -> tuple[Any, ...]:
    flat = [item for arg in args for item in (arg if type(arg) is tuple else (arg,))]
    eligible = [item for item in flat if _is_eligible(item)]
    if not eligible:
        return args
    target = regions.dtypes[eligible[0].device.type]
    if op.autocast == "float32" or (
        op.autocast == "promote" and any(item.dtype is not target for item in eligible)
    ):
        target = _dtypes.float32

    def cast(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(cast, value))
        return value.to(target) if _is_eligible(value) else value

    return tuple(map(cast, args))
