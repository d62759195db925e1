"""Layers that normalize each channel of each sample. The batch dimension is optional."""

from __future__ import annotations

import warnings
from typing import Any

from tensorplay import Tensor
from tensorplay.nn import functional as F
from tensorplay.nn.modules.batchnorm import _LazyNormBase, _NormBase

__all__ = [
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LazyInstanceNorm1d",
    "LazyInstanceNorm2d",
    "LazyInstanceNorm3d",
]


class _InstanceNorm(_NormBase):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias
        )

    def _get_no_batch_dim(self) -> int:
        return self._input_dims[0]

    def _channels_of(self, input: Tensor) -> int:
        return input.shape[-self._get_no_batch_dim()]

    def _apply_instance_norm(self, input: Tensor) -> Tensor:
        tensors = (self.running_mean, self.running_var, self.weight, self.bias)
        from_input = self.training or not self.track_running_stats
        return F.instance_norm(input, *tensors, from_input, self.momentum or 0.0, self.eps)

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        if (channels := self._channels_of(input)) != self.num_features:
            problem = f"the input has {channels} channels, but num_features is {self.num_features}"
            if self.affine:
                raise ValueError(f"{self._get_name()}: {problem}")
            warnings.warn(problem, stacklevel=2)
        if input.dim() == self._get_no_batch_dim():
            return self._apply_instance_norm(input.unsqueeze(0)).squeeze(0)
        return self._apply_instance_norm(input)


class _LazyInstanceNorm(_LazyNormBase, _InstanceNorm):
    _channels_of = _InstanceNorm._channels_of


class InstanceNorm1d(_InstanceNorm):
    """Gives each channel of each of the sequences zero mean and unit variance."""

    _input_dims = (2, 3)


class InstanceNorm2d(_InstanceNorm):
    """Gives each channel of each of the images zero mean and unit variance."""

    _input_dims = (3, 4)


class InstanceNorm3d(_InstanceNorm):
    """Gives each channel of each of the volumes zero mean and unit variance."""

    _input_dims = (4, 5)


class LazyInstanceNorm1d(_LazyInstanceNorm):
    """An `InstanceNorm1d` that takes `num_features` from its first input."""

    cls_to_become, _input_dims = InstanceNorm1d, InstanceNorm1d._input_dims


class LazyInstanceNorm2d(_LazyInstanceNorm):
    """An `InstanceNorm2d` that takes `num_features` from its first input."""

    cls_to_become, _input_dims = InstanceNorm2d, InstanceNorm2d._input_dims


class LazyInstanceNorm3d(_LazyInstanceNorm):
    """An `InstanceNorm3d` that takes `num_features` from its first input."""

    cls_to_become, _input_dims = InstanceNorm3d, InstanceNorm3d._input_dims
