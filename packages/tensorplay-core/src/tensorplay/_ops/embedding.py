"""Looking rows up by index."""

from __future__ import annotations

import tensorplay as tp
from tensorplay._C import Tensor
from tensorplay._families import shaped
from tensorplay._ops.indexing import _index, _index_put, as_index, index_shape
from tensorplay._registry import op


@op(shaped(lambda weight, indices, *options: (index_shape(weight, (indices,), 0), weight.dtype)))
def _embedding(
    weight: Tensor, indices: Tensor, padding_idx: int | None, scale_grad_by_freq: bool
) -> Tensor:
    return _index(weight, (indices,), 0, False)


def _weight_gradient(
    grad: Tensor,
    weight_shape: tuple[int, ...],
    indices: Tensor,
    padding_idx: int | None,
    scale_grad_by_freq: bool,
) -> Tensor:
    if scale_grad_by_freq:
        counts = _index_put(
            indices.new_zeros(weight_shape[0]), (indices,), indices.new_ones(()), 0, False, "sum"
        )
        grad = grad / counts[indices].unsqueeze(-1)
    total = _index_put.inplace(grad.new_zeros(weight_shape), (indices,), grad, 0, False, "sum")
    if padding_idx is not None:
        total[padding_idx] = 0
    return total


_embedding.vjp(weight=_weight_gradient)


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
    first scaled down, in place.
    """
    if weight.ndim != 2:
        raise RuntimeError(f"'weight' must be 2-D, but has shape {tuple(weight.shape)}")
    if padding_idx is not None and not -len(weight) <= padding_idx < len(weight):
        raise AssertionError(
            f"padding_idx {padding_idx} must be within the {len(weight)} embeddings"
        )
    if sparse:
        raise NotImplementedError("sparse gradients are unavailable; pass sparse=False")
    indices = as_index(input)
    if max_norm is not None:
        rows = _index(weight.detach(), (indices,), 0, False)
        norms = (
            rows.abs().amax(-1, True)
            if norm_type == tp.inf
            else rows.abs().pow(norm_type).sum(-1, True) ** (1 / norm_type)
        )
        weight.detach()[indices] = tp.where(
            norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows
        )
    if padding_idx is None and not scale_grad_by_freq:
        return _index(weight, (indices,), 0, False)
    return _embedding(weight, indices, padding_idx, scale_grad_by_freq)
