"""Making and initializing the `weight` and `bias` that most layers have."""

from __future__ import annotations

import math
from typing import Any

import tensorplay as tp
from tensorplay.nn import init
from tensorplay.nn.parameter import Parameter


def add_parameters(module: Any, device: Any, dtype: Any, **shapes: Any) -> None:
    """Register an unfilled parameter of each shape; a shape of None only reserves the name."""
    for name, shape in shapes.items():
        data = None if shape is None else Parameter(tp.empty(shape, device=device, dtype=dtype))
        module.register_parameter(name, data)


def reset_uniform(module: Any, fan_in: int) -> None:
    """Draw the weight, then the bias, within `1 / sqrt(fan_in)` of zero."""
    bound = 1 / math.sqrt(fan_in) if fan_in else 0.0
    for parameter in (module.weight, module.bias):
        if parameter is not None:
            init.uniform_(parameter, -bound, bound)


def reset_to_identity(module: Any) -> None:
    """Make a scale and shift change nothing."""
    if module.weight is not None:
        init.ones_(module.weight)
    if module.bias is not None:
        init.zeros_(module.bias)
