"""Matrix products."""

from __future__ import annotations

import math

import tensorplay as tp
from tensorplay._C import Tensor
from tensorplay._families import Family
from tensorplay._ops._common import conjugate
from tensorplay._registry import op
from tensorplay._types import Number


@op(Family("matmul"))
def _bmm(input: Tensor, other: Tensor) -> Tensor:
    """The product of matrices whose leading dims broadcast."""


def _adjoint(matrices: Tensor) -> Tensor:
    return conjugate(matrices.transpose(-2, -1))


def _laid_out(first: Tensor, second: Tensor, strides: tuple[int, ...]) -> Tensor:
    """``first @ second``, column-major if those strides are, which spares its leaf a copy."""
    if strides[-2] == 1 and strides[-1] != 1:
        return _bmm(second.transpose(-2, -1), first.transpose(-2, -1)).transpose(-2, -1)
    return _bmm(first, second)


_bmm.vjp(
    input=lambda grad, other, input_strides: _laid_out(grad, _adjoint(other), input_strides),
    other=lambda grad, input, other_strides: _laid_out(_adjoint(input), grad, other_strides),
)


@op(Family("linear"), namespace=None, name="linear")
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """``input @ weight.T + bias``, for a matrix of weights and a vector of biases."""
    product = _bmm(_rows(input), weight.transpose(0, 1)).view(*input.shape[:-1], weight.size(0))
    return product if bias is None else product + bias


def _rows(tensor: Tensor) -> Tensor:
    if tensor.ndim == 2:
        return tensor
    *leading, width = tensor.shape
    return tensor.reshape(math.prod(leading), width)


_linear.vjp(
    input=lambda grad, weight: _linear(grad, _adjoint(weight), None),
    weight=lambda grad, input, weight_strides: _laid_out(
        _rows(grad).transpose(0, 1), conjugate(_rows(input)), weight_strides
    ),
    bias=lambda grad: grad.sum(tuple(range(grad.ndim - 1))) if grad.ndim > 1 else grad,
)


@op(namespace="nn.functional", autocast="lower")
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``input @ weight.T + bias``."""
    if weight.ndim == 2 and (
        bias is None or (bias.ndim == 1 and bias.numel() != 1) or bias.shape == weight.shape[:1]
    ):
        return _linear(input, weight, bias)
    product = matmul(input, weight.t())
    return product if bias is None else product + bias


@op(method=True, operator="matmul", autocast="lower", aliases=["linalg.matmul"])
def matmul(input: Tensor, other: Tensor) -> Tensor:
    """The matrix product. Leading dims broadcast, and a vector acts as a row or a column."""
    if not input.ndim or not other.ndim:
        raise RuntimeError(
            f"both arguments must be at least 1D, "
            f"but have shapes {tuple(input.shape)} and {tuple(other.shape)}"
        )
    if other.ndim == 1:
        return matmul(input, other.unsqueeze(1)).squeeze(-1)
    if other.ndim == 2 and input.ndim != 2:
        return _linear(input, other.transpose(0, 1), None)
    return _bmm(input.unsqueeze(0), other).squeeze(-2) if input.ndim == 1 else _bmm(input, other)


def require_ranks(*pairs: tuple[Tensor, int]) -> None:
    for position, (tensor, rank) in enumerate(pairs, 1):
        if tensor.ndim != rank:
            raise RuntimeError(
                f"operand {position} must be a {rank}D tensor, but has shape {tuple(tensor.shape)}"
            )


@op(method=True, autocast="lower")
def mm(input: Tensor, mat2: Tensor) -> Tensor:
    """The product of two matrices."""
    require_ranks((input, 2), (mat2, 2))
    return _bmm(input, mat2)


@op(method=True, autocast="lower")
def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    """The products of two equally long batches of matrices."""
    require_ranks((input, 3), (mat2, 3))
    if input.size(0) != mat2.size(0):
        raise RuntimeError(
            f"the batches differ in length: {input.size(0)} and {mat2.size(0)} matrices"
        )
    return _bmm(input, mat2)


def scaled_sum(input: Tensor, product: Tensor, beta: Number, alpha: Number) -> Tensor:
    """``beta * input + alpha * product``; with beta 0, NaN in the input does not spread."""
    if input.dtype is not product.dtype:
        raise RuntimeError(f"the input is {input.dtype}, but the product is {product.dtype}")
    if not (product.is_floating_point() or product.is_complex()):
        beta, alpha = int(beta), int(alpha)
    input = input.expand(product.shape)
    input = (
        input
        if beta == 1
        else input * beta
        if beta
        else input.where(input.new_zeros((), dtype=tp.bool), 0)
    )
    return input.add(product, alpha=alpha)


@op(method=True, inplace=True, autocast="lower")
def addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """``beta * input + alpha * (mat1 @ mat2)``."""
    require_ranks((mat1, 2), (mat2, 2))
    if beta == alpha == 1 and input.shape == (mat2.size(1),):
        return _linear(mat1, mat2.transpose(0, 1), input)
    return scaled_sum(input, _bmm(mat1, mat2), beta, alpha)


@op(method=True, inplace=True, autocast="lower")
def baddbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """``beta * input + alpha * bmm(batch1, batch2)``."""
    return scaled_sum(input, bmm(batch1, batch2), beta, alpha)
