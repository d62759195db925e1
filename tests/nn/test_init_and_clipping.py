import math

import pytest
from side_by_side import failure, like_torch

import tensorplay as tp

INITIALIZERS = [
    ("uniform_", (4, 5), (-2, 3)),
    ("normal_", (4, 5), (1, 2)),
    ("trunc_normal_", (8, 9), ()),
    ("trunc_normal_", (8, 9), (0, 1, 0, 0.9)),
    ("trunc_normal_", (8, 9), (0, 1, 0, 0.8)),
    ("trunc_normal_", (8, 9), (1, 2, 4, 9)),
    ("constant_", (2,), (0.3,)),
    ("ones_", (2,), ()),
    ("zeros_", (2,), ()),
    ("eye_", (2, 3), ()),
    ("dirac_", (6, 2, 3, 4), (2,)),
    ("xavier_uniform_", (4, 5, 3), (2.0,)),
    ("xavier_normal_", (4, 5), ()),
    ("kaiming_uniform_", (4, 5, 3), (0.2,)),
    ("kaiming_uniform_", (4, 0), ()),
    ("kaiming_normal_", (4, 5, 3), (0, "fan_out", "tanh")),
    ("orthogonal_", (6, 3), (2,)),
    ("orthogonal_", (3, 4, 2), ()),
    ("sparse_", (6, 3), (0.4,)),
]


@pytest.mark.parametrize(("name", "shape", "args"), INITIALIZERS)
@like_torch
def test_initializer(fw, name, shape, args):
    weight = fw.nn.Parameter(fw.empty(shape))
    yield getattr(fw.nn.init, name)(weight, *args) is weight, weight, weight.is_leaf
    yield fw.rand(2)  # the generator has moved on by the same amount


@like_torch
def test_own_generator(fw):
    for name in ("uniform_", "trunc_normal_", "xavier_normal_", "kaiming_uniform_"):
        generator = fw.Generator().manual_seed(5)
        yield getattr(fw.nn.init, name)(fw.empty(3, 3), generator=generator), fw.rand(1)


@like_torch
def test_gains_and_misuse(fw):
    init = fw.nn.init
    yield [init.calculate_gain(name) for name in ("conv2d", "tanh", "relu", "selu", "leaky_relu")]
    yield failure(init.calculate_gain, "swish"), failure(init.calculate_gain, "leaky_relu", True)
    for name in ("eye_", "dirac_", "xavier_normal_", "kaiming_normal_", "orthogonal_"):
        yield failure(getattr(init, name), fw.empty(3))
    yield failure(init.kaiming_normal_, fw.empty(2, 2), mode="fan")
    yield failure(init.dirac_, fw.empty(3, 3, 3), 2)


def test_old_names_warn():
    with pytest.warns(FutureWarning, match="constant_"):
        assert tp.nn.init.constant(tp.empty(1), 2).tolist() == [2]


def with_gradients(fw):
    parameters = [fw.nn.Parameter(fw.zeros(shape)) for shape in [(3, 4), (5,), (), (2,)]]
    for parameter in parameters[:-1]:
        parameter.grad = fw.randn(parameter.shape)
    return parameters


@pytest.mark.parametrize("order", [2, 1, 0, 3.5, -math.inf, "inf"])
@pytest.mark.parametrize("limit", [0.5, 100])
@like_torch
def test_clipping_by_norm(fw, order, limit):
    parameters = with_gradients(fw)
    yield fw.nn.utils.clip_grad_norm_(iter(parameters), limit, order)
    yield [parameter.grad for parameter in parameters]


@like_torch
def test_clipping_edge_cases(fw):
    parameters, utils = with_gradients(fw), fw.nn.utils
    utils.clip_grad_value_(parameters, 0.4)
    yield [parameter.grad for parameter in parameters]
    yield utils.clip_grad_norm_(parameters[0], 1), utils.clip_grad_norm_(parameters[-1], 1)
    parameters[1].grad[0] = math.nan
    yield failure(utils.clip_grad_norm_, parameters, 1, error_if_nonfinite=True), parameters[0].grad
    yield utils.clip_grad_norm_(parameters, 1), parameters[0].grad


@like_torch
def test_total_norm_of_other_dtypes(fw):
    large, other = fw.full((4,), 300.0, dtype=fw.float16), fw.tensor([3 + 4j, 1j])
    for tensors in ([large], [other], [large.float(), large.double()], [fw.ones(0), fw.ones(2)]):
        yield fw.nn.utils.get_total_norm(tensors)
