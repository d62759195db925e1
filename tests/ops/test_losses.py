"""Losses, distances, embeddings and attention: what rows of the op table cannot show."""

import math

import numpy as np
import pytest
import torch
from oracle import assert_same

import tensorplay as tp
import tensorplay.nn.functional as F

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
inf, nan = math.inf, math.nan


def assert_agree(program, tolerance=1):
    """`program(framework, functional)` gives what it does in PyTorch, from the same seed."""
    results = []
    for fw in (tp, torch):
        fw.manual_seed(0)
        results.append(program(fw, fw.nn.functional))
    assert_same(*results, tolerance)


def leaf(fw, *shape):
    return fw.randn(*shape, dtype=fw.float64, requires_grad=True)


def with_gradients(fw, result, *leaves):
    return result, *fw.autograd.grad(result, leaves, fw.rand(result.shape, dtype=result.dtype))


@pytest.mark.parametrize(
    ("name", "inputs", "targets"),
    [
        ("binary_cross_entropy", [0, 0, 1, 1, 1e-30], [0, 1, 0, 1, 1]),
        ("binary_cross_entropy_with_logits", [0, 0, 200, -200, 30], [0, 1, 0, 1, 1]),
        ("huber_loss", [0, 1, -1, inf, 1e30], [0, 0, 0, 0, 0]),
        ("smooth_l1_loss", [0, 1, -1, -inf, 1e30], [0, 0, 0, 0, 0]),
        ("l1_loss", [0, inf], [0, 0]),
        ("kl_div", [-1, -2], [0, 1]),
        ("hinge_embedding_loss", [1, 0.5, 0.5], [-1, 0, 1]),
        ("multilabel_margin_loss", [1, 0, -inf, 0.5], np.array([0, -1, 0, 0])),
        ("multi_margin_loss", [1, 0, -inf, 0.5], np.array(0)),
    ],
)
def test_losses_at_their_corners(name, inputs, targets):
    def program(fw, f):
        x = fw.tensor(inputs, dtype=fw.float32, requires_grad=True)
        target = fw.tensor(targets, dtype=fw.float32 if isinstance(targets, list) else None)
        return with_gradients(fw, getattr(f, name)(x, target, reduction="none"), x)

    assert_agree(program)


def test_half_precision_losses_round_once():
    errors = tp.tensor([300.0, 0, 0, 0], dtype=tp.float16)  # its square alone would overflow
    assert F.mse_loss(errors, tp.zeros_like(errors)).item() == np.float16(22500)


def test_the_older_reduction_arguments_win():
    with pytest.warns(UserWarning, match="reduction='sum'"):
        assert F.l1_loss(tp.ones(3), tp.zeros(3), False, reduction="none").item() == 3


def test_a_clamped_variance_still_learns():
    def program(fw, f):
        var = fw.tensor([0.0, 0.01, 2.0], requires_grad=True)
        return with_gradients(fw, f.gaussian_nll_loss(fw.rand(3), fw.rand(3), var, eps=0.1), var)

    assert_agree(program)


def test_autocast_gives_pytorchs_dtypes():
    def program(fw, f):
        x, y, z = fw.rand(3, 4, 4).bfloat16()
        labels, signs = fw.tensor([1, 2, 3, 1]), fw.ones(4)
        pairs = "mse l1 smooth_l1 huber soft_margin hinge_embedding poisson_nll"
        names = [f"{name}_loss" for name in (*pairs.split(), "multilabel_soft_margin")]
        names += ["kl_div", "binary_cross_entropy", "binary_cross_entropy_with_logits"]
        with fw.autocast("cpu", fw.bfloat16):
            results = [
                *(getattr(f, name)(x, y) for name in names),
                *(loss(x, labels) for loss in (f.nll_loss, f.cross_entropy, f.multi_margin_loss)),
                *(pair(x, y) for pair in (fw.cdist, f.cosine_similarity, f.pairwise_distance)),
                *(loss(x, y, z) for loss in (f.triplet_margin_loss, f.margin_ranking_loss)),
                f.gaussian_nll_loss(x, y, z),
                f.triplet_margin_with_distance_loss(x, y, z),
                f.multilabel_margin_loss(x[0], labels),
                f.cosine_embedding_loss(x, y, signs),
                f.ctc_loss(x[:, None], labels[:2], [4], [2]),
                f.linear_cross_entropy(x.float(), y.float(), labels),
                f.scaled_dot_product_attention(x.float(), y, z),
            ]
        return [result.dtype for result in results]

    assert_agree(program)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_ctc_on_long_sequences_and_one_that_cannot_align(dtype):
    def program(fw, f):
        x = fw.randn(120, 4, 21, dtype=getattr(fw, dtype), requires_grad=True)
        targets = fw.randint(1, 5, (4, 40))
        losses = f.ctc_loss(
            x.log_softmax(2), targets, [120, 90, 0, 20], [40, 17, 0, 30], reduction="none"
        )
        return with_gradients(fw, losses, x)

    assert_agree(program, 30)


def test_ctc_gradients_stay_finite_for_impossible_classes():
    x = tp.randn(9, 1, 4).index_fill(2, tp.tensor([3]), -inf).log_softmax(2).requires_grad_()
    F.ctc_loss(x, tp.tensor([[1, 2]]), [9], [2]).backward()
    assert x.grad.isfinite().all()


def test_ctc_refuses_a_second_derivative():
    x = tp.randn(5, 1, 3, requires_grad=True)
    loss = F.ctc_loss(x.log_softmax(2), tp.tensor([[1]]), [5], [1])
    with pytest.raises(RuntimeError, match="_ctc_loss_backward"):
        tp.autograd.grad(loss, x, create_graph=True)[0].square().sum().backward()


@pytest.mark.parametrize(
    "options",
    [{"batch_chunk_size": 3}, {"chunking_method": "aspect_ratio:2"}, {"chunking_method": None}, {}],
)
def test_chunks_change_neither_the_loss_nor_two_derivatives(options):
    def program(fw, f):
        leaves = x, table, bias = leaf(fw, 7, 3), leaf(fw, 5, 3), leaf(fw, 5)
        table.register_hook(lambda grad: grad * 2)
        loss = f.linear_cross_entropy(
            *(x, table, fw.randint(5, (7,))),
            linear_bias=bias,
            weight=fw.rand(5).double(),
            ignore_index=4,
            options=tp.nn.LinearCrossEntropyOptions(**options) if fw is tp else None,
        )
        first = fw.autograd.grad(loss, leaves, create_graph=True)
        return loss, first, fw.autograd.grad(sum(each.square().sum() for each in first), leaves)

    assert_agree(program)


def test_chunks_save_no_logits():
    saved = []
    x, table = leaf(tp, 64, 2), leaf(tp, 100, 2)
    options = tp.nn.LinearCrossEntropyOptions(batch_chunk_size=8)
    with tp.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        F.linear_cross_entropy(x, table, tp.randint(100, (64,)), options=options)
    assert max(each.numel() for each in saved) == table.numel()


@pytest.mark.parametrize("p", [0.5, 1, 2, 3, inf])
def test_distances_between_equal_points_have_no_slope(p):
    def program(fw, f):
        x = fw.tensor([[1.0, 2], [1, 2], [1, 5], [3, 0]], requires_grad=True)
        return with_gradients(fw, fw.cdist(x, x, p), x), with_gradients(fw, f.pdist(x, p), x)

    assert_agree(program)


def test_distances_have_second_derivatives():
    tp.manual_seed(0)
    for p in (1.5, 2):
        assert tp.autograd.gradgradcheck(tp.cdist, (leaf(tp, 3, 2), leaf(tp, 2, 2), p))
        assert tp.autograd.gradgradcheck(tp.pdist, (leaf(tp, 3, 2), p))


def test_cosine_similarity_of_zero_vectors():
    def program(fw, f):
        x = fw.tensor([[0.0, 0], [1e-3, 0], [1, 2]], requires_grad=True)
        return with_gradients(fw, f.cosine_similarity(x, fw.rand(2), eps=0.01), x)

    assert_agree(program)


@pytest.mark.parametrize("mode", [None, "sum", "mean"])
@pytest.mark.parametrize("padding_idx", [None, 2])
def test_sparse_gradients(mode, padding_idx):
    def program(fw, f):
        table, indices = leaf(fw, 6, 3), fw.randint(4, (3, 5))
        options = {"padding_idx": padding_idx, "sparse": True}
        for _ in range(2):
            if mode:
                result = f.embedding_bag(indices, table, mode=mode, **options)
            else:
                result = f.embedding(indices, table, **options)
            result.square().sum().backward()
        return table.grad.is_sparse, table.grad.coalesce().indices(), table.grad

    assert_agree(program)


def test_frequency_scaling_is_the_same_for_bags_as_for_rows():
    table, indices = leaf(tp, 6, 3), tp.tensor([[1, 1, 4], [0, 1, 4]])
    rows = F.embedding(indices, table, scale_grad_by_freq=True).mean(1)
    bags = F.embedding_bag(indices, table, scale_grad_by_freq=True)
    assert_same(*(tp.autograd.grad(each.square().sum(), table) for each in (bags, rows)))


def test_max_norm_rescales_only_the_rows_looked_up():
    def program(fw, f):
        table = leaf(fw, 6, 3)
        return f.embedding_bag(fw.tensor([[1, 1, 4]]), table, max_norm=0.5), table

    assert_agree(program)


@pytest.mark.parametrize("rank", [3, 4])
def test_attention_with_dropout_or_a_query_that_sees_nothing(rank):
    def program(fw, f):
        q, k, v = (leaf(fw, *(2,) * (rank - 2), 5, 4) for _ in range(3))
        mask = fw.ones(5, 5).tril(-1) > 0
        return [
            with_gradients(fw, f.scaled_dot_product_attention(q, k, v, mask, p), q, k, v)
            for p in (0.0, 0.4)
        ]

    assert_agree(program)


def bag(indices, offsets, **options):
    return F.embedding_bag(tp.tensor(indices), tp.ones(3, 2), tp.tensor(offsets), **options)


def attend(*args, **options):
    return F.scaled_dot_product_attention(*tp.ones(3, 1, 2, 2), *args, **options)


def ctc(targets, steps, lengths, **options):
    return F.ctc_loss(tp.zeros(4, 1, 3), tp.tensor(targets), steps, lengths, **options)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: bag([0, 3], [0]), RuntimeError, "index 3"),
        (lambda: bag([0, -1], [0], mode="max"), RuntimeError, "index -1"),
        (lambda: bag([0, 1], [1]), RuntimeError, "offsets"),
        (lambda: bag([0, 1], [0, 5]), RuntimeError, "one is 5"),
        (lambda: bag([0, 1], [0, 2, 1]), RuntimeError, "one is -1"),
        (lambda: bag([0], [0], mode="max", sparse=True), ValueError, "sparse"),
        (lambda: ctc([[3]], [4], [1]), RuntimeError, "a target from 0 to 2, but got 3"),
        (lambda: ctc([[1]], [5], [1]), RuntimeError, "input length"),
        (lambda: ctc([[1]], [4], [2]), RuntimeError, "target length"),
        (lambda: ctc([1, 1], [4], [1]), RuntimeError, "sum to 1"),
        (lambda: ctc([[1]], [4.0], [1]), RuntimeError, "integral"),
        (lambda: ctc([[1]], [4], [1], blank=3), RuntimeError, "blank"),
        (lambda: F.binary_cross_entropy(tp.tensor([nan]), tp.ones(1)), RuntimeError, "is nan"),
        (lambda: F.binary_cross_entropy(tp.ones(1), tp.ones(1) * 2), RuntimeError, "is 2"),
        (lambda: F.gaussian_nll_loss(tp.ones(1), tp.ones(1), -1.0), ValueError, "is -1"),
        (lambda: F.multi_margin_loss(tp.ones(3), tp.tensor(3)), RuntimeError, "is 3"),
        (lambda: F.mse_loss(tp.ones(1), tp.ones(1), reduction="batchmean"), ValueError, "batch"),
        (lambda: attend(tp.ones(3, 2, 2)), RuntimeError, "attn_mask of shape"),
        (lambda: attend(dropout_p=2), RuntimeError, "got 2"),
        (lambda: tp.kl_div(tp.ones(1), tp.ones(1), 3), ValueError, "got 3"),
        (lambda: tp.cdist(tp.ones(2, 2), tp.ones(2, 2), -1), RuntimeError, "got -1"),
        (lambda: tp.nn.LinearCrossEntropyOptions(batch_chunk_size=0), ValueError, "got 0"),
    ],
)
def test_bad_input_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()
