"""Looking rows up by index, one at a time or in bags."""

from __future__ import annotations

import warnings

import tensorplay as tp
from tensorplay._C import Tensor
from tensorplay._families import shaped
from tensorplay._ops._checks import require_within
from tensorplay._ops._common import require_floating, require_same_dtype, widened
from tensorplay._ops.indexing import _index, _index_put, as_index, index_shape
from tensorplay._registry import op
from tensorplay._types import Ints

_MODES = ("sum", "mean", "max")


@op(shaped(lambda weight, indices, *options: (index_shape(weight, (indices,), 0), weight.dtype)))
def _embedding(
    weight: Tensor, indices: Tensor, padding_idx: int | None, by_frequency: bool, sparse: bool
) -> Tensor:
    return _index(weight, (indices,), 0, False)


def _occurrences(indices: Tensor, count: int) -> Tensor:
    """How often each of the numbers below ``count`` appears."""
    return _index_put(indices.new_zeros(count), (indices,), indices.new_ones(()), 0, False, "sum")


def _sparse_rows(rows: Tensor, values: Tensor, kept: Tensor | None, shape: Ints) -> Tensor:
    if kept is not None:
        rows, values = rows[kept], values[kept]
    return tp.sparse_coo_tensor(rows.reshape(1, -1), values.reshape(rows.numel(), shape[1]), shape)


def _weight_gradient(
    grad: Tensor,
    weight_shape: Ints,
    indices: Tensor,
    padding_idx: int | None,
    by_frequency: bool,
    sparse: bool,
) -> Tensor:
    if by_frequency:
        grad = grad / _occurrences(indices, weight_shape[0])[indices].unsqueeze(-1)
    if sparse:
        kept = None if padding_idx is None else indices != padding_idx
        return _sparse_rows(indices, grad, kept, weight_shape)
    total = _index_put.inplace(grad.new_zeros(weight_shape), (indices,), grad, 0, False, "sum")
    if padding_idx is not None:
        total[padding_idx] = 0
    return total


_embedding.vjp(weight=_weight_gradient)


def _padding_row(weight: Tensor, padding_idx: int | None, error: type[Exception]) -> int | None:
    if weight.ndim != 2:
        raise RuntimeError(f"'weight' must be 2-D, but has shape {tuple(weight.shape)}")
    if padding_idx is None:
        return None
    if not -len(weight) <= padding_idx < len(weight):
        raise error(f"padding_idx {padding_idx} must be within the {len(weight)} embeddings")
    return padding_idx % len(weight)


@op()
def embedding_renorm_(input: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    """Scale down, in place, each of the listed rows whose norm is over ``max_norm``."""
    _padding_row(input, None, RuntimeError)
    indices = as_index(indices)
    rows = widened(_index(input, (indices,), 0, True))
    norms = tp.linalg.vector_norm(rows, norm_type, -1, True)
    input[indices] = (
        (rows * (max_norm / (norms + 1e-7))).where(norms > max_norm, rows).to(input.dtype)
    )
    return input


@op(namespace="nn.functional")
def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The rows of ``weight`` at the indices in ``input``.

    The row ``padding_idx`` gets no gradient. With ``max_norm``, longer rows that are looked up are
    first scaled down, in place. With ``sparse``, the weight's gradient is a sparse COO tensor.
    """
    padding_idx, indices = _padding_row(weight, padding_idx, AssertionError), as_index(input)
    if max_norm is not None:
        embedding_renorm_(weight.detach(), indices, max_norm, norm_type)
    if padding_idx is None and not scale_grad_by_freq and not sparse:
        return _index(weight, (indices,), 0, False)
    return _embedding(weight, indices, padding_idx, scale_grad_by_freq, sparse)


@op(name="embedding")
def _top_level_embedding(
    weight: Tensor,
    indices: Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """As in ``nn.functional``, with the weight first. A negative ``padding_idx`` means none."""
    padding = padding_idx if padding_idx >= 0 else None
    return embedding(indices, weight, padding, None, 2.0, scale_grad_by_freq, sparse)


def _rows_of(table: Tensor, rows: Tensor, kept: Tensor | None) -> Tensor:
    """Zeros for an entry that is not kept, whatever its index."""
    if kept is None:
        return widened(_index(table, (rows,), 0, False))
    return _rows_of(table, rows.where(kept, 0), None).where(kept.unsqueeze(1), 0)


@op(shaped(lambda table, rows, bags, kept, count, *rest: ((count, table.size(1)), table.dtype)))
def _bag_sums(
    table: Tensor,
    rows: Tensor,
    bags: Tensor,
    kept: Tensor | None,
    count: int,
    scales: Tensor | None,
    by_frequency: bool,
    sparse: bool,
) -> Tensor:
    """Each kept entry ``i`` adds ``scales[i] * table[rows[i]]`` to row ``bags[i]`` of ``count``."""
    terms = _rows_of(table, rows, kept)
    terms = terms if scales is None else terms * scales.unsqueeze(1)
    bags = bags if kept is None else bags.where(kept, 0)
    sums = _index_put(terms.new_zeros((count, table.size(1))), (bags,), terms, 0, False, "sum")
    return sums.to(table.dtype)


def _table_gradient(
    grad: Tensor,
    table_shape: Ints,
    rows: Tensor,
    bags: Tensor,
    kept: Tensor | None,
    scales: Tensor | None,
    by_frequency: bool,
    sparse: bool,
) -> Tensor:
    if by_frequency:
        frequencies = _occurrences(rows, table_shape[0])[rows]
        scales = (grad.new_ones(()) if scales is None else scales) / frequencies
    if not sparse:
        return _bag_sums(grad, bags, rows, kept, table_shape[0], scales, False, False)
    values = _rows_of(grad, bags, kept)
    values = values if scales is None else values * scales.unsqueeze(1)
    return _sparse_rows(rows, values.to(grad.dtype), kept, table_shape)


_bag_sums.vjp(
    table=_table_gradient,
    scales=lambda grad, table, rows, bags, kept: (
        _rows_of(grad, bags, kept) * _rows_of(table, rows, kept)
    ).sum(1),
)


@op(shaped(lambda table, *rest: ((rest[-1], table.size(1)), tp.int64)), differentiable=0)
def _bag_argmax(
    table: Tensor, rows: Tensor, bags: Tensor, kept: Tensor | None, count: int
) -> Tensor:
    """For each bag and column, the first row that holds its largest value; -1 for an empty bag."""


def _bag_of_each(total: int, offsets: Tensor) -> Tensor:
    """For each of ``total`` entries, the number of the last offset at or before it."""
    require_within("offsets[:1]", offsets[:1], 0, 0)
    require_within("offsets", offsets, 0, total)
    require_within("the steps between offsets", offsets[1:] - offsets[:-1], 0)
    return _occurrences(offsets, total + 1)[:total].cumsum(0) - 1


def _pool_bags(
    weight: Tensor,
    rows: Tensor,
    bags: Tensor,
    count: int,
    kept: Tensor | None,
    mode: str,
    scales: Tensor | None,
    by_frequency: bool,
    sparse: bool,
) -> tuple[Tensor, Tensor | None]:
    """The bags' values and, for the mode "max", the rows that they came from."""
    require_floating(weight)
    require_same_dtype(weight, scales)
    if scales is not None and mode != "sum":
        raise NotImplementedError(f"per_sample_weights needs mode='sum', but got mode={mode!r}")
    if mode == "max":
        if by_frequency or sparse:
            raise ValueError("mode='max' supports neither scale_grad_by_freq nor sparse")
        winners = _bag_argmax(weight, rows, bags, kept, count)
        found, winners = winners >= 0, winners.clamp(min=0)
        table = weight if len(weight) else weight.sum(0, True)
        return table.gather(0, winners).where(found, 0), winners
    sums = _bag_sums(weight, rows, bags, kept, count, scales, by_frequency, sparse)
    if mode == "mean":
        sizes = _bag_sizes(bags, count, kept).clamp(min=1).unsqueeze(1)
        sums = (widened(sums) / sizes).to(sums.dtype)
    return sums, None


def _bag_sizes(bags: Tensor, count: int, kept: Tensor | None) -> Tensor:
    return _occurrences(bags if kept is None else bags.where(kept, count), count + 1)[:count]


def _bags_by_offsets(
    rows: Tensor, offsets: Tensor, include_last_offset: bool, padding: int | None
) -> tuple[Tensor, int, Tensor | None]:
    """Each entry's bag, the number of bags, and which entries count if not all do."""
    count = len(offsets) - include_last_offset
    if count < 0:
        raise RuntimeError("include_last_offset needs at least one offset, but there are none")
    bags = _bag_of_each(len(rows), as_index(offsets))
    kept = None if padding is None else rows != padding
    if not len(offsets):
        return bags + 1, 0, bags >= 0
    if include_last_offset:
        kept = bags < count if kept is None else kept & (bags < count)
    return bags, count, kept


@op(namespace="nn.functional")
def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """The "sum", "mean" or "max" of each bag of rows of ``weight``, without gathering the rows.

    Each row of a 2-D ``input`` is a bag. In a 1-D one, ``offsets`` says where each bag starts and,
    with ``include_last_offset``, where the last one ends. Entries equal to ``padding_idx`` are left
    out, and an empty bag gives zeros.
    """
    if weight.dtype is tp.int64 and input.is_floating_point():
        warnings.warn("the order (weight, input) is deprecated; pass the input first", stacklevel=2)
        input, weight = weight, input
    if mode not in _MODES:
        raise ValueError(f"mode has to be one of sum, mean or max, but got {mode!r}")
    if weight.ndim != 2:
        raise ValueError(f"weight must be 2-D, but has shape {tuple(weight.shape)}")
    if per_sample_weights is not None and per_sample_weights.shape != input.shape:
        raise ValueError(
            f"per_sample_weights has shape {tuple(per_sample_weights.shape)}, "
            f"but the input has {tuple(input.shape)}"
        )
    padding, rows = _padding_row(weight, padding_idx, RuntimeError), as_index(input).reshape(-1)
    if input.ndim == 2 and offsets is None:
        count, kept = len(input), None if padding is None else rows != padding
        bags = tp.arange(count, device=input.device).unsqueeze(1).expand(input.shape).reshape(-1)
    elif input.ndim == 1 and offsets is not None and offsets.ndim == 1:
        bags, count, kept = _bags_by_offsets(rows, offsets, include_last_offset, padding)
    else:
        raise ValueError(
            "expected a 1-D input with 1-D offsets or a 2-D input with none, but got shapes "
            f"{tuple(input.shape)} and {offsets if offsets is None else tuple(offsets.shape)}"
        )
    if max_norm is not None:
        embedding_renorm_(weight.detach(), rows, max_norm, norm_type)
    scales = None if per_sample_weights is None else per_sample_weights.reshape(-1)
    return _pool_bags(weight, rows, bags, count, kept, mode, scales, scale_grad_by_freq, sparse)[0]


@op(name="embedding_bag")
def _top_level_embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """As in ``nn.functional``, with the weight first and a mode of 0 (sum), 1 (mean) or 2 (max).

    It also gives each index's bag, each bag's size, and the rows of the maxima or again the sizes.
    """
    if not 0 <= mode < len(_MODES):
        raise RuntimeError(f"mode must be 0 (sum), 1 (mean) or 2 (max), but got {mode}")
    given = [each.shape for each in (offsets, indices, per_sample_weights) if each is not None]
    if any(len(shape) != 1 for shape in given) or given[-1] != indices.shape:
        raise RuntimeError(
            f"expected vectors of offsets, indices and one weight for each, but got shapes {given}"
        )
    padding, rows = _padding_row(weight, padding_idx, RuntimeError), as_index(indices)
    bags, count, kept = _bags_by_offsets(rows, offsets, include_last_offset, padding)
    values, winners = _pool_bags(
        weight,
        rows,
        bags,
        count,
        kept,
        _MODES[mode],
        per_sample_weights,
        scale_grad_by_freq,
        sparse,
    )
    sizes = _bag_sizes(bags, count, kept)
    return values, bags, sizes, sizes.clone() if winners is None else winners


@op(namespace="nn.functional")
def one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    """A new last dim, with a 1 at each index. By default it ends at the largest index."""
    if input.dtype is not tp.int64:
        raise RuntimeError(f"expected indices of dtype int64 (Long), but got {input.dtype}")
    if not input.numel() and num_classes <= 0:
        raise RuntimeError("cannot infer the number of classes from an empty tensor")
    if num_classes == -1:
        num_classes = max(input.amax().item(), 0) + 1
    require_within("the indices", input, 0, num_classes - 1)
    return input.new_zeros((*input.shape, num_classes)).scatter_(-1, input.unsqueeze(-1), 1)
