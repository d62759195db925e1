"""The autocast context, shared casts, custom functions and GradScaler."""

import pickle
import threading

import pytest
import torch
from oracle import assert_same

import tensorplay as tp


def both(function):
    return [function(framework) for framework in (tp, torch)]


def test_state_follows_regions_and_setters():
    def states(fw):
        def state():
            dtype = fw.get_autocast_dtype("cpu")
            product = fw.ones(2, 2) @ fw.ones(2, 2)
            flags = fw.is_autocast_enabled("cpu"), fw.is_autocast_enabled()
            return dtype, product.dtype, *flags, fw.is_autocast_cache_enabled()

        seen = [state()]
        with fw.autocast("cpu", fw.float16, cache_enabled=False):
            seen.append(state())
            with fw.autocast("cpu", enabled=False):
                seen += [state(), fw.autocast("cpu")(state)()]
            fw.set_autocast_dtype("cpu", fw.bfloat16)
            seen.append(state())
            thread = threading.Thread(target=lambda: seen.append(state()))
            thread.start(), thread.join()
        fw.set_autocast_enabled("cpu", True)
        seen.append(state())
        fw.set_autocast_enabled("cpu", False)
        return [*seen, state()]

    assert_same(*both(states))


@pytest.mark.parametrize("arguments", [("cuda",), ("cpu", tp.float32)])
def test_a_region_that_cannot_work_warns_and_is_off(arguments):
    with pytest.warns(UserWarning, match="Disabling autocast"), tp.autocast(*arguments):
        assert not tp.is_autocast_enabled(arguments[0])


@pytest.mark.parametrize("shared", [True, False])
def test_a_graph_holds_one_cast_of_a_weight(shared):
    weight, hidden = tp.randn(256, 256, requires_grad=True), tp.ones(1, 256, requires_grad=True)
    before = tp._C.memory_stats()["allocated"]
    with tp.autocast("cpu", cache_enabled=shared):
        for _ in range(10):
            hidden = tp.nn.functional.linear(hidden, weight).tanh()
    assert (tp._C.memory_stats()["allocated"] - before) // (weight.nbytes // 2) == (10, 1)[shared]


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.detach().add_(1),
        lambda weight: weight.data.add_(1),
        lambda weight: weight.detach().numpy().fill(2),
        lambda weight: setattr(weight, "data", tp.full((2, 2), 2.0)),
    ],
)
def test_a_cast_is_never_stale(write):
    weight, x = tp.ones(2, 2, requires_grad=True), tp.ones(2, 2, requires_grad=True)
    with tp.autocast("cpu"):
        first = x @ weight
        write(weight)
        second = x @ weight
    assert (first[0, 0].item(), second[0, 0].item()) == (2, 4)


def test_graphs_that_share_a_cast_stay_independent():
    weight, x = tp.ones(2, 2, requires_grad=True), tp.ones(2, 2, requires_grad=True)
    with tp.autocast("cpu"):
        with tp.no_grad():
            unrecorded = x @ weight
        first, second = x @ weight, x @ weight
    first.sum().backward(), second.sum().backward()
    assert weight.grad.tolist() == [[4, 4]] * 2 and not unrecorded.requires_grad


@pytest.mark.parametrize("cast", [None, "float32"])
def test_custom_functions(cast):
    def seen_by(fw):
        seen = []

        class Product(fw.autograd.Function):
            @staticmethod
            @fw.amp.custom_fwd(device_type="cpu", cast_inputs=cast and getattr(fw, cast))
            def forward(ctx, x, others):
                seen.append((x.dtype, others["y"][0].dtype, fw.is_autocast_enabled("cpu")))
                return x @ x

            @staticmethod
            @fw.amp.custom_bwd(device_type="cpu")
            def backward(ctx, grad):
                seen.append((grad.float() @ grad.float()).dtype)
                return grad, None

        x = fw.ones(2, 2, dtype=fw.float16, requires_grad=True)
        with fw.autocast("cpu", fw.float16):
            result = Product.apply(x, {"y": [x]})
        result.sum().backward()
        return seen, x.grad

    assert_same(*both(seen_by))


def test_scaled_training_skips_and_grows_as_pytorch_does():
    def history(fw):
        fw.manual_seed(0)
        table, layer = fw.nn.Embedding(5, 4, sparse=True), fw.nn.Linear(4, 2)
        optimizers = [fw.optim.SGD(part.parameters(), 0.01) for part in (table, layer)]
        scaler = fw.amp.GradScaler("cpu", 2.0**18, 3.3, 0.3, growth_interval=2)
        states = []
        for _ in range(12):
            with fw.autocast("cpu", fw.float16):
                loss = layer(table(fw.tensor([1, 3]))).float().square().mean()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizers[1])
            for optimizer in optimizers:
                scaler.step(optimizer), optimizer.zero_grad()
            scaler.update()
            states.append(scaler.state_dict())
        return states, [table.weight, layer.weight]

    (our_states, ours), (their_states, theirs) = both(history)
    assert our_states == their_states and len({state["scale"] for state in our_states}) > 3
    assert_same(ours, theirs, 10)


def scaled(fw, grad, dtype="float32"):
    weight = fw.zeros(2, dtype=getattr(fw, dtype), requires_grad=True)
    scaler = fw.amp.GradScaler("cpu", 1.0)
    scaler.scale(weight)
    weight.grad = fw.full_like(weight, grad)
    return scaler, fw.optim.SGD([weight], 1.0), weight


@pytest.mark.parametrize(("grad", "steps"), [(3e38, True), (tp.nan, False), (-tp.inf, False)])
def test_only_a_gradient_that_is_not_finite_skips_the_step(grad, steps):
    scaler, optimizer, weight = scaled(tp, grad)
    scaler.step(optimizer)
    assert weight.any().item() == steps


@pytest.mark.parametrize(
    ("misuse", "dtype"),
    [
        (lambda s, o: (s.unscale_(o), s.unscale_(o)), "float32"),
        (lambda s, o: (s.step(o), s.unscale_(o)), "float32"),
        (lambda s, o: (s.step(o), s.step(o)), "float32"),
        (lambda s, o: s.step(o, closure=print), "float32"),
        (lambda s, o: s.update(), "float32"),
        (lambda s, o: s.load_state_dict({}), "float32"),
        (lambda s, o: s.scale(3), "float32"),
        (lambda s, o: s.step(o), "float16"),
    ],
)
def test_misuse_raises_as_in_pytorch(misuse, dtype):
    with pytest.raises((RuntimeError, AssertionError, ValueError)) as theirs:
        misuse(*scaled(torch, 1, dtype)[:2])
    with pytest.raises(theirs.type):
        misuse(*scaled(tp, 1, dtype)[:2])


def test_scaler_state_comes_from_pytorch_and_pickles():
    theirs, ours = torch.amp.GradScaler("cpu", 8.0, 4.0, 0.25, 7), tp.cpu.amp.GradScaler()
    ours.load_state_dict(theirs.state_dict())
    assert pickle.loads(pickle.dumps(ours)).state_dict() == theirs.state_dict()


def test_a_scaler_without_its_device_passes_everything_through():
    with pytest.warns(UserWarning, match="no cuda device"):
        scaler = tp.cuda.amp.GradScaler()
    _, optimizer, weight = scaled(tp, 1)
    scaler.step(optimizer), scaler.update()
    assert scaler.scale(weight) is weight and weight.tolist() == [-1, -1]
    assert (scaler.get_scale(), scaler.state_dict()) == (1, {})
