"""Layouts and sizes that choose a kernel's special paths: broadcasts, transposes and offsets."""

import pytest
import torch
from oracle import assert_same
from test_large_kernels import check, threads  # noqa: F401  (a fixture for every test)

import tensorplay as tp


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
@pytest.mark.parametrize("columns", [129, 700, 9001])
def test_long_rows_with_one_value_each(columns, dtype):
    shapes = (2, 5, columns), (columns,), (5, 1)
    check(lambda fw, x, row, each: fw.addcmul(x, row, each, value=2), *shapes, dtype=dtype)
    check(lambda fw, x, row, each: fw.where(each > 0, each - row, x), *shapes, dtype=dtype)


def test_a_value_for_each_row_is_cast():
    counts, x = tp.arange(7).view(7, 1), tp.rand(7, 300, dtype=tp.complex128)
    assert_same(counts * x, torch.arange(7).view(7, 1) * torch.from_numpy(x.numpy()))


def test_large_operands_in_different_orders():
    check(lambda fw, a, b: a[:, :300].T - b, (470, 310), (300, 470))
    check(lambda fw, a, b: fw.where(a.mT > 0, b, a.mT), (3, 170, 300), (3, 300, 170))
    check(lambda fw, a, b: a.permute(0, 3, 1, 2) * b, (2, 50, 60, 24), (2, 24, 50, 60))
    check(lambda fw, a, b: (a * 1)[:, ::2].mul_(b.T), (300, 940), (470, 300))


@pytest.mark.parametrize("shift", [1, 5, 15, 16, -3])
def test_copies_to_a_small_offset(shift):
    check(lambda fw, x: x.roll(shift), (70_000,), tolerance=0)
    check(lambda fw, x: fw.nn.functional.pad(x, (shift, 1024 - shift)), (9, 1024), tolerance=0)
    x = tp.arange(70_000.0)
    assert x[shift % 1024 :].clone().tolist() == list(range(shift % 1024, 70_000))


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("weighted", [False, True])
def test_nll_loss_of_many_pixels(reduction, weighted):
    def loss(fw, scores):
        target = (fw.arange(2 * 90 * 110).view(2, 110, 90) % 11 % 5).mT
        weight = fw.arange(10, dtype=scores.dtype)[::2] if weighted else None
        scores = scores.permute(0, 3, 1, 2)
        if fw is torch:  # its backward pass refuses this layout
            scores = scores.contiguous()
        return fw.nn.functional.nll_loss(
            scores, target, weight, ignore_index=3, reduction=reduction
        )

    check(loss, (2, 90, 110, 5))


def test_nll_loss_refuses_a_target_out_of_bounds():
    target = tp.zeros(20_000, dtype=tp.int64)
    target[-1] = 3
    with pytest.raises(IndexError, match="Target 3 is out of bounds for 3 classes"):
        tp.nn.functional.nll_loss(tp.zeros(20_000, 3), target)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_rms_norm(dtype):
    def normalise(fw, x, weight):
        return fw.rms_norm(x, weight.shape, weight, 1e-5)

    check(normalise, (300, 261), (261,), dtype=dtype, tolerance=1)
    check(normalise, (70, 3, 5), (3, 5), dtype=dtype, tolerance=1)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_long_bags_of_wide_rows(mode):
    def pool(fw, table):
        words, offsets = fw.arange(900) * 7 % 50, fw.tensor([0, 1, 1, 40, 500])
        return fw.nn.functional.embedding_bag(words, table, offsets, mode=mode, padding_idx=21)

    check(pool, (50, 75))


def test_group_norm_with_many_channels_in_a_group():
    check(lambda fw, x, weight, bias: fw.group_norm(x, 2, weight, bias), (5, 86), (86,), (86,))


def test_pooling_a_signal_with_its_channels_last():
    check(lambda fw, x: fw.avg_pool1d(x.mT, 3, 2, 1, True, False), (3, 41, 20))
    check(lambda fw, x: fw.adaptive_avg_pool1d(x.mT, 7), (3, 41, 20))


def test_equal_sees_a_difference_anywhere():
    x = tp.zeros(200, 300)
    assert x.equal(x.clone())
    for place in ((0, 0), (0, 299), (199, 299)):
        other = x.clone()
        other[place] = 1
        assert not x.equal(other)


def test_out_is_written_directly_where_it_fits():
    x, out = tp.rand(500, 600), tp.zeros(600, 1000).T[::2]
    version = out._version
    assert tp.add(x, 1, out=out) is out
    assert out.equal(x + 1)
    assert out._version == version + 1
    assert tp.mul(out, out, out=out).equal((x + 1).square())
    assert tp.add(x, 1, out=tp.empty(0)).equal(x + 1)
    assert tp.add(x, 1, out=x.double()).equal((x + 1).double())
    with pytest.raises(RuntimeError, match="automatic differentiation"):
        tp.add(x, 1, out=x.clone().requires_grad_())
    with pytest.raises(RuntimeError, match="automatic differentiation"):
        tp.add(x.clone().requires_grad_(), 1, out=out)
    line = tp.arange(5.0)
    with pytest.raises(RuntimeError, match="single memory location"):
        tp.neg(line[:-1], out=line[1:])


def test_out_of_other_ops_takes_a_copy_and_counts_as_a_write():
    x, out = tp.rand(4, 4), tp.zeros(4, 8)[:, ::2]
    loss = (tp.ones(4, 4, requires_grad=True) * out).sum()
    assert tp.mm(x, x, out=out) is out
    assert out.equal(x @ x)
    with pytest.raises(RuntimeError, match=r"in.?place"):
        loss.backward()
    with pytest.raises(RuntimeError, match="automatic differentiation"):
        tp.mm(x, x, out=tp.zeros(4, 4, requires_grad=True))
    with pytest.raises(RuntimeError, match="single memory location"):
        tp.mm(x, x, out=tp.zeros(4).expand(4, 4))
    with tp.inference_mode():
        frozen = tp.zeros(4, 4)
    with pytest.raises(RuntimeError, match="inference tensor"):
        tp.mm(x, x, out=frozen)
