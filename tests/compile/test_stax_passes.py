"""Each pass does its work, and leaves eager's results."""

import pytest
from stax_support import Compiled, check, without_compiler

import tensorplay as tp
import tensorplay.nn.functional as F
from tensorplay import _registry, nn
from tensorplay.stax import _formulas

pytestmark = pytest.mark.usefixtures("precompiled_headers")

SPECIAL = [0.0, -0.0, 1.0, -1.0, 3.0, -3.0, 1e-30, 50.0, -120.0, tp.inf, -tp.inf, tp.nan]


@pytest.fixture(autouse=True)
def seed():
    tp.manual_seed(0)


def every_formula(x, y, z):
    """Each op between two others, so that none is left to its built-in kernel."""
    results = []
    for name in {**_formulas._ARITHMETIC, **_formulas._SELECTIONS}:
        name, *text = name.split()
        op = _registry.primitives[name]
        kinds = [vars(op)["__wrapped__"].__annotations__[each] for each in op.parameters]
        args = [
            text[0]
            if kind == "str"
            else (-x, y, z)[at % 3]
            if kind in ("Tensor", "Operand")
            else 0.5 + at
            for at, kind in enumerate(kinds)
        ]
        results.append(op.redispatch(*args) if name.startswith("_") else called(op, args))
    results += [(-x) ** power for power in (*_formulas._POWERS, 1.7)]
    a, b = -x > y, -x < z
    results += [a & b, a | b, a ^ b, ~a, a.logical_not(), a.to(x.dtype), (-x).bool()]
    return [*results, (-x).where(a, y), (-x).masked_fill(b, 2.0)]


def called(op, args):
    count = vars(op)["__wrapped__"].__code__.co_argcount
    return op(*args[:count], **dict(zip(op.parameters[count:], args[count:], strict=True)))


@pytest.mark.parametrize("dtype", [tp.float32, tp.float64, tp.bfloat16])
def test_generated_formulas_are_the_built_in_kernels(dtype):
    grid = tp.cartesian_prod(tp.tensor(SPECIAL), tp.tensor(SPECIAL), tp.tensor([0.3, tp.nan, 2]))
    inputs = [column.to(dtype, copy=True) for column in tp.cat([grid, tp.randn(501, 3) * 3]).T]
    # The two compilers may fuse a multiplication and an addition at different places.
    step = tp.finfo(dtype).eps
    compiled = check(every_formula, *inputs, rtol=4 * step, atol=4 * step)
    assert compiled.steps().count("loop") > 1
    assert len(compiled.steps()) < 25


def rms_norm(x, weight):
    return x * tp.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * weight


def rotary(x, cos, sin):
    first, second = x.chunk(2, -1)
    return tp.cat([first * cos - second * sin, first * sin + second * cos], -1)


def test_a_norm_is_one_loop_and_shares_its_code_between_sizes():
    compiled = check(rms_norm, tp.randn(4, 7, 45), tp.randn(45))
    other = check(rms_norm, tp.randn(900, 128), tp.randn(128))
    assert compiled.steps() == ["loop"]
    sources = {each.plans[0].programs.forward.steps[0].loop.source for each in (compiled, other)}
    assert len(sources) == 1


def test_a_concatenation_becomes_stores():
    compiled = check(rotary, tp.randn(2, 3, 9, 32), tp.randn(9, 16), tp.randn(9, 16))
    assert compiled.steps() == ["loop"]


def test_products_round_as_eager_rounds_them():
    check(lambda a, b, c: (a * b + c) * a - b, *tp.randn(3, 70000), rtol=0, atol=0)


def test_a_masked_softmax_is_one_loop_each_way():
    def attend(scores):
        mask = tp.ones(33, 33).tril() == 0
        return (scores * 0.25).masked_fill(mask, -tp.inf).softmax(-1)

    compiled = check(attend, tp.randn(2, 33, 33, requires_grad=True))
    assert compiled.steps() == compiled.steps("backward") == ["loop"]


def test_repeated_and_constant_work_is_dropped():
    def function(x):
        table = tp.arange(12.0).view(3, 4).cumsum(0)
        return tp.cat([x.cumsum(1), x.clone().cumsum(1), table])

    with without_compiler():
        assert check(function, tp.randn(3, 4)).steps() == ["_cumsum", "cat"]


def test_a_write_to_part_of_an_input_copies_nothing_else():
    def append(cache, places, rows):
        return cache.index_copy_(0, places, rows)

    with without_compiler():
        (name,) = check(append, tp.randn(50, 4), tp.tensor([3, 7]), tp.randn(2, 4)).steps()
    assert name != "copy"


def test_memory_is_used_again():
    def deep(x, weight):
        for _ in range(20):
            x = (x @ weight).softmax(0)
        return x

    with without_compiler():
        (plan,) = check(deep, tp.randn(64, 64), tp.randn(64, 64)).plans
    assert plan.programs.forward.arena_bytes == 2 * 64 * 64 * 4


@pytest.mark.parametrize("threads", [1, 3])
def test_a_product_runs_its_epilogue_on_every_element_once(threads):
    def layer(x, weight, bias, residual, gain):
        return (F.linear(x, weight, bias) * gain).tanh() + residual

    before = tp.get_num_threads()
    tp.set_num_threads(threads)
    try:
        for m, n, k in (2, 700, 300), (200, 333, 600), (40, 40, 5000), (60, 400, 400), (3, 9, 8):
            inputs = tp.randn(m, k), tp.randn(n, k) / k**0.5, tp.randn(n), tp.randn(m, n)
            for gain in tp.randn(n), tp.randn(m, n):
                assert check(layer, *inputs, gain, rtol=0, atol=0).steps() == ["linear+loop"]
        batched = check(lambda a, b: (a @ b) * 2 + 1, tp.randn(30, 40, 50), tp.randn(30, 50, 60))
        assert batched.steps() == ["_bmm+loop"]
    finally:
        tp.set_num_threads(before)


class Block(nn.Module):
    def __init__(self, width, size=3, stride=1, groups=1):
        super().__init__()
        self.first = nn.Conv2d(3, width, 3, padding=1)
        self.second = nn.Conv2d(width, width, size, stride, size // 2, groups=groups, bias=False)
        self.norm, self.last, self.stride = nn.BatchNorm2d(width), nn.Conv2d(width, 5, 1), stride
        for each in (*self.norm.parameters(), self.norm.running_mean, self.norm.running_var):
            each.data.uniform_(0.5, 2)

    def forward(self, x):
        x = self.first(x).relu()
        skip = F.max_pool2d(x, 1, self.stride) if self.stride > 1 else x
        return self.last((self.norm(self.second(x)) + skip).relu())


@pytest.mark.parametrize(
    "settings", [(24,), (40, 3, 2), (16, 1), (32, 3, 1, 2), (16, 5, 1, 16), (8,), (200,)], ids=str
)
@pytest.mark.parametrize("layout", [tp.contiguous_format, tp.channels_last], ids=str)
def test_batch_norm_folds_into_a_convolution_with_an_epilogue(settings, layout):
    model = Block(*settings).eval()
    x = tp.randn(2, 3, *((6, 7) if settings == (200,) else (9, 75))).to(memory_format=layout)
    with tp.no_grad():
        compiled = check(model, x, rtol=1e-4, atol=1e-4).check(-x, rtol=1e-4, atol=1e-4)
        assert "_channel_norm" not in compiled.steps()
        assert compiled.steps()[0] == "_conv+loop"
        x[0, 0, 2, 2] = tp.nan  # Winograd's method then gives up, and another starts again
        compiled.check(x, rtol=1e-4, atol=1e-4)


def test_images_stay_channels_last_between_convolutions():
    def network(x, first, gain, second):
        x = F.batch_norm(F.conv2d(x, first), None, None, gain, training=True).relu()
        return F.conv2d(F.max_pool2d(x, 2), second)

    shapes = (2, 3, 10, 10), (16, 3, 3, 3), (16,), (16, 16, 3, 3)
    inputs = [tp.randn(shape, requires_grad=True) for shape in shapes]
    with without_compiler():
        (plan,) = check(network, *inputs, rtol=1e-4, atol=1e-3).plans
    first, last = (step for step in plan.programs.forward.steps if step.name == "_conv")
    assert first.outs[0].strides[1] == last.args[0].strides[1] == 1 != last.outs[0].strides[1]


WRITES = {
    "in place": lambda weight: weight.mul_(2),
    "data": lambda weight: weight.data.add_(1),
    "out": lambda weight: tp.add(weight.data, 1, out=weight.data),
    "item": lambda weight: weight.data.__setitem__(0, 3.0),
    "new data": lambda weight: setattr(weight, "data", weight.data + 1),
    "storage": lambda weight: weight.untyped_storage().copy_((weight + 1).untyped_storage()),
    "numpy": lambda weight: weight.detach().numpy().__iadd__(1),
    "dlpack": lambda weight: tp.from_dlpack(weight.detach()).add_(1),
    "shared": lambda weight: weight.share_memory_().data.add_(1),
    "compiled": lambda weight: Compiled(lambda it: it.add_(1), weight.data)(weight.data),
}


@pytest.mark.parametrize("write", WRITES)
def test_kept_weights_notice_every_write(write):
    model, x = Block(16).eval(), tp.randn(1, 3, 8, 8)
    with tp.no_grad(), without_compiler():
        compiled = Compiled(model, x)
        for weight in model.first.weight, model.second.weight, model.norm.running_var:
            for _ in range(2):
                compiled(x)
                WRITES[write](weight)
                compiled.check(x, rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("setting", ["0", "1"])
def test_the_switch_for_kept_weights(setting, monkeypatch):
    monkeypatch.setenv("TENSORPLAY_KEEP_WEIGHTS", setting)
    model, x = Block(16).eval(), tp.randn(1, 3, 8, 8)
    with tp.no_grad(), without_compiler():
        compiled = Compiled(model, x)
        compiled.check(x, rtol=1e-3, atol=1e-3)
    assert bool(compiled.plans[0].programs.watched) == (setting == "1")


def test_an_array_taken_earlier_is_noticed_and_restless_weights_are_not_kept():
    model, x = Block(16).eval(), tp.randn(1, 3, 8, 8)
    array = model.second.weight.detach().numpy()
    with tp.no_grad(), without_compiler():
        compiled = Compiled(model, x)
        for _ in range(7):
            array *= 1.5
            model.first.weight.mul_(0.5)
            compiled.check(x, rtol=1e-3, atol=1e-3)
    assert compiled.plans[0].programs.watched == []
