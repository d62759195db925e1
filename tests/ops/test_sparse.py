"""Sparse tensors, against the same operation on dense ones and against PyTorch."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from oracle import assert_same

import tensorplay as tp

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def shuffled(dense, fw=tp):
    """In COO, out of order and with every position twice."""
    indices, values = dense.to_sparse().indices(), dense.to_sparse().values()
    twice = fw.cat([indices.flip(1), indices], 1), fw.cat([values.flip(0) * 3, values * -2])
    return fw.sparse_coo_tensor(*twice, dense.shape)


LAYOUTS = {
    "coo": lambda x: x.to_sparse(),
    "uncoalesced": shuffled,
    "hybrid": lambda x: x.to_sparse(1),
    "csr": lambda x: x.to_sparse_csr(),
    "csc": lambda x: x.to_sparse_csc(),
    "bsr": lambda x: x.to_sparse_bsr((2, 3)),
    "bsc": lambda x: x.to_sparse_bsc((2, 3)),
}
MATRICES = [name for name in LAYOUTS if name != "hybrid"]


def normal(*shape, fw=tp, dtype="float64"):
    fw.manual_seed(sum(shape))
    return fw.randn(*shape, dtype=getattr(fw, dtype))


def holes(*shape, every=3, fw=tp, dtype="float64"):
    kept = fw.arange(shape[-2] * shape[-1]).view(shape[-2:]) ** 2 % 7 % every == 1
    return normal(*shape, fw=fw, dtype=dtype) * kept


def stored_mask(sparse):
    ones = sparse.detach().to_sparse().coalesce()
    return tp.sparse_coo_tensor(ones.indices(), tp.ones_like(ones.values()), ones.shape).to_dense()


def check_against_dense(function, convert, *dense, sparse_result=None):
    """Values, and first and second derivatives at the positions that are stored."""
    sparse = [convert(each).requires_grad_() for each in dense]
    dense = [each.clone().requires_grad_() for each in dense]
    masks = [stored_mask(each) for each in sparse]
    ours = function(*sparse)
    theirs = function(*(each * mask for each, mask in zip(dense, masks, strict=True)))
    assert sparse_result is None or (ours.layout is not tp.strided) == sparse_result
    assert_same(ours, theirs)
    assert_same(function(*(each.detach() for each in sparse)), theirs)
    if not theirs.requires_grad:
        return
    weights = normal(*theirs.shape, 1).view(theirs.shape)
    results = []
    for out, leaves in ((ours, sparse), (theirs, dense)):
        loss = (out.to_dense() ** 2 * weights).sum().real
        grads = tp.autograd.grad(loss, leaves, create_graph=True)
        assert [grad.layout for grad in grads] == [leaf.layout for leaf in leaves]
        again = tp.autograd.grad(sum((grad * grad).sum().real for grad in grads), leaves)
        results.append([*grads, *again])
    assert_same(*results, 100)


UNARY = {
    "scale": lambda x: -x * 2.5 / 4,
    "by a dense matrix": lambda x: normal(4, 6) * x,
    "by a row": lambda x: x * normal(6),
    "over a column": lambda x: x / normal(4, 1),
    "sin": lambda x: x.sin(),
    "power": lambda x: x**2,
    "relu": lambda x: x.relu(),
    "compare": lambda x: x > 0.1,
    "to integers": lambda x: (x * 3).long(),
    "in place": lambda x: x.clone().mul_(3).add_(x).tanh_(),
    "unsqueeze": lambda x: x.unsqueeze(0).unsqueeze(-1).squeeze(),
    "row": lambda x: x[1:4:2],
    "columns": lambda x: x.narrow(1, 1, 4),
    "index rows": lambda x: x.index_select(0, tp.tensor([3, 0, 3, 1])),
    "index columns": lambda x: x.index_select(1, tp.tensor([5, 5, 1])),
    "split": lambda x: x.split(4, 1)[1],
    "sum of rows": lambda x: x.sum(1),
    "sum that keeps dims": lambda x: x.sum(1, keepdim=True),
}
UNARY_TO_DENSE = {
    "sum": lambda x: x.sum(),
    "mean": lambda x: x.mean(),
    "norm": lambda x: x.norm(),
    "element": lambda x: x[1, 2],
    "plus dense": lambda x: normal(4, 6).add(x, alpha=2),
    "minus dense": lambda x: x - normal(6),
    "into dense": lambda x: normal(4, 6).sub_(x, alpha=3),
}
BINARY = {
    "add": lambda x, y: x.add(y, alpha=-2),
    "subtract in place": lambda x, y: x.clone().sub_(y),
    "multiply": lambda x, y: x * y,
    "cat rows": lambda x, y: tp.cat([x, y]),
    "cat columns": lambda x, y: tp.cat([x, y, x], 1),
    "stack": lambda x, y: tp.stack([x, y]),
}
PRODUCTS = {
    "matrix": lambda x: x @ normal(6, 37).to(x.dtype),
    "from the left": lambda x: normal(5, 4).to(x.dtype) @ x,
    "transposed": lambda x: x.t().mm(normal(3, 4).to(x.dtype).t()),
    "vector": lambda x: x.mv(normal(6).to(x.dtype)),
    "vector from the left": lambda x: normal(4).to(x.dtype) @ x,
    "batch": lambda x: x @ normal(2, 3, 6, 2).to(x.dtype),
    "batch from the left": lambda x: normal(2, 3, 4).to(x.dtype) @ x,
    "addmm": lambda x: tp.addmm(normal(2).to(x.dtype), x, normal(6, 2).to(x.dtype), beta=2),
    "linear": lambda x: tp.nn.functional.linear(normal(3, 6).to(x.dtype), x, normal(4).to(x.dtype)),
    "sparse": lambda x: x @ x.t(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", [*UNARY, *UNARY_TO_DENSE])
def test_one_operand(name, layout):
    function = {**UNARY, **UNARY_TO_DENSE}[name]
    check_against_dense(function, LAYOUTS[layout], holes(4, 6), sparse_result=name in UNARY)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", BINARY)
def test_two_operands(name, layout):
    operands = holes(4, 6), holes(4, 6, every=2) + holes(6, 4).t()
    check_against_dense(BINARY[name], LAYOUTS[layout], *operands, sparse_result=True)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("layout", MATRICES)
@pytest.mark.parametrize("name", PRODUCTS)
def test_products(name, layout, dtype):
    matrix = holes(4, 6, dtype=dtype)
    check_against_dense(PRODUCTS[name], LAYOUTS[layout], matrix, sparse_result=name == "sparse")


@pytest.mark.parametrize("layout", MATRICES)
def test_batches_of_matrices(layout):
    for function in (
        lambda x: x.bmm(normal(2, 6, 3)),
        lambda x: x @ normal(6, 3),
        lambda x: x @ normal(3, 1, 6, 3),
        lambda x: normal(2, 5, 4) @ x,
        lambda x: x @ x.mT,
        lambda x: x[1] * 2,
        lambda x: x.sum(0),
        lambda x: x.mT + x.mT,
    ):
        check_against_dense(function, LAYOUTS[layout], holes(2, 4, 6))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_entries(layout):
    for function in (*UNARY.values(), *UNARY_TO_DENSE.values()):
        assert_same(function(LAYOUTS[layout](holes(4, 6) * 0)), function(holes(4, 6) * 0))


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "int64"])
@pytest.mark.parametrize("width", [1, 7, 16, 75])
def test_the_kernels_on_many_entries(width, dtype):
    tp.manual_seed(0)
    indices, values = tp.randint(300, (2, 20000)), tp.randint(-2, 3, (20000,))
    dense, dtype = tp.randint(-3, 4, (300, width)), getattr(tp, dtype)
    matrix = tp.sparse_coo_tensor(indices, values, (300, 300), dtype=dtype)
    whole = matrix.to_dense().double()
    product = (whole @ dense.double()).to(dtype)
    assert_same([matrix @ dense.to(dtype), matrix.coalesce() @ dense.to(dtype)], [product] * 2)
    mask = matrix.to_sparse_csr()
    sampled = tp.sparse.sampled_addmm(mask, dense.to(dtype), dense.to(dtype).t(), beta=0)
    assert_same(sampled, (dense.double() @ dense.double().t()).to(dtype) * stored_mask(mask))


def test_indices_changed_after_the_check_cannot_reach_outside():
    matrix = holes(4, 6).to_sparse_csr()
    matrix @ normal(6, 2)
    matrix.col_indices()[0] = 99
    with pytest.raises(IndexError, match="99"):
        matrix @ normal(6, 2)


@pytest.mark.parametrize("options", [{}, {"momentum": 0.9}, {"momentum": 0.5, "nesterov": True}])
def test_sparse_gradients_train_a_dense_leaf(options):
    def train(fw):
        table = normal(10, 3, fw=fw).requires_grad_()
        optimizer = fw.optim.SGD([table], lr=0.1, **options)
        for step in range(3):
            optimizer.zero_grad(set_to_none=step == 1)
            for rows in ([1, step, 1], [7, 1]):
                looked_up = fw.nn.functional.embedding(fw.tensor(rows), table, sparse=True)
                looked_up.square().sum().backward()
            assert table.grad.is_sparse
            optimizer.step()
        buffers = [state["momentum_buffer"] for state in optimizer.state.values() if options]
        assert all(buffer.is_sparse for buffer in buffers)
        table.sum().backward()
        assert not table.grad.is_sparse
        fw.nn.functional.embedding(fw.tensor([2, 2]), table, sparse=True).sum().backward()
        return table, table.grad, buffers

    assert_same(train(tp), train(torch))


@pytest.mark.parametrize("layout", MATRICES)
def test_a_sparse_parameter_trains_and_keeps_its_pattern(layout):
    weight = tp.nn.Parameter(LAYOUTS[layout](holes(4, 6)))
    twin, mask = tp.nn.Parameter(holes(4, 6)), stored_mask(weight)
    optimizer = tp.optim.SGD([weight, twin], lr=0.01, momentum=0.9, weight_decay=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        sum((each @ normal(6, 2) - 1).square().sum() for each in (weight, twin * mask)).backward()
        optimizer.step()
    assert weight.grad.layout is weight.layout
    assert_same(weight, twin)


def test_to_dense_can_give_an_unmasked_gradient():
    leaf = holes(4, 6).to_sparse().requires_grad_()
    leaf.to_dense(masked_grad=False).backward(normal(4, 6))
    assert leaf.grad.is_sparse
    assert_same(leaf.grad, normal(4, 6))


def test_writes_reach_aliases_and_spare_the_graph():
    values = tp.tensor([1.0, 2.0])
    sparse = tp.sparse_coo_tensor([[0, 2]], values, (3,))
    sparse.detach().mul_(2)
    assert values.tolist() == [2, 4]
    sparse.data.add_(tp.tensor([0.0, 5, 0]).to_sparse())
    assert sparse.to_dense().tolist() == [2, 5, 4]

    tp.sparse_coo_tensor([[0, 2]], values.requires_grad_(), (3,)).mul_(3).sum().backward()
    assert (values.tolist(), values.grad.tolist()) == ([2, 4], [3, 3])

    matrix = holes(4, 6).to_sparse_csr()
    product = matrix @ normal(6, 2).requires_grad_()
    matrix.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        product.sum().backward()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_pickle_and_deepcopy(layout):
    original = LAYOUTS[layout](holes(4, 6)).requires_grad_()
    original.note = "kept"
    for twin in (pickle.loads(pickle.dumps(original)), copy.deepcopy(original)):
        assert (repr(twin), twin.note) == (repr(original), "kept")
        twin.detach().mul_(2)
        assert_same([original, twin], [holes(4, 6), holes(4, 6) * 2])


def test_printing_matches_pytorch():
    def printed(fw):
        dense = holes(4, 6, fw=fw) + 0
        tensors = [convert(dense) for name, convert in LAYOUTS.items() if name != "uncoalesced"]
        tensors += [shuffled(dense, fw).float().requires_grad_(), dense.int().to_sparse_csr()]
        tensors += [fw.zeros(2, 3, layout=fw.sparse_coo), fw.ones(40, 40).to_sparse()]
        return [repr(each).replace(fw.__name__, "") for each in tensors]

    assert printed(tp) == printed(torch)


def test_factories_make_no_dense_tensor():
    for layout in (tp.sparse_coo, tp.sparse_csr, tp.sparse_csc):
        made = tp.zeros(10**6, 10**6, layout=layout, dtype=tp.float64)
        for each in (made, tp.zeros_like(made), made.new_zeros(made.shape)):
            assert (each.layout, each.dtype, each._nnz()) == (layout, tp.float64, 0)
    assert tp.zeros_like(normal(3), layout=tp.sparse_coo).is_sparse
    assert tp.ones_like(normal(2).to_sparse(), layout=tp.strided).tolist() == [1, 1]


def test_int32_indices_keep_their_type():
    indices = (tp.tensor(each, dtype=tp.int32) for each in ([0, 1, 3], [2, 0, 1]))
    matrix = tp.sparse_csr_tensor(*indices, [1.0, 2.0, 3.0])
    total = matrix + tp.eye(2, 3).to_sparse_csc()
    assert (total.crow_indices().dtype, total.col_indices().dtype) == (tp.int32, tp.int32)
    assert (total @ tp.ones(3)).tolist() == [2, 6]


def test_a_matrix_first_used_in_inference_mode_still_trains():
    matrix, block = holes(4, 6).to_sparse_csr(), normal(6, 2).requires_grad_()
    with tp.inference_mode():
        matrix @ block
    (matrix @ block).sum().backward()
    assert_same(block.grad, holes(4, 6).t() @ tp.ones(4, 2).double())


@pytest.mark.parametrize("layout", MATRICES)
def test_products_on_the_meta_device(layout):
    product = LAYOUTS[layout](holes(4, 6)).to("meta") @ normal(6, 2).to("meta")
    assert (product.shape, product.is_meta) == ((4, 2), True)


def test_unsorted_indices_add_up_unless_invariants_are_checked():
    parts = [0, 3], [2, 0, 2], [1.0, 2.0, 3.0]
    assert tp.sparse_csr_tensor(*parts).square().to_dense().tolist() == [[4, 0, 16]]
    assert not tp.sparse_coo_tensor([[1, 1]], [1, 2], is_coalesced=True).is_coalesced()
    with tp.sparse.check_sparse_tensor_invariants():
        with pytest.raises(RuntimeError, match="sorted and distinct"):
            tp.sparse_csr_tensor(*parts)
        with pytest.raises(RuntimeError, match="sorted and distinct"):
            tp.sparse_coo_tensor([[1, 1]], [1, 2], is_coalesced=True)
    assert not tp.sparse.check_sparse_tensor_invariants.is_enabled()


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda x: tp.sparse_coo_tensor([[5]], [1.0], (2,)), RuntimeError, "index 5"),
        (lambda x: tp.sparse_coo_tensor([[-1]], [1.0]), RuntimeError, "index -1"),
        (lambda x: tp.sparse_coo_tensor([[0, 1]], [1.0]), RuntimeError, "must have shape"),
        (lambda x: tp.sparse_coo_tensor([[0]], [1.0], (2, 2)), RuntimeError, "1 sparse dims"),
        (lambda x: tp.sparse_csr_tensor([0, 2], [0], [1.0]), RuntimeError, "rise from 0"),
        (lambda x: tp.sparse_csr_tensor([0, 1], [3], [1.0], (1, 3)), RuntimeError, "index 3"),
        (lambda x: tp.sparse_csc_tensor([0, 1], [0], [1.0], (1, 3)), RuntimeError, "not suit"),
        (lambda x: tp.tensor([[[1, 0]], [[1, 1]]]).to_sparse_csr(), RuntimeError, "same number"),
        (lambda x: x.to_sparse_bsr((3, 3)), RuntimeError, "does not divide"),
        (lambda x: shuffled(x.to_dense()).values(), RuntimeError, "coalesce"),
        (lambda x: x.crow_indices(), RuntimeError, "expected layout"),
        (lambda x: x.cos(), NotImplementedError, r"cos\(\).*to_dense"),
        (lambda x: x + 1, NotImplementedError, "turns 0 into 1"),
        (lambda x: x.cumsum(0), NotImplementedError, r"cumsum\(\).*sparse"),
        (lambda x: x.reshape(-1), NotImplementedError, r"reshape\(\).*sparse"),
        (lambda x: x.softmax(1), NotImplementedError, "sparse"),
        (lambda x: tp.ones(2, layout=tp.sparse_coo), NotImplementedError, "filling with 1"),
        (lambda x: 1 / x, RuntimeError, "sparse"),
        (lambda x: x.add_(x.to_dense()), RuntimeError, "layout tensorplay.strided"),
        (lambda x: x @ normal(5, 2), RuntimeError, "5"),
        (lambda x: x.index_select(0, tp.tensor([4])), IndexError, "index 4"),
        (lambda x: x.__setitem__(0, 0), TypeError, "cannot assign"),
        (lambda x: x[1].zero_(), RuntimeError, "is a copy"),
        (lambda x: x[0].select_scatter(tp.ones(()), 0, 1), NotImplementedError, "strided"),
        (lambda x: x.numpy(), TypeError, "to_dense"),
        (lambda x: tp.sparse.spsolve(x[:, :4] * 0, normal(4)), RuntimeError, "singular"),
    ],
)
def test_mistakes_are_named_and_change_nothing(mistake, error, message):
    sparse = holes(4, 6).to_sparse()
    with pytest.raises(error, match=message):
        mistake(sparse)
    assert_same(sparse, holes(4, 6))


HUGE = """
import resource, sys
import tensorplay as tp
size, count, width = 10**6, 5 * 10**6, 8
positions = tp.arange(count)
indices = tp.stack([positions // 5, positions * 7919 % size])
matrix = tp.sparse_coo_tensor(indices, tp.full((count,), 2.0), (size, size))
matrix = matrix.to_sparse(layout=getattr(tp, sys.argv[1])).requires_grad_()
block = tp.full((size, width), 3.0, requires_grad=True)
product = matrix @ block
product.sum().backward()
assert matrix.grad.layout is matrix.layout and matrix.grad._nnz() == count
assert (product == 30).all() and (block.grad == 10).all() and (matrix.grad._values() == 24).all()
peak = open("/proc/self/status").read().partition("VmHWM:")[2] if sys.platform == "linux" else None
print(int(peak.split()[0]) * 1024 if peak else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


@pytest.mark.parametrize("layout", ["sparse_coo", "sparse_csr"])
def test_memory_follows_the_entries(layout):
    command = [sys.executable, "-c", HUGE, layout]
    peak = int(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert peak < 200 * 5 * 10**6
