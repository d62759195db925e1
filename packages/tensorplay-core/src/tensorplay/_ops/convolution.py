"""Convolutions and transposed convolutions."""

from __future__ import annotations

import functools
import operator
from typing import Any

import tensorplay as tp
from tensorplay import _dtypes
from tensorplay._C import Op, Tensor
from tensorplay._ops._common import require_floating, require_same_dtype
from tensorplay._ops._sliding import lies_channels_last, per_axis, window_counts
from tensorplay._ops.convolution_primitives import _conv, _conv_transpose, _conv_weight_grad
from tensorplay._registry import op
from tensorplay._types import Ints


def _check_shapes(input: Ints, weight: Ints, bias: Ints | None, groups: int, back: bool) -> None:
    shapes = f"input {tuple(input)}, weight {tuple(weight)} and groups={groups}"
    if len(weight) != len(input) or not 3 <= len(input) <= 5:
        raise RuntimeError(f"expected a weight of the batched input's 3 to 5 dims, got {shapes}")
    if groups <= 0:
        raise RuntimeError(f"expected a positive number of groups, but got {groups}")
    if not weight[0] or weight[0] % groups:
        raise RuntimeError(f"the weight's dim 0 must be a positive multiple of groups: {shapes}")
    if 0 in weight[2:] or (0 in input[2:] and 0 not in input[:2]):
        raise RuntimeError(f"only the batch and the channels may be empty, but got {shapes}")
    inputs, outputs = (weight[1] * groups, weight[0])[:: -1 if back else 1]
    if input[1] != inputs:
        raise RuntimeError(
            f"given {shapes}, expected the input to have {inputs} channels, "
            f"but got {input[1]} channels instead"
        )
    if bias is not None and bias != (outputs,):
        raise RuntimeError(f"expected a bias of shape ({outputs},), but got {tuple(bias)}")


@functools.lru_cache(1024)
def _plan(
    input: Ints,
    weight: Ints,
    bias: Ints | None,
    stride: Ints,
    padding: Ints | str,
    dilation: Ints,
    groups: int,
    output_padding: Ints | None,
) -> tuple[Ints, tuple[Ints, Ints, Ints, int]]:
    """The result's spatial size, and a primitive's settings. The first three are shapes."""
    _check_shapes(input, weight, bias, groups, output_padding is not None)
    size, kernel = tuple(input[2:]), tuple(weight[2:])
    stride = per_axis("stride", stride, len(size), 1)
    dilation = per_axis("dilation", dilation, len(size), 1)
    reach = [(taps - 1) * gap for taps, gap in zip(kernel, dilation, strict=True)]
    if padding == "same":
        if max(stride) > 1:
            raise RuntimeError(f"padding='same' is not supported for strided convolutions {stride}")
        return size, (stride, tuple(each // 2 for each in reach), dilation, groups)
    if isinstance(padding, str) and padding != "valid":
        raise RuntimeError(f"invalid padding string {padding!r}; expected 'same' or 'valid'")
    padding = per_axis("padding", (0,) if isinstance(padding, str) else padding, len(size), 0)
    settings = stride, padding, dilation, groups
    if output_padding is None:
        return window_counts(size, kernel, stride, padding, dilation), settings
    extra = per_axis("output_padding", output_padding, len(size), 0)
    if any(more >= max(others) for more, *others in zip(extra, stride, dilation, strict=True)):
        raise RuntimeError(
            f"output padding {extra} must be smaller than either stride {stride} "
            f"or dilation {dilation}"
        )
    axes = zip(size, stride, padding, reach, extra, strict=True)
    size = tuple((n - 1) * step - 2 * cut + span + more + 1 for n, step, cut, span, more in axes)
    if min(size) < 0:
        raise RuntimeError(f"padding {padding} leaves an output size of {size}, which is too small")
    return size, settings


def _by_parts(
    primitive: Op[Tensor], input: Tensor, weight: Tensor, bias: Any, *rest: Any
) -> Tensor:
    """A complex convolution from four real ones."""
    real_bias, imaginary_bias = (None, None) if bias is None else (bias.real, bias.imag)
    a, b, c, d = input.real, input.imag, weight.real, weight.imag
    return tp.complex(
        primitive(a, c, real_bias, *rest) - primitive(b, d, None, *rest),
        primitive(a, d, imaginary_bias, *rest) + primitive(b, c, None, *rest),
    )


def _convolve(input: Tensor, weight: Tensor, bias: Tensor | None, *given: Any) -> Tensor:
    """``given`` is the rest of ``_plan``'s arguments; an output padding makes it transposed."""
    shape, kernel, dtype = input.shape, weight.shape, input.dtype
    size, settings = _plan(shape, kernel, None if bias is None else bias.shape, *given)
    if weight.dtype is not dtype or (bias is not None and bias.dtype is not dtype):
        require_same_dtype(input, weight, bias)
    if dtype is _dtypes.bool:
        raise NotImplementedError(f"does not support dtype {dtype}")
    last = lies_channels_last(shape, input.stride()) or lies_channels_last(kernel, weight.stride())
    primitive = _conv if given[-1] is None else _conv_transpose
    if dtype.is_complex:
        return _by_parts(primitive, input, weight, bias, size, last, *settings)
    return primitive(input, weight, bias, size, last, *settings)


def _convolve_over(dims: int, input: Tensor, *rest: Any) -> Tensor:
    if input.ndim == dims + 2:
        return _convolve(input, *rest)
    if input.ndim == dims + 1:
        return _convolve(input.unsqueeze(0), *rest).squeeze(0)
    raise RuntimeError(
        f"expected a {dims + 1}D (unbatched) or {dims + 2}D (batched) input, "
        f"but got shape {tuple(input.shape)}"
    )


def _ints_or_text(padding: Any) -> Ints | str:
    if isinstance(padding, str):
        return padding
    try:
        if isinstance(padding, tuple | list):
            return tuple(map(operator.index, padding))
        return (operator.index(padding),)
    except TypeError:
        raise TypeError(f"padding must be ints or a string, but got {padding!r}") from None


@op(autocast="promote")
def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Tensor:
    """A batched convolution or transposed convolution over one to three dims."""
    extra = output_padding if transposed else None
    return _convolve(input, weight, bias, stride, padding, dilation, groups, extra)


@op(aliases=["nn.functional.conv1d"], autocast="lower")
def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = (1,),
    padding: Any = 0,
    dilation: Ints = (1,),
    groups: int = 1,
) -> Tensor:
    """Slide filters over ([batch,] channels, length), as ``conv2d`` does."""
    padding = _ints_or_text(padding)
    return _convolve_over(1, input, weight, bias, stride, padding, dilation, groups, None)


@op(aliases=["nn.functional.conv2d"], autocast="lower")
def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = (1,),
    padding: Any = 0,
    dilation: Ints = (1,),
    groups: int = 1,
) -> Tensor:
    """Slide filters over ([batch,] channels, height, width).

    The weight is (outputs, channels / groups, *kernel). ``padding`` may be "same" or "valid". In
    float32, a 3x3 kernel may use Winograd's method, which rounds a little more than direct sums do;
    ``TENSORPLAY_WINOGRAD=0`` in the environment turns that off.
    """
    padding = _ints_or_text(padding)
    return _convolve_over(2, input, weight, bias, stride, padding, dilation, groups, None)


@op(aliases=["nn.functional.conv3d"], autocast="lower")
def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = (1,),
    padding: Any = 0,
    dilation: Ints = (1,),
    groups: int = 1,
) -> Tensor:
    """Slide filters over ([batch,] channels, depth, height, width), as ``conv2d`` does."""
    padding = _ints_or_text(padding)
    return _convolve_over(3, input, weight, bias, stride, padding, dilation, groups, None)


@op(aliases=["nn.functional.conv_transpose1d"], autocast="lower")
def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = (1,),
    padding: Ints = (0,),
    output_padding: Ints = (0,),
    groups: int = 1,
    dilation: Ints = (1,),
) -> Tensor:
    """The transpose of ``conv1d``. The weight is (channels, outputs / groups, *kernel)."""
    return _convolve_over(1, input, weight, bias, stride, padding, dilation, groups, output_padding)


@op(aliases=["nn.functional.conv_transpose2d"], autocast="lower")
def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = (1,),
    padding: Ints = (0,),
    output_padding: Ints = (0,),
    groups: int = 1,
    dilation: Ints = (1,),
) -> Tensor:
    """The transpose of ``conv2d``. The weight is (channels, outputs / groups, *kernel)."""
    return _convolve_over(2, input, weight, bias, stride, padding, dilation, groups, output_padding)


@op(aliases=["nn.functional.conv_transpose3d"], autocast="lower")
def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = (1,),
    padding: Ints = (0,),
    output_padding: Ints = (0,),
    groups: int = 1,
    dilation: Ints = (1,),
) -> Tensor:
    """The transpose of ``conv3d``. The weight is (channels, outputs / groups, *kernel)."""
    return _convolve_over(3, input, weight, bias, stride, padding, dilation, groups, output_padding)


@op(aliases=["nn.functional.conv_tbc"], autocast="lower")
def conv_tbc(input: Tensor, weight: Tensor, bias: Tensor, pad: int = 0) -> Tensor:
    """``conv1d`` of (time, batch, channels) with a weight of (kernel, channels, outputs)."""
    if input.ndim != 3 or weight.ndim != 3:
        raise RuntimeError(
            f"expected an input and a weight of 3 dims, "
            f"but got shapes {tuple(input.shape)} and {tuple(weight.shape)}"
        )
    result = conv1d(input.permute(1, 2, 0), weight.permute(2, 1, 0), bias, padding=pad)
    return result.permute(2, 0, 1).contiguous()


@op()
def _convolution_gradient(
    wanted: str,
    other: Tensor,
    shape: Ints,
    grad: Tensor,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    groups: int,
) -> Tensor:
    """The gradient of the "input" or the "weight", which has that shape, given the other."""
    input, weight = (shape, other.shape) if wanted == "input" else (other.shape, shape)
    size, settings = _plan(input, weight, None, stride, padding, dilation, groups, None)
    if grad.shape != (expected := (input[0], weight[0], *size)):
        raise RuntimeError(f"expected grad_output of shape {expected}, got {tuple(grad.shape)}")
    require_floating(grad)
    require_same_dtype(other, grad)
    last = lies_channels_last(other.shape, other.stride())
    if wanted == "input":
        return _conv_transpose(grad, other, None, shape[2:], last, *settings)
    return _conv_weight_grad(other, grad, shape[2:], last, *settings)
