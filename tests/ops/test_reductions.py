"""What the op table cannot show of reductions: accuracy, size, special values and refusals."""

import math

import numpy as np
import pytest
import torch
from oracle import assert_same

import tensorplay as tp

NAN, INF = math.nan, math.inf


@pytest.fixture(scope="module")
def many():
    """100M values. A float32 running total of them would stall near 2**21."""
    return tp.tensor([0.1, 0.2, 0.3, 0.4, 0.7]).expand(20_000_000, 5).reshape(-1)


@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        ((-1,), 0),
        ((-1, 5), 0),
        ((-1, 100), 0),
        ((2, -1), 1),
        ((2, -1, 10), 1),
        ((-1, 2, 5), (0, 2)),
    ],
)
def test_long_sums_stay_accurate(many, shape, dim):
    values = many.view(shape)
    period = many[:5].double()
    totals = values.sum(dim).double()
    count = many.numel() // totals.numel()
    by_phase = dim in (0, 1) and values.ndim > dim + 1
    expected = (period.repeat(totals.numel() // 5) if by_phase else period.mean()) * count
    assert (totals.view(-1) / expected - 1).abs().max() < 5e-7


def test_long_norms_and_means_stay_accurate(many):
    period = many[:5].double()
    assert many.mean().item() == pytest.approx(period.mean().item(), rel=5e-7)
    assert many.norm().item() == pytest.approx(period.norm().item() * 2e7**0.5, rel=5e-7)
    assert many.var().item() == pytest.approx(period.var(False).item(), rel=5e-7)


def test_more_than_two_billion_elements():
    rows, columns = 2**15 + 1, 2**16
    # Overlapping rows of one small buffer, whose last element only the last row reaches.
    buffer = tp.ones(rows + columns - 1, dtype=tp.uint8)
    buffer[-1] = 9
    huge = buffer.as_strided((rows, columns), (1, 1))
    assert huge.numel() > 2**31
    assert huge.sum().item() == rows * columns + 8
    assert huge.amax().item() == 9
    assert buffer.float().as_strided(huge.shape, (1, 1)).argmax().item() == rows * columns - 1


def test_half_precision_norms_do_not_overflow_on_the_way():
    values = tp.full((10_000,), 300.0, dtype=tp.float16)
    assert values.norm().item() == 30_000
    assert values.norm(3).item() == pytest.approx(300 * 10_000 ** (1 / 3), rel=1e-3)
    assert values.nanmean().item() == 300


def test_counts_pass_the_reach_of_float32():
    count = 2**24 + 2
    assert tp.zeros(()).expand(count).histc(1, -1, 1).item() == count


SPECIAL = [
    [1.0, NAN, -3, 2, 0.5],
    [INF, 1, -2, 0, 3],
    [-INF, -INF, -INF, -INF, -INF],
    [0, 0, 0, 0, 0],
    [INF, -INF, 1, 4, 2],
]


@pytest.mark.parametrize("width", [1, 30])
@pytest.mark.parametrize("dim", [0, 1])
def test_nan_and_infinity_match_pytorch(dim, width):
    def results(framework):
        x = framework.tensor(SPECIAL).repeat(width, width)
        return [
            [x.norm(order, dim) for order in (2, 1, 0, 3, -1, INF, -INF)],
            [x.logsumexp(dim), x.logcumsumexp(dim), x.nansum(dim), x.nanmean(dim)],
            [x.cummax(dim), x.cummin(dim), x.max(dim), x.min(dim), x.aminmax(dim=dim)],
            [x.median(dim), x.nanmedian(dim).values, x.kthvalue(2, dim).values],
            [x.quantile(0.3, dim), x.nanquantile(0.3, dim), x.count_nonzero(dim)],
            [framework.isin(x, x[dim]), x.histc(4, -2, 2), x.histogram(4, range=(-2.0, 2.0))],
        ]

    assert_same(results(tp), results(torch), 10)


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "int64", "int16", "uint8"])
@pytest.mark.parametrize("length", [1, 2, 33, 5000])
def test_selection_agrees_with_a_stable_sort(dtype, length):
    random = np.random.default_rng(length)
    spread = random.normal(size=(3, length)) * 10.0 ** random.integers(-3, 3, (3, length))
    rows = tp.tensor(spread).long().to(getattr(tp, dtype)) if "int" in dtype else tp.tensor(spread)
    rows = rows.to(getattr(tp, dtype))
    ordered = rows.sort(1)
    for k in {1, length // 3 + 1, length}:
        expected = [each[:, k - 1] for each in ordered]
        assert_same(rows.kthvalue(k, 1), expected, 0)
        assert_same(rows.T.contiguous().kthvalue(k, 0), expected, 0)


@pytest.mark.parametrize(
    "compute",
    [
        lambda x: x.norm(2, 1),
        lambda x: x.norm(1, 1),
        lambda x: x.norm(0.5, 1),
        lambda x: x.norm(INF, 1),
        lambda x: x.std(1),
        lambda x: x.median(),
        lambda x: x.max(),
        lambda x: x.renorm(2, 0, 1),
        lambda x: x.masked_fill(x == 1, NAN).nansum(1),
    ],
)
def test_gradients_at_zeros_and_ties_match_pytorch(compute):
    def gradient(framework):
        x = framework.tensor([[0.0, 0, 0], [2, -2, 0], [1, 2, 2]], requires_grad=True)
        return framework.autograd.grad(compute(x).sum(), x)

    assert_same(gradient(tp), gradient(torch))


def test_logcumsumexp_gives_no_gradient_to_minus_infinity():
    x = tp.tensor([-INF, 0, -INF, 0], requires_grad=True)
    x.logcumsumexp(0)[1:].sum().backward()
    assert x.grad.tolist() == pytest.approx([0, 2.5, 0, 0.5])


def test_a_list_first_means_dims():
    x = tp.arange(24.0).view(2, 3, 4)
    assert_same(x.norm([0, 2]), tp.linalg.vector_norm(x, 2, (0, 2)))
    assert_same(x.norm([1], p=1), tp.linalg.vector_norm(x, 1, 1))
    assert_same(x.norm([0, 1, 2], keepdim=True), tp.linalg.vector_norm(x, keepdim=True))
    assert_same(x.norm([0, 2], 3, True), tp.linalg.vector_norm(x, 3, (0, 2), True))
    assert_same([x.max([0, 2]), x.min([1], True)], [x.amax((0, 2)), x.amin(1, True)])
    assert_same(x.cumsum(), x.cumsum(0))


def test_numbers_beyond_a_small_dtype_do_not_wrap_into_it():
    small = tp.tensor([1, 44, 200], dtype=tp.uint8)
    assert tp.searchsorted(small, 300).item() == 3
    assert not tp.isin(small, 300).any()


@pytest.mark.parametrize(
    "call",
    [
        lambda fw: fw.ones(3, dtype=fw.int64).norm(),
        lambda fw: fw.ones(3).double().norm(dtype=fw.float32),
        lambda fw: fw.ones(0).norm(INF),
        lambda fw: fw.ones(0, 2).median(0),
        lambda fw: fw.ones(3).kthvalue(4),
        lambda fw: fw.ones(3).quantile(1.5),
        lambda fw: fw.ones(3).quantile(fw.tensor([0.5, NAN])),
        lambda fw: fw.tensor([1, -1]).bincount(),
        lambda fw: fw.tensor([1, NAN]).histc(),
        lambda fw: fw.ones(3).histogram(0),
        lambda fw: fw.ones(0, 2).unique(dim=1),
        lambda fw: fw.searchsorted(fw.ones(2, 3), fw.ones(3, 3)),
        lambda fw: fw.searchsorted(fw.ones(2), fw.ones(3), sorter=fw.tensor([0, 2])),
        lambda fw: fw.segment_reduce(fw.ones(3), "sum", lengths=fw.tensor([1, 1])),
        lambda fw: fw.ones(2, 3).cov(fweights=fw.tensor([1, -1, 1])),
        lambda fw: fw.gradient(fw.ones(2), edge_order=2),
        lambda fw: fw.trapezoid(fw.ones(3), fw.ones(4)),
    ],
)
def test_bad_calls_raise_what_pytorch_raises(call):
    with pytest.raises((RuntimeError, IndexError)) as theirs:
        call(torch)
    with pytest.raises(theirs.type):
        call(tp)
