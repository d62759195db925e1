"""Pooling, interpolation and grid sampling at sizes and layouts that reach each kernel path."""

import numpy as np
import pytest
import torch
from oracle import assert_same, flatten

import tensorplay as tp
import tensorplay.nn.functional as F

pytestmark = pytest.mark.filterwarnings("ignore:Default grid_sample")
NAN, INF = float("nan"), float("inf")


def normal(*shape, dtype="float32", seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def outcome(framework, function, arrays, channels_last):
    inputs = [framework.tensor(array) for array in arrays]
    if channels_last:
        order = framework.channels_last if inputs[0].ndim == 4 else framework.channels_last_3d
        inputs[0] = inputs[0].contiguous(memory_format=order)
    inputs = [each.requires_grad_() for each in inputs]
    with framework.no_grad():
        plain = flatten(function(framework.nn.functional, *inputs))
    out = flatten(function(framework.nn.functional, *inputs))[0]
    seed = framework.tensor(normal(*out.shape, dtype=arrays[0].dtype, seed=1))
    return [*plain, out, *framework.autograd.grad(out, inputs, seed)]


def compare(function, *arrays, channels_last=False, tolerance=10):
    ours, theirs = (outcome(each, function, arrays, channels_last) for each in (tp, torch))
    assert_same(ours, theirs, tolerance)
    return ours[0], theirs[0]


IMAGE_OPS = {
    "max": lambda F, x: F.max_pool2d(x, 3, 2, 1),
    "max indices": lambda F, x: F.max_pool2d(x, (2, 5), (2, 1), 1, (2, 1), True, True),
    "adaptive max": lambda F, x: F.adaptive_max_pool2d(x, (4, 7), True),
    "unpool": lambda F, x: F.max_unpool2d(
        *F.max_pool2d(x, 2, return_indices=True), 2, 2, 0, x.shape
    ),
    "average": lambda F, x: F.avg_pool2d(x, 3, 2, 1, True, False),
    "sparse average": lambda F, x: F.avg_pool2d(x, 2, 3),
    "adaptive average": lambda F, x: F.adaptive_avg_pool2d(x, (5, 3)),
    "nearest": lambda F, x: F.interpolate(x, scale_factor=2),
    "nearest-exact": lambda F, x: F.interpolate(x, (7, 40), mode="nearest-exact"),
    "bilinear": lambda F, x: F.interpolate(x, (31, 8), mode="bilinear"),
    "one dim": lambda F, x: F.interpolate(x, (9, x.shape[3]), mode="bilinear"),
    "bicubic": lambda F, x: F.interpolate(x, scale_factor=1.5, mode="bicubic"),
    "lanczos": lambda F, x: F.interpolate(x, (6, 9), mode="lanczos", antialias=True),
}


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("name", IMAGE_OPS)
def test_images_match_pytorch(name, channels_last):
    for shape in [(1, 1, 5, 6), (2, 3, 37, 21), (3, 19, 10, 35), (9, 16, 24, 24), (1, 2, 150, 130)]:
        for dtype in ("float32", "float64"):
            image = normal(*shape, dtype=dtype)
            ours, theirs = compare(IMAGE_OPS[name], image, channels_last=channels_last)
            assert ours.is_contiguous() == theirs.is_contiguous()


@pytest.mark.parametrize("channels_last", [False, True])
def test_images_that_are_cut_into_bands(channels_last):
    image = normal(1, 20, 101, 90) if channels_last else normal(1, 2, 403, 410)
    for function in (
        *(IMAGE_OPS[name] for name in ("max", "max indices", "unpool", "average", "bicubic")),
        lambda F, x: F.interpolate(x, (x.shape[2] - 9, 300), mode="bilinear", antialias=True),
    ):
        compare(function, image.astype("float64"), channels_last=channels_last)
    compare(IMAGE_OPS["max indices"], image, channels_last=channels_last)


@pytest.mark.parametrize("channels_last", [False, True])
def test_volumes_match_pytorch(channels_last):
    for function in (
        lambda F, x: F.max_pool3d(x, 3, 2, 1, return_indices=True),
        lambda F, x: F.avg_pool3d(x, (2, 3, 2), 2),
        lambda F, x: F.interpolate(x, (9, 4, 30), mode="trilinear"),
        lambda F, x: F.interpolate(x, (9, 4, 38)),
    ):
        for channels in (2, 17):
            compare(function, normal(2, channels, 6, 11, 19), channels_last=channels_last)


@pytest.mark.parametrize("channels_last", [False, True])
def test_max_pool_takes_the_first_tie_and_the_last_nan(channels_last):
    values = np.array([-INF, -INF, 0, 0, 0, 1, 1, 1, 1, INF, NAN], "float32")
    image = np.random.default_rng(0).choice(values, (2, 18, 13, 21))
    for function in (IMAGE_OPS["max"], IMAGE_OPS["max indices"], IMAGE_OPS["adaptive max"]):
        compare(function, image, channels_last=channels_last)
        compare(function, np.full_like(image, -INF), channels_last=channels_last)
    halves = F.max_pool2d(tp.tensor(image).bfloat16(), 2).float()
    assert_same(halves, torch.max_pool2d(torch.tensor(image), 2))


def test_a_window_wholly_in_the_padding_has_no_index_and_no_gradient():
    x = tp.ones(1, 1, 1, requires_grad=True)
    out, indices = F.max_pool1d(x, 2, 1, 1, 2, return_indices=True)
    out.sum().backward()
    assert (out.item(), indices.item(), x.grad.item()) == (-INF, -1, 0)


def test_the_result_of_max_pool_may_be_changed_in_place():
    compare(lambda F, x: F.max_pool2d(x, 2).relu_(), normal(2, 3, 6, 6))


def test_large_integers_pool_exactly():
    x = tp.tensor([[[2**62 + 1, 2**62 + 2, -(2**61) - 3, -(2**61)]]])
    assert F.max_pool2d(x, (1, 2)).tolist() == [[[2**62 + 2, -(2**61)]]]
    assert F.avg_pool2d(x[..., 2:], (1, 2)).item() == -(2**61) - 1


def test_pooling_to_nothing_has_a_zero_gradient():
    x = tp.ones(2, 3, 4, requires_grad=True)
    (F.adaptive_avg_pool2d(x, (0, 2)).sum() + F.adaptive_max_pool2d(x, (0, 2)).sum()).backward()
    assert x.grad.tolist() == tp.zeros(2, 3, 4).tolist()


def test_nearest_scales_that_round_to_whole_sizes():
    compare(lambda F, x: F.interpolate(x, scale_factor=(1.1, 2.1)), normal(1, 2, 7, 7))


def test_the_mean_of_ones_is_one():
    for kernel in range(1, 12):
        assert (F.avg_pool2d(tp.ones(2, 30, 30), kernel) == 1).all()


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_bytes_are_resized_as_in_pytorch(mode):
    random = np.random.default_rng(0)
    for shape, size in [
        ((2, 3, 41, 37), (17, 23)),
        ((1, 3, 5, 37), (60, 50)),
        ((1, 3, 300, 201), (256, 320)),
    ]:
        image = random.integers(0, 256, shape, "uint8")
        for antialias in {False, mode != "nearest"}:
            ours, theirs = (
                fw.nn.functional.interpolate(fw.tensor(image), size, mode=mode, antialias=antialias)
                for fw in (tp, torch)
            )
            assert_same(ours, theirs)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_grid_sample_matches_pytorch(mode, padding):
    shapes = [((2, 3, 9, 7), (2, 5, 15, 2)), ((2, 19, 6, 1), (2, 7, 10, 2))]
    shapes += [((1, 17, 4, 5, 6), (1, 3, 4, 7, 3))] * (mode != "bicubic")
    for image, grid in shapes:
        for dtype, aligned, channels_last in [("float32", False, False), ("float64", True, True)]:
            compare(
                lambda F, x, at, aligned=aligned: F.grid_sample(x, at, mode, padding, aligned),
                normal(*image, dtype=dtype),
                normal(*grid, dtype=dtype, seed=2),
                channels_last=channels_last,
                tolerance=30,
            )


@pytest.mark.parametrize("shape", [(2, 3, 17, 23), (1, 2, 7, 9, 11)])
def test_warping_by_an_affine_grid(shape):
    dims = len(shape) - 2
    theta = 0.8 * np.eye(dims, dims + 1, dtype="float32") + 0.1 * normal(shape[0], dims, dims + 1)
    compare(
        lambda F, x, theta: F.grid_sample(x, F.affine_grid(theta, shape)),
        normal(*shape),
        theta,
        tolerance=100,
    )


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_grid_sample_at_points_that_are_not_finite(mode, padding):
    grid = np.array([[[[NAN, 0], [INF, 0], [0, -INF]]]], "float32")
    ours, theirs = (
        fw.nn.functional.grid_sample(
            fw.tensor(normal(1, 2, 3, 4)), fw.tensor(grid), mode, padding, True
        )
        for fw in (tp, torch)
    )
    assert_same(ours, theirs)


def test_shuffles_keep_channels_last():
    for function in (
        lambda F, x: F.pixel_shuffle(x, 2),
        lambda F, x: F.pixel_unshuffle(x, 2),
        lambda F, x: F.channel_shuffle(x, 4),
    ):
        ours, theirs = compare(function, normal(2, 8, 4, 6), channels_last=True)
        assert ours.stride() == theirs.stride()


def test_fractional_pooling_draws_its_windows_from_the_seed():
    x = tp.arange(900.0).view(1, 30, 30)

    def pooled(seed):
        tp.manual_seed(seed)
        return F.fractional_max_pool2d(x, 2, 17).tolist()

    assert pooled(0) == pooled(0) != pooled(1)


@pytest.mark.parametrize(
    ("error", "match", "function"),
    [
        (RuntimeError, "stride", lambda F, x: F.max_pool2d(x, 2, 0)),
        (RuntimeError, "half", lambda F, x: F.max_pool2d(x, 3, 1, 2)),
        (RuntimeError, "too small", lambda F, x: F.avg_pool2d(x, 5)),
        (RuntimeError, "3D or 4D", lambda F, x: F.max_pool2d(x[0, 0], 2)),
        (RuntimeError, "zero", lambda F, x: F.avg_pool2d(x, 2, divisor_override=0)),
        (RuntimeError, "output_size", lambda F, x: F.adaptive_avg_pool2d(x, -1)),
        (RuntimeError, "index: 99", lambda F, x: F.max_unpool2d(x, x.long() * 99, 2)),
        (RuntimeError, "index: -1", lambda F, x: F.max_unpool2d(x, -x.long(), 2)),
        (ValueError, "output_size", lambda F, x: F.max_unpool2d(x, x.long(), 2, 2, 0, (10, 8))),
        (RuntimeError, "do not fit", lambda F, x: F.fractional_max_pool2d(x, 2, 4)),
        (ValueError, "output_ratio", lambda F, x: F.fractional_max_pool2d(x, 2)),
        (ValueError, "scale_factor", lambda F, x: F.interpolate(x)),
        (TypeError, "size", lambda F, x: F.interpolate(x, (2.0, 2.0))),
        (RuntimeError, "greater than 0", lambda F, x: F.interpolate(x, scale_factor=0.1)),
        (ValueError, "align_corners", lambda F, x: F.interpolate(x, 2, align_corners=False)),
        (ValueError, "antialias", lambda F, x: F.interpolate(x, 2, mode="lanczos")),
        (NotImplementedError, "3D", lambda F, x: F.interpolate(x, 2, mode="linear")),
        (NotImplementedError, "int64", lambda F, x: F.interpolate(x.long(), 2)),
        (RuntimeError, "grid", lambda F, x: F.grid_sample(x, x)),
        (ValueError, "'cubic'", lambda F, x: F.grid_sample(x, x[..., :2], "cubic")),
        (ValueError, "theta", lambda F, x: F.affine_grid(x[0], (2, 1, 3, 3))),
        (RuntimeError, "divisible", lambda F, x: F.pixel_shuffle(x, 2)),
        (RuntimeError, "divisible", lambda F, x: F.channel_shuffle(x, 3)),
    ],
)
def test_bad_arguments_raise_what_pytorch_raises(error, match, function):
    with pytest.raises(error, match=match):
        function(F, tp.ones(1, 2, 4, 4))
    with pytest.raises(error):
        function(torch.nn.functional, torch.ones(1, 2, 4, 4))
