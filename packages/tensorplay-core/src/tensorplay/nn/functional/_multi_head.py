"""Multi-head attention: projections and masks around `scaled_dot_product_attention`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import tensorplay as tp
from tensorplay import Tensor
from tensorplay._ops._common import widened
from tensorplay._ops.attention import scaled_dot_product_attention
from tensorplay._ops.dropout import dropout
from tensorplay._ops.products import linear
from tensorplay._ops.softmax import softmax


def _require(holds: bool, problem: str, **tensors: Tensor) -> None:
    if not holds:
        shapes = ", ".join(f"{name} {tuple(tensor.shape)}" for name, tensor in tensors.items())
        raise AssertionError(f"multi_head_attention_forward(): {problem}; got {shapes}")


def _check_inputs(query: Tensor, key: Tensor, value: Tensor, width: int, heads: int) -> None:
    given = {"query": query, "key": key, "value": value}
    same_rank = query.dim() == key.dim() == value.dim()
    _require(same_rank and query.dim() in (2, 3), "inputs must be all 2-D or all 3-D", **given)
    _require(query.shape[-1] == width, f"expected an embedding dimension of {width}", query=query)
    _require(width % heads == 0, f"the features must divide into {heads} heads", query=query)
    same_length = key.shape[:-1] == value.shape[:-1]
    _require(same_length, "key and value must agree in length and batch", **given)
    if query.shape[1:-1] != key.shape[1:-1]:
        raise RuntimeError(
            "multi_head_attention_forward(): query and key must agree in batch size; "
            f"got query {tuple(query.shape)}, key {tuple(key.shape)}"
        )


def _project_packed(
    query: Tensor, key: Tensor, value: Tensor, weight: Tensor, bias: Tensor | None
) -> Sequence[Tensor]:
    """Apply the three stacked projections, with one product for inputs that are one tensor."""
    if query is key and key is value:
        return linear(query, weight, bias).chunk(3, -1)
    if key is not value:
        return _project_each((query, key, value), weight.chunk(3), bias)
    width = query.shape[-1]
    q_bias, kv_bias = (None, None) if bias is None else (bias[:width], bias[width:])
    keys_and_values = linear(key, weight[width:], kv_bias).chunk(2, -1)
    return linear(query, weight[:width], q_bias), *keys_and_values


def _project_each(
    inputs: Sequence[Tensor], weights: Sequence[Any], bias: Tensor | None
) -> Sequence[Tensor]:
    biases = (None,) * 3 if bias is None else bias.chunk(3)
    return [linear(*arguments) for arguments in zip(inputs, weights, biases, strict=True)]


def _additive(name: str, mask: Tensor, dtype: Any) -> Tensor:
    """A mask as the scores to add: minus infinity where a boolean one is True."""
    if mask.dtype == tp.bool:
        return tp.zeros_like(mask, dtype=dtype).masked_fill_(mask, -math.inf)
    _require(
        mask.is_floating_point(), f"masks are bool or floating, not {mask.dtype}", **{name: mask}
    )
    return mask


def _merge_masks(
    attn_mask: Tensor | None, padding: Tensor | None, scores: tuple[int, ...], dtype: Any
) -> Tensor | None:
    """One additive mask that broadcasts to `scores`, which is (batch, heads, queries, keys)."""
    batch, heads, queries, keys = scores
    merged = None
    if attn_mask is not None:
        shapes = ((queries, keys), (batch * heads, queries, keys))
        if tuple(attn_mask.shape) not in shapes:
            raise (RuntimeError if attn_mask.dim() in (2, 3) else AssertionError)(
                f"multi_head_attention_forward(): attn_mask must have shape {shapes[0]} or "
                f"{shapes[1]}; got {tuple(attn_mask.shape)}"
            )
        merged = _additive("attn_mask", attn_mask, dtype)
        merged = merged.reshape(scores) if merged.dim() == 3 else merged
    if padding is not None:
        problem = f"expected a padding mask of shape {(batch, keys)}"
        _require(padding.shape == (batch, keys), problem, key_padding_mask=padding)
        padding = _additive("key_padding_mask", padding, dtype).reshape(batch, 1, 1, keys)
        merged = padding if merged is None else merged + padding
    return merged


def _split_heads(x: Tensor, heads: int) -> Tensor:
    """From (length, batch, features) to (batch, heads, length, features of one head)."""
    length, batch, width = x.shape
    return x.reshape(length, batch, heads, width // heads).permute(1, 2, 0, 3)


def _static_heads(name: str, static: Tensor, q: Tensor) -> Tensor:
    batch, heads, _, width = q.shape
    fits = static.dim() == 3 and (static.shape[0], static.shape[2]) == (batch * heads, width)
    _require(fits, f"expected the shape ({batch * heads}, length, {width})", **{name: static})
    return static.reshape(batch, heads, static.shape[1], width)


def _append_position(x: Tensor, extra: Tensor | None = None) -> Tensor:
    """Add one key or value to every head: `extra`, or zeros."""
    batch, heads, _, width = x.shape
    last = x.new_zeros((1, 1, 1, 1)) if extra is None else extra.reshape(1, heads, 1, width)
    return tp.cat([x, last.expand(batch, heads, 1, width)], 2)


def multi_head_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Tensor | None = None,
    k_proj_weight: Tensor | None = None,
    v_proj_weight: Tensor | None = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """What `nn.MultiheadAttention` computes, on inputs of shape (length, [batch,] features).

    `static_k` and `static_v`, of shape (batch * heads, length, features of one head), take the
    place of the projected keys and values.
    """
    _check_inputs(query, key, value, embed_dim_to_check, num_heads)
    if is_causal and attn_mask is None:
        raise RuntimeError(
            "is_causal only describes attn_mask, so pass one too; "
            "Transformer.generate_square_subsequent_mask() makes it"
        )
    if (bias_k is None) != (bias_v is None):
        raise AssertionError("bias_k and bias_v must be given together")
    if bias_k is not None and (static_k is not None or static_v is not None):
        raise AssertionError("bias_k and bias_v cannot be added to static_k or static_v")

    separate = (q_proj_weight, k_proj_weight, v_proj_weight)
    if use_separate_proj_weight and all(weight is not None for weight in separate):
        projected = _project_each((query, key, value), separate, in_proj_bias)
    elif not use_separate_proj_weight and in_proj_weight is not None:
        projected = _project_packed(query, key, value, in_proj_weight, in_proj_bias)
    else:
        needed = "q, k and v_proj_weight" if use_separate_proj_weight else "in_proj_weight"
        raise AssertionError(f"use_separate_proj_weight={use_separate_proj_weight} needs {needed}")
    batched = query.dim() == 3
    q, k, v = (_split_heads(x if batched else x.unsqueeze(1), num_heads) for x in projected)
    if static_k is not None:
        k = _static_heads("static_k", static_k, q)
    if static_v is not None:
        v = _static_heads("static_v", static_v, q)

    if key_padding_mask is not None and not batched:
        key_padding_mask = key_padding_mask.unsqueeze(0)
    is_causal = is_causal and key_padding_mask is None and not need_weights
    mask = None
    if not is_causal:
        mask = _merge_masks(attn_mask, key_padding_mask, (*q.shape[:3], k.shape[2]), q.dtype)
    for extra_k, extra_v in [(bias_k, bias_v)] * (bias_k is not None) + [
        (None, None)
    ] * add_zero_attn:
        k, v = _append_position(k, extra_k), _append_position(v, extra_v)
        if mask is not None:
            mask = tp.cat([mask, mask.new_zeros((*mask.shape[:-1], 1))], -1)

    dropout_p = dropout_p if training else 0.0
    weights = None
    if need_weights:
        q = q / math.sqrt(q.shape[-1])
        scores = q @ k.mT if mask is None else (widened(q) @ widened(k).mT + mask).to(q.dtype)
        weights = dropout(softmax(scores, -1), dropout_p, True)
        mixed = weights @ v
        weights = weights.mean(1) if average_attn_weights else weights
        weights = weights if batched else weights.squeeze(0)
    else:
        mixed = scaled_dot_product_attention(q, k, v, mask, dropout_p, is_causal)

    # Length comes first in memory too: a later dropout draws its mask in memory order.
    merged = mixed.permute(2, 0, 1, 3).reshape(query.shape)
    return linear(merged, out_proj_weight, out_proj_bias), weights
