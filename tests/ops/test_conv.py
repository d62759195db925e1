"""What the op table cannot show of convolutions and channel norms: each method, in each layout."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from oracle import assert_same, to_array

import tensorplay as tp

F = tp.nn.functional
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(params=[1, 3])
def threads(request):
    before = tp.get_num_threads()
    tp.set_num_threads(request.param)
    yield
    tp.set_num_threads(before)


def normal(*shapes):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape, dtype=np.float32) for shape in shapes]


def with_gradients(framework, function, arrays, dtype, last):
    def tensor(array):
        made = framework.tensor(array).to(getattr(framework, dtype))
        formats = {4: framework.channels_last, 5: framework.channels_last_3d}
        return made.to(memory_format=formats[made.ndim]) if last and made.ndim > 3 else made

    leaves = [tensor(array).requires_grad_() for array in arrays]
    out = function(framework.nn.functional, *leaves)
    seed = tensor(np.random.default_rng(1).standard_normal(tuple(out.shape), dtype=np.float32))
    return [out, *framework.autograd.grad(out, leaves, seed)]


def compare(function, arrays, dtype="float32", limit=4e-6):
    """Errors are measured from PyTorch's float64, as a share of the largest value."""
    expected = with_gradients(torch, function, arrays, "float64", False)
    for last in (False, True):
        results = with_gradients(tp, function, arrays, dtype, last)
        for ours, theirs in zip(map(to_array, results), map(to_array, expected), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=limit * np.abs(theirs).max())


# Input, weight, stride, padding, dilation, groups.
LAYERS = {
    "many tiles": ((3, 40, 30, 71), (70, 40, 3, 3), 1, 1, 1, 1),
    "few tiles": ((1, 131, 14, 11), (150, 131, 3, 3), 1, 1, 1, 1),
    "tiles of 3": ((9, 100, 3, 6), (90, 100, 3, 3), 1, 1, 1, 1),
    "tiles of 2": ((20, 80, 2, 2), (72, 80, 3, 3), 1, 1, 1, 1),
    "tiles in groups": ((2, 66, 17, 13), (74, 33, 3, 3), 1, (0, 3), 1, 2),
    "stem": ((2, 3, 45, 50), (40, 3, 7, 7), 2, 3, 1, 1),
    "deep and strided": ((5, 70, 9, 7), (83, 70, 3, 3), 2, 1, 1, 1),
    "pointwise": ((2, 37, 15, 14), (45, 37, 1, 1), 1, 0, 1, 1),
    "small pointwise": ((7, 37, 3, 2), (45, 37, 1, 1), 1, 0, 1, 1),
    "shortcut": ((3, 20, 12, 9), (33, 20, 1, 1), 2, 0, 1, 1),
    "depthwise": ((2, 35, 40, 43), (35, 1, 3, 3), 1, 1, 1, 35),
    "strided depthwise": ((3, 17, 19, 30), (17, 1, 5, 4), (2, 3), (4, 1), (2, 1), 17),
    "long depthwise": ((2, 5, 3000), (5, 1, 9), 1, 7, 3, 5),
    "few outputs": ((2, 14, 37, 41), (6, 7, 3, 4), (2, 1), (2, 3), (1, 2), 2),
    "few inputs": ((2, 2, 29, 70), (7, 2, 3, 2), 1, (0, 40), 1, 1),
    "upsampling gradient": ((1, 3, 5, 9, 75), (9, 3, 2, 1, 4), (1, 2, 3), 1, 1, 1),
    "wide depthwise": ((2, 19, 9, 1100), (19, 1, 3, 3), 1, 1, 1, 19),
    "tall depthwise": ((1, 3, 103, 67), (3, 1, 7, 5), 1, (3, 0), 1, 3),
    "one output": ((1, 4, 3, 22, 33), (1, 4, 2, 5, 2), (2, 1, 1), 1, (1, 1, 2), 1),
    "volume": ((2, 6, 7, 9, 8), (20, 3, 3, 2, 3), (2, 1, 3), (1, 0, 2), (1, 2, 2), 2),
    "depthwise volume": ((1, 9, 12, 13, 14), (9, 1, 3, 3, 3), 1, 1, 1, 9),
}


@pytest.mark.parametrize("name", LAYERS)
def test_each_method_matches_pytorch(name, threads):
    input, weight, *settings = LAYERS[name]

    def convolve(functional, *tensors):
        return getattr(functional, f"conv{len(input) - 2}d")(*tensors, *settings)

    compare(convolve, normal(input, weight, weight[:1]))


@pytest.mark.parametrize("seed", range(60))
def test_random_settings_match_pytorch(seed):
    draw = np.random.default_rng(seed).integers
    dims, groups, transposed = 1 + seed % 3, int(draw(1, 4)), seed % 2
    first, second = (1, 1) if seed % 5 == 0 else draw(1, 12, 2).tolist()
    kernel, stride, dilation, padding = (draw(low, 4, dims).tolist() for low in (1, 1, 1, 0))
    settings = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    if transposed:
        settings["output_padding"] = draw(0, stride).tolist()
    inputs, outputs = (first, second) if transposed else (second, first)
    size = draw(7, 10, dims).tolist()
    arrays = normal(
        (2, groups * inputs, *size), (groups * first, second, *kernel), groups * outputs
    )
    name = f"conv{'_transpose' * transposed}{dims}d"
    compare(
        lambda module, *args: getattr(module, name)(*args, **settings), arrays, "float64", 1e-13
    )


@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_a_value_that_is_not_finite_reaches_only_its_windows(value):
    arrays = normal((2, 32, 16, 16), (32, 32, 3, 3))
    arrays[0][1, 5, 0, 7] = value
    ours, theirs = (
        with_gradients(each, lambda module, *args: module.conv2d(*args), arrays, "float32", False)
        for each in (tp, torch)
    )
    for got, want in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(to_array(got), to_array(want), atol=1e-3)


@pytest.mark.parametrize(("setting", "exact"), [("0", True), ("1", False)])
def test_winograd_can_be_turned_off(setting, exact):
    program = """
import tensorplay as tp
x, w = tp.randint(-9, 9, (2, 32, 18, 18)), tp.randint(-9, 9, (32, 32, 3, 3))
print(tp.equal(tp.conv2d(x.float(), w.float()), tp.conv2d(x, w).float()))
"""
    environment = {**os.environ, "TENSORPLAY_WINOGRAD": setting}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert printed.strip() == str(exact)


@pytest.mark.parametrize("shape", [(5, 12, 37, 41), (40, 18, 3, 3), (3000, 30), (2, 6, 3, 4, 5)])
def test_norms_match_pytorch(shape, threads):
    arrays = normal(shape, shape[1], shape[1])
    compare(lambda module, x, *affine: module.batch_norm(x, None, None, *affine, True), arrays)
    compare(lambda module, x, *affine: module.group_norm(x, 3, *affine), arrays, limit=2e-5)


def test_a_large_mean_costs_the_variance_no_digits():
    x = normal((8, 3, 50, 50))[0] + 10000
    variance = tp.batch_norm_update_stats(tp.tensor(x), None, None, 0.1)[1]
    np.testing.assert_allclose(variance.numpy(), x.astype(float).var((0, 2, 3)), rtol=1e-5)


@pytest.mark.parametrize("channels", [1, 4])
@pytest.mark.parametrize("which", ["neither", "input", "weight", "slice"])
def test_results_are_laid_out_as_in_pytorch(which, channels):
    def strides(framework):
        x, w = framework.ones(2, channels, 6, 6), framework.ones(4, channels, 3, 3)
        if which in ("input", "slice"):
            x = x.clone(memory_format=framework.channels_last)[:, :, :: 1 + (which == "slice")]
        if which == "weight":
            w = w.clone(memory_format=framework.channels_last)
        functional = framework.nn.functional
        out = functional.conv2d(x, w, padding=1)
        normalised = functional.batch_norm(out, None, None, training=True)
        return out.stride(), normalised.stride(), functional.group_norm(out, 2).stride()

    assert strides(tp) == strides(torch)


@pytest.mark.parametrize("dims", [1, 2, 3])
def test_gradients_on_their_own_match_pytorch(dims):
    def gradients(framework):
        shapes = (2, 4, *[6] * dims), (6, 2, *[3] * dims), (2, 6, *[3] * dims)
        x, w, grad = map(framework.tensor, normal(*shapes))
        return (
            getattr(framework.nn.grad, f"conv{dims}d_input")(x.shape, w, grad, 2, 1, groups=2),
            getattr(framework.nn.grad, f"conv{dims}d_weight")(x, w.shape, grad, 2, 1, groups=2),
        )

    assert_same(gradients(tp), gradients(torch), 4)


def test_autocast_lowers_convolutions():
    with tp.autocast("cpu"):
        out = F.conv2d(tp.ones(1, 2, 3, 3), tp.ones(2, 2, 2, 2))
        assert F.batch_norm(out, tp.zeros(2), tp.ones(2)).dtype == out.dtype == tp.bfloat16


X, W = tp.ones(2, 4, 5, 5), tp.ones(4, 4, 3, 3)
REFUSALS = [
    (RuntimeError, "to have 3 channels", lambda: F.conv2d(X, W[:, :3])),
    (RuntimeError, "multiple of groups", lambda: F.conv2d(X, W, groups=3)),
    (RuntimeError, r"stride from 1 .* \(0,\)", lambda: F.conv2d(X, W, stride=0)),
    (RuntimeError, "padding from 0", lambda: F.conv2d(X, W, padding=2**40)),
    (RuntimeError, "too many", lambda: F.conv2d(X, W, None, 2**30, 2**30)),
    (RuntimeError, r"spans \(7, 7\)", lambda: F.conv2d(X, W, dilation=3)),
    (RuntimeError, "strided", lambda: F.conv2d(X, W, stride=2, padding="same")),
    (RuntimeError, "'full'", lambda: F.conv2d(X, W, padding="full")),
    (TypeError, "1.5", lambda: F.conv2d(X, W, padding=1.5)),
    (RuntimeError, "same dtype", lambda: F.conv2d(X, W.double())),
    (RuntimeError, "bias of shape", lambda: F.conv2d(X, W, tp.ones(3))),
    (RuntimeError, "output padding", lambda: F.conv_transpose2d(X, W, output_padding=1)),
    (RuntimeError, "grad_output of", lambda: tp.nn.grad.conv2d_input(X.shape, W, X)),
    (RuntimeError, "9 columns", lambda: F.fold(tp.ones(1, 4, 8), 4, 2)),
    (RuntimeError, "evaluation mode", lambda: F.batch_norm(X, None, None)),
    (RuntimeError, "running_var should", lambda: F.batch_norm(X, tp.ones(4), tp.ones(3))),
    (ValueError, "1 value", lambda: F.batch_norm(tp.ones(1, 3), None, None, training=True)),
    (RuntimeError, "num_groups=3", lambda: F.group_norm(X, 3)),
]


@pytest.mark.parametrize(("error", "words", "run"), REFUSALS, ids=[each[1] for each in REFUSALS])
def test_bad_arguments_are_refused(error, words, run):
    with pytest.raises(error, match=words):
        run()
