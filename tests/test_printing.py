import math

import numpy as np
import pytest
import torch

import tensorplay as tp

RNG = np.random.default_rng(0)
SHAPES = [(), (1,), (5,), (40,), (3, 17), (2, 3, 4), (2, 1, 2, 2), (1001,), (40, 40), (7, 3, 50)]
SPECIAL = [
    [0.0, -0.0],
    [math.nan, math.inf, -math.inf],
    [1.0, math.nan, -20.0],
    [0.5, 0.0, -math.inf],
    [1.0, 1000.0],
    [1.0, 1001.0],
    [1e8, 2e8],
    [1e-4, 2e-5, 0.0],
    [1e-40, 1e38],
    [1 + 2j, -0.5 - 1j, complex(0, -0.0), complex(math.nan, math.inf)],
]
OPTIONS = [
    {"precision": 0},
    {"precision": 8, "linewidth": 30},
    {"threshold": 4, "edgeitems": 1},
    {"threshold": 0, "edgeitems": 0},
    {"linewidth": 200},
    {"profile": "short"},
    {"profile": "full", "precision": 1},
    {"sci_mode": True},
    {"sci_mode": False},
]


def assert_prints_alike(make):
    assert repr(make(tp)).replace("tensorplay.", "torch.") == repr(make(torch))


def check(values, dtype=None):
    assert_prints_alike(lambda fw: fw.tensor(values, dtype=dtype and getattr(fw, dtype)))


@pytest.fixture
def restore_options():
    yield
    for fw in (tp, torch):
        fw.set_printoptions(profile="default")
        fw.set_default_dtype(fw.float32)


@pytest.mark.parametrize("shape", SHAPES)
def test_shapes_and_dtypes(shape):
    values = RNG.normal(size=shape)
    for dtype in ("float32", "float64", "float16", "bfloat16"):
        for scaled in (values, values * 1e-6, np.round(values * 30)):
            check(scaled.astype(np.float32).tolist(), dtype)
    for dtype in ("int64", "int16"):
        check((values * 100).astype(int).tolist(), dtype)
    for dtype in ("complex64", "complex128"):
        check((values + 1j * np.round(values * 9)).tolist(), dtype)
    check((values > 0).tolist())


@pytest.mark.parametrize("values", SPECIAL)
def test_special_values(values):
    check(values)
    check(values * 20)
    for value in values:
        check(value)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", "bool", "complex64"])
@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (2, 3)])
def test_tensors_without_values(shape, dtype):
    for device in ("cpu", "meta"):
        assert_prints_alike(
            lambda fw, device=device: fw.zeros(shape, dtype=getattr(fw, dtype), device=device)
        )


@pytest.mark.parametrize("length", range(1, 30))
def test_autograd_notes_wrap_alike(length):
    def leaf(fw):
        return fw.ones(length, dtype=fw.float64, requires_grad=True)

    assert_prints_alike(leaf)
    assert_prints_alike(lambda fw: leaf(fw).tanh())
    assert_prints_alike(lambda fw: fw.nn.Parameter(leaf(fw).detach()))


def test_subclasses():
    def make(fw, base):
        return fw.Tensor._make_subclass(type("Mine", (base,), {}), fw.ones(2, 2), True)

    assert_prints_alike(lambda fw: make(fw, fw.Tensor))
    assert_prints_alike(lambda fw: make(fw, fw.nn.Parameter))


def test_a_huge_view_prints_from_its_edges():
    assert_prints_alike(lambda fw: fw.arange(3.0)[:, None, None].expand(3, 10**6, 10**6))


@pytest.mark.usefixtures("restore_options")
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_options(options):
    for fw in (tp, torch):
        fw.set_printoptions(**options)
    for values in [RNG.normal(size=shape).tolist() for shape in SHAPES] + SPECIAL:
        check(values)


@pytest.mark.usefixtures("restore_options")
def test_the_default_dtype_goes_unnamed():
    for fw in (tp, torch):
        fw.set_default_dtype(fw.float64)
    for dtype in ("float32", "float64", "complex64", "complex128"):
        check([1.5], dtype)


@pytest.mark.parametrize("options", [{"profile": "long"}, {"precision": -1}, {"edgeitems": -1}])
def test_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        tp.set_printoptions(**options)
