"""Ranks, pseudoinverses and least squares."""

from __future__ import annotations

from typing import Any

import tensorplay as tp
from tensorplay._C import Tensor
from tensorplay._families import shaped
from tensorplay._lapack import Shared, Work, by_columns, new_info, new_matrices, run, scratch
from tensorplay._ops._matrices import (
    holds_vectors,
    raise_on_failure,
    require_factorable,
    require_matrices,
    system_shape,
)
from tensorplay._ops.linalg_spectral import eigh, eigvalsh, linalg_svd, nonfinite_matrices, svdvals
from tensorplay._registry import host_kernel, op
from tensorplay._types import Operand


def _tolerances(A: Tensor, atol: Any, rtol: Any) -> tuple[Tensor, Tensor]:
    def column(tolerance: Any) -> Tensor:
        if not isinstance(tolerance, Tensor):
            return A.new_full((1,), tolerance, dtype=A.dtype.to_real())
        if tolerance.is_complex():
            raise RuntimeError(f"a tolerance must be real, but got {tolerance.dtype}")
        return tolerance.detach().to(A.device, A.dtype.to_real()).unsqueeze(-1)

    absolute = column(0 if atol is None else atol)
    if rtol is not None:
        return absolute, column(rtol)
    return absolute, column(tp.finfo(A.dtype).eps * max(A.shape[-2:])).where(absolute <= 0, 0)


def _negligible(values: Tensor, atol: Tensor, rtol: Tensor) -> tuple[Tensor, Tensor]:
    """The magnitudes of the singular values or eigenvalues, and the size they must exceed."""
    sizes = values.abs()
    largest = sizes.amax(-1, keepdim=True) if sizes.size(-1) else 0
    return sizes, tp.maximum(atol, rtol * largest)


def _one_of(old: Any, new: Any, names: str) -> Any:
    if old is not None and new is not None:
        raise TypeError(f"{names} cannot both be given")
    return new if old is None else old


@op(namespace="linalg", autocast="float32")
def matrix_rank(
    input: Tensor,
    tol: Operand | None = None,
    hermitian: bool = False,
    *,
    atol: Operand | None = None,
    rtol: Operand | None = None,
) -> Tensor:
    """How many singular values exceed ``max(atol, rtol * largest)``.

    Without a positive ``atol``, ``rtol`` defaults to the dtype's epsilon times the longer side.
    ``tol`` is an ``atol`` with no ``rtol``.
    """
    if tol is not None:
        atol, rtol = _one_of(tol, atol, "tol and atol"), _one_of(0, rtol, "tol and rtol")
    values = (eigvalsh if hermitian else svdvals)(input.detach())
    sizes, limit = _negligible(values, *_tolerances(input, atol, rtol))
    return (sizes > limit).sum(-1)


def _pinv_rule(A: Tensor, atol: Tensor, rtol: Tensor, hermitian: bool) -> Any:
    batch = tp.broadcast_shapes(A.shape[:-2], atol.shape[:-1], rtol.shape[:-1])
    return (*batch, A.size(-1), A.size(-2)), A.dtype


@op(shaped(_pinv_rule))
def _pinv(A: Tensor, atol: Tensor, rtol: Tensor, hermitian: bool) -> Tensor:
    """A primitive, as its derivative needs no gaps between the singular values."""
    if hermitian:
        values, U = eigh(A)
        Vh = U.mH
    else:
        U, values, Vh = linalg_svd(A, False)
    sizes, limit = _negligible(values, atol, rtol)
    return (Vh.mH * values.reciprocal().where(sizes > limit, 0).unsqueeze(-2)) @ U.mH


def _pinv_vjp(grad: Tensor, A: Tensor, out: Tensor) -> Tensor:
    if A.size(-2) < A.size(-1):
        # The products below are ordered so that no square of the longer side is formed.
        return _pinv_vjp(grad.mH, A.mH, out.mH).mH
    by_range, by_null_space = grad.mH @ (out @ out.mH), out.mH @ (out @ grad.mH)
    return (
        (by_range - A @ (out @ by_range))
        + (by_null_space - by_null_space @ (out @ A))
        - out.mH @ (grad @ out.mH)
    )


_pinv.vjp(A=_pinv_vjp)


@op(namespace="linalg")
def pinv(
    input: Tensor,
    rcond: Operand | None = None,
    hermitian: bool = False,
    *,
    atol: Operand | None = None,
    rtol: Operand | None = None,
) -> Tensor:
    """The Moore-Penrose inverse. The tolerances are ``matrix_rank``'s; ``rcond`` is ``rtol``."""
    require_factorable(input, square=hermitian)
    if not input.numel():
        return input.mT.clone()
    return _pinv(
        input, *_tolerances(input, atol, _one_of(rcond, rtol, "rcond and rtol")), hermitian
    )


@op(method=True, autocast="float32")
def pinverse(input: Tensor, rcond: float = 1e-15) -> Tensor:
    """The older form of ``linalg.pinv``."""
    return pinv(input, rcond)


def _lstsq_rule(A: Tensor, B: Tensor, rcond: float, driver: str) -> list[Any]:
    shape = system_shape(A, B, square=False)
    batch = shape[:-2]
    rank = batch if driver != "gels" else (0,)
    values = (*batch, min(A.shape[-2:])) if driver in ("gelsd", "gelss") else (0,)
    return [by_columns(shape, A.dtype), (rank, tp.int64), (values, A.dtype.to_real())]


@op(shaped(_lstsq_rule), differentiable=1)
def _lstsq(A: Tensor, B: Tensor, rcond: float, driver: str) -> tuple[Tensor, Tensor, Tensor]: ...


@host_kernel(_lstsq)
def _gels(
    out: Tensor, rank: Tensor, values: Tensor, A: Tensor, B: Tensor, rcond: float, driver: str
) -> None:
    batch, (m, n), columns, real = out.shape[:-2], A.shape[-2:], B.size(-1), values.dtype
    if not A.numel():
        out.zero_()
        rank.zero_()
        return
    for operand in (A, B) if driver != "gels" else ():
        if (flags := nonfinite_matrices(operand)) is not None:
            raise_on_failure(flags, "the input should not contain infs or NaNs")
    # The solution replaces the right-hand side. Some drivers need at least one column.
    sides = new_matrices(B, (*batch, max(m, n), max(columns, 1))).zero_()
    sides[..., :m, :columns] = B
    matrices = new_matrices(A, (*batch, m, n)).copy_(A)
    system = m, n, sides.size(-1), matrices, m, sides, max(m, n)
    ranks, info = new_info(A, batch), new_info(A, batch)
    common = Shared(values.new_full((1,), rcond)), ranks, Work(A.dtype)
    real_space = [scratch(A, 5 * n, real)] * A.is_complex()
    if driver == "gels":
        run(driver, A.dtype, batch, "N", *system, Work(A.dtype), info)
        raise_on_failure(info, "the matrix does not have full rank, which driver 'gels' needs")
    elif driver == "gelsy":
        run(driver, A.dtype, batch, *system, new_info(A, (*batch, n)), *common, *real_space, info)
    elif driver == "gelss":
        run(driver, A.dtype, batch, *system, values, *common, *real_space, info)
    else:
        spaces = *[Work(real, counted=False)] * A.is_complex(), Work(tp.int32, counted=False)
        run(driver, A.dtype, batch, *system, values, *common, *spaces, info)
    raise_on_failure(info, "the algorithm failed to converge (error code {})")
    out.copy_(sides[..., :n, :columns])
    if driver != "gels":
        rank.copy_(ranks)


@_lstsq.joint_vjp("A", "B")
def _lstsq_vjp(
    grad: Tensor, A: Tensor, B: Tensor, rcond: float, out: Tensor, needs: Any
) -> tuple[Tensor | None, Tensor]:
    inverse = pinv(A, rcond if rcond >= 0 else tp.finfo(A.dtype).eps)
    for_b = inverse.mH @ grad
    if not needs[0]:
        return None, for_b
    by_residual = (B - A @ out) @ (inverse @ for_b).mH
    by_null_space = (inverse.mH @ out) @ (grad - inverse @ (A @ grad)).mH
    return by_residual + by_null_space - for_b @ out.mH, for_b


@op(
    namespace="linalg",
    returns=("solution", "residuals", "rank", "singular_values"),
    autocast="float32",
)
def lstsq(
    input: Tensor, b: Tensor, rcond: float | None = None, *, driver: str | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The X of least norm among those that minimise the norm of ``input @ X - b``.

    ``driver`` names LAPACK's method: "gelsy" (the default), "gels" (for full rank only; gives no
    rank), "gelsd" or "gelss" (which give the singular values). The squared residuals are given for
    tall matrices of full rank, except by "gelsy". A result that is not given is empty.
    """
    method = "gelsy" if driver is None else driver.lower()
    if method not in ("gels", "gelsy", "gelsd", "gelss"):
        raise RuntimeError(
            f"driver must be 'gels', 'gelsy', 'gelsd' or 'gelss', but got {driver!r}"
        )
    require_factorable(input)
    if input.ndim - b.ndim not in (0, 1):
        raise RuntimeError(
            f"b must have as many dims as the input or one fewer, "
            f"but the shapes are {tuple(input.shape)} and {tuple(b.shape)}"
        )
    m, n = input.shape[-2:]
    vectors = holds_vectors(input, b)
    sides = b.unsqueeze(-1) if vectors else b
    require_matrices(sides)
    cutoff = tp.finfo(input.dtype).eps * max(m, n) if rcond is None else rcond
    solved, rank, values = _lstsq(input, sides, cutoff, method)
    if m > n and method != "gelsy" and (method == "gels" or rank.is_meta or (rank == n).all()):
        error = input @ solved - sides
        residuals = (error * error.conj()).real.sum(-2)
    else:
        residuals = values.new_empty(0)
    return solved.squeeze(-1) if vectors else solved, residuals, rank, values
