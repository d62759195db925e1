"""Layers that normalize each sample on its own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorplay import Tensor
from tensorplay.nn import functional as F
from tensorplay.nn import init
from tensorplay.nn.modules._settings import has_bias, settings
from tensorplay.nn.modules._weights import add_parameters, reset_to_identity
from tensorplay.nn.modules.module import Module
from tensorplay.nn.modules.utils import _single

__all__ = ["CrossMapLRN2d", "GroupNorm", "LayerNorm", "LocalResponseNorm", "RMSNorm"]


class LayerNorm(Module):
    """Gives the trailing dimensions zero mean and unit variance, then scales and shifts them."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        shape = self.normalized_shape = _single(normalized_shape)
        self.eps, self.elementwise_affine = eps, elementwise_affine
        scale = shape if elementwise_affine else None
        add_parameters(self, device, dtype, weight=scale, bias=scale if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_to_identity(self)

    def forward(self, input: Tensor) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        shown = settings(self, "eps", "elementwise_affine")
        return f"{self.normalized_shape}, {shown}, {has_bias(self)}"


class RMSNorm(Module):
    """Divides the trailing dimensions by their root mean square, then scales them."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        shape = self.normalized_shape = _single(normalized_shape)
        self.eps, self.elementwise_affine = eps, elementwise_affine
        add_parameters(self, device, dtype, weight=shape if elementwise_affine else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            init.ones_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight, self.eps)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, {settings(self, 'eps', 'elementwise_affine')}"


class GroupNorm(Module):
    """Gives each group of channels zero mean and unit variance, then scales and shifts each."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__()
        if num_channels % num_groups:
            raise ValueError(
                f"num_channels ({num_channels}) must be divisible by num_groups ({num_groups})"
            )
        self.num_groups, self.num_channels = num_groups, num_channels
        self.eps, self.affine = eps, affine
        scale = num_channels if affine else None
        add_parameters(self, device, dtype, weight=scale, bias=scale if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_to_identity(self)

    def forward(self, input: Tensor) -> Tensor:
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        shown = settings(self, "eps", "affine")
        return f"{self.num_groups}, {self.num_channels}, {shown}, {has_bias(self)}"


class _AcrossChannels(Module):
    def __init__(self, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> None:
        super().__init__()
        self.size, self.alpha, self.beta, self.k = size, alpha, beta, k

    def extra_repr(self) -> str:
        return f"{self.size}, {settings(self, 'alpha', 'beta', 'k')}"


class LocalResponseNorm(_AcrossChannels):
    """Divides by `(k + alpha * m) ** beta`, where `m` is the mean square over `size` channels."""

    def forward(self, input: Tensor) -> Tensor:
        return F.local_response_norm(input, self.size, self.alpha, self.beta, self.k)


class CrossMapLRN2d(_AcrossChannels):
    """`LocalResponseNorm` for a batch of images."""

    def __init__(self, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1) -> None:
        super().__init__(size, alpha, beta, k)

    def forward(self, input: Tensor) -> Tensor:
        if input.dim() != 4:
            raise ValueError(f"CrossMapLRN2d: expected 4D input, got shape {tuple(input.shape)}")
        return F.local_response_norm(input, self.size, self.alpha, self.beta, self.k)
