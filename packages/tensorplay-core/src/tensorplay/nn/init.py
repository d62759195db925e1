"""Initializers. Each fills a tensor in place, records no graph, and returns the tensor."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from typing import Any

import tensorplay as tp
from tensorplay import Tensor

__all__ = [
    "calculate_gain",
    "constant",
    "constant_",
    "dirac",
    "dirac_",
    "eye",
    "eye_",
    "kaiming_normal",
    "kaiming_normal_",
    "kaiming_uniform",
    "kaiming_uniform_",
    "normal",
    "normal_",
    "ones_",
    "orthogonal",
    "orthogonal_",
    "sparse",
    "sparse_",
    "trunc_normal_",
    "uniform",
    "uniform_",
    "xavier_normal",
    "xavier_normal_",
    "xavier_uniform",
    "xavier_uniform_",
    "zeros_",
]

_GAINS = {
    "linear": 1,
    "sigmoid": 1,
    "tanh": 5 / 3,
    "relu": math.sqrt(2),
    "selu": 3 / 4,
    **{f"{kind}{rank}d": 1 for kind in ("conv", "conv_transpose") for rank in (1, 2, 3)},
}
# With less of the normal's mass than this between the bounds, uniform proposals waste fewer
# draws. The value is PyTorch's, so that a seed gives the same numbers.
_MASS_FOR_NORMAL_PROPOSALS = 0.3


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor that keeps the variance across `nonlinearity`; `param` is a leaky ReLU's slope."""
    if nonlinearity in _GAINS:
        return _GAINS[nonlinearity]
    if nonlinearity != "leaky_relu":
        known = ", ".join([*_GAINS, "leaky_relu"])
        raise ValueError(f"Unsupported nonlinearity {nonlinearity!r}; expected one of {known}")
    slope = 0.01 if param is None else param
    if isinstance(slope, bool) or not isinstance(slope, (int, float)):
        raise ValueError(f"calculate_gain(): the slope must be a number, but got {slope!r}")
    return math.sqrt(2 / (1 + slope**2))


def _require_rank(name: str, tensor: Tensor, least: int, most: float = math.inf) -> None:
    if not least <= tensor.dim() <= most:
        wanted = {least: f"{least}", math.inf: f"{least} or more"}.get(most, f"{least} to {most}")
        raise ValueError(f"{name} needs {wanted} dimensions, but got shape {tuple(tensor.shape)}")


def _calculate_fan_in_and_fan_out(tensor: Tensor) -> tuple[int, int]:
    _require_rank("computing fan in and fan out", tensor, 2)
    outputs, inputs, *window = tensor.shape
    return inputs * math.prod(window), outputs * math.prod(window)


def _calculate_correct_fan(tensor: Tensor, mode: str) -> int:
    if mode.lower() not in ("fan_in", "fan_out"):
        raise ValueError(f"mode must be 'fan_in' or 'fan_out', but got {mode!r}")
    return _calculate_fan_in_and_fan_out(tensor)[mode.lower() == "fan_out"]


def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Any = None) -> Tensor:
    """Uniform values from `a` to `b`."""
    with tp.no_grad():
        return tensor.uniform_(a, b, generator=generator)


def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Any = None) -> Tensor:
    """Normal values."""
    with tp.no_grad():
        return tensor.normal_(mean, std, generator=generator)


def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Any = None,
) -> Tensor:
    """Normal values limited to `[a, b]`, by rejection. The bounds are not in units of `std`."""
    if not (a <= b and std > 0):
        raise ValueError(f"trunc_normal_() needs a <= b and std > 0, got {a=}, {b=}, {std=}")
    if not a - 2 * std <= mean <= b + 2 * std:
        warnings.warn(f"trunc_normal_(): {mean=} is over 2 std from [{a}, {b}]", stacklevel=2)
    if tensor.is_meta:
        return tensor
    mass = (math.erf((b - mean) / std / 2**0.5) - math.erf((a - mean) / std / 2**0.5)) / 2
    peak = -0.5 * ((min(max(mean, a), b) - mean) / std) ** 2

    def propose() -> tuple[Tensor, Tensor]:
        """A candidate for every element, and which of them are rejected."""
        values = tp.empty_like(tensor)
        if mass > _MASS_FOR_NORMAL_PROPOSALS:
            values.normal_(mean, std, generator=generator)
            return values, (values < a) | (values > b)
        values.uniform_(a, b, generator=generator)
        chance = tp.empty_like(tensor).uniform_(generator=generator)
        return values, chance.log() > -0.5 * ((values - mean) / std) ** 2 - peak

    with tp.no_grad():
        result, pending = propose()
        while pending.any():
            values, rejected = propose()
            result, pending = tp.where(pending, values, result), pending & rejected
        return tensor.copy_(result)


def constant_(tensor: Tensor, val: float) -> Tensor:
    """The value `val` everywhere."""
    with tp.no_grad():
        return tensor.fill_(val)


def ones_(tensor: Tensor) -> Tensor:
    """Ones."""
    return constant_(tensor, 1)


def zeros_(tensor: Tensor) -> Tensor:
    """Zeros."""
    return constant_(tensor, 0)


def eye_(tensor: Tensor) -> Tensor:
    """The identity matrix, so that a `Linear` passes its input through."""
    _require_rank("eye_()", tensor, 2, 2)
    with tp.no_grad():
        return tensor.copy_(tp.eye(*tensor.shape, dtype=tensor.dtype, device=tensor.device))


def dirac_(tensor: Tensor, groups: int = 1) -> Tensor:
    """A one at the centre of the window, so that a convolution passes its channels through."""
    _require_rank("dirac_()", tensor, 3, 5)
    outputs, inputs, *window = tensor.shape
    if outputs % groups:
        raise ValueError(f"dirac_(): {outputs} output channels do not divide into {groups} groups")
    centre = [size // 2 for size in window]
    with tp.no_grad():
        tensor.zero_()
        for first in range(0, outputs, outputs // groups or 1):
            for channel in range(min(outputs // groups, inputs)):
                tensor[first + channel, channel, *centre] = 1
    return tensor


def _xavier_std(tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / (sum(_calculate_fan_in_and_fan_out(tensor)) or 1))


def xavier_uniform_(tensor: Tensor, gain: float = 1.0, generator: Any = None) -> Tensor:
    """Uniform values with the deviation `gain * sqrt(2 / (fan_in + fan_out))`."""
    bound = math.sqrt(3) * _xavier_std(tensor, gain)
    return uniform_(tensor, -bound, bound, generator)


def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: Any = None) -> Tensor:
    """Normal values with the deviation `gain * sqrt(2 / (fan_in + fan_out))`."""
    return normal_(tensor, 0.0, _xavier_std(tensor, gain), generator)


def _kaiming_std(tensor: Tensor, slope: float, mode: str, nonlinearity: str) -> float:
    if not tensor.numel():
        return 1.0
    return calculate_gain(nonlinearity, slope) / math.sqrt(_calculate_correct_fan(tensor, mode))


def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Any = None,
) -> Tensor:
    """Uniform values with the deviation `calculate_gain(nonlinearity, a) / sqrt(fan)`."""
    bound = math.sqrt(3) * _kaiming_std(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound, generator)


def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Any = None,
) -> Tensor:
    """Normal values with the deviation `calculate_gain(nonlinearity, a) / sqrt(fan)`."""
    return normal_(tensor, 0.0, _kaiming_std(tensor, a, mode, nonlinearity), generator)


def orthogonal_(tensor: Tensor, gain: float = 1, generator: Any = None) -> Tensor:
    """A random matrix with orthonormal rows or columns, times `gain`.

    The dimensions after the first count as one.
    """
    _require_rank("orthogonal_()", tensor, 2)
    if not tensor.numel() or tensor.is_meta:
        return tensor
    rows = tensor.shape[0]
    drawn = normal_(tensor.new_empty((rows, tensor.numel() // rows)), generator=generator)
    noise = drawn.to(tp.promote_types(drawn.dtype, tp.float32))
    wide = rows < noise.shape[1]
    q, r = tp.linalg.qr(noise.t() if wide else noise)
    # QR leaves each column's sign open; fixing it makes all rotations equally likely.
    basis = q * r.diagonal().sgn()
    with tp.no_grad():
        return tensor.copy_((basis.t() if wide else basis).reshape(tensor.shape) * gain)


def sparse_(tensor: Tensor, sparsity: float, std: float = 0.01, generator: Any = None) -> Tensor:
    """Normal values, with the fraction `sparsity` of each column set to zero."""
    _require_rank("sparse_()", tensor, 2, 2)
    rows, columns = tensor.shape
    normal_(tensor, 0.0, std, generator)
    with tp.no_grad():
        for column in range(columns):
            tensor[tp.randperm(rows)[: math.ceil(sparsity * rows)], column] = 0
    return tensor


def _old_name(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    name = function.__name__

    def deprecated(*args: Any, **kwargs: Any) -> Tensor:
        warnings.warn(f"nn.init.{name[:-1]} is now nn.init.{name}", FutureWarning, stacklevel=2)
        return function(*args, **kwargs)

    deprecated.__name__ = deprecated.__qualname__ = name[:-1]
    deprecated.__doc__ = f"The deprecated name of `{name}`."
    return deprecated


uniform = _old_name(uniform_)
normal = _old_name(normal_)
constant = _old_name(constant_)
eye = _old_name(eye_)
dirac = _old_name(dirac_)
xavier_uniform = _old_name(xavier_uniform_)
xavier_normal = _old_name(xavier_normal_)
kaiming_uniform = _old_name(kaiming_uniform_)
kaiming_normal = _old_name(kaiming_normal_)
orthogonal = _old_name(orthogonal_)
sparse = _old_name(sparse_)
