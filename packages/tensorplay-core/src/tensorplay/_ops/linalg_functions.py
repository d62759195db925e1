"""Norms, powers, exponentials and products of matrices."""

from __future__ import annotations

import math
from typing import Any

import tensorplay as tp
from tensorplay._C import Tensor
from tensorplay._dtypes import is_inexact
from tensorplay._families import like_input
from tensorplay._ops._common import conjugate, require_same_dtype, widened, wrap_dim
from tensorplay._ops._matrices import (
    identities,
    nonzero_or_one,
    require_factorable,
    require_inexact,
    require_matrices,
)
from tensorplay._ops.linalg_lu import inv, inv_ex
from tensorplay._ops.linalg_spectral import svdvals
from tensorplay._registry import op
from tensorplay._types import DType, Ints, Tensors

_MATRIX_ORDERS = ("fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf)


def _require_matrix_order(ord: Any) -> None:
    if ord not in _MATRIX_ORDERS:
        raise RuntimeError(f"a matrix norm's order is one of {_MATRIX_ORDERS}, but got {ord!r}")


@op(namespace="linalg")
def matrix_norm(
    input: Tensor,
    ord: Any = "fro",
    dim: Ints = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """The norm of the matrices in two dims.

    ``ord`` is "fro", "nuc", or the largest column sum (1), singular value (2) or row sum (inf).
    Its negative gives the smallest.
    """
    require_matrices(input)
    require_inexact(input)
    _require_matrix_order(ord)
    dims = tuple(wrap_dim(each, input.shape) for each in dim)
    if len(dims) != 2 or dims[0] == dims[1]:
        raise RuntimeError(f"dim must be two different dims, but got {dim}")
    if ord == "fro":
        return tp.linalg.vector_norm(input, 2, dims, keepdim, dtype=dtype)
    matrices = input.movedim(dims, (-2, -1))
    if ord in ("nuc", 2, -2):
        if dtype is not None and tp.promote_types(input.dtype, dtype) is not dtype:
            raise RuntimeError(f"dtype {dtype} cannot hold the values of a {input.dtype} input")
        parts = svdvals(matrices.to(dtype or input.dtype))
    else:
        parts = tp.linalg.vector_norm(matrices, 1, -2 if ord in (1, -1) else -1, dtype=dtype)
    if ord == "nuc" or (ord > 0 and not parts.size(-1)):
        norms = parts.sum(-1)
    else:
        norms = parts.amax(-1) if ord > 0 else parts.amin(-1)
    return norms.unsqueeze(min(dims)).unsqueeze(max(dims)) if keepdim else norms


@op(namespace="linalg")
def norm(
    input: Tensor,
    ord: Any = None,
    dim: Ints | None = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """``vector_norm`` over one dim or ``matrix_norm`` over two. By default, the 2-norm of all."""
    count = input.ndim if dim is None else len(dim)
    if count not in (1, 2) and (dim is not None or ord is not None):
        raise RuntimeError(
            f"expected 1 or 2 dims, but got dim={dim} for shape {tuple(input.shape)}"
        )
    if isinstance(ord, str) or (ord is not None and count == 2):
        return matrix_norm(input, ord, dim or (-2, -1), keepdim, dtype=dtype)
    return tp.linalg.vector_norm(input, 2 if ord is None else ord, dim, keepdim, dtype=dtype)


@op(namespace="linalg", autocast="float32")
def cond(input: Tensor, p: Any = None) -> Tensor:
    """The condition number in the matrix norm of order ``p``, by default 2."""
    p = 2 if p is None else p
    _require_matrix_order(p)
    require_factorable(input, square=p not in (2, -2))
    if not input.numel():
        return input.new_zeros(input.shape[:-2], dtype=input.dtype.to_real())
    if p in (2, -2):
        values = svdvals(input)
        return values[..., 0] / values[..., -1] if p == 2 else values[..., -1] / values[..., 0]
    inverse, info = inv_ex(input)
    singular = info != 0
    product = matrix_norm(input, p) * matrix_norm(
        inverse.masked_fill(singular[..., None, None], 0), p
    )
    return product.masked_fill(singular | product.isnan(), math.inf)


@op(method=True, aliases=["linalg.matrix_power"])
def matrix_power(input: Tensor, n: int) -> Tensor:
    """Each matrix multiplied by itself ``n`` times; its inverse if ``n`` is negative."""
    require_matrices(input, square=True)
    if n == 0:
        return input.clone(memory_format=tp.contiguous_format).copy_(identities(input))
    power = base = inv(input) if n < 0 else input
    for bit in bin(abs(n))[3:]:
        power = power @ power @ base if bit == "1" else power @ power
    return power.clone() if power is input else power


# Up to this norm, Taylor's series is exact to rounding after 12 terms in float32, 20 in float64.
_TAYLOR_RADIUS = 1.3


def _taylor_exponential(A: Tensor) -> Tensor:
    """The series as a polynomial in the fourth power, whose coefficients are cubics in A."""
    terms = 20 if A.dtype.to_real() is tp.float64 else 12
    square = A @ A
    powers, fourth = tp.stack((identities(A), A, square, square @ A)), square @ square
    weights = A.new_tensor([1 / math.factorial(term) for term in range(terms)]).view(-1, 4)
    *cubics, total = (weights @ powers.view(4, -1)).view(-1, *A.shape).unbind()
    for cubic in reversed(cubics):
        total = fourth @ total + cubic
    return total


@op(like_input)
def _matrix_exp(A: Tensor) -> Tensor:
    """Halves each matrix until its series converges fast, and squares the sum as often."""
    if A.size(-1) == 1 or not A.numel():
        return A.exp()
    size = A.abs().sum(-2, keepdim=True).amax(-1, keepdim=True)
    finite = size.isfinite()
    halvings = (size / _TAYLOR_RADIUS).log2().ceil().clamp(min=0).where(finite, 0)
    total = _taylor_exponential(A * (-halvings).exp2().where(finite, math.nan))
    fewest = int(halvings.min())
    for done in range(int(halvings.max())):
        total = total @ total if done < fewest else (total @ total).where(halvings > done, total)
    return total


def _matrix_exp_vjp(grad: Tensor, A: Tensor) -> Tensor:
    if not A.numel():
        return grad
    # The derivative along G is a corner of exp([[A, G], [0, A]]). A large G would cost accuracy.
    n, scale = A.size(-1), nonzero_or_one(grad.detach().abs().amax((-2, -1), keepdim=True))
    rows = tp.cat((A.mH, grad / scale), -1), tp.cat((tp.zeros_like(A), A.mH), -1)
    return _matrix_exp(tp.cat(rows, -2))[..., :n, n:] * scale


_matrix_exp.vjp(A=_matrix_exp_vjp)


@op(method=True, aliases=["linalg.matrix_exp"])
def matrix_exp(input: Tensor) -> Tensor:
    """The exponential of each square matrix."""
    require_matrices(input, square=True)
    require_inexact(input)
    return _matrix_exp(widened(input)).to(input.dtype)


@op(namespace="linalg")
def multi_dot(tensors: Tensors) -> Tensor:
    """The product of a chain of matrices in the cheapest order. Either end may be a vector."""
    count = len(tensors)
    if count < 2:
        raise RuntimeError(f"expected at least 2 tensors, but got {count}")
    first, *middle, last = tensors
    shapes = [tuple(tensor.shape) for tensor in tensors]
    chain = [first[None] if first.ndim == 1 else first, *middle]
    chain.append(last[:, None] if last.ndim == 1 else last)
    if any(matrix.ndim != 2 for matrix in chain):
        raise RuntimeError(f"expected matrices, or a vector at either end, but got shapes {shapes}")
    sizes = [chain[0].size(0), *(matrix.size(1) for matrix in chain)]
    if sizes[:-1] != [matrix.size(0) for matrix in chain]:
        raise RuntimeError(f"shapes {shapes} cannot be multiplied")
    # For each run of matrices, its least cost and where its last product splits it.
    best = {(start, start + 1): (0, 0) for start in range(count)}
    for length in range(2, count + 1):
        for start, end in zip(range(count), range(length, count + 1), strict=False):
            outer = sizes[start] * sizes[end]
            best[start, end] = min(
                (best[start, cut][0] + best[cut, end][0] + outer * sizes[cut], cut)
                for cut in range(start + 1, end)
            )

    def product(start: int, end: int) -> Tensor:
        cut = best[start, end][1]
        return product(start, cut) @ product(cut, end) if cut else chain[start]

    return product(0, count).view((*first.shape[:-1], *last.shape[1:]))


@op(namespace="linalg", autocast="lower")
def vecdot(x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
    """The dot product along a dim, with the first operand conjugated."""
    require_inexact(x)
    require_same_dtype(x, y)
    return (conjugate(widened(x)) * widened(y)).sum(dim).to(x.dtype)


@op(namespace="linalg", name="cross")
def linalg_cross(input: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    """The cross product of the 3-vectors along a dim."""
    require_same_dtype(input, other)
    if input.ndim != other.ndim or input.size(dim) != 3 or other.size(dim) != 3:
        raise RuntimeError(
            f"the inputs must have as many dims, and length 3 in dim {dim}, "
            f"but have shapes {tuple(input.shape)} and {tuple(other.shape)}"
        )
    a, b = widened(input).unbind(dim), widened(other).unbind(dim)
    parts = [a[i] * b[j] - a[j] * b[i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return tp.stack(parts, dim).to(input.dtype)


@op(method=True)
def cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    """``linalg.cross``, by default along the first dim of length 3."""
    if dim is None and 3 not in input.shape:
        raise RuntimeError(f"there is no dim of length 3 in shape {tuple(input.shape)}")
    return linalg_cross(input, other, dim=input.shape.index(3) if dim is None else dim)


@op(namespace="linalg")
def diagonal(A: Tensor, *, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """``Tensor.diagonal``, by default of the last two dims."""
    return A.diagonal(offset, dim1, dim2)


@op(namespace="linalg")
def vander(x: Tensor, *, N: int | None = None) -> Tensor:
    """The powers 0 to ``N - 1`` of each element, along a new last dim. By default it is square."""
    x = x if x.ndim else x.unsqueeze(0)
    count = x.size(-1) if N is None else N
    if count < 2:
        raise RuntimeError(f"N must be greater than 1, but is {count}")
    if x.dtype is tp.bool or (is_inexact(x.dtype) and x.element_size() < 4):
        raise RuntimeError(f"expected integers or floats of at least 32 bits, but got {x.dtype}")
    powers = x.unsqueeze(-1).expand(*x.shape, count - 1).cumprod(-1)
    return tp.cat((powers.new_ones(*x.shape, 1), powers), -1)
