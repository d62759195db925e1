"""The gradients of convolutions, without running the convolution."""

from __future__ import annotations

from collections.abc import Sequence

from tensorplay._C import Tensor
from tensorplay._ops.convolution import _convolution_gradient

_Setting = int | Sequence[int]


def conv2d_input(
    input_size: Sequence[int],
    weight: Tensor,
    grad_output: Tensor,
    stride: _Setting = 1,
    padding: _Setting = 0,
    dilation: _Setting = 1,
    groups: int = 1,
) -> Tensor:
    """The gradient of a convolution's input, given that of its output."""
    return _convolution_gradient(
        "input", weight, input_size, grad_output, stride, padding, dilation, groups
    )


def conv2d_weight(
    input: Tensor,
    weight_size: Sequence[int],
    grad_output: Tensor,
    stride: _Setting = 1,
    padding: _Setting = 0,
    dilation: _Setting = 1,
    groups: int = 1,
) -> Tensor:
    """The gradient of a convolution's weight, given that of its output."""
    return _convolution_gradient(
        "weight", input, weight_size, grad_output, stride, padding, dilation, groups
    )


# The number of dimensions follows from the arguments.
conv1d_input = conv3d_input = conv2d_input
conv1d_weight = conv3d_weight = conv2d_weight
