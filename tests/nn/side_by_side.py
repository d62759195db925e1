"""Run one scenario in TensorPlay and in PyTorch, and compare everything that it yields."""

import functools
import inspect
import warnings

import numpy as np
import torch

import tensorplay as tp


def snapshot(value):
    """`value` in a form that belongs to neither framework, and that later writes leave alone."""
    if isinstance(value, (tp.Tensor, torch.Tensor)):
        values = None if value.is_meta else np.array(value.tolist())
        return ["tensor", str(value.dtype).split(".")[1], tuple(value.shape), values]
    if isinstance(value, dict):
        return snapshot(list(value.items()))
    if isinstance(value, (list, tuple)):
        return [snapshot(item) for item in value]
    if isinstance(value, str):
        return value.replace("tensorplay.", "torch.")
    return value


def assert_same(got, want, where):
    if isinstance(want, np.ndarray):
        np.testing.assert_allclose(got, want, rtol=2e-4, atol=2e-5, err_msg=where)
    elif isinstance(want, list):
        assert isinstance(got, list), where
        assert len(got) == len(want), where
        for index, pair in enumerate(zip(got, want, strict=True)):
            assert_same(*pair, f"{where}[{index}]")
    else:
        assert got == want, where


def like_torch(scenario):
    """Make a test of a generator that takes the framework as its first argument."""

    def results(fw, arguments):
        fw.manual_seed(0)
        return [snapshot(value) for value in scenario(fw, **arguments)]

    @functools.wraps(scenario)
    def test(**arguments):
        with warnings.catch_warnings(action="ignore"):
            want = results(torch, arguments)
        assert want
        assert_same(results(tp, arguments), want, "yield")

    signature = inspect.signature(scenario)
    test.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
    del test.__wrapped__
    return test


def failure(action, *args, **kwargs):
    """The class of the exception that the call must raise."""
    try:
        action(*args, **kwargs)
    except Exception as error:
        return type(error)
    raise AssertionError("the call did not raise")


def gradients(fw, output, *sources):
    """The gradients of a random weighting of `output`, for each tensor or module given."""
    (output * fw.rand(output.shape)).sum().backward()
    return [
        {name: p.grad for name, p in source.named_parameters()}
        if isinstance(source, fw.nn.Module)
        else source.grad
        for source in sources
    ]
