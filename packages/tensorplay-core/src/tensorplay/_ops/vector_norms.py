"""Norms of vectors, and rescaling by them."""

from __future__ import annotations

import math
from typing import Any

import tensorplay as tp
from tensorplay import _families as family
from tensorplay._C import Tensor
from tensorplay._dtypes import is_inexact
from tensorplay._families import reduction
from tensorplay._handlers import is_differentiated
from tensorplay._ops._common import widened, wrap_dim
from tensorplay._ops.reductions import extreme_gradient, reduced_count, restore_dims
from tensorplay._registry import op, tensor_method
from tensorplay._types import DType, Ints, Number

_of_reals = reduction(family.NEEDS_INEXACT)


@op(_of_reals)
def _euclidean_norm(input: Tensor, dim: Ints | None, keepdim: bool) -> Tensor:
    return widened(input).square().sum(dim, keepdim).sqrt().to(input.dtype)


@op(_of_reals)
def _taxicab_norm(input: Tensor, dim: Ints | None, keepdim: bool) -> Tensor:
    return input.abs().sum(dim, keepdim)


@op(_of_reals)
def _maximum_norm(input: Tensor, dim: Ints | None, keepdim: bool) -> Tensor:
    return input.abs().amax(dim, keepdim)


def _euclidean_gradient(
    grad: Tensor, input: Tensor, out: Tensor, dim: Ints | None, keepdim: bool
) -> Tensor:
    # Dividing by infinity gives the zero vector a gradient of zero.
    scale = widened(grad) / out.masked_fill(out == 0, math.inf)
    return input * restore_dims(scale, input.shape, dim, keepdim)


_euclidean_norm.vjp(input=_euclidean_gradient)
_taxicab_norm.vjp(
    input=lambda grad, input, dim, keepdim: (
        input.sign() * restore_dims(grad, input.shape, dim, keepdim)
    )
)
_maximum_norm.vjp(
    input=lambda grad, input, out, dim, keepdim: (
        input.sign() * extreme_gradient(grad, input.abs(), out, dim, keepdim)
    )
)
_ONE_PASS = {2: _euclidean_norm, 1: _taxicab_norm, math.inf: _maximum_norm}


def _flat_power(base: Tensor, exponent: float) -> Tensor:
    """The power, with a gradient of 0 at 0."""
    if not is_differentiated(base):
        return base**exponent
    zero = base == 0
    return (base.masked_fill(zero, 1) ** exponent).masked_fill(
        zero, 0 if exponent > 0 else math.inf
    )


def _cast_for_norm(input: Tensor, dtype: DType) -> Tensor:
    if not is_inexact(dtype) or dtype.is_complex != input.is_complex():
        kind = "complex" if input.is_complex() else "floating point"
        raise RuntimeError(f"dtype must be {kind} for an input of {input.dtype}, but got {dtype}")
    if tp.promote_types(input.dtype, dtype) is not dtype:
        raise RuntimeError(f"an input of {input.dtype} cannot become {dtype} without narrowing")
    return input.to(dtype)


@op(namespace="linalg")
def vector_norm(
    x: Tensor,
    ord: Number = 2,
    dim: Ints | None = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """The norm of order ``ord`` over some dims, or all. Order 0 counts the non-zero elements."""
    if not is_inexact(x.dtype):
        raise RuntimeError(f"expected a floating point or complex tensor, but got {x.dtype}")
    if isinstance(ord, complex):
        raise RuntimeError(f"the order must be a real number, but got {ord}")
    if dtype is not None:
        x = _cast_for_norm(x, dtype)
    if (ord < 0 or ord == math.inf) and not reduced_count(x.shape, dim):
        raise RuntimeError(
            f"the norm of order {ord} of no elements has no value, and shape {tuple(x.shape)} is "
            "empty where it is reduced"
        )
    if x.is_complex():
        x = x.abs()
    if ord in _ONE_PASS:
        return _ONE_PASS[ord](x, dim, keepdim)
    if ord == 0:
        return _taxicab_norm(tp.where(x != 0, 1, x), dim, keepdim)
    if ord == -math.inf:
        return x.abs().amin(dim, keepdim)
    total = _flat_power(widened(x).abs(), ord).sum(dim, keepdim)
    return _flat_power(total, 1 / ord).to(x.dtype)


@op(name="norm")
def _norm(
    input: Tensor,
    p: Any = "fro",
    dim: Ints | None = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """``linalg.vector_norm`` of order ``p``; "fro" means 2, and "nuc" is the matrix norm."""
    if not isinstance(p, str):
        return vector_norm(input, 2 if p is None else p, dim, keepdim, dtype=dtype)
    if p == "fro":
        return frobenius_norm(
            input if dtype is None else _cast_for_norm(input, dtype), dim or (), keepdim
        )
    if p != "nuc":
        raise RuntimeError(f"the order must be a number, 'fro' or 'nuc', but got {p!r}")
    if dim is None and input.ndim != 2:
        raise RuntimeError(f"the nuclear norm needs a matrix, but got shape {tuple(input.shape)}")
    return tp.linalg.matrix_norm(input, p, (0, 1) if dim is None else dim, keepdim, dtype=dtype)


@tensor_method
def norm(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """``tensorplay.norm``. A list as the first argument is the dims: ``norm(dims, p, keepdim)``."""
    if not args or not isinstance(args[0], list | tuple):
        return _norm(self, *args, **kwargs)
    if len(args) == 1:
        return _norm(self, kwargs.pop("p", 2), args[0], **kwargs)
    return _norm(self, args[1], args[0], *args[2:], **kwargs)


@op()
def frobenius_norm(input: Tensor, dim: Ints, keepdim: bool = False) -> Tensor:
    """The norm of order 2 over one or two dims."""
    if len(dim) > 2:
        raise RuntimeError(f"expected at most 2 dims, but got {dim}")
    return vector_norm(input, 2, dim, keepdim)


@op()
def nuclear_norm(input: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    """The sum of the singular values of a matrix, or of those that two dims hold."""
    return _norm(input, "nuc", *((None, dim) if isinstance(dim, bool) else (dim, keepdim)))


@op()
def norm_except_dim(v: Tensor, pow: int = 2, dim: int = 0) -> Tensor:
    """The norm of each slice along a dim, shaped to broadcast; with a dim of -1, of the whole."""
    if dim == -1:
        return vector_norm(v, pow)
    dim = wrap_dim(dim, v.shape)
    others = [at for at in range(v.ndim + 1) if at != dim]
    return vector_norm(v.unsqueeze(-1), pow, others, True).squeeze(-1)


@op(method=True)
def dist(input: Tensor, other: Tensor, p: Number = 2) -> Tensor:
    """The norm of order ``p`` of the difference."""
    return vector_norm(input - other, p)


@op(method=True, inplace=True)
def renorm(input: Tensor, p: Number, dim: int, maxnorm: Number) -> Tensor:
    """Scale down each slice along a dim whose norm of order ``p`` is above ``maxnorm``."""
    if isinstance(p, complex) or not p > 0:
        raise RuntimeError(f"the order must be real and positive, but got {p}")
    if isinstance(maxnorm, complex) or not maxnorm >= 0:
        raise RuntimeError(f"maxnorm must be real and not negative, but got {maxnorm}")
    if input.ndim < 2:
        raise RuntimeError(f"expected at least 2 dimensions, but got shape {tuple(input.shape)}")
    dim, values = wrap_dim(dim, input.shape), widened(input)
    norms = vector_norm(values, p, [at for at in range(input.ndim) if at != dim], True)
    over = norms > maxnorm
    scale = tp.where(over, maxnorm / (norms.masked_fill(~over, 1) + 1e-7), 1)
    return (values * scale).to(input.dtype)


@op(namespace="nn.functional")
def normalize(
    input: Tensor, p: Number = 2.0, dim: Ints | None = (1,), eps: float = 1e-12
) -> Tensor:
    """Divide by the norm of order ``p`` along a dim, or by ``eps`` if that is greater."""
    values = widened(input)
    return (values / vector_norm(values, p, dim, True).clamp(min=eps)).to(input.dtype)
