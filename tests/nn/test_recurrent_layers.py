"""Recurrent layers and cells, beside PyTorch's."""

import copy
import pickle

import oracle
import pytest
import torch
from side_by_side import failure, like_torch

import tensorplay as tp

KINDS = {
    "lstm": ("LSTM", {}),
    "projected": ("LSTM", {"proj_size": 3}),
    "gru": ("GRU", {}),
    "tanh": ("RNN", {}),
    "relu": ("RNN", {"nonlinearity": "relu"}),
}
each_kind = pytest.mark.parametrize("kind", KINDS)
each_fused_kind = pytest.mark.parametrize("kind", ["lstm", "gru", "tanh", "relu"])
each_cell = pytest.mark.parametrize("name", ["LSTMCell", "GRUCell", "RNNCell"])


def layer(fw, kind, *args, **options):
    name, more = KINDS[kind]
    return getattr(fw.nn, name)(*args, **options, **more)


def floats(value):
    found = [each for each in oracle.flatten(value) if each is not None]
    return [each for each in found if each.is_floating_point()]


def with_gradients(fw, module, *args):
    results = floats(module(*args))
    loss = sum((each * fw.rand(each.shape)).sum() for each in results)
    sources = [each for each in floats(args) if each.requires_grad]
    return results, fw.autograd.grad(loss, [*sources, *module.parameters()])


def random_state(fw, module, *batch):
    count = module.num_layers * (1 + module.bidirectional)
    like = {"dtype": module.weight_ih_l0.dtype, "requires_grad": True}
    hidden = fw.rand(count, *batch, module.proj_size or module.hidden_size, **like)
    if module.mode != "LSTM":
        return hidden
    return hidden, fw.rand(count, *batch, module.hidden_size, **like)


@each_kind
@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
@like_torch
def test_layers_with_dropout(fw, kind, bidirectional, batch_first):
    options = {"bidirectional": bidirectional, "batch_first": batch_first, "bias": batch_first}
    module = layer(fw, kind, 4, 19, 3, dropout=0.25, **options)
    yield repr(module), module.state_dict(), module.all_weights
    x = fw.randn(5, 5, 4, requires_grad=True)
    yield with_gradients(fw, module, x), module(x)[0].stride()
    yield with_gradients(fw, module, x, random_state(fw, module, 5))
    yield with_gradients(fw, module, x[0], random_state(fw, module))
    packed = fw.nn.utils.rnn.pack_padded_sequence(x, [2, 5, 1, 2, 4], batch_first, False)
    yield with_gradients(fw, module, packed, random_state(fw, module, 5))
    yield module.eval()(packed), module(x[:0] if batch_first else x[:, :0])


@pytest.fixture(params=[1, 2, 16])
def threads(request):
    before = tp.get_num_threads()
    tp.set_num_threads(request.param)
    yield
    tp.set_num_threads(before)


# Threads divide the sequences, the units, or both; the weights are packed, or read in place.
@each_fused_kind
@pytest.mark.parametrize(("batch", "width"), [(1, 330), (3, 250), (30, 90), (45, 40), (130, 70)])
@pytest.mark.usefixtures("threads")
def test_every_way_of_sharing_the_work(kind, batch, width):
    results = []
    for fw in (tp, torch):
        fw.manual_seed(0)
        dtype = fw.float32 if kind == "lstm" else fw.float64
        module = layer(fw, kind, 5, width, bidirectional=True, dtype=dtype)
        x = fw.rand(4, batch, 5, dtype=dtype, requires_grad=True)
        lengths = [4 - at * 4 // batch for at in range(batch)]
        packed = fw.nn.utils.rnn.pack_padded_sequence(x, lengths)
        results.append(with_gradients(fw, module, packed, random_state(fw, module, batch)))
    oracle.assert_same(*results, 4)


@each_kind
@like_torch
def test_gradients_of_one_result_and_of_some_parameters(fw, kind):
    module, x = layer(fw, kind, 3, 6), fw.randn(4, 2, 3)
    for index in range(len(floats(module(x)))):
        for parameter in module.parameters():
            yield fw.autograd.grad(floats(module(x))[index].sum(), parameter)


@each_kind
@like_torch
def test_a_gradient_penalty(fw, kind):
    module = layer(fw, kind, 3, 5, 2, bidirectional=True, dtype=fw.float64)
    x = fw.rand(4, 2, 3, dtype=fw.float64, requires_grad=True)
    (slope,) = fw.autograd.grad(module(x)[0].square().sum(), x, create_graph=True)
    yield fw.autograd.grad(slope.square().sum(), [x, *module.parameters()])


@each_fused_kind
@like_torch
def test_complex_numbers_and_nan(fw, kind):
    x = fw.randn(3, 2, 3)
    x[1, 0, 0], x[0, 1, 1] = fw.nan, 1e30
    yield layer(fw, kind, 3, 5)(x)[0].isnan()
    if kind != "relu":
        module = layer(fw, kind, 3, 5, dtype=fw.complex128)
        output = module(fw.rand(3, 2, 3, dtype=fw.complex128))[0]
        yield output, fw.autograd.grad(output.abs().sum(), [*module.parameters()])


@each_cell
@pytest.mark.parametrize("bias", [False, True])
@like_torch
def test_cells(fw, name, bias):
    cell = getattr(fw.nn, name)(4, 11, bias)
    yield repr(cell), cell.state_dict(), cell.bias_ih
    for batch in [(), (0,), (7,)]:
        x = fw.rand(*batch, 4, requires_grad=True)
        state = [fw.rand(*batch, 11, requires_grad=True) for _ in range(2)]
        yield cell(x), with_gradients(fw, cell, x, state if name == "LSTMCell" else state[0])


@each_kind
@pytest.mark.parametrize("given", ["float32", "bfloat16"])
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_autocast_gives_the_dtypes_of_pytorch(kind, given):
    results = []
    for fw in (tp, torch):
        fw.manual_seed(0)
        module, x = layer(fw, kind, 3, 8), fw.rand(4, 2, 3).to(getattr(fw, given))
        cell = getattr(fw.nn, KINDS[kind][0] + "Cell")(3, 8)
        with fw.autocast("cpu", fw.bfloat16):
            packed = fw.nn.utils.rnn.pack_padded_sequence(x, [4, 2])
            results.append(floats([module(packed), cell(x[0])]))
    for ours, theirs in zip(*results, strict=True):
        assert oracle.dtype_name(ours) == oracle.dtype_name(theirs)
        oracle.assert_same(ours.bfloat16(), theirs.bfloat16())


def test_autocast_lowers_a_padded_lstm_and_keeps_float32_gradients():
    module, x = tp.nn.LSTM(3, 8), tp.rand(4, 2, 3)
    with tp.autocast("cpu", tp.bfloat16):
        results = module(x)
    oracle.assert_same(results, [each.bfloat16() for each in floats(module(x))])
    results[0].sum().backward()
    assert module.weight_hh_l0.grad.dtype is tp.float32


def test_narrow_floats_round_once():
    module, x = tp.nn.GRU(3, 8, 2, dtype=tp.bfloat16), tp.rand(30, 2, 3).bfloat16()
    assert tp.equal(module(x)[0], module.float()(x.float())[0].bfloat16())


def test_replaced_weights_and_copies_take_effect():
    module, x = tp.nn.LSTM(3, 4), tp.rand(2, 1, 3)
    twins = copy.deepcopy(module), pickle.loads(pickle.dumps(module))
    expected = module(x)[0]
    del module.weight_ih_l0
    module.weight_ih_l0 = tp.zeros(16, 3)
    assert all(tp.equal(twin(x)[0], expected) for twin in twins)
    assert tp.equal(module(x)[0], twins[0](x * 0)[0])


@each_kind
def test_meta(kind):
    module = layer(tp, kind, 3, 4, bidirectional=True, device="meta")
    output = module(tp.empty(5, 2, 3, device="meta"))[0]
    output.sum().backward()
    assert output.shape == (5, 2, 2 * (module.proj_size or 4))
    assert module.weight_hh_l0.grad.shape == module.weight_hh_l0.shape


@like_torch
def test_refusals(fw):
    nn, r = fw.nn, fw.rand
    for options in [
        *({"dropout": each} for each in (2, -0.1, True, "a")),
        *({"proj_size": each} for each in (-1, 4)),
        *({"num_layers": 0}, {"bias": 1}, {"batch_first": 1}),
    ]:
        yield failure(nn.LSTM, 3, 4, **options)
    yield failure(nn.LSTM, 3, 4.0), failure(nn.LSTM, 0, 4), failure(nn.GRU, 3, 4, proj_size=2)
    yield failure(nn.RNN, 3, 4, 1, "gelu"), failure(nn.RNNBase, "CNN", 3, 4)
    yield failure(nn.RNNCell(3, 4, True, "gelu"), r(3))
    gru, x = nn.GRU(3, 4), r(2, 2, 3)
    yield [failure(gru, each) for each in (r(3), r(2, 2, 5), r(0, 2, 3), x.double())]
    yield [failure(gru, x, h) for h in (r(1, 4), r(1, 3, 4), r(2, 2, 4), r(1, 2, 4).double())]
    yield failure(gru, r(2, 3), r(1, 1, 4)), failure(nn.LSTM(3, 4), x, (r(1, 2, 4), r(1, 2, 5)))
    cell = nn.GRUCell(3, 4)
    yield failure(cell, x), failure(cell, r(2, 5)), failure(cell, r(2, 3).double())
    yield [failure(cell, r(2, 3), h) for h in (r(2, 2, 4), r(3, 4), r(4), r(2, 5))]
    yield failure(fw.gru, x, r(1, 2, 4), gru.all_weights[0], True, 2, 0.0, False, False, False)


@pytest.mark.parametrize("sizes", [[2, 3], [3, 3], [3, 1], [6, -1], []])
def test_wrong_batch_sizes_are_refused(sizes):
    weights, sizes = tp.nn.GRU(3, 4).all_weights[0], tp.tensor(sizes, dtype=tp.int64)
    with pytest.raises(RuntimeError, match="batch_sizes must descend"):
        tp.gru(tp.rand(5, 3), sizes, tp.rand(1, 3, 4), weights, True, 1, 0.0, False, False)


def test_dropout_in_one_layer_warns():
    with pytest.warns(UserWarning, match="num_layers=1"):
        tp.nn.GRU(3, 4, dropout=0.5)
