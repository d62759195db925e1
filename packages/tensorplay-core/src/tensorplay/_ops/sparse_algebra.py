"""The ``sparse`` namespace, and the primitives under sparse matrix products."""

from __future__ import annotations

import math
import warnings
from typing import Any

import tensorplay as tp
from tensorplay._C import Tensor
from tensorplay._errors import LinAlgError
from tensorplay._families import shaped
from tensorplay._layouts import sparse_coo, sparse_csc, sparse_csr
from tensorplay._ops._common import (
    conjugate,
    require_floating,
    require_same_dtype,
    widened,
    wrap_dim,
)
from tensorplay._registry import host_kernel, op
from tensorplay._sparse.entries import Entries, arranged, listed, summed
from tensorplay._sparse.pattern import grouped, tally
from tensorplay._sparse.tensor import assemble, entries_of, is_sparse
from tensorplay._types import DType, Ints, Layout, Number


@op(shaped(lambda rows, columns, values, dense, height: ((height, dense.size(1)), dense.dtype)))
def _sparse_product(
    rows: Tensor, columns: Tensor, values: Tensor, dense: Tensor, height: int
) -> Tensor:
    """The matrix with these entries, in any order, times a dense one."""
    terms = widened(values).unsqueeze(1) * dense.index_select(0, columns)
    return summed(terms, rows, height).to(dense.dtype)


@op(shaped(lambda rows, columns, first, second: (rows.shape, first.dtype)))
def _sampled_product(rows: Tensor, columns: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """``(first @ second.T)[rows, columns]``."""
    terms = widened(first.index_select(0, rows)) * second.index_select(0, columns)
    return terms.sum(1).to(first.dtype)


_sparse_product.vjp(
    values=lambda grad, rows, columns, dense: _sampled_product(
        rows, columns, grad, conjugate(dense)
    ),
    dense=lambda grad, rows, columns, values, dense_shape: _sparse_product(
        columns, rows, conjugate(values), grad, dense_shape[0]
    ),
)
_sampled_product.vjp(
    first=lambda grad, rows, columns, second, first_shape: _sparse_product(
        rows, columns, grad, conjugate(second), first_shape[0]
    ),
    second=lambda grad, rows, columns, first, second_shape: _sparse_product(
        columns, rows, grad, conjugate(first), second_shape[0]
    ),
)


def matrix_entries(matrix: Tensor, distinct: bool = False) -> Entries:
    entries = entries_of(matrix, distinct)
    if entries.values.ndim > 1:
        raise RuntimeError(f"a sparse matrix must have no dense dims, but has {matrix.dense_dim()}")
    return entries


def _check_product(first: Tensor, second: Tensor) -> None:
    require_same_dtype(first, second)
    if first.ndim != 2 or second.ndim != 2 or first.size(1) != second.size(0):
        raise RuntimeError(
            f"cannot multiply matrices of shapes {tuple(first.shape)} and {tuple(second.shape)}"
        )


@op(namespace="sparse", autocast=lambda sparse, dense, reduce: None if reduce else "lower")
def mm(sparse: Tensor, dense: Tensor, reduce: str | None = None) -> Tensor:
    """The product of two matrices, which is sparse if both are.

    For sparse times dense, ``reduce`` says how the terms of a row's stored entries combine: "sum",
    "mean", "amax" or "amin". A row with none gives zeros.
    """
    if reduce is None or reduce == "sum":
        return tp.mm(sparse, dense)
    extreme = {"amax": "amax", "max": "amax", "amin": "amin", "min": "amin"}.get(reduce)
    if extreme is None and reduce != "mean":
        raise RuntimeError(f"reduce must be 'sum', 'mean', 'amax' or 'amin', not {reduce!r}")
    if is_sparse(dense):
        raise RuntimeError(f"with reduce={reduce!r} the second matrix must be strided")
    _check_product(sparse, dense)
    pattern, values = matrix_entries(sparse, True)
    rows, columns = pattern.axes
    if extreme is None:
        total = _sparse_product(rows, columns, widened(values), widened(dense), len(sparse))
        return (total / tally(rows, len(sparse)).clamp(min=1).unsqueeze(1)).to(dense.dtype)
    terms = values.unsqueeze(1) * dense.index_select(0, columns)
    return _extremes(terms, rows, len(sparse), extreme)


def _extremes(values: Tensor, slots: Tensor, count: int, extreme: str) -> Tensor:
    """Like ``summed``. A slot with no values gets zero."""
    # Not zeros from the start: an equal value would have to share its gradient with them.
    start = values.new_full(
        (count, *values.shape[1:]), math.inf if extreme == "amin" else -math.inf
    )
    index = slots.view(-1, *[1] * (values.ndim - 1))
    found = start.scatter_reduce(0, index.expand(values.shape), values, extreme, include_self=False)
    return found.where(tally(slots, count).view(count, *index.shape[1:]) > 0, 0)


@op(namespace="sparse")
def addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """``beta * input + alpha * (mat1 @ mat2)``."""
    return tp.addmm(input, mat1, mat2, beta=beta, alpha=alpha)


@op(namespace="sparse")
def sampled_addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """``beta * input + alpha * (mat1 @ mat2)``, computed only at the sparse input's entries."""
    require_same_dtype(input, mat1, mat2)
    if is_sparse(mat1) or is_sparse(mat2):
        raise RuntimeError(f"mat1 and mat2 must be strided, not {mat1.layout} and {mat2.layout}")
    batch = tuple(mat1.shape[:-2])
    if (
        min(mat1.ndim, mat2.ndim) < 2
        or mat2.shape[:-1] != (*batch, mat1.size(-1))
        or input.shape[-2:] != (mat1.size(-2), mat2.size(-1))
        or input.shape[:-2] not in (batch, ())
    ):
        raise RuntimeError(
            f"an input of shape {tuple(input.shape)} does not suit the product of shapes "
            f"{tuple(mat1.shape)} and {tuple(mat2.shape)}"
        )
    pattern, values = matrix_entries(input, True)
    if batch and input.ndim == 2:
        whole = entries_of(input.expand(*batch, *input.shape))
        pattern, values = arranged(whole, pattern.layout, pattern.block)
    rank = len(batch)
    rows, columns = pattern.keys(range(rank + 1)), pattern.keys([*range(rank), rank + 1])
    first, second = (widened(each).flatten(0, -2) for each in (mat1, mat2.transpose(-2, -1)))
    total = _sampled_product(rows, columns, first, second)
    total = total if alpha == 1 else total * alpha
    return assemble(
        Entries(pattern, (total.add(values, alpha=beta) if beta else total).to(input.dtype))
    )


@op(namespace="sparse")
def sum(input: Tensor, dim: Ints | None = None, dtype: DType | None = None) -> Tensor:
    """The sum over some dims, or all. It is dense if no sparse dim is left."""
    return input.sum(dim, dtype=dtype)


@op(namespace=None, method=True)
def sparse_sum(input: Tensor, dim: Ints | None = None, dtype: DType | None = None) -> Tensor:
    """``sparse.sum``, as a method."""
    return sum(input, dim, dtype)


def _normalised(input: Tensor, dim: int, dtype: DType | None, logarithm: bool) -> Tensor:
    input = input if dtype is None else input.to(dtype)
    require_floating(input)
    pattern, values = entries_of(input.coalesce() if input.is_sparse else input)
    dim, rank = wrap_dim(dim, input.shape), len(pattern.sizes)
    if dim >= rank and input.ndim:
        normalise = tp.log_softmax if logarithm else tp.softmax
        return assemble(Entries(pattern, normalise(values, dim - rank + 1)))
    chosen, lines = grouped(pattern.keys([at for at in range(rank) if at != dim]))
    scores = widened(values)
    scores = scores - _extremes(scores.detach(), lines, len(chosen), "amax")[lines]
    weights = scores.exp()
    totals = summed(weights, lines, len(chosen))
    result = scores - totals.log()[lines] if logarithm else weights / totals[lines]
    return assemble(Entries(pattern, result.to(input.dtype)))


@op(namespace="sparse")
def softmax(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    """The softmax of the stored entries along a dim, as if all others were minus infinity."""
    return _normalised(input, dim, dtype, False)


@op(namespace="sparse")
def log_softmax(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    """The logarithm of ``sparse.softmax`` at each stored entry."""
    return _normalised(input, dim, dtype, True)


@op(namespace="sparse")
def spdiags(
    diagonals: Tensor, offsets: Tensor, shape: Ints, layout: Layout | None = None
) -> Tensor:
    """A sparse matrix with ``diagonals[i, j]`` in column ``j`` of the diagonal ``offsets[i]``."""
    layout = layout or sparse_coo
    diagonals = diagonals.unsqueeze(0) if diagonals.ndim == 1 else diagonals
    offsets = offsets if offsets.ndim else offsets.view(1)
    if diagonals.ndim != 2 or offsets.shape != diagonals.shape[:1] or len(shape) != 2:
        raise RuntimeError(
            "expected a matrix of diagonals, an offset for each and a shape of two sizes, but got "
            f"shapes {tuple(diagonals.shape)} and {tuple(offsets.shape)}, and {shape}"
        )
    if offsets.dtype is not tp.int64 or len(grouped(offsets)[0]) < len(offsets):
        raise RuntimeError(f"the offsets must be distinct and int64, but are {offsets}")
    if layout not in (sparse_coo, sparse_csr, sparse_csc):
        raise RuntimeError(f"the layout must be sparse_coo, sparse_csr or sparse_csc, not {layout}")
    rows = tp.arange(min(diagonals.size(1), shape[1]), device=offsets.device) - offsets.unsqueeze(1)
    which, columns = ((rows >= 0) & (rows < shape[0])).nonzero(as_tuple=True)
    entries = listed(
        shape, [rows[which, columns], columns], diagonals[which, columns], distinct=True
    )
    return assemble(arranged(entries, layout))


@op(shaped(lambda rows, columns, values, right_side: right_side))
def _sparse_solve(rows: Tensor, columns: Tensor, values: Tensor, right_side: Tensor) -> Tensor:
    """The dense matrix that the square matrix with these entries maps to ``right_side``."""


@host_kernel(_sparse_solve)
def _solve_on_host(
    out: Tensor, rows: Tensor, columns: Tensor, values: Tensor, right_side: Tensor
) -> None:
    from scipy.sparse import csc_array
    from scipy.sparse.linalg import splu

    positions = rows.numpy(), columns.numpy()
    matrix = csc_array((values.detach().numpy(), positions), shape=(len(out), len(out)))
    with warnings.catch_warnings(action="ignore"):
        try:
            factors = splu(matrix)
        except RuntimeError as error:
            raise LinAlgError(f"the matrix cannot be factored: {error}") from None
    out.numpy()[...] = factors.solve(right_side.detach().numpy())


@_sparse_solve.joint_vjp("values", "right_side")
def _solve_gradients(
    grad: Tensor, rows: Tensor, columns: Tensor, values: Tensor, out: Tensor
) -> Any:
    pulled = _sparse_solve(columns, rows, conjugate(values), grad)
    return -_sampled_product(rows, columns, pulled, conjugate(out)), pulled


@op(namespace="sparse", autocast="float32")
def spsolve(input: Tensor, other: Tensor, *, left: bool = True) -> Tensor:
    """The dense ``x`` with ``input @ x == other``, or ``x @ input == other`` if not ``left``."""
    require_same_dtype(input, other)
    if not input.is_complex():
        require_floating(input)
    length = other.size(0 if left else -1) if other.ndim in (1, 2) else None
    if input.shape != (length, length) or is_sparse(other):
        raise RuntimeError(
            "expected a square matrix and a dense vector or matrix that suits it, "
            f"but got shapes {tuple(input.shape)} and {tuple(other.shape)}"
        )
    if not left:
        return spsolve(input.t(), other.t()).t()
    pattern, values = matrix_entries(input)
    sides = widened(other if other.ndim == 2 else other.unsqueeze(1))
    return _sparse_solve(*pattern.axes, widened(values), sides).view(other.shape).to(other.dtype)


@op(aliases=["hsmm"])
def hspmm(mat1: Tensor, mat2: Tensor) -> Tensor:
    """Sparse times dense, as a COO tensor with a dense row for each row of ``mat1`` in use."""
    _check_product(mat1, mat2)
    pattern, values = matrix_entries(mat1)
    rows, columns = pattern.axes
    chosen, slots = grouped(rows)
    product = _sparse_product(slots, columns, values, mat2, len(chosen))
    return assemble(listed(mat1.shape[:1], [rows[chosen]], product, True))


@op(method=True)
def smm(input: Tensor, mat2: Tensor) -> Tensor:
    """Sparse times dense, as a COO matrix with every element of the rows in use."""
    pattern, values = entries_of(hspmm(input, mat2))
    width = mat2.size(1)
    columns = tp.arange(width, device=values.device).repeat(pattern.count)
    axes = [pattern.axes[0].repeat_interleave(width), columns]
    return assemble(listed((len(input), width), axes, values.view(-1), True))


@op(method=True)
def sspaddmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """``beta * input + alpha * smm(mat1, mat2)``, for a sparse input."""
    return (input * beta).add(smm(mat1, mat2), alpha=alpha)


@op(aliases=["dsmm"])
def spmm(input: Tensor, mat2: Tensor) -> Tensor:
    """``mm``."""
    return tp.mm(input, mat2)
