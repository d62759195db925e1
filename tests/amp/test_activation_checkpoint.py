"""``utils.checkpoint`` gives the gradients of the plain call, in less memory."""

import contextlib
import gc
import weakref

import pytest
from oracle import assert_same

import tensorplay as tp
from tensorplay import nn
from tensorplay.utils.checkpoint import (
    CheckpointError,
    checkpoint,
    checkpoint_sequential,
    set_checkpoint_early_stop,
)

either = pytest.mark.parametrize("reentrant", [False, True])


def plain(function, *args, use_reentrant=None, **kwargs):
    return function(*args, **kwargs)


def leaf(*shape):
    return tp.linspace(-1, 1, tp.Size(shape).numel()).view(shape).clone().requires_grad_()


@either
@pytest.mark.parametrize("inner", [None, False, True])
@pytest.mark.parametrize("lowered", [False, True])
def test_gradients_and_random_numbers_are_unchanged(reentrant, inner, lowered):
    def run(call):
        tp.manual_seed(0)
        first, second = (nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Tanh()) for _ in "ab")

        def block(x, factor, mask):
            nested = plain if inner is None else call
            y = nested(second, first(x), use_reentrant=inner)
            return (y * factor).sin() * mask, y.argmax(), "text"

        x = leaf(3, 4)
        with tp.autocast("cpu", enabled=lowered):
            y, best, text = call(block, x, 2, tp.ones(4), use_reentrant=reentrant)
        between = tp.rand(2)
        y.sum().backward()
        grads = [each.grad for each in (x, *first.parameters(), *second.parameters())]
        return y, best, text, grads, between, tp.rand(2), tp.is_autocast_enabled("cpu")

    assert_same(run(checkpoint), run(plain), 0)


def test_keywords_second_derivatives_and_inner_passes():
    def function(x, *, other):
        y = (x.exp() * other).sin()
        (slope,) = tp.autograd.grad(y.sum(), x, create_graph=True)
        return {"result": (slope * y).cos()}

    def run(call):
        x, other = leaf(3), leaf(3)
        y = call(function, x, other=other, use_reentrant=False)["result"]
        grads = tp.autograd.grad(y.sum(), (x, other), create_graph=True)
        return grads, tp.autograd.grad(grads[0].square().sum(), (x, other))

    assert_same(run(checkpoint), run(plain))
    with set_checkpoint_early_stop(False):
        assert_same(run(checkpoint), run(plain))


@pytest.mark.parametrize(("reentrant", "retain"), [(False, False), (False, True), (True, False)])
def test_peak_memory_falls(reentrant, retain):
    def peak(segments):
        samples = []

        def sample(_=None):
            samples.append(tp._C.memory_stats()["allocated"])

        def step(x):
            sample()
            if x.requires_grad:
                x.register_hook(sample)
            return x.sin()

        x = leaf(2**14)
        gc.collect(), sample()
        y = checkpoint_sequential([step] * 64, segments, x, use_reentrant=reentrant)
        y.sum().backward(retain_graph=retain)
        return (max(samples) - samples[0]) / x.nbytes, x.grad

    (whole, expected), (cut, got) = peak(1), peak(8)
    assert whole >= 63 and cut <= (28 if retain else 20)
    assert_same(got, expected, 0)


@pytest.mark.parametrize(("early_stop", "ends"), [(True, 1), (False, 2)])
def test_early_stop(early_stop, ends):
    starts, finishes = [], []

    def function(x):
        starts.append(1)
        with contextlib.suppress(Exception):
            x = x.sin().cos()
        finishes.append(1)
        return x + 1

    checkpoint(function, leaf(2), use_reentrant=False, early_stop=early_stop).sum().backward()
    assert (len(starts), len(finishes)) == (2, ends)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (lambda x: x[:1].sin(), r"shape \(2,\).*\n.*shape \(1,\).*test_activation_checkpoint.py"),
        (lambda x: x + 1, "saved 1 tensors at first, and then 0"),
    ],
)
def test_a_different_repeat_is_an_error(second, message):
    calls = iter([tp.sin, second])
    y = checkpoint(lambda x: next(calls)(x), leaf(2), use_reentrant=False, debug=True)
    with pytest.raises(CheckpointError, match=message):
        y.sum().backward()


@either
def test_a_changed_argument_is_an_error(reentrant):
    x = leaf(2) * 1
    y = checkpoint(tp.sin, x, use_reentrant=reentrant)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()


def test_a_saved_tensor_overwritten_inside_is_an_error():
    y = checkpoint(lambda x: x.exp().add_(1).sin(), leaf(2), use_reentrant=False)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()


def test_the_repeat_has_its_context_and_the_first_default_device():
    seen = []

    @contextlib.contextmanager
    def noting(name):
        seen.append(name)
        yield

    def function(x):
        seen.append(tp.empty(0).device.type)
        return x.sin()

    x = leaf(2)
    with tp.device("meta"):
        y = checkpoint(function, x, use_reentrant=False, context_fn=lambda: map(noting, "ab"))
    y.sum().backward()
    assert seen == ["a", "meta", "b", "meta"]


@either
def test_nothing_outlives_the_graph(reentrant):
    x = leaf(2) * 1
    alive = weakref.ref(x)
    y = checkpoint(tp.exp, x, use_reentrant=reentrant)
    del x, y
    assert alive() is None


def test_reentrant_limits_are_stated():
    x = leaf(2)
    with pytest.warns(UserWarning, match="use_reentrant"):
        y = checkpoint(tp.sin, x)
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        tp.autograd.grad(y.sum(), x)
    with pytest.warns(UserWarning, match="None of the inputs"):
        checkpoint(tp.sin, x.detach(), use_reentrant=True)
    with pytest.raises(ValueError, match="dim"):
        checkpoint(tp.sum, x, dim=0, use_reentrant=True)
    with pytest.raises(ValueError, match="1 to 1, but got 2"):
        checkpoint_sequential([tp.sin], 2, x, use_reentrant=True)


def test_saved_tensor_hooks_can_be_banned():
    ban = tp.autograd.graph.disable_saved_tensors_hooks
    with ban("not here"), pytest.raises(RuntimeError, match="not here"):
        checkpoint(tp.sin, leaf(2), use_reentrant=False)
    with tp.autograd.graph.save_on_cpu(), pytest.raises(RuntimeError, match="too late"):
        ban("too late").__enter__()
