"""Weight normalization by a hook. `parametrizations.weight_norm` is the newer style."""

from __future__ import annotations

import warnings
from typing import Any, TypeVar

import tensorplay as tp
from tensorplay import Tensor
from tensorplay.nn.modules.module import Module
from tensorplay.nn.parameter import Parameter
from tensorplay.nn.utils._recomputed import remove_hook, replaced_parameter
from tensorplay.nn.utils._weight_scales import with_norms

__all__ = ["WeightNorm", "remove_weight_norm", "weight_norm"]

_M = TypeVar("_M", bound=Module)


class WeightNorm:
    """The hook that computes the tensor `name` from `name_g` and `name_v`."""

    def __init__(self, name: str, dim: int | None) -> None:
        self.name, self.dim = name, -1 if dim is None else dim

    @staticmethod
    def apply(module: Module, name: str, dim: int | None) -> WeightNorm:
        hook = WeightNorm(name, dim)
        direction = replaced_parameter(module, WeightNorm, name).detach()
        module.register_parameter(
            f"{name}_g", Parameter(tp.norm_except_dim(direction, 2, hook.dim))
        )
        module.register_parameter(f"{name}_v", Parameter(direction))
        del module._parameters[name]
        hook(module, ())
        module.register_forward_pre_hook(hook)
        return hook

    def compute_weight(self, module: Module) -> Tensor:
        direction, norms = (getattr(module, f"{self.name}_{part}") for part in "vg")
        return with_norms(direction, norms, self.dim)

    def __call__(self, module: Module, inputs: Any) -> None:
        setattr(module, self.name, self.compute_weight(module))

    def remove(self, module: Module) -> None:
        weight = Parameter(self.compute_weight(module))
        for suffix in ("", "_g", "_v"):
            delattr(module, self.name + suffix)
        setattr(module, self.name, weight)


def weight_norm(module: _M, name: str = "weight", dim: int | None = 0) -> _M:
    """Replace a parameter by the norms of its slices along `dim`, and their directions."""
    advice = "nn.utils.weight_norm is deprecated; use nn.utils.parametrizations.weight_norm"
    warnings.warn(advice, FutureWarning, stacklevel=2)
    WeightNorm.apply(module, name, dim)
    return module


def remove_weight_norm(module: _M, name: str = "weight") -> _M:
    """Make the tensor one parameter again, with its present value."""
    remove_hook(module, WeightNorm, name)
    return module
