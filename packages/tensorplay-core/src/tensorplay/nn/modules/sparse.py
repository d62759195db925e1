"""Lookup tables."""

from __future__ import annotations

from typing import Any, Self

import tensorplay as tp
from tensorplay import Tensor
from tensorplay.nn import functional as F
from tensorplay.nn import init
from tensorplay.nn.modules._settings import changed_settings
from tensorplay.nn.modules.module import Module
from tensorplay.nn.parameter import Parameter

__all__ = ["Embedding", "EmbeddingBag"]


class _Table(Module):
    """A learned row for each index."""

    def _make_table(
        self, shape: tuple[int, int], padding_idx: int | None, given: Tensor | None, **like: Any
    ) -> None:
        name, rows = self._get_name(), shape[0]
        if padding_idx:
            if not -rows <= padding_idx < rows:
                raise AssertionError(f"{name}: padding_idx {padding_idx} is outside {rows} rows")
            padding_idx %= rows
        if given is not None and given.shape != shape:
            raise AssertionError(f"{name}: the weight is {tuple(given.shape)}, not {shape}")
        self.num_embeddings, self.embedding_dim = shape
        self.padding_idx = padding_idx
        table = tp.empty(shape, **like) if given is None else given
        self.weight = Parameter(table, requires_grad=False)
        if given is None:
            self.reset_parameters()

    def reset_parameters(self) -> None:
        init.normal_(self.weight)
        self._fill_padding_idx_with_zero()

    def _fill_padding_idx_with_zero(self) -> None:
        if self.padding_idx is not None:
            init.zeros_(self.weight.detach()[self.padding_idx])


def _matrix_shape(embeddings: Tensor) -> tuple[int, int]:
    if embeddings.dim() != 2:
        raise AssertionError(
            f"from_pretrained(): expected a matrix, but got shape {tuple(embeddings.shape)}"
        )
    return embeddings.shape[0], embeddings.shape[1]


class Embedding(_Table):
    """Looks up a row of `weight` for each index. Rows start standard normal.

    The row `padding_idx` starts as zeros and gets no gradient. With `max_norm`, a longer row is
    shortened in place when it is looked up.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        shape = (num_embeddings, embedding_dim)
        self._make_table(shape, padding_idx, _weight, device=device, dtype=dtype)
        self.weight.requires_grad_(not _freeze)

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> Self:
        """A layer over the matrix `embeddings`, which is trained only if not `freeze`."""
        rows, width = _matrix_shape(embeddings)
        options = (padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)
        return cls(rows, width, *options, _weight=embeddings, _freeze=freeze)

    def forward(self, input: Tensor) -> Tensor:
        options = (self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse)
        return F.embedding(input, self.weight, self.padding_idx, *options)

    def extra_repr(self) -> str:
        changed = changed_settings(
            self,
            padding_idx=None,
            max_norm=None,
            norm_type=2,
            scale_grad_by_freq=False,
            sparse=False,
        )
        return ", ".join([f"{self.num_embeddings}, {self.embedding_dim}", *changed])


class EmbeddingBag(_Table):
    """The `"sum"`, `"mean"` or `"max"` of the embeddings in each bag of indices.

    A bag is a row of a 2D input, or a run of a 1D input that starts at one of `offsets`.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.max_norm, self.norm_type, self.mode = max_norm, norm_type, mode
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        self.include_last_offset = include_last_offset
        shape = (num_embeddings, embedding_dim)
        self._make_table(shape, padding_idx, _weight, device=device, dtype=dtype)
        self.weight.requires_grad_()

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
    ) -> Self:
        """A layer over the matrix `embeddings`, which is trained only if not `freeze`."""
        rows, width = _matrix_shape(embeddings)
        options = (max_norm, norm_type, scale_grad_by_freq, mode, sparse)
        layer = cls(rows, width, *options, embeddings, include_last_offset, padding_idx)
        return layer.requires_grad_(not freeze)

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        options = (self.max_norm, self.norm_type, self.scale_grad_by_freq, self.mode, self.sparse)
        bags = (per_sample_weights, self.include_last_offset, self.padding_idx)
        return F.embedding_bag(input, self.weight, offsets, *options, *bags)

    def extra_repr(self) -> str:
        shown = [f"{self.num_embeddings}, {self.embedding_dim}"]
        shown += changed_settings(self, max_norm=None, norm_type=2, scale_grad_by_freq=False)
        shown += [f"mode={self.mode!r}", *changed_settings(self, padding_idx=None)]
        return ", ".join(shown)
