"""What the op table cannot show of the pointwise ops."""

from math import inf, nan, pi

import pytest
import torch
from oracle import assert_same
from scipy import special

import tensorplay as tp
import tensorplay.nn.functional as F

FOREACH = [name for name in dir(torch) if name.startswith("_foreach_")]


def tensors(framework, shift=0.0):
    rows = ([[0.2, 0.7], [0.4, 0.9]], [[0.5]])
    return [framework.tensor(each) + shift for each in rows]


def foreach_calls(framework, name):
    others, scalar = tensors(framework, 0.1), framework.tensor(0.6)
    match name.removeprefix("_foreach_").rstrip("_"):
        case "add" | "sub":
            return [([0.6], {}), ([[1, 2]], {}), ([scalar], {}), ([others], {"alpha": 3})]
        case "mul" | "div" | "pow" | "clamp_min" | "clamp_max" | "maximum" | "minimum":
            return [([each], {}) for each in (0.6, [0.3, 2], others)]
        case "addcmul" | "addcdiv":
            values = ([2, 3], framework.tensor([2.0, 3.0]))
            return [([others] * 2, {"value": 2}), *(([others, others, v], {}) for v in values)]
        case "lerp":
            return [([others, weight], {}) for weight in (0.3, [0.1, 0.8], others)]
        case "copy" | "mm":
            return [([others], {})]
        case "norm" | "powsum":
            return [([], {}), ([3], {"dtype": framework.float64})]
    return [([], {})]


@pytest.mark.parametrize("name", FOREACH)
def test_foreach_matches_pytorch(name):
    def outcomes(framework):
        for args, kwargs in foreach_calls(framework, name):
            inputs = tensors(framework)
            result = getattr(framework, name)(inputs, *args, **kwargs)
            yield result is inputs, isinstance(result, tuple), result, inputs

    assert_same(list(outcomes(tp)), list(outcomes(torch)))


def test_foreach_pow_takes_a_number_as_the_base():
    assert_same(tp._foreach_pow(2, tensors(tp)), torch._foreach_pow(2, tensors(torch)))


def test_foreach_checks_lengths_before_it_writes():
    inputs = tensors(tp)
    with pytest.raises(RuntimeError, match="have 2 and 1 items"):
        tp._foreach_add_(inputs, [1])
    assert_same(inputs, tensors(tp))


@pytest.mark.parametrize(
    "function",
    [
        lambda fw, x: fw.fake_quantize_per_tensor_affine(x, 0.5, 1, -2, 4),
        lambda fw, x: fw.fake_quantize_per_channel_affine(
            x[None], fw.tensor([0.5]), fw.tensor([1.4]), 0, 0, 4
        ),
        lambda fw, x: fw.nn.functional.hardswish(x),
        lambda fw, x: fw.nn.functional.hardsigmoid(x),
        lambda fw, x: fw.nn.functional.relu6(x),
        lambda fw, x: fw.nn.functional.mish(x),
        lambda fw, x: fw.nn.functional.logsigmoid(x),
        lambda fw, x: fw.nn.functional.selu(x * 1, inplace=True),
        lambda fw, x: fw.nn.functional.leaky_relu_(x * 1, 0.2),
        lambda fw, x: fw.nn.functional.hardtanh_(x * 1, -3, 3),
        lambda fw, x: fw.nn.functional.threshold_(x * 1, 3, 9),
        lambda fw, x: fw.nn.functional.softshrink(x, 3),
        lambda fw, x: fw.nn.functional.hardshrink(x, 3),
        lambda fw, x: x.clamp(-3, 3),
        lambda fw, x: x.copysign(-1),
        lambda fw, x: x.sinc(),
        lambda fw, x: fw.special.i1e(x),
        lambda fw, x: fw.atan2(x, x.detach() * 0),
        lambda fw, x: fw.xlogy(x, x.detach().abs()),
    ],
)
def test_gradients_at_kinks_and_extremes_match_pytorch(function):
    def outcome(framework):
        values = [-200, -3, -1.3, 0, 0.25, 0.75, 3, 6, 200]
        x = framework.tensor(values, requires_grad=True)
        result = function(framework, x)
        return result, framework.autograd.grad(result.sum(), x)

    assert_same(outcome(tp), outcome(torch))


def test_quantisation_rounds_halves_to_even_and_clamps():
    x = tp.tensor([0.25, 0.75, -0.25, 1.25, 900, -inf, nan])
    levels = x.quantize_per_tensor(0.5, 1)
    assert (levels.dtype, levels.tolist()) == (tp.int8, [1, 3, 1, 3, 127, -128, 1])
    assert x.quantize_per_tensor(0.5, 1, -2, 2).tolist() == [1, 2, 1, 2, 2, -2, 1]
    assert levels.dequantize_per_tensor(0.5, 1).tolist() == [0, 1, 0, 1, 63, -64.5, 0]


def test_ldexp_undoes_frexp_over_the_whole_range():
    x = tp.tensor([5e-324, 1e-310, -3.0, 0.0, 1.7e308], dtype=tp.float64)
    assert tp.equal(tp.ldexp(*x.frexp()), x)
    assert tp.ldexp(tp.tensor([0.0, 1.0]), tp.tensor(2**40)).tolist() == [0, inf]


def test_special_functions_keep_their_digits():
    x = tp.tensor([-30.5, -7.25, -0.1, 1e-3, 2.0, 11.0], dtype=tp.float64)
    for ours, exact in [
        (x.digamma(), special.digamma(x.numpy())),
        (x.polygamma(1), special.polygamma(1, x.numpy())),
        (tp.special.ndtr(x), special.ndtr(x.numpy())),
    ]:
        assert ours.tolist() == pytest.approx(exact.tolist(), rel=1e-12, abs=0)
    assert tp.tensor([0.0, -2.0]).polygamma(1).tolist() == [inf, inf]


def test_sinc_has_its_true_curvature_at_zero():
    x = tp.zeros((), requires_grad=True)
    (slope,) = tp.autograd.grad(x.sinc(), x, create_graph=True)
    assert tp.autograd.grad(slope, x)[0].item() == pytest.approx(-pi * pi / 3)


def test_reflected_operators_match_pytorch():
    def outcome(framework):
        x = framework.tensor([1, 2, 5])
        names = [
            "add",
            "sub",
            "mul",
            "div",
            "truediv",
            "floordiv",
            "mod",
            "pow",
            "and",
            "or",
            "xor",
            "lshift",
            "rshift",
        ]
        return [getattr(x, f"__r{name}__")(7) for name in names]

    assert_same(outcome(tp), outcome(torch))


def leaf():
    return tp.full((3,), 2.0, requires_grad=True)


@pytest.mark.parametrize(
    ("error", "message", "action"),
    [
        (TypeError, "must be a Tensor", lambda: tp.pow(2, 3)),
        (TypeError, "must be a Tensor", lambda: tp.float_power(2, 3)),
        (RuntimeError, "invert a mask", lambda: 1 - tp.tensor([True])),
        (RuntimeError, "invert a mask", lambda: -tp.tensor([True])),
        (RuntimeError, "float64", lambda: tp.ones(2).float_power_(2)),
        (RuntimeError, "same dtype", lambda: tp.complex(tp.ones(2), tp.ones(2).double())),
        (RuntimeError, "is -1", lambda: tp.polygamma(-1, tp.ones(2))),
        (RuntimeError, r"shape \(3,\)", lambda: F.glu(tp.ones(3))),
        (RuntimeError, r"got \(2,\)", lambda: F.prelu(tp.ones(2, 3), tp.ones(2))),
        (RuntimeError, "alpha cannot be 0", lambda: F.celu(tp.ones(2), 0)),
        (ValueError, "min_val", lambda: F.hardtanh(tp.ones(2), 1, 0)),
        (NotImplementedError, "complex", lambda: tp.special.i1(tp.tensor([1j]))),
        (NotImplementedError, "'input'", lambda: tp.igamma(leaf(), leaf()).sum().backward()),
        (RuntimeError, "positive", lambda: tp.ones(2).quantize_per_tensor(0, 0)),
        (RuntimeError, "got 200", lambda: tp.ones(2).quantize_per_tensor(1, 200)),
        (RuntimeError, "int8", lambda: tp.ones(2).quantize_per_tensor(1, 0, 0, 255)),
        (RuntimeError, "axis 0", lambda: tp.ones(2).quantize_per_channel(tp.ones(3), tp.ones(3))),
        (RuntimeError, "got -1", lambda: tp.ones(1).quantize_per_channel(-tp.ones(1), tp.ones(1))),
        (RuntimeError, "at least one", lambda: tp._foreach_abs([])),
    ],
)
def test_bad_calls_are_refused(error, message, action):
    with pytest.raises(error, match=message):
        action()
