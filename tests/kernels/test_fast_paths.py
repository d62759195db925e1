"""Paths that only some shapes take, beside PyTorch."""

import itertools
import math

import pytest
import torch

import tensorplay as tp
from tensorplay._ops import attention


def check(function, *tensors, backward=False, tolerance=1e-5):
    results = []
    for framework in (torch, tp):
        inputs = [framework.tensor(each.numpy()) for each in tensors]
        wanted = [each.requires_grad_() for each in inputs if backward and each.is_floating_point()]
        framework.manual_seed(1)
        outs = [function(framework, *inputs)]
        if backward:
            outs += framework.autograd.grad(outs[0], wanted, framework.rand(outs[0].shape))
        outs.append(framework.rand(3))
        results.append([torch.tensor(each.detach().numpy()) for each in outs])
    torch.testing.assert_close(*results[::-1], rtol=tolerance, atol=tolerance, equal_nan=True)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(2, 5, 150), (1, 1, 40001), (2, 3, 9, 301)])
def test_pooling_along_long_rows(shape, dtype):
    x, dims = torch.randn(shape, dtype=dtype), len(shape) - 2
    x.view(-1)[[7, 90, -1]] = math.nan
    for kernel, stride, padding, ceil in itertools.product((2, 5), (1, 2), (0, 1), (False, True)):
        window = {"kernel_size": kernel, "stride": stride, "padding": padding, "ceil_mode": ceil}
        for name, more in ("max", {"dilation": 2}), ("avg", {"count_include_pad": ceil}):
            name, options = f"{name}_pool{dims}d", window | more
            check(lambda t, x, f=name, o=options: getattr(t.nn.functional, f)(x, **o), x)


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
@pytest.mark.parametrize("padding", ["zeros", "border"])
@pytest.mark.parametrize(("aligned", "channels"), [(False, 3), (True, 3), (False, 19)])
def test_whole_blocks_of_a_grid(mode, padding, aligned, channels):
    image, grid = torch.randn(2, channels, 7, 9), torch.randn(2, 11, 13, 2)
    grid[0, 0, :2] = torch.tensor([[1e20, 0], [0, -1e20]])

    def sample(t, image, grid):
        return t.nn.functional.grid_sample(image, grid, mode, padding, aligned)

    check(sample, image, grid, backward=True, tolerance=1e-4)


@pytest.mark.parametrize("name", ["add", "sub", "mul", "bitwise_and", "bitwise_or", "bitwise_xor"])
def test_int64_rows_beside_a_column_or_number(name):
    rows, column = torch.randint(-(2**62), 2**62, (3, 1, 37)), torch.randint(-9, 9, (5, 1))
    check(lambda t, a, b: getattr(t, name)(a, b), rows, column)
    check(lambda t, a: getattr(t, name)(a, -(2**40) - 1), rows)


def test_a_column_before_a_row():
    column, row = torch.randn(5, 1) * 9, torch.randn(37)
    check(lambda t, a, b: t.stack([a - b, a / b, t.div(a, b, rounding_mode="trunc")]), column, row)
    check(lambda t, b: t.stack([2 - b, t.div(2, b)]), row)


@pytest.mark.parametrize("special", [0x7F7FFFFF, 0x7F800001, 0x7FFFFFFF, -1, 0x18000, 0x28000])
def test_narrowing_to_bfloat16_rounds_to_even_and_keeps_nan(special):
    x = torch.randn(3001)
    x.view(torch.int32)[[5, 2000, 3000]] = special
    check(lambda t, x: x.bfloat16().float(), x, tolerance=0)


@pytest.mark.parametrize("step", [1, 3])
def test_long_dots(step):
    a, b = torch.rand(2, 9001)
    check(lambda t, a, b: t.dot(a[::step], b[::step]), a, b)
    check(lambda t, a, b: t.dot(a.half()[::step], b.half()[::step]), a, b, tolerance=1e-3)


def test_categories_from_many_rows():
    check(lambda t, weights: t.multinomial(weights, 9, True), torch.rand(11, 50))


@pytest.fixture
def short_blocks(monkeypatch):
    monkeypatch.setattr(attention, "_MOST_SCORES", 100)


@pytest.mark.usefixtures("short_blocks")
@pytest.mark.parametrize("kind", ["plain", "causal", "masked", "grouped", "shared", "unbatched"])
def test_attention_in_blocks_drops_what_pytorch_drops(kind):
    batch = {"grouped": (2, 2), "shared": (1, 4), "unbatched": ()}.get(kind, (2, 4))
    query = torch.randn(*(batch and (2, 4)), 70, 8)
    key, value, mask = torch.randn(*batch, 50, 8), torch.randn(*batch, 50, 6), torch.rand(4, 70, 50)
    mask[1, 40] = 0

    def attend(t, query, key, value, mask):
        return t.nn.functional.scaled_dot_product_attention(
            *(query, key, value, mask if kind == "masked" else None, 0.3, kind == "causal"),
            enable_gqa=kind == "grouped",
        )

    check(attend, query, key, value, mask > 0.3, backward=True)


@pytest.mark.usefixtures("short_blocks")
def test_attention_in_blocks_saves_no_scores_and_differentiates_as_a_whole(monkeypatch):
    x = tp.randn(2, 200, 4, requires_grad=True)

    def loss(x):
        tp.manual_seed(0)
        with tp.autocast("cpu"):
            out = tp.nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5)
        return out.float().square().sum()

    def derivatives():
        sizes = []

        def pack(tensor):
            sizes.append(tensor.numel())
            return tensor

        with tp.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            total = loss(x)
        (first,) = tp.autograd.grad(total, x, create_graph=True)
        return max(sizes), first, tp.autograd.grad(first.sum(), x)[0], tp.func.grad(loss)(x)

    largest, *in_blocks = derivatives()
    monkeypatch.setattr(attention, "_MOST_SCORES", math.inf)
    assert largest == x.numel()
    tp.testing.assert_close(in_blocks, list(derivatives()[1:]), rtol=0.02, atol=0.02)


@pytest.mark.parametrize(
    "function",
    [
        *(lambda t, a, b: a + b, lambda t, a, b: a - b, lambda t, a, b: a * b),
        *(lambda t, a, b: a * 1.001, lambda t, a, b: a.clone().sub_(3), lambda t, a, b: a.floor()),
        *(lambda t, a, b: a.maximum(b), lambda t, a, b: a.minimum(b), lambda t, a, b: a.relu()),
        lambda t, a, b: a.clamp(-0.3, 1.001),
    ],
)
def test_every_bfloat16_in_pairs_that_start_at_an_odd_place(function):
    every = (torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16).view(torch.float32)

    def run(t, a, b):
        return function(t, a.bfloat16()[1:], b.bfloat16()[1:]).float()

    check(run, every, every[torch.randperm(2**16)], tolerance=0)


@pytest.mark.parametrize("dtype", [tp.uint8, tp.float32, tp.complex128])
def test_a_result_too_large_for_the_cache(dtype):
    count = (32 << 20) // dtype.itemsize + 37
    a, b = (tp.arange(period).to(dtype).repeat(count // period + 1)[:count] for period in (97, 89))
    assert (a + b).equal(tp.cat([x + y for x, y in zip(a.chunk(3), b.chunk(3), strict=True)]))
    assert (a * b).equal(a.clone().mul_(b))
    assert (a == b).nonzero()[-1] == count - 1 - max((count - 1) % (97 * 89) - 88, 0)


ROW_OPS = {
    "gt": (2, lambda t, a, b: a > b),
    "mul": (2, lambda t, a, b: a * b),
    "lerp": (3, lambda t, a, b, c: t.lerp(a, b, c)),
    "clamp": (3, lambda t, a, b, c: t.clamp(a, b, c)),
    "addcmul": (3, lambda t, a, b, c: t.addcmul(a, b, c, value=3)),
    "mse": (2, lambda t, a, b: t.nn.functional.mse_loss(a, b, reduction="none")),
    "huber": (2, lambda t, a, b: t.nn.functional.huber_loss(a, b, "none", 0.7)),
}


@pytest.mark.filterwarnings("ignore:.*(size|shape).*broadcast")
@pytest.mark.parametrize("name", ROW_OPS)
@pytest.mark.parametrize("columns", [9, 37, 9001])
def test_any_operands_with_one_value_in_a_row(name, columns):
    count, function = ROW_OPS[name]
    for shapes in itertools.product([(5, columns), (5, 1), (columns,), ()], repeat=count):
        operands = [torch.randn(shape) for shape in shapes]
        # PyTorch cannot differentiate a clamp whose bounds are larger than its input.
        backward = name not in ("gt", "clamp") and columns < 100
        check(function, *operands, backward=backward, tolerance=1e-4)


@pytest.mark.parametrize("name", ["sum", "mean", "amax", "amin", "nansum"])
@pytest.mark.parametrize("shape", [(70, 3, 9), (1301, 1, 90), (5, 2, 3000)])
def test_reducing_many_runs_with_gaps(name, shape):
    x = torch.rand(shape)
    for dims in (0, 2), (0, 1, 2):
        check(lambda t, x, dims=dims: getattr(t, name)(x[..., 1:], dim=dims), x)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.float32, torch.int64])
def test_closing_gaps_and_transposing(dtype):
    for rows, columns in itertools.product((3, 4, 17, 70), (15, 16, 33, 256)):
        x = torch.randint(200, (rows, 3 * columns)).to(dtype)
        for part in (
            lambda x: x[:, 1::2],
            lambda x: x[:, 2::3],
            lambda x: x.T,
            lambda x: x.T[1:].T.T,
        ):
            check(lambda t, x, part=part: part(x).contiguous(), x)


@pytest.mark.parametrize("count", [3, 30, 90])
def test_rows_of_a_transposed_table(count):
    table, rows, added = torch.randn(21, 40), torch.randint(40, (count,)), torch.randn(count, 21)
    check(lambda t, x, i: x.T[i], table, rows, backward=True)
    check(lambda t, x, i, y: x.T.index_add(0, i, y), table, rows, added, backward=True)


def test_a_bad_index_leaves_a_transposed_table_as_it_was():
    table = tp.zeros(21, 40).T
    with pytest.raises(IndexError, match="index 40"):
        table.index_add_(0, tp.arange(41), tp.ones(41, 21))
    assert not table.any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_products_of_one_term(dtype):
    left, right = torch.randn(4, 1, 33, 1, dtype=dtype), torch.randn(3, 1, 70, dtype=dtype)
    check(lambda t, a, b: a @ b[..., ::2], left, right)
    check(lambda t, a, b: t.nn.functional.linear(a, b[0].T), left, right)
    check(lambda t, a, b: t.nn.functional.linear(a[0, 0, 0], b[0].T), left, right)
