"""Attention over sequences of different lengths, laid end to end without padding."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import tensorplay as tp
from tensorplay import Tensor
from tensorplay._dtypes import arithmetic_dtype
from tensorplay._ops.attention import _attention, _check

__all__ = ["AuxRequest", "varlen_attn", "varlen_attn_out"]


class AuxRequest(NamedTuple):
    """What to return besides the result. `lse` is the log of each softmax's denominator."""

    lse: bool = False


def _lengths(name: str, bounds: Tensor | None, total: int) -> list[int]:
    listed = bounds.tolist() if bounds is not None and bounds.ndim == 1 else []
    if len(listed) < 2 or listed[0] or listed[-1] != total or listed != sorted(listed):
        raise RuntimeError(f"{name} must rise from 0 to the {total} tokens, but is {bounds}")
    return [end - start for start, end in pairwise(listed)]


def _paged(pages: Tensor, block_table: Tensor, used: list[int]) -> Iterator[Tensor]:
    for row, count in zip(block_table, used, strict=True):
        yield pages.index_select(0, row[: math.ceil(count / pages.size(1))]).flatten(0, 1)


def _key_sequences(
    tensor: Tensor, cu_seq_k: Tensor | None, used: list[int] | None, block_table: Tensor | None
) -> list[Tensor]:
    if block_table is None:
        sequences = list(tensor.split(_lengths("cu_seq_k", cu_seq_k, tensor.size(0))))
    elif used is None:
        raise ValueError("a block_table needs seqused_k, the number of keys in each sequence")
    else:
        sequences = list(_paged(tensor, block_table, used))
    if used is None:
        return sequences
    held = [sequence.size(0) for sequence in sequences]
    if len(used) != len(held) or not all(0 <= a <= b for a, b in zip(used, held, strict=True)):
        raise RuntimeError(f"seqused_k is {used}, but the sequences hold {held} keys")
    return [sequence[:count] for sequence, count in zip(sequences, used, strict=True)]


def _attend(
    query: Tensor, key: Tensor, value: Tensor, window: tuple[int, int], scale: float
) -> tuple[Tensor, Tensor]:
    """One sequence, of shape (tokens, heads, features)."""
    (queries, heads, _), keys, (left, right) = query.shape, key.size(0), window
    is_causal, mask = left < 0 and right == 0 and queries == keys, None
    if not queries:
        nothing = query.new_empty((heads, 0), dtype=arithmetic_dtype(query.dtype))
        return query.new_empty((0, heads, value.size(2))), nothing
    if max(window) >= 0 and not is_causal:
        mask = tp.ones((1, 1, queries, keys), dtype=tp.bool, device=query.device)
        mask = mask.triu(keys - queries - left) if left >= 0 else mask
        mask = mask.tril(keys - queries + right) if right >= 0 else mask
    query, key, value = (each.transpose(0, 1).unsqueeze(0) for each in (query, key, value))
    _check(query, key, value, mask, True)
    out, logsumexp = _attention(query, key, value, mask, is_causal, scale)
    return out[0].transpose(0, 1), logsumexp[0]


def varlen_attn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    *,
    return_aux: AuxRequest | None = None,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    enable_gqa: bool = False,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> Any:
    """Attention within each sequence, for tensors of shape (tokens, heads, features).

    Args:
        cu_seq_q: Where each sequence's queries begin, then their total. `cu_seq_k` is for keys.
        max_q: No sequence may have more queries than this, nor more keys than `max_k`.
        return_aux: With `lse`, that is returned too, of shape (heads, tokens).
        window_size: How far a query sees to the left and right, or -1 for no limit; (-1, 0) is
            causal. A sequence's last query lines up with its last key.
        seqused_k: How many of each sequence's keys to use.
        block_table: The pages of each sequence, when `key` and `value` have shape
            (pages, page size, heads, features).
        num_splits: A hint for GPU kernels. Keys are never split here, so any value gives the
            result of 1.
    """
    shapes = [tuple(each.shape) for each in (query, key, value)]
    ndim = 3 if block_table is None else 4
    if [*map(len, shapes)] != [3, ndim, ndim] or shapes[1][:-1] != shapes[2][:-1]:
        raise RuntimeError(f"expected a 3-D query, and a {ndim}-D key and value alike: {shapes}")
    heads, groups = query.size(1), key.size(-2)
    if heads != groups and not (enable_gqa and groups and heads % groups == 0):
        raise ValueError(
            f"{heads} query heads do not fit {groups} key heads with enable_gqa={enable_gqa}"
        )
    if len(window_size) != 2:
        raise ValueError(f"window_size must be (left, right), but is {window_size}")
    used = None if seqused_k is None else seqused_k.tolist()
    queries = query.split(_lengths("cu_seq_q", cu_seq_q, query.size(0)))
    keys, values = (_key_sequences(each, cu_seq_k, used, block_table) for each in (key, value))
    if len(queries) != len(keys):
        raise RuntimeError(
            f"there are {len(queries)} sequences of queries, but {len(keys)} of keys"
        )
    for name, limit, sequences in (("max_q", max_q, queries), ("max_k", max_k, keys)):
        if (longest := max(map(len, sequences))) > limit:
            raise RuntimeError(f"{name} is {limit}, but a sequence has {longest} tokens")
    if scale is None:
        scale = 1 / math.sqrt(query.size(2) or 1)
    triples = zip(queries, keys, values, strict=True)
    results = [_attend(q, k, v, window_size, scale) for q, k, v in triples]
    out = tp.cat([result[0] for result in results])
    if return_aux is not None and return_aux.lse:
        return out, tp.cat([result[1] for result in results], 1)
    return out


def varlen_attn_out(out: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`varlen_attn`, with the result written to `out`."""
    result = varlen_attn(*args, **kwargs)
    first, *rest = result if isinstance(result, tuple) else (result,)
    if out.shape != first.shape:
        raise RuntimeError(f"out should have shape {tuple(first.shape)}, not {tuple(out.shape)}")
    out.copy_(first)
    return (out, *rest) if rest else out
