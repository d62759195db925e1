"""Convolutions. Inputs are `(batch, channels, *space)`, or the same without the batch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from tensorplay import Tensor
from tensorplay.nn import functional as F
from tensorplay.nn.modules._settings import changed_settings, settings
from tensorplay.nn.modules._weights import add_parameters, reset_uniform
from tensorplay.nn.modules.lazy import LazyModuleMixin, _defer, _materialize
from tensorplay.nn.modules.module import Module
from tensorplay.nn.modules.utils import _repeated, _reverse_repeat_tuple
from tensorplay.nn.parameter import is_lazy

__all__ = [
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "LazyConv1d",
    "LazyConv2d",
    "LazyConv3d",
    "LazyConvTranspose1d",
    "LazyConvTranspose2d",
    "LazyConvTranspose3d",
]

_Sizes = int | Sequence[int]
_PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


class _ConvNd(Module):
    """The settings and parameters of any convolution."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: tuple[int, ...],
        stride: tuple[int, ...],
        padding: Any,
        dilation: tuple[int, ...],
        transposed: bool,
        output_padding: tuple[int, ...],
        groups: int,
        bias: bool,
        padding_mode: str,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size, self.stride, self.dilation = kernel_size, stride, dilation
        self.padding, self.padding_mode = padding, padding_mode
        self.transposed, self.output_padding, self.groups = transposed, output_padding, groups
        self._check_settings()
        self._reversed_padding_repeated_twice = self._padding_of_each_side()
        bias_shape = out_channels if bias else None
        add_parameters(self, device, dtype, weight=self._weight_shape(), bias=bias_shape)
        self.reset_parameters()

    def _check_settings(self) -> None:
        groups, padding = self.groups, self.padding
        if groups <= 0:
            raise ValueError(f"groups must be a positive integer, but got {groups}")
        for name in ("in_channels", "out_channels"):
            if (count := getattr(self, name)) % groups:
                raise ValueError(f"{name} must be divisible by groups, got {count} and {groups}")
        if isinstance(padding, str) and padding not in ("same", "valid"):
            raise ValueError(f"padding must be sizes, 'same' or 'valid', but got {padding!r}")
        if padding == "same" and set(self.stride) != {1}:
            raise ValueError(f"padding='same' needs a stride of 1, but got {self.stride}")
        modes = _PADDING_MODES[:1] if self.transposed else _PADDING_MODES
        if self.padding_mode not in modes:
            raise ValueError(f"padding_mode must be one of {modes}, but got {self.padding_mode!r}")

    def _padding_of_each_side(self) -> Sequence[int]:
        """The padding as `functional.pad` takes it. An odd total puts the extra one at the end."""
        if not isinstance(self.padding, str):
            return _reverse_repeat_tuple(self.padding, 2)
        same = self.padding == "same"
        windows = zip(self.kernel_size, self.dilation, strict=False)
        totals = [(size - 1) * gap * same for size, gap in windows]
        return [side for total in totals[::-1] for side in (total // 2, total - total // 2)]

    def _weight_shape(self) -> tuple[int, ...]:
        channels = (self.out_channels, self.in_channels)
        whole, grouped = channels[::-1] if self.transposed else channels
        return (whole, grouped // self.groups, *self.kernel_size)

    def reset_parameters(self) -> None:
        if not is_lazy(self.weight):
            reset_uniform(self, math.prod(self.weight.shape[1:]))

    def extra_repr(self) -> str:
        zeros, ones = (0,) * len(self.kernel_size), (1,) * len(self.kernel_size)
        shown = [
            f"{self.in_channels}, {self.out_channels}",
            settings(self, "kernel_size", "stride"),
        ]
        shown += changed_settings(
            self, padding=zeros, dilation=ones, output_padding=zeros, groups=1
        )
        shown += ["bias=False"] * (self.bias is None)
        return ", ".join(shown + changed_settings(self, padding_mode="zeros"))


class _Conv(_ConvNd):
    _dims: int
    _convolve: Callable[..., Tensor]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: _Sizes,
        stride: _Sizes = 1,
        padding: str | _Sizes = 0,
        dilation: _Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        kernel, steps, gaps, zeros = (
            _repeated(self._dims, sizes) for sizes in (kernel_size, stride, dilation, 0)
        )
        margins = padding if isinstance(padding, str) else _repeated(self._dims, padding)
        window = (kernel, steps, margins, gaps, False, zeros)
        super().__init__(
            in_channels, out_channels, *window, groups, bias, padding_mode, device, dtype
        )

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            input = F.pad(input, self._reversed_padding_repeated_twice, self.padding_mode)
            padding = 0
        return self._convolve(input, weight, bias, self.stride, padding, self.dilation, self.groups)

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight, self.bias)


class _ConvTransposeNd(_ConvNd):
    def _output_padding(
        self,
        input: Tensor,
        output_size: Sequence[int] | None,
        stride: Sequence[int],
        padding: Sequence[int],
        kernel_size: Sequence[int],
        num_spatial_dims: int,
        dilation: Sequence[int] | None = None,
    ) -> Sequence[int]:
        """The output padding that gives `output_size`, which may be a whole shape."""
        if output_size is None:
            return self.output_padding
        if len(output_size) not in (num_spatial_dims, input.dim()):
            raise ValueError(
                f"{self._get_name()}: output_size must have {num_spatial_dims} or {input.dim()} "
                f"entries, but got {output_size}"
            )
        extras = []
        for dim in range(-num_spatial_dims, 0):
            reach = (kernel_size[dim] - 1) * (dilation[dim] if dilation else 1) + 1
            least = (input.shape[dim] - 1) * stride[dim] + reach - 2 * padding[dim]
            extras.append(output_size[dim] - least)
            if not 0 <= extras[-1] < stride[dim]:
                raise ValueError(
                    f"{self._get_name()}: cannot give an output of size {output_size}: "
                    f"dimension {dim} must be from {least} to {least + stride[dim] - 1}"
                )
        return extras


class _ConvTranspose(_ConvTransposeNd):
    _dims: int
    _convolve: Callable[..., Tensor]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: _Sizes,
        stride: _Sizes = 1,
        padding: _Sizes = 0,
        output_padding: _Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: _Sizes = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        if isinstance(padding, str):
            raise TypeError(f"a transposed convolution's padding must be sizes, not {padding!r}")
        kernel, steps, margins, gaps, extras = (
            _repeated(self._dims, sizes)
            for sizes in (kernel_size, stride, padding, dilation, output_padding)
        )
        window = (kernel, steps, margins, gaps, True, extras)
        super().__init__(
            in_channels, out_channels, *window, groups, bias, padding_mode, device, dtype
        )

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        """A stride above one allows several sizes of output; `output_size` picks one."""
        stride, padding, dilation = self.stride, self.padding, self.dilation
        extras = self._output_padding(
            input, output_size, stride, padding, self.kernel_size, self._dims, dilation
        )
        weight, bias = self.weight, self.bias
        return self._convolve(input, weight, bias, stride, padding, extras, self.groups, dilation)


class _LazyConvXdMixin(LazyModuleMixin):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _defer(self, "weight", "bias")

    def reset_parameters(self: Any) -> None:
        if self.in_channels and not self.has_uninitialized_params():
            _ConvNd.reset_parameters(self)

    def initialize_parameters(self: Any, input: Tensor, *args: Any, **kwargs: Any) -> None:
        if not is_lazy(self.weight):
            shape = self.weight.shape
            self.in_channels = shape[0] if self.transposed else shape[1] * self.groups
        elif input.dim() - self._dims in (1, 2):
            self.in_channels = input.shape[-self._dims - 1]
        else:
            raise RuntimeError(
                f"{self._get_name()}: expected a {self._dims + 1}D or {self._dims + 2}D input, "
                f"but got shape {tuple(input.shape)}"
            )
        self._check_settings()
        _materialize(self, weight=self._weight_shape(), bias=(self.out_channels,))


class _LazyConv(_LazyConvXdMixin):
    def __init__(
        self,
        out_channels: int,
        kernel_size: _Sizes,
        stride: _Sizes = 1,
        padding: str | _Sizes = 0,
        dilation: _Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        window = (kernel_size, stride, padding, dilation)
        super().__init__(0, out_channels, *window, groups, bias, padding_mode, device, dtype)


class _LazyConvTranspose(_LazyConvXdMixin):
    def __init__(
        self,
        out_channels: int,
        kernel_size: _Sizes,
        stride: _Sizes = 1,
        padding: _Sizes = 0,
        output_padding: _Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: _Sizes = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        window = (kernel_size, stride, padding, output_padding)
        super().__init__(
            0, out_channels, *window, groups, bias, dilation, padding_mode, device, dtype
        )


class Conv1d(_Conv):
    """Slides learned filters over sequences."""

    _dims, _convolve = 1, staticmethod(F.conv1d)


class Conv2d(_Conv):
    """Slides learned filters over images."""

    _dims, _convolve = 2, staticmethod(F.conv2d)


class Conv3d(_Conv):
    """Slides learned filters over volumes."""

    _dims, _convolve = 3, staticmethod(F.conv3d)


class ConvTranspose1d(_ConvTranspose):
    """The adjoint of `Conv1d`: a stride enlarges the sequences."""

    _dims, _convolve = 1, staticmethod(F.conv_transpose1d)


class ConvTranspose2d(_ConvTranspose):
    """The adjoint of `Conv2d`: a stride enlarges the images."""

    _dims, _convolve = 2, staticmethod(F.conv_transpose2d)


class ConvTranspose3d(_ConvTranspose):
    """The adjoint of `Conv3d`: a stride enlarges the volumes."""

    _dims, _convolve = 3, staticmethod(F.conv_transpose3d)


class LazyConv1d(_LazyConv, Conv1d):
    """A `Conv1d` that takes `in_channels` from its first input."""

    cls_to_become = Conv1d


class LazyConv2d(_LazyConv, Conv2d):
    """A `Conv2d` that takes `in_channels` from its first input."""

    cls_to_become = Conv2d


class LazyConv3d(_LazyConv, Conv3d):
    """A `Conv3d` that takes `in_channels` from its first input."""

    cls_to_become = Conv3d


class LazyConvTranspose1d(_LazyConvTranspose, ConvTranspose1d):
    """A `ConvTranspose1d` that takes `in_channels` from its first input."""

    cls_to_become = ConvTranspose1d


class LazyConvTranspose2d(_LazyConvTranspose, ConvTranspose2d):
    """A `ConvTranspose2d` that takes `in_channels` from its first input."""

    cls_to_become = ConvTranspose2d


class LazyConvTranspose3d(_LazyConvTranspose, ConvTranspose3d):
    """A `ConvTranspose3d` that takes `in_channels` from its first input."""

    cls_to_become = ConvTranspose3d
