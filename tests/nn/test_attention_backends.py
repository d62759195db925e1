"""`nn.attention`: the choice of kernel, causal biases, and sequences of different lengths."""

import copy
import importlib
from itertools import accumulate
from unittest import mock

import pytest
import torch
from oracle import assert_same
from side_by_side import failure, gradients, like_torch

import tensorplay as tp
from tensorplay._handlers import Handler
from tensorplay.nn import attention
from tensorplay.nn.attention import SDPBackend, sdpa_kernel
from tensorplay.nn.attention.varlen import AuxRequest, varlen_attn, varlen_attn_out

MATH, FLASH = SDPBackend.MATH, SDPBackend.FLASH_ATTENTION


def runs_fused(**options):
    names = []

    class Recorder(Handler):
        def handle(self, op, args):
            names.append(op.name)
            return op.redispatch(*args)

    x = tp.rand(1, 2, 3, 4)
    with Recorder().active():
        tp.nn.functional.scaled_dot_product_attention(x, x, x, **options)
    return "_attention" in names


@pytest.mark.parametrize(
    ("backends", "ordered", "fused"),
    [
        (MATH, False, False),
        (FLASH, False, True),
        (SDPBackend.EFFICIENT_ATTENTION, False, True),
        ([MATH, FLASH], False, True),
        ([MATH, FLASH], True, False),
    ],
)
def test_sdpa_kernel_chooses_the_path(backends, ordered, fused):
    with sdpa_kernel(backends, set_priority=ordered):
        assert runs_fused() == fused
    assert runs_fused()


def test_a_call_that_no_enabled_backend_takes_is_refused():
    for backends, options in [(FLASH, {"dropout_p": 0.5}), ([], {})]:
        with pytest.raises(RuntimeError, match="none of the enabled"), sdpa_kernel(backends):
            runs_fused(**options)
    assert not runs_fused(dropout_p=0.5)
    with pytest.raises(AssertionError, match="SDPBackend"), sdpa_kernel("math"):
        runs_fused()


def test_registered_implementations_are_installed_and_removed():
    install = mock.Mock()
    with mock.patch.dict(attention._installers):
        attention.register_flash_attention_impl("mine", register_fn=install)
        assert attention.list_flash_attention_impls() == ["mine"]
        attention.activate_flash_attention_impl("mine")
    assert attention.current_flash_attention_impl() == "mine"
    attention.restore_flash_attention_impl()
    install.return_value.remove.assert_called_once()
    assert attention.current_flash_attention_impl() is None
    with pytest.raises(ValueError, match="'mine'"):
        attention.activate_flash_attention_impl("mine")


@pytest.mark.parametrize("name", ["causal_upper_left", "causal_lower_right"])
@pytest.mark.parametrize("keys", [3, 7])
@like_torch
def test_causal_biases(fw, name, keys):
    make = getattr(importlib.import_module(f"{fw.__name__}.nn.attention.bias"), name)
    bias, attend = make(3, keys), fw.nn.functional.scaled_dot_product_attention
    q, k, v = (fw.rand(2, 2, length, 4, requires_grad=True) for length in (3, keys, keys))
    out = attend(q, k, v, bias, scale=0.3)
    yield repr(bias), int(bias.variant), out, gradients(fw, out, q, k, v)
    yield attend(q, k, v, attn_mask=bias, dropout_p=0.5)
    yield failure(attend, q, k, v, bias, is_causal=True), failure(make, 3)


def test_other_ops_see_a_causal_bias_as_its_mask():
    bias = copy.deepcopy(attention.bias.causal_lower_right(2, 3))
    assert tp.logical_not(bias).tolist() == [[False, False, True], [False, False, False]]


def bounds(lengths):
    return tp.tensor([0, *accumulate(lengths)], dtype=tp.int32)


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (1, 0), (2, 1), (0, -1)])
def test_varlen_is_attention_under_a_block_mask(window):
    queries, keys = [3, 0, 4, 1], [3, 2, 6, 5]
    ours = [tp.rand(shape, requires_grad=True) for shape in [(8, 4, 5), (16, 2, 5), (16, 2, 5)]]
    options = {"window_size": window, "enable_gqa": True, "return_aux": AuxRequest(lse=True)}
    out, lse = varlen_attn(*ours, bounds(queries), bounds(keys), 4, 6, **options)

    def places(lengths):
        pairs = [(at, place) for at, count in enumerate(lengths) for place in range(-count, 0)]
        return torch.tensor(pairs)

    apart, ahead = (places(keys) - places(queries)[:, None]).unbind(2)
    left, right = (99 if limit < 0 else limit for limit in window)
    theirs = [torch.tensor(each.tolist(), requires_grad=True) for each in ours]
    q, k, v = theirs[0], *(each.repeat_interleave(2, 1) for each in theirs[1:])
    scores = torch.einsum("qhd,khd->hqk", q, k) / 5**0.5
    scores = scores.where((apart == 0) & (ahead >= -left) & (ahead <= right), -torch.inf)
    expected = torch.einsum("hqk,khd->qhd", scores.softmax(2), v)
    assert_same([out, lse], [expected, scores.logsumexp(2)])
    assert_same(
        tp.autograd.grad(out.square().sum(), ours),
        torch.autograd.grad(expected.square().sum(), theirs),
    )


def test_varlen_reads_a_paged_or_partly_used_cache():
    q, pages, starts = tp.rand(3, 2, 4), tp.rand(4, 2, 2, 4), bounds([1, 2])
    used, table = tp.tensor([3, 2]), tp.tensor([[2, 0], [3, -1]], dtype=tp.int32)
    flat = tp.cat([pages[2], pages[0][:1], pages[3]])
    expected = varlen_attn(q, flat, flat, starts, bounds([3, 2]), 2, 3)
    paged = varlen_attn(q, pages, pages, starts, None, 2, 3, seqused_k=used, block_table=table)
    slots, out = pages[[2, 0, 3, 1]].flatten(0, 1), tp.empty(3, 2, 4)
    assert (
        varlen_attn_out(out, q, slots, slots, starts, bounds([4, 4]), 2, 4, seqused_k=used) is out
    )
    assert_same([paged, out], [expected, expected])


def test_varlen_refusals():
    x, starts = tp.rand(3, 2, 4), bounds([1, 2])
    with pytest.raises(RuntimeError, match="cu_seq_k must rise"):
        varlen_attn(x, x, x, starts, bounds([1, 1]), 2, 2)
    with pytest.raises(RuntimeError, match="max_q is 1"):
        varlen_attn(x, x, x, starts, starts, 1, 2)
    with pytest.raises(RuntimeError, match="seqused_k is"):
        varlen_attn(x, x, x, starts, starts, 2, 2, seqused_k=tp.tensor([2, 2]))
    with pytest.raises(ValueError, match="enable_gqa=False"):
        varlen_attn(x, x[:, :1], x[:, :1], starts, starts, 2, 2)
