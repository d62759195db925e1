"""Softmax and its kin."""

from __future__ import annotations

import warnings

from tensorplay._C import Tensor
from tensorplay._families import like_input
from tensorplay._ops._common import require_floating, widened
from tensorplay._ops.ordering import along
from tensorplay._registry import op
from tensorplay._types import DType

_F = "nn.functional"


def _shifted(input: Tensor, dim: int) -> Tensor:
    wide = widened(input)
    return wide - wide.detach().amax(dim, True) if input.numel() else wide


@op(like_input)
def _softmax(input: Tensor, dim: int) -> Tensor:
    weights = _shifted(input, dim).exp()
    return (weights / weights.sum(dim, True)).to(input.dtype)


@op(like_input)
def _softmax_backward(grad: Tensor, output: Tensor, dim: int) -> Tensor:
    return output * (grad - (grad * output).sum(dim, True))


_softmax.vjp(input=lambda grad, out, dim: _softmax_backward(grad, out, dim))


@op(like_input)
def _log_softmax(input: Tensor, dim: int) -> Tensor:
    shifted = _shifted(input, dim)
    return (shifted - shifted.exp().sum(dim, True).log()).to(input.dtype)


@op(like_input)
def _log_softmax_backward(grad: Tensor, output: Tensor, dim: int) -> Tensor:
    return grad - output.exp() * grad.sum(dim, True)


_log_softmax.vjp(input=lambda grad, out, dim: _log_softmax_backward(grad, out, dim))


def _as_scores(input: Tensor, dtype: DType | None) -> Tensor:
    scores = input if dtype is None else input.to(dtype)
    require_floating(scores)
    return scores


@op(method=True, aliases=["special.softmax"])
def softmax(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    """``exp(input)``, scaled to sum to 1 along a dim."""
    return along(_as_scores(input, dtype), dim, _softmax)


@op(method=True, aliases=["special.log_softmax"])
def log_softmax(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    """The logarithm of ``softmax``, computed without overflow."""
    return along(_as_scores(input, dtype), dim, _log_softmax)


def class_dim(input: Tensor, dim: int | None, stacklevel: int) -> int:
    """The dim that programs which give none have always got."""
    if dim is not None:
        return dim
    warnings.warn("an implicit dim for softmax is deprecated; pass dim", stacklevel=stacklevel)
    return 0 if input.ndim in (0, 1, 3) else 1


@op(namespace=_F, name="softmax")
def _functional_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: DType | None = None
) -> Tensor:
    """``exp(input)``, scaled to sum to 1 along a dim."""
    return softmax(input, class_dim(input, dim, _stacklevel), dtype)


@op(namespace=_F, name="log_softmax")
def _functional_log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: DType | None = None
) -> Tensor:
    """The logarithm of ``softmax``, computed without overflow."""
    return log_softmax(input, class_dim(input, dim, _stacklevel), dtype)


@op(namespace=_F)
def softmin(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: DType | None = None
) -> Tensor:
    """The softmax of ``-input``."""
    return softmax(-input, class_dim(input, dim, _stacklevel), dtype)
