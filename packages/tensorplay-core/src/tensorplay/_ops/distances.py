"""Distances and similarities between vectors."""

from __future__ import annotations

import math

import tensorplay as tp
from tensorplay import _C
from tensorplay._C import Tensor
from tensorplay._families import like_input, shaped
from tensorplay._ops._common import require_floating, require_same_dtype, widened, wrap_dim
from tensorplay._ops.losses import _floored
from tensorplay._registry import op
from tensorplay._types import DType, Ints

#: Up to how many rows each ``compute_mode`` subtracts, which is slower than a product but exact.
_MOST_ROWS_TO_SUBTRACT = {
    "use_mm_for_euclid_dist_if_necessary": 25,
    "use_mm_for_euclid_dist": 0,
    "donot_use_mm_for_euclid_dist": math.inf,
}


@op(aliases=["nn.functional.cosine_similarity"])
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between vectors along a dim. No length counts as below ``eps``."""
    dtype = tp.result_type(x1, x2)
    if not dtype.is_floating_point:
        raise RuntimeError(f"expected a floating point common dtype, but got {dtype}")
    if not eps >= 0:
        raise RuntimeError(f"eps must be non-negative, but got {eps}")
    shape = _C.broadcast(x1.shape, x2.shape)
    from_end = wrap_dim(dim, shape) - max(len(shape), 1)

    def unit(vectors: Tensor) -> Tensor:
        vectors = widened(vectors.to(dtype))
        if vectors.ndim < -from_end or vectors.size(from_end) != shape[from_end]:
            vectors = vectors.expand(shape)
        return vectors / _floored(tp.linalg.vector_norm(vectors, 2, from_end, True), eps)

    return (unit(x1) * unit(x2)).sum(from_end).to(dtype)


@op(aliases=["nn.functional.pairwise_distance"])
def pairwise_distance(
    x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    """The p-norm of ``x1 - x2 + eps`` along the last dim."""
    return tp.linalg.vector_norm(x1 - x2 + float(eps), p, -1, keepdim)


def _distances_output(x1: Tensor, x2: Tensor | None, p: float) -> tuple[Ints, DType]:
    batch, rows, _ = x1.shape
    return (rows * (rows - 1) // 2,) if x2 is None else (batch, rows, x2.size(1)), x1.dtype


def _later_pairs(points: Tensor) -> tuple[Tensor, ...]:
    return tp.triu_indices(points.size(1), points.size(1), 1, device=points.device).unbind()


@op(shaped(_distances_output))
def _distances(x1: Tensor, x2: Tensor | None, p: float) -> Tensor:
    """Between the rows of two batches of matrices, or from each row of one matrix to later ones."""
    if x2 is None:
        return _distances(x1, x1, p)[0][_later_pairs(x1)]
    gaps = x1.unsqueeze(2) - x2.unsqueeze(1)
    return tp.linalg.vector_norm(gaps, p, 3) if x1.size(2) else gaps.sum(3)


def _symmetric(values: Tensor, points: Tensor) -> Tensor:
    upper = values.new_zeros((points.size(1),) * 2).index_put(_later_pairs(points), values)
    return (upper + upper.mT).unsqueeze(0)


@op(shaped(lambda grad, x1, *rest: x1))
def _distances_backward(
    grad: Tensor, x1: Tensor, x2: Tensor | None, distances: Tensor, p: float
) -> Tensor:
    if x2 is None:
        return _distances_backward(_symmetric(grad, x1), x1, x1, _symmetric(distances, x1), p)
    gaps, lengths = x1.unsqueeze(2) - x2.unsqueeze(1), distances.unsqueeze(3)
    if p in (0, math.inf):
        slopes = gaps.sign() * ((gaps.abs() == lengths) & bool(p))
    elif p == 2:
        slopes = gaps / lengths.masked_fill(lengths == 0, math.inf)
    else:
        shares = gaps.abs().masked_fill(gaps == 0, 1) / lengths.masked_fill(lengths == 0, 1)
        slopes = gaps.sign() * shares ** (p - 1)
    return (grad.unsqueeze(3) * slopes).sum(2)


_distances.vjp(
    x1=lambda grad, x1, x2, out, p: _distances_backward(grad, x1, x2, out, p),
    x2=lambda grad, x1, x2, out, p: _distances_backward(grad.mT, x2, x1, out.mT, p),
)


@op(like_input)
def _root_of_square(input: Tensor) -> Tensor:
    """Of a squared distance that rounding may have made negative. Its slope at zero is zero."""
    return input.clamp(min=0).sqrt()


_root_of_square.vjp(input=lambda grad, out: grad / (2 * out).masked_fill(out == 0, math.inf))


def _euclidean_by_product(x1: Tensor, x2: Tensor) -> Tensor:
    """Two more columns make one product give ``|a|² - 2 a·b + |b|²``."""
    first, second = (x1 * x1).sum(-1, True), (x2 * x2).sum(-1, True)
    left = tp.cat([-2 * x1, first, tp.ones_like(first)], -1)
    return _root_of_square(left @ tp.cat([x2, tp.ones_like(second), second], -1).mT)


def _check_points(p: float, *points: Tensor) -> None:
    require_same_dtype(*points)
    require_floating(points[0])
    if not p >= 0:
        raise RuntimeError(f"p must be non-negative, but got {p}")


@op(autocast="float32")
def cdist(
    x1: Tensor,
    x2: Tensor,
    p: float = 2.0,
    compute_mode: str = "use_mm_for_euclid_dist_if_necessary",
) -> Tensor:
    """The p-norm distance from each row of ``x1`` to each row of ``x2``; batch dims broadcast.

    For ``p=2`` and over 25 rows it takes a matrix product, which loses digits between close points.
    ``compute_mode`` "use_mm_for_euclid_dist" always does; "donot_use_mm_for_euclid_dist" never.
    """
    if compute_mode not in _MOST_ROWS_TO_SUBTRACT:
        raise ValueError(f"{compute_mode} is not a valid value for compute_mode")
    if min(x1.ndim, x2.ndim) < 2 or x1.size(-1) != x2.size(-1):
        raise RuntimeError(
            "expected matrices with the same number of columns, but got shapes "
            f"{tuple(x1.shape)} and {tuple(x2.shape)}"
        )
    _check_points(p, x1, x2)
    rows = x1.size(-2), x2.size(-2)
    if p == 2 and max(rows) > _MOST_ROWS_TO_SUBTRACT[compute_mode]:
        return _euclidean_by_product(widened(x1), widened(x2)).to(x1.dtype)
    batch = _C.broadcast(x1.shape[:-2], x2.shape[:-2])
    first, second = (
        widened(each).expand(*batch, -1, -1).reshape(math.prod(batch), *each.shape[-2:])
        for each in (x1, x2)
    )
    return _distances(first, second, p).view(*batch, *rows).to(x1.dtype)


@op(method=True, aliases=["nn.functional.pdist"])
def pdist(input: Tensor, p: float = 2.0) -> Tensor:
    """The p-norm distance between each pair of rows: (0, 1), (0, 2), ..., (1, 2), ..."""
    if input.ndim != 2:
        raise RuntimeError(f"expected a 2-D tensor, but got shape {tuple(input.shape)}")
    _check_points(p, input)
    return _distances(widened(input).unsqueeze(0), None, p).to(input.dtype)
