"""Activation functions, and softmax."""

from __future__ import annotations

import math
import warnings

import tensorplay as tp
from tensorplay._C import Tensor
from tensorplay._families import like_input, pointwise
from tensorplay._ops._common import require_floating, widened
from tensorplay._ops.ordering import along
from tensorplay._registry import op
from tensorplay._types import DType

_F = "nn.functional"


@op(pointwise(), method=True, inplace=True)
def relu(input: Tensor) -> Tensor:
    """``max(input, 0)``."""
    return tp.where(input <= 0, 0, input)


@op(pointwise())
def _relu_backward(grad: Tensor, output: Tensor) -> Tensor:
    return tp.where(output <= 0, 0, grad)


relu.vjp(input=lambda grad, out: _relu_backward(grad, out))


@op(namespace=_F, name="relu")
def _functional_relu(input: Tensor, inplace: bool = False) -> Tensor:
    """``max(input, 0)``."""
    return (relu.inplace if inplace else relu)(input)


_CUBIC, _ROOT_2_OVER_PI = 0.044715, math.sqrt(2 / math.pi)


@op(pointwise(), namespace=_F, method=True)
def gelu(input: Tensor, *, approximate: str = "none") -> Tensor:
    """``input`` times the normal distribution function, exactly or by its "tanh" approximation."""
    x = widened(input)
    if approximate not in ("none", "tanh"):
        raise RuntimeError(f"approximate must be 'none' or 'tanh', not {approximate!r}")
    odd = (
        (x / math.sqrt(2)).erf()
        if approximate == "none"
        else (_ROOT_2_OVER_PI * (x + _CUBIC * x**3)).tanh()
    )
    return (0.5 * x * (1 + odd)).to(input.dtype)


@op(pointwise())
def _gelu_backward(grad: Tensor, input: Tensor, approximate: str) -> Tensor:
    x = widened(input)
    if approximate == "none":
        odd, slope = (x / math.sqrt(2)).erf(), _ROOT_2_OVER_PI * (-0.5 * x * x).exp()
    else:
        odd = (_ROOT_2_OVER_PI * (x + _CUBIC * x**3)).tanh()
        slope = (1 - odd * odd) * _ROOT_2_OVER_PI * (1 + 3 * _CUBIC * x * x)
    return (grad * 0.5 * (1 + odd + x * slope)).to(grad.dtype)


gelu.vjp(input=lambda grad, input, approximate: _gelu_backward(grad, input, approximate))


@op(pointwise(), namespace=None, method=True)
def silu(input: Tensor) -> Tensor:
    """``input * sigmoid(input)``."""
    return input * input.sigmoid()


@op(pointwise())
def _silu_backward(grad: Tensor, input: Tensor) -> Tensor:
    gate = input.sigmoid()
    return grad * gate * (1 + input * (1 - gate))


silu.vjp(input=lambda grad, input: _silu_backward(grad, input))


@op(namespace=_F, name="silu")
def _functional_silu(input: Tensor, inplace: bool = False) -> Tensor:
    """``input * sigmoid(input)``."""
    return (silu.inplace if inplace else silu)(input)


@op(pointwise(), namespace=None, method=True)
def leaky_relu(input: Tensor, negative_slope: float = 0.01) -> Tensor:
    """``input`` where it is positive, and ``negative_slope * input`` elsewhere."""
    return tp.where(input > 0, input, input * negative_slope)


@op(namespace=_F, name="leaky_relu")
def _functional_leaky_relu(
    input: Tensor, negative_slope: float = 0.01, inplace: bool = False
) -> Tensor:
    """``input`` where it is positive, and ``negative_slope * input`` elsewhere."""
    return (leaky_relu.inplace if inplace else leaky_relu)(input, negative_slope)


@op(pointwise())
def _elu(input: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    return scale * tp.where(input > 0, input, alpha * (input.clamp(max=0) * input_scale).expm1())


@op(namespace=_F)
def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """``input`` where it is positive, and ``alpha * (exp(input) - 1)`` elsewhere."""
    return (_elu.inplace if inplace else _elu)(input, alpha, 1, 1)


@op(pointwise(), namespace=_F, method=True)
def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """``log(1 + exp(beta * input)) / beta``, or ``input`` where ``beta * input > threshold``."""
    scaled = input * beta
    return tp.where(scaled > threshold, input, scaled.clamp(max=threshold).exp().log1p() / beta)


softplus.vjp(
    input=lambda grad, input, beta, threshold: tp.where(
        input * beta > threshold, grad, grad * (input * beta).sigmoid()
    )
)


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
