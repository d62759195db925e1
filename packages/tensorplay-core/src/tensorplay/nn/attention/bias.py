"""Causal masks for `scaled_dot_product_attention`, made only when they must be."""

from __future__ import annotations

import enum
import warnings
from typing import Any, Self

import tensorplay as tp
from tensorplay import Tensor
from tensorplay._ops.attention import scaled_dot_product_attention

__all__ = ["CausalBias", "CausalVariant", "causal_lower_right", "causal_upper_left"]


class CausalVariant(enum.IntEnum):
    """The corner of the (queries, keys) mask that its diagonal passes through."""

    UPPER_LEFT = 1
    LOWER_RIGHT = 2


class CausalBias(Tensor):
    """An `attn_mask` that lets each query see the keys up to its own place. It stores nothing."""

    variant: CausalVariant
    seq_len_q: int
    seq_len_kv: int

    def __new__(cls, variant: CausalVariant, seq_len_q: int, seq_len_kv: int) -> Self:
        return Tensor._make_subclass(cls, tp.empty(0, dtype=tp.bool), False)

    def __init__(self, variant: CausalVariant, seq_len_q: int, seq_len_kv: int) -> None:
        if not isinstance(variant, CausalVariant):
            raise AssertionError(f"expected a CausalVariant, but got {variant!r}")
        self.variant, self.seq_len_q, self.seq_len_kv = variant, seq_len_q, seq_len_kv
        if self._diagonal < 0:
            warnings.warn(
                f"with {seq_len_q} queries and {seq_len_kv} keys, the first queries see no key",
                stacklevel=3,
            )

    @property
    def _diagonal(self) -> int:
        return self.seq_len_kv - self.seq_len_q if self.variant is CausalVariant.LOWER_RIGHT else 0

    def _materialize(self, device: Any = None) -> Tensor:
        shape = self.seq_len_q, self.seq_len_kv
        return tp.ones(shape, dtype=tp.bool, device=device).tril(self._diagonal)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is scaled_dot_product_attention:
            return _attend(*args, **(kwargs or {}))
        named = {name: _materialized(value) for name, value in (kwargs or {}).items()}
        return func(*_materialized(args), **named)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self), (self.variant, self.seq_len_q, self.seq_len_kv)

    def __deepcopy__(self, memo: Any) -> Self:
        return type(self)(self.variant, self.seq_len_q, self.seq_len_kv)

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        return repr(self._materialize())


def _materialized(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_materialized, value))
    return value._materialize() if isinstance(value, CausalBias) else value


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    if any(isinstance(each, CausalBias) for each in (query, key, value)):
        raise TypeError("a CausalBias can only be the attn_mask")
    if is_causal:
        raise ValueError("give either a CausalBias or is_causal=True, not both")
    mask = attn_mask._materialize(query.device) if attn_mask._diagonal else None
    return scaled_dot_product_attention(query, key, value, mask, dropout_p, mask is None, **options)


def _causal(variant: CausalVariant, size: tuple[int, ...]) -> CausalBias:
    if len(size) != 2:
        raise AssertionError(f"expected the numbers of queries and of keys, but got {size}")
    return CausalBias(variant, size[0], size[1])


def causal_upper_left(*size: int) -> CausalBias:
    """For (queries, keys): the first query sees the first key. This is what `is_causal` means."""
    return _causal(CausalVariant.UPPER_LEFT, size)


def causal_lower_right(*size: int) -> CausalBias:
    """For (queries, keys): the last query sees every key, as when earlier keys are cached."""
    return _causal(CausalVariant.LOWER_RIGHT, size)
