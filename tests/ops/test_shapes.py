"""What the op table cannot show of shapes, factories and products: layouts, aliasing, errors."""

import array
import itertools
import random

import numpy as np
import pytest
import torch
from oracle import assert_same

import tensorplay as tp

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def agree(function):
    assert_same(function(tp), function(torch))


def numbered(fw, *shape, dtype="float64"):
    return fw.arange(int(np.prod(shape))).reshape(shape).to(getattr(fw, dtype))


SPLICES = {
    "flip": lambda fw, x: x.flip(0, 3),
    "flip channels": lambda fw, x: x.flip(1),
    "roll": lambda fw, x: x.roll((1, -2), (1, 2)),
    "flat roll": lambda fw, x: x.roll(7),
    "constant": lambda fw, x: fw.nn.functional.pad(x, (0, 0, 2, -1, 1, 1), value=3),
    "reflect": lambda fw, x: fw.nn.functional.pad(x, (2, 1, 0, 3), "reflect"),
    "replicate": lambda fw, x: fw.nn.functional.pad(x, (4, -2, 1, 0), "replicate"),
    "circular": lambda fw, x: fw.nn.functional.pad(x, (2, 1, 1, 2), "circular"),
}


@pytest.mark.parametrize("name", SPLICES)
@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (3, 4, 90, 130)])
def test_splices_in_every_order_of_dims(name, shape):
    def run(fw, order):
        x = fw.empty_permuted(shape, order, dtype=fw.float64).copy_(numbered(fw, *shape))
        result = SPLICES[name](fw, x.requires_grad_())
        seed = numbered(fw, *result.shape[::-1]).permute(3, 2, 1, 0)
        return [result, *fw.autograd.grad(result, x, seed)]

    for order in list(itertools.permutations(range(4)))[:: 1 if shape[-1] < 10 else 9]:
        agree(lambda fw, order=order: run(fw, order))


@pytest.mark.parametrize("name", ["flip", "roll", "constant", "reflect", "replicate"])
def test_splices_keep_channels_last(name):
    x = tp.zeros(2, 3, 4, 5)
    assert SPLICES[name](tp, x).is_contiguous()
    assert SPLICES[name](tp, x.to(memory_format=tp.channels_last)).is_channels_last()


@pytest.mark.parametrize("dtype", ["uint8", "bfloat16", "float32", "complex128"])
def test_splices_of_one_long_row(dtype):
    def run(fw):
        x = (fw.arange(300_001) % 251).to(getattr(fw, dtype))
        return [x.flip(0), x.roll(1234), fw.constant_pad_nd(x, (99_999, -5), 7)]

    agree(run)


def test_the_splice_kernel_refuses_runs_outside_the_input():
    from tensorplay._ops.splicing import _splice

    for run in [(0, 3, 1, 1), (0, 3, 1, -1), (0, 1, 3, 0), (0, 2, 0, 2), (0, 1, -2, 0)]:
        with pytest.raises(RuntimeError, match="do not fit"):
            _splice(tp.zeros(3), run, 0, False)


def test_random_einsums():
    rng = random.Random(0)
    for _ in range(150):
        sizes = {letter: rng.randint(1, 3) for letter in "abcdE"}
        terms = [rng.choices("abcdE", k=rng.randint(0, 3)) for _ in range(rng.randint(1, 4))]
        used = sorted({letter for term in terms for letter in term})
        output = rng.choice(["", "->" + "".join(rng.sample(used, rng.randint(0, len(used))))])
        equation = ",".join(map("".join, terms)) + output
        shapes = [[sizes[letter] for letter in term] for term in terms]
        print(equation, shapes)
        assert_same(
            *(fw.einsum(equation, [numbered(fw, *s) + 1 for s in shapes]) for fw in (tp, torch))
        )


def test_einsum_chooses_a_cheap_order():
    # From left to right, the first product would not fit in any memory.
    column = tp.ones(10**6, 1).expand(-1, 2)
    assert tp.einsum("ia,ja,j->i", column, column, tp.ones(10**6))[0] == 2 * 10**6


def test_a_change_of_shape_in_place_keeps_gradients():
    def run(fw):
        x = numbered(fw, 2, 1, 3).requires_grad_()
        y = x * 2
        assert y.squeeze_(1).t_().unsqueeze_(0) is y
        y.mul_(numbered(fw, 3, 2))
        whole = x * 3
        part = whole[1]
        part.t_().mul_(numbered(fw, 3, 1))
        (y.sum() + (whole * whole).sum()).backward()
        return [y, whole, x.grad]

    agree(run)


def test_a_change_of_shape_in_place_is_a_write():
    leaf = tp.ones(2, 3, requires_grad=True)
    with pytest.raises(RuntimeError, match="leaf Variable"):
        leaf.t_()
    loss = (leaf * leaf).sum()
    with tp.no_grad():
        leaf.t_()
    assert (leaf.shape, leaf.requires_grad, leaf.is_leaf) == ((3, 2), True, True)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_set_shares_and_grows_a_storage():
    source, x = tp.arange(6.0), tp.empty(0)
    assert x.set_(source).is_set_to(source)
    assert x.set_(source.untyped_storage(), 1, (2, 2), (1, 2)).tolist() == [[1, 3], [2, 4]]
    assert x.set_(source[2:], 1, (2,)).tolist() == [3, 4]
    assert x.set_(source.untyped_storage(), 4, (5,))[:2].tolist() == [4, 5]
    assert source.untyped_storage().nbytes() == 36
    assert x.set_().shape == (0,)
    with pytest.raises(RuntimeError, match="int64"):
        x.set_(tp.arange(3))


def test_writes_to_a_scalar_and_through_gaps_stay_in_place():
    scalar, zero = tp.tensor(1.0), tp.tensor([0])
    assert scalar.scatter_add_(0, zero, tp.ones(1)).index_add_(0, zero, tp.tensor(3.0)) is scalar
    assert scalar.item() == 5
    x = tp.zeros(3, 3)
    x[:, :2].put_(tp.tensor([-1, 2]), tp.tensor([1.0, 2.0]))
    assert x.tolist() == [[0, 0, 0], [2, 0, 0], [0, 1, 0]]


def test_no_position_lies_in_an_empty_dim():
    with pytest.raises(IndexError, match="dimension with size 0"):
        tp.ones(0, 3).index_copy(0, tp.tensor([0]), tp.ones(1, 3))


def test_a_position_filled_twice_has_one_gradient():
    value = tp.tensor(1.0, requires_grad=True)
    tp.zeros(3, 2).index_fill(0, tp.tensor([2, -1, 0]), value).sum().backward()
    assert value.grad == 4


def test_gather_can_give_a_sparse_gradient():
    x = tp.ones(2, 3, requires_grad=True)
    x.gather(1, tp.tensor([[2, 2], [0, 1]]), sparse_grad=True).sum().backward()
    assert x.grad.is_sparse
    assert x.grad.to_dense().tolist() == [[0, 0, 2], [1, 1, 0]]


def test_as_strided_scatter_has_the_true_gradient():
    inputs = [tp.ones(shape, dtype=tp.float64, requires_grad=True) for shape in [(9,), (2, 2)]]
    assert tp.autograd.gradcheck(lambda *x: tp.as_strided_scatter(*x, (2, 2), (1, 3), 2), inputs)


def test_buffers_and_arrays_are_shared():
    numbers, ndarray = array.array("i", [1, 2, 3]), np.zeros(2)
    tp.frombuffer(numbers, dtype=tp.int32, offset=4)[0] = 7
    tp.asarray(numbers, dtype=tp.int32)[2] = 8
    tp.asarray(ndarray, copy=False)[0] = 1
    tp.asarray(ndarray, copy=True)[1] = 1
    assert (numbers.tolist(), ndarray.tolist()) == ([1, 7, 8], [1, 0])


def test_a_mapped_file_changes_only_if_shared(tmp_path):
    path = tmp_path / "numbers"
    tp.from_file(path, True, 3, dtype=tp.uint8)[1] = 7
    tp.from_file(path, False, 3, dtype=tp.uint8)[0] = 9
    assert path.read_bytes() == bytes([0, 7, 0])
    with pytest.raises(RuntimeError, match="has 3 bytes, but 4 are needed"):
        tp.from_file(path, size=1)


def test_a_factory_takes_the_dtype_of_out():
    agree(lambda fw: fw.zeros(2, out=fw.empty(0, dtype=fw.int64)))
    agree(lambda fw: fw.linspace(0, 1, 4, out=fw.empty(0, dtype=fw.float64)))


def test_layout_questions():
    x = tp.empty(2, 3, 4, 5)
    last = x.to(memory_format=tp.channels_last)
    assert (x.memory_format(), int(last.memory_format())) == (tp.contiguous_format, 2)
    assert last.is_channels_last_2d() and not (last.is_channels_last_3d() or x.is_channels_last())
    for order in itertools.permutations(range(4)):
        assert tp.empty_permuted(x.shape, order).dim_order(ambiguity_check=True) == order
    with pytest.raises(RuntimeError, match="no unique dim order"):
        tp.empty(2, 1).dim_order(ambiguity_check=True)


REFUSED = [
    "fw.einsum('ij,jk', x, x)",
    "fw.einsum('ii', x)",
    "fw.einsum('i.j', x)",
    "fw.einsum('ij->k', x)",
    "fw.einsum(x, [0, 52])",
    "fw.nn.functional.pad(x, (3, 0), 'reflect')",
    "fw.nn.functional.pad(x, (4, 0), 'circular')",
    "fw.nn.functional.pad(x, (1, 1, 1, 1), 'replicate')",
    "fw.nn.functional.pad(x, (1, 1), 'reflect', 2.0)",
    "fw.nn.functional.pad(x, (1, 1), 'wrap')",
    "fw.nn.functional.pad(x, (-2, -2))",
    "fw.nn.functional.pad(x, (1,))",
    "fw.constant_pad_nd(x.byte(), (1, 1), 300)",
    "x.roll((1, 1), 0)",
    "x.movedim((0, 0), (0, 1))",
    "x.unfold(1, 4, 1)",
    "x.repeat_interleave(fw.tensor([1, -1]), 0)",
    "x.repeat_interleave(fw.tensor([1, 1]), 0, output_size=3)",
    "x[:0].put(fw.tensor([0]), fw.ones(1))",
    "x[:0].scatter(0, fw.tensor([[0]]), 1.0)",
    "x.take(fw.tensor([6]))",
    "x.t().take(fw.tensor([-7]))",
    "x.masked_scatter(x > 0, fw.ones(5))",
    "x.clone().masked_fill_(fw.ones(2, 2, 3) > 0, 1)",
    "x.index_put((fw.tensor([2]),), fw.tensor(1.0))",
    "x.index_reduce(0, fw.tensor([0, 2]), x, 'amax')",
    "x.scatter_reduce(0, x.long(), x, 'median')",
    "x.select_scatter(fw.ones(1), 0, 0)",
    "fw.tensordot(x, x, 1)",
    "fw.tensordot(x, x, ([0, 0], [0, 0]))",
    "fw.frombuffer(bytearray(5), dtype=fw.int32)",
    "fw.asarray([1], copy=False)",
    "fw.linspace(0, 1, -1)",
]


@pytest.mark.parametrize("source", REFUSED)
def test_refusals_have_the_type_of_pytorch(source):
    types = []
    for fw in (tp, torch):
        with pytest.raises((RuntimeError, IndexError, ValueError, TypeError)) as caught:
            eval(source, {"fw": fw, "x": fw.ones(2, 3)})
        types.append(caught.type)
    assert types[0] is types[1]
