"""autograd.functional, anomaly mode, graph hooks and assert_close."""

import inspect

import numpy as np
import pytest
import torch
from oracle import assert_same

import tensorplay as tp


def points(fw):
    return fw.arange(6.0).double().view(2, 3) / 5, fw.tensor([0.5, -1, 2]).double()


def vector_valued(a, b):
    return (a * b).sin(), a.sum() ** 2


def scalar_valued(a, b):
    return (a * b).exp().sum()


@pytest.mark.parametrize(
    "program",
    [
        lambda f, fw: f.vjp(vector_valued, points(fw), vector_valued(*points(fw))),
        lambda f, fw: f.jvp(vector_valued, points(fw), points(fw)),
        lambda f, fw: f.vjp(fw.sum, points(fw)[0]),
        lambda f, fw: f.jacobian(vector_valued, points(fw)),
        lambda f, fw: f.jacobian(fw.exp, points(fw)[1]),
        lambda f, fw: f.jacobian(
            vector_valued, points(fw), vectorize=True, strategy="forward-mode"
        ),
        lambda f, fw: f.hessian(scalar_valued, points(fw)),
        lambda f, fw: f.hessian(fw.sum, points(fw)[1]),
        lambda f, fw: f.vhp(scalar_valued, points(fw), points(fw)),
        lambda f, fw: f.hvp(scalar_valued, points(fw), points(fw)),
        lambda f, fw: f.jacobian(lambda x: f.jacobian(fw.sin, x, create_graph=True), points(fw)[1]),
    ],
)
def test_functional_matches_pytorch(program):
    assert_same(program(tp.autograd.functional, tp), program(torch.autograd.functional, torch))


def test_strict_mode_refuses_an_unused_input():
    with pytest.raises(RuntimeError, match="independent"):
        tp.autograd.functional.jacobian(vector_valued, points(tp), strict=True)


def test_batched_gradients():
    def program(fw):
        x = points(fw)[1].requires_grad_()
        return fw.autograd.grad(x.exp(), x, points(fw)[0], is_grads_batched=True)

    assert_same(program(tp), program(torch))


def test_anomaly_mode_points_at_the_forward_line():
    x = tp.zeros(1, requires_grad=True)
    with tp.autograd.detect_anomaly():
        y, line = x.sqrt(), inspect.currentframe().f_lineno
        loss = (y * 0).sum()
    assert not tp.is_anomaly_enabled()
    with (
        pytest.warns(match="SqrtBackward0"),
        pytest.raises(RuntimeError, match=f"(?s)nan values.*line {line}"),
    ):
        loss.backward()


@pytest.mark.parametrize("mode", ["all", "any"])
def test_multi_grad_hooks(mode):
    def program(fw):
        a, b = (each.requires_grad_() for each in points(fw))
        seen = []
        handle = fw.autograd.graph.register_multi_grad_hook((a, b), seen.append, mode=mode)
        (a * b.exp()).sum().backward()
        b.exp().sum().backward()
        handle.remove()
        b.sum().backward()
        return seen

    assert_same(program(tp), program(torch))


def test_callbacks_run_after_the_pass():
    x, seen = tp.autograd.Variable(tp.ones(()), requires_grad=True), []
    queue = tp.autograd.Variable._execution_engine.queue_callback
    x.register_hook(lambda grad: queue(lambda: seen.append(x.grad.item())))
    (x * 4).backward()
    assert seen == [4]
    assert isinstance(x, tp.autograd.Variable)


def test_saved_tensors_can_be_protected_or_moved():
    x = tp.ones((), requires_grad=True)
    with tp.autograd.graph.allow_mutation_on_saved_tensors():
        y = x * 3
        loss = y * y
    y.zero_()
    with tp.autograd.graph.save_on_cpu():
        loss = loss * x
    assert tp.autograd.grad(loss, x)[0].item() == 27


@pytest.mark.parametrize(
    "arguments",
    [
        lambda fw: (fw.ones(2), fw.ones(2) + 1e-6, {}),
        lambda fw: (fw.ones(2), fw.ones(2) + 1e-4, {}),
        lambda fw: (fw.ones(2), fw.ones(2) + 1e-4, {"rtol": 1e-3, "atol": 0}),
        lambda fw: (fw.ones(2), fw.ones(2), {"rtol": 1}),
        lambda fw: (fw.ones(2), fw.ones(1), {}),
        lambda fw: (fw.ones(2), fw.ones(2).half(), {}),
        lambda fw: (fw.ones(2), fw.ones(2).half(), {"check_dtype": False}),
        lambda fw: (fw.eye(2), fw.eye(2).t(), {"check_stride": True}),
        lambda fw: (fw.tensor(np.nan), fw.tensor(np.nan), {}),
        lambda fw: (fw.tensor(np.nan), fw.tensor(np.nan), {"equal_nan": True}),
        lambda fw: (fw.tensor(2**60), fw.tensor(2**60 + 1), {}),
        lambda fw: ({"a": [1, 2.0, None]}, {"a": (1.0, 2.0, None)}, {}),
        lambda fw: ({"a": 1}, {"b": 1}, {}),
        lambda fw: ([1], [1, 2], {}),
        lambda fw: (np.ones(2), np.ones(2) * 2, {}),
        lambda fw: (np.ones(2), fw.ones(2), {}),
        lambda fw: (fw.nn.Parameter(fw.ones(1)), fw.ones(1), {"allow_subclasses": False}),
    ],
)
def test_assert_close_judges_as_pytorch_does(arguments):
    def verdict(fw):
        actual, expected, options = arguments(fw)
        try:
            return fw.testing.assert_close(actual, expected, **options)
        except Exception as error:
            return type(error)

    assert verdict(tp) is verdict(torch)


def test_assert_close_says_where():
    with pytest.raises(
        AssertionError, match=r"(?s)^mine: .* at \['k'\]\[1\].*1 / 4.*3.0 at index \(1, 0\)"
    ):
        wrong = tp.tensor([[1.0, 0], [3, 1]])
        tp.testing.assert_close({"k": [0, wrong]}, {"k": [0, tp.eye(2)]}, msg="mine: {}".format)


@pytest.mark.parametrize("dtype", [tp.bool, tp.uint8, tp.int64, tp.float16, tp.complex64])
def test_make_tensor(dtype):
    made = tp.testing.make_tensor(
        9, 20, dtype=dtype, device="cpu", high=4, noncontiguous=True, exclude_zero=True
    )
    assert (made.shape, made.dtype, made.is_contiguous()) == ((9, 20), dtype, False)
    assert (made != 0).all() and (made.real.double() <= 4).all()
