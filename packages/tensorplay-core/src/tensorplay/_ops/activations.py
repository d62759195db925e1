"""Smooth and gated activation functions."""

from __future__ import annotations

import math
from typing import Any

import tensorplay as tp
from tensorplay._C import Tensor
from tensorplay._families import pointwise
from tensorplay._ops._common import require_floating, widened, wrap_dim
from tensorplay._registry import export, op

_F = "nn.functional"
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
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
def mish(input: Tensor) -> Tensor:
    """``input * tanh(softplus(input))``."""
    return input * softplus(widened(input)).tanh()


@op(pointwise())
def _mish_backward(grad: Tensor, input: Tensor) -> Tensor:
    x = widened(input)
    gate = softplus(x).tanh()
    return (grad * (gate + x * x.sigmoid() * (1 - gate * gate))).to(grad.dtype)


mish.vjp(input=lambda grad, input: _mish_backward(grad, input))


@op(namespace=_F, name="mish")
def _functional_mish(input: Tensor, inplace: bool = False) -> Tensor:
    """``input * tanh(softplus(input))``."""
    return (mish.inplace if inplace else mish)(input)


@op(pointwise())
def _elu(input: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    x = widened(input)
    return scale * tp.where(x > 0, x, alpha * (x.clamp(max=0) * input_scale).expm1())


@op(pointwise())
def _elu_backward(grad: Tensor, input: Tensor, alpha: float, input_scale: float) -> Tensor:
    slope = alpha * input_scale * (input.clamp(max=0) * input_scale).exp()
    return tp.where(input <= 0, grad * slope, grad)


_elu.vjp(
    input=lambda grad, input, alpha, scale, input_scale: _elu_backward(
        grad if scale == 1 else grad * scale, input, alpha, input_scale
    )
)


@op(namespace=None, method=True, prepares=_elu, name="elu")
def _elu_method(
    input: Tensor, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0
) -> Any:
    """``scale`` times: ``input`` if it is positive, else ``alpha * expm1(input_scale * input)``."""
    return input, alpha, scale, input_scale


@op(namespace=_F)
def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """``input`` where it is positive, and ``alpha * (exp(input) - 1)`` elsewhere."""
    return (_elu.inplace if inplace else _elu)(input, alpha, 1, 1)


@op(method=True, inplace=True, prepares=_elu)
def celu(input: Tensor, alpha: float = 1.0) -> Any:
    """``input`` where it is positive, and ``alpha * (exp(input / alpha) - 1)`` elsewhere."""
    if alpha == 0:
        raise RuntimeError("ZeroDivisionError: alpha cannot be 0")
    return input, alpha, 1, 1 / alpha


@op(namespace=_F, name="celu")
def _functional_celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """``input`` where it is positive, and ``alpha * (exp(input / alpha) - 1)`` elsewhere."""
    return (celu.inplace if inplace else celu)(input, alpha)


@op(method=True, inplace=True, prepares=_elu)
def selu(input: Tensor) -> Any:
    """``elu``, scaled so that it keeps a mean of 0 and a variance of 1."""
    return input, _SELU_ALPHA, _SELU_SCALE, 1


@op(namespace=_F, name="selu")
def _functional_selu(input: Tensor, inplace: bool = False) -> Tensor:
    """``elu``, scaled so that it keeps a mean of 0 and a variance of 1."""
    return (selu.inplace if inplace else selu)(input)


for _activation in (_elu_method, celu, selu):
    export(_F, _activation.inplace.__name__, _activation.inplace)


@op(pointwise(), namespace=_F, method=True)
def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """``log(1 + exp(beta * input)) / beta``, or ``input`` where ``beta * input > threshold``."""
    scaled = widened(input) * beta
    return tp.where(scaled > threshold, input, scaled.clamp(max=threshold).exp().log1p() / beta)


@op(pointwise())
def _softplus_backward(grad: Tensor, input: Tensor, beta: float, threshold: float) -> Tensor:
    scaled = input * beta
    return tp.where(scaled > threshold, grad, grad * scaled.sigmoid())


softplus.vjp(
    input=lambda grad, input, beta, threshold: _softplus_backward(grad, input, beta, threshold)
)


@op(pointwise(), namespace=_F)
def logsigmoid(input: Tensor) -> Tensor:
    """``log(sigmoid(input))``, computed without overflow."""
    x = widened(input)
    return x.clamp(max=0) - (-x.abs()).exp().log1p()


# It is softplus with a beta of -1.
logsigmoid.vjp(input=lambda grad, input: _softplus_backward(grad, input, -1, math.inf))


@op(namespace=_F)
def softsign(input: Tensor) -> Tensor:
    """``input / (1 + abs(input))``."""
    return input / (1 + input.abs())


@op(namespace=_F)
def tanhshrink(input: Tensor) -> Tensor:
    """``input - tanh(input)``."""
    return input - input.tanh()


@op(pointwise())
def _gate(input: Tensor, gate: Tensor) -> Tensor:
    return input * widened(gate).sigmoid()


@op(pointwise())
def _gate_backward(grad: Tensor, input: Tensor, gate: Tensor) -> Tensor:
    opening = gate.sigmoid()
    return grad * input * opening * (1 - opening)


_gate.vjp(
    input=lambda grad, gate: _gate(grad, gate),
    gate=lambda grad, input, gate: _gate_backward(grad, input, gate),
)


@op(namespace=_F, method=True)
def glu(input: Tensor, dim: int = -1) -> Tensor:
    """The first half along a dim, times the sigmoid of the second half."""
    if not input.ndim or input.shape[wrap_dim(dim, input.shape)] % 2:
        raise RuntimeError(f"cannot halve dim {dim} of a tensor of shape {tuple(input.shape)}")
    require_floating(input)
    return _gate(*input.split([input.shape[dim] // 2] * 2, dim))
