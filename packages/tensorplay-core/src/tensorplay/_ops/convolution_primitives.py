"""The three convolution primitives, which are each other's derivatives.

Element ``o`` of the output meets tap ``k`` of the weight at element
``o * stride - padding + k * dilation`` of the input, which counts as zero if there is no such
element. Each primitive gets the spatial ``size`` of its result, so uneven padding and output
padding need no copy. The tensors are real, batched, and of one dtype.
"""

from __future__ import annotations

from math import prod
from typing import Any

from tensorplay._C import Tensor
from tensorplay._families import shaped
from tensorplay._ops._common import widened
from tensorplay._ops._sliding import laid_out, lies_channels_last
from tensorplay._ops.patches import _from_patches, _to_patches
from tensorplay._registry import op
from tensorplay._types import Ints


def _by_group(tensor: Tensor, dim: int, groups: int) -> Tensor:
    """As (..., groups, channels of one group, all later dims)."""
    shape = tensor.shape
    return widened(tensor).reshape(
        *shape[:dim], groups, shape[dim] // groups, prod(shape[dim + 1 :])
    )


def _with_bias(result: Tensor, bias: Tensor | None) -> Tensor:
    return result if bias is None else result + bias.reshape(-1, *[1] * (result.ndim - 2))


def _output(input: Tensor, weight: Tensor, bias: Any, size: Ints, last: bool, *rest: Any) -> Any:
    return laid_out((input.shape[0], weight.shape[0], *size), input.dtype, last)


@op(shaped(_output))
def _conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    size: Ints,
    channels_last: bool,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    groups: int,
) -> Tensor:
    """The output, given the input and the weight."""
    columns = _to_patches(input, weight.shape[2:], size, stride, padding, dilation)
    result = _by_group(weight, 0, groups) @ _by_group(columns, 1, groups)
    return _with_bias(result.reshape(input.shape[0], weight.shape[0], *size), bias).to(input.dtype)


def _input(input: Tensor, weight: Tensor, bias: Any, size: Ints, last: bool, *rest: Any) -> Any:
    return laid_out((input.shape[0], weight.shape[1] * rest[-1], *size), input.dtype, last)


@op(shaped(_input))
def _conv_transpose(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    size: Ints,
    channels_last: bool,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    groups: int,
) -> Tensor:
    """The gradient of ``_conv``'s input, given that of its output."""
    columns = _by_group(weight, 0, groups).transpose(1, 2) @ _by_group(input, 1, groups)
    windows = weight.shape[2:], input.shape[2:], stride, padding, dilation
    return _with_bias(_from_patches(columns.flatten(1, 2), size, *windows), bias).to(input.dtype)


def _weight(input: Tensor, output: Tensor, size: Ints, last: bool, *rest: Any) -> Any:
    return laid_out((output.shape[1], input.shape[1] // rest[-1], *size), input.dtype, last)


@op(shaped(_weight))
def _conv_weight_grad(
    input: Tensor,
    output: Tensor,
    size: Ints,
    channels_last: bool,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    groups: int,
) -> Tensor:
    """The gradient of ``_conv``'s weight, given its input and the gradient of its output."""
    columns = _to_patches(input, size, output.shape[2:], stride, padding, dilation)
    rows, columns = (
        _by_group(each, 1, groups).permute(1, 2, 0, 3).flatten(2) for each in (output, columns)
    )
    result = rows @ columns.transpose(1, 2)
    return result.reshape(output.shape[1], input.shape[1] // groups, *size).to(input.dtype)


def _like(shape: Ints, strides: Ints) -> tuple[Ints, bool]:
    return shape[2:], lies_channels_last(shape, strides)


def _bias_gradient(grad: Tensor) -> Tensor:
    return grad.sum((0, *range(2, grad.ndim)))


_conv.vjp(
    input=lambda grad, weight, input_shape, input_strides, stride, padding, dilation, groups: (
        _conv_transpose(
            grad,
            weight,
            None,
            *_like(input_shape, input_strides),
            stride,
            padding,
            dilation,
            groups,
        )
    ),
    weight=lambda grad, input, weight_shape, weight_strides, stride, padding, dilation, groups: (
        _conv_weight_grad(
            input, grad, *_like(weight_shape, weight_strides), stride, padding, dilation, groups
        )
    ),
    bias=_bias_gradient,
)
_conv_transpose.vjp(
    input=lambda grad, weight, input_shape, input_strides, stride, padding, dilation, groups: _conv(
        grad, weight, None, *_like(input_shape, input_strides), stride, padding, dilation, groups
    ),
    weight=lambda grad, input, weight_shape, weight_strides, stride, padding, dilation, groups: (
        _conv_weight_grad(
            grad, input, *_like(weight_shape, weight_strides), stride, padding, dilation, groups
        )
    ),
    bias=_bias_gradient,
)
_conv_weight_grad.vjp(
    input=lambda grad, output, input_shape, stride, padding, dilation, groups: _conv_transpose(
        output, grad, None, input_shape[2:], False, stride, padding, dilation, groups
    ),
    output=lambda grad, input, output_shape, stride, padding, dilation, groups: _conv(
        input, grad, None, output_shape[2:], False, stride, padding, dilation, groups
    ),
)
