"""Affine layers."""

from __future__ import annotations

from typing import Any

from tensorplay import Tensor
from tensorplay.nn import functional as F
from tensorplay.nn.modules._settings import has_bias, settings
from tensorplay.nn.modules._weights import add_parameters, reset_uniform
from tensorplay.nn.modules.lazy import LazyModuleMixin, _defer, _materialize
from tensorplay.nn.modules.module import Module
from tensorplay.nn.parameter import is_lazy

__all__ = ["Bilinear", "Identity", "LazyLinear", "Linear"]


class Identity(Module):
    """Returns its input. It accepts any arguments, so that it can stand in for any layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, input: Tensor) -> Tensor:
        return input


class Linear(Module):
    """`input @ weight.T + bias`. Both start uniform within `1 / sqrt(in_features)` of zero."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        shift = out_features if bias else None
        add_parameters(self, device, dtype, weight=(out_features, in_features), bias=shift)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_uniform(self, self.weight.shape[1])

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{settings(self, 'in_features', 'out_features')}, {has_bias(self)}"


class NonDynamicallyQuantizableLinear(Linear):
    """A `Linear` whose owner reads its weight directly, so quantization must leave it alone."""


class LazyLinear(LazyModuleMixin, Linear):
    """A `Linear` that takes `in_features` from its first input."""

    cls_to_become = Linear

    def __init__(
        self, out_features: int, bias: bool = True, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__(0, out_features, bias, device, dtype)
        _defer(self, "weight", "bias")

    def reset_parameters(self) -> None:
        if self.in_features and not self.has_uninitialized_params():
            super().reset_parameters()

    def initialize_parameters(self, input: Tensor) -> None:
        self.in_features = (input if is_lazy(self.weight) else self.weight).shape[-1]
        _materialize(self, weight=(self.out_features, self.in_features), bias=(self.out_features,))


class Bilinear(Module):
    """`input1 @ weight[i] @ input2 + bias[i]` for each output feature `i`."""

    def __init__(
        self,
        in1_features: int,
        in2_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.in1_features, self.in2_features = in1_features, in2_features
        self.out_features = out_features
        if in1_features <= 0:
            raise ValueError(f"Bilinear: in1_features must be positive, but got {in1_features}")
        shape = (out_features, in1_features, in2_features)
        add_parameters(self, device, dtype, weight=shape, bias=out_features if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_uniform(self, self.weight.shape[1])

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        return F.bilinear(input1, input2, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{settings(self, 'in1_features', 'in2_features', 'out_features')}, {has_bias(self)}"
