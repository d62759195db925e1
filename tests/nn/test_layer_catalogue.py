"""Each layer beside PyTorch's: its signature, attributes, state, results and gradients."""

import copy
import inspect
import pickle

import pytest
import torch
from side_by_side import failure, gradients, like_torch

import tensorplay as tp

SHAPES = {1: (2, 4, 7), 2: (2, 4, 6, 7), 3: (2, 4, 5, 6, 5)}
# Each family, with the positional and keyword arguments of its cases.
FAMILIES = {
    "Conv": [
        ((4, 6, 3), {}),
        ((4, 6, 2, 2, 1, 2, 2, False), {}),
        ((4, 2, 2), {"padding": "same", "padding_mode": "circular"}),
        ((4, 2, 3), {"padding": 2, "padding_mode": "reflect"}),
        ((4, 2, 3), {"padding": "valid", "padding_mode": "replicate"}),
    ],
    "ConvTranspose": [((4, 6, 2), {}), ((4, 6, 3, 2, 1, 1, 2, False, 2), {})],
    "LazyConv": [((6, 3), {"groups": 2})],
    "LazyConvTranspose": [((6, 2, 2), {"groups": 2, "bias": False})],
    "BatchNorm": [((4,), {"bias": False}), ((4, 0.1, None), {}), ((4, 0.1, 0.5, False, False), {})],
    "LazyBatchNorm": [((), {}), ((), {"affine": False})],
    "InstanceNorm": [((4,), {}), ((4, 0.1, 0.3, True, True), {})],
    "LazyInstanceNorm": [((), {})],
    "MaxPool": [((2,), {}), ((3, 2, 1, 2), {"ceil_mode": True})],
    "AvgPool": [((2,), {}), ((3, 2, 1, True, False), {})],
    "LPPool": [((2, 2), {}), ((4, 3, 2, True), {})],
    "AdaptiveAvgPool": [((3,), {})],
    "AdaptiveMaxPool": [((3,), {})],
    "Dropout": [((0.4,), {})],
    "ZeroPad": [((1,), {})],
    "ConstantPad": [((2, 0.5), {})],
    "ReflectionPad": [((2,), {})],
    "ReplicationPad": [((2,), {})],
    "CircularPad": [((2,), {})],
}
ON_IMAGES = [
    *[(name, (), {}) for name in ("Softmax2d", "Tanhshrink", "Softsign", "LogSigmoid", "PReLU")],
    *[(name, (True,), {}) for name in ("SELU", "Mish", "Hardsigmoid", "Hardswish", "ReLU6")],
    *[(name, (0.3,), {}) for name in ("Hardshrink", "Softshrink", "CELU", "AlphaDropout")],
    *[(name, (2,), {}) for name in ("GLU", "Softmin", "PixelShuffle", "ChannelShuffle", "Unfold")],
    ("LocalResponseNorm", (2, 0.5), {}),
    ("FeatureAlphaDropout", (0.3,), {}),
    ("Hardtanh", (-0.5, 0.7), {}),
    ("RReLU", (0.1, 0.4), {}),
    ("Threshold", (0.1, 3.0), {}),
    ("PReLU", (4, 0.1), {}),
    ("GroupNorm", (2, 4), {}),
    ("GroupNorm", (2, 4), {"bias": False}),
    ("SyncBatchNorm", (4,), {}),
    ("LazyLinear", (3,), {}),
    ("AvgPool2d", (2,), {"divisor_override": 3}),
    ("AdaptiveAvgPool2d", ((None, 2),), {}),
    ("FractionalMaxPool2d", (2, 3), {}),
    ("Upsample", ((4, 9),), {"mode": "bicubic"}),
    ("UpsamplingNearest2d", (None, 2), {}),
    ("UpsamplingBilinear2d", (None, (2, 1.5)), {}),
]
CASES = [
    *[
        (f"{family}{dims}d", *case, shape)
        for family, cases in FAMILIES.items()
        for case in cases
        for dims, shape in SHAPES.items()
    ],
    *[(*case, (2, 4, 6, 6)) for case in ON_IMAGES],
    ("FractionalMaxPool3d", (2, None, 0.5), {}, SHAPES[3]),
    ("PixelUnshuffle", (2,), {}, (1, 2, 4, 6)),
    ("Fold", ((3, 4), 2), {}, (2, 8, 6)),
    ("LazyConv2d", (2, 3), {}, (4, 5, 5)),
    ("InstanceNorm2d", (4,), {"affine": True}, (4, 5, 5)),
]


def settings(module):
    return {name: value for name, value in sorted(vars(module).items()) if name[0] != "_"}


def test_every_class_has_the_signature_and_the_module_path():
    def parameters(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    for name in {case[0] for case in CASES} | {n for n in dir(torch.nn) if "Loss" in n}:
        ours, theirs = getattr(tp.nn, name), getattr(torch.nn, name)
        assert ours.__module__.replace("tensorplay", "torch") == theirs.__module__
        assert parameters(ours.__init__) == parameters(theirs.__init__), name
        assert parameters(ours.forward) == parameters(theirs.forward), name
        assert {base.__name__ for base in theirs.__mro__} <= {b.__name__ for b in ours.__mro__}
    assert set(torch.nn.modules.__all__) <= set(tp.nn.__all__)


@pytest.mark.parametrize(("name", "args", "kwargs", "shape"), CASES)
@like_torch
def test_layer_in_training_and_evaluation(fw, name, args, kwargs, shape):
    layer = getattr(fw.nn, name)(*args, **kwargs)
    yield repr(layer), settings(layer)
    x = fw.randn(shape).requires_grad_()
    layer(x * 2)
    output = layer(x * 1)
    yield repr(layer), layer.state_dict(), output, gradients(fw, output, x, layer)
    yield pickle.loads(pickle.dumps(layer)).eval()(x * 1)


@pytest.mark.parametrize("dims", SHAPES)
@like_torch
def test_layers_that_choose_an_output_size(fw, dims):
    x = fw.randn(SHAPES[dims])
    pooled, indices = getattr(fw.nn, f"MaxPool{dims}d")(2, return_indices=True)(x)
    unpool = getattr(fw.nn, f"MaxUnpool{dims}d")(2)
    yield repr(unpool), indices, unpool(pooled, indices, x.shape)
    enlarge = getattr(fw.nn, f"ConvTranspose{dims}d")(4, 4, 2, 2)
    yield enlarge(pooled, x.shape), enlarge(pooled[0], x.shape[2:])
    yield failure(enlarge, pooled, [99] * dims), failure(enlarge, pooled, [4] * 6)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@like_torch
def test_margin_and_likelihood_losses(fw, reduction):
    other, chances, signs = fw.randn(5, 4), fw.rand(5, 4), fw.randn(5, 4).sign()
    classes, weight = fw.tensor([0, 2, 1, 2, 3]), fw.rand(4)
    for name, options, rest in [
        ("SmoothL1Loss", {"beta": 0.5}, [other]),
        ("HuberLoss", {"delta": 0.5}, [other]),
        ("BCELoss", {"weight": weight}, [chances]),
        ("BCEWithLogitsLoss", {"weight": weight, "pos_weight": weight * 2}, [chances]),
        ("KLDivLoss", {"log_target": True}, [other]),
        ("PoissonNLLLoss", {"log_input": False, "full": True, "eps": 0.1}, [chances * 4]),
        ("GaussianNLLLoss", {"full": True, "eps": 0.3}, [other, chances]),
        ("SoftMarginLoss", {}, [signs]),
        ("MultiLabelSoftMarginLoss", {"weight": weight}, [chances]),
        ("MultiLabelMarginLoss", {}, [fw.tensor([[3, 0, -1, 1]] * 5)]),
        ("MultiMarginLoss", {"p": 2, "margin": 0.5, "weight": weight}, [classes]),
        ("HingeEmbeddingLoss", {"margin": 0.5}, [signs]),
        ("MarginRankingLoss", {"margin": 0.5}, [other, signs]),
        ("CosineEmbeddingLoss", {"margin": 0.1}, [other, signs[:, 0]]),
        ("TripletMarginLoss", {"margin": 2.0, "p": 1.0, "swap": True}, [other, chances]),
        ("TripletMarginWithDistanceLoss", {"margin": 2.0, "swap": True}, [other, chances]),
        (
            "LinearCrossEntropyLoss",
            {"in_features": 4, "num_classes": 4, "weight": weight},
            [classes],
        ),
        (
            "LinearCrossEntropyLoss",
            {"in_features": 4, "num_classes": 4, "out_features": (2,), "bias": True},
            [fw.stack([classes, 3 - classes], 1)],
        ),
    ]:
        loss = getattr(fw.nn, name)(reduction=reduction, **options)
        x = fw.rand(5, 4).requires_grad_()
        value = loss(x, *rest)
        yield repr(loss), settings(loss), loss.state_dict(), value, gradients(fw, value, x, loss)
    scores = fw.randn(6, 2, 4).log_softmax(2)
    yield fw.nn.CTCLoss(3, reduction, True)(scores, fw.tensor([[0, 1], [2, 2]]), [6, 2], [2, 2])


@like_torch
def test_layers_of_two_inputs(fw):
    nn = fw.nn
    for layer in (nn.Bilinear(4, 4, 2), nn.CosineSimilarity(0), nn.PairwiseDistance(3, 0.1, True)):
        yield repr(layer), settings(layer), layer(fw.randn(3, 4), fw.randn(3, 4))


@like_torch
def test_cross_map_norm_is_local_response_norm(fw):
    # PyTorch's CrossMapLRN2d never drops the first channel from its window, so is no oracle.
    layer = tp.nn.CrossMapLRN2d if fw is tp else torch.nn.LocalResponseNorm
    yield layer(3, 0.5)(fw.randn(2, 5, 2, 2)), repr(fw.nn.CrossMapLRN2d(3))


@like_torch
def test_embedding_bag(fw):
    indices, offsets = fw.tensor([0, 3, 3, 1, 4]), fw.tensor([0, 2, 5])
    layer = fw.nn.EmbeddingBag(5, 3, 1.0, mode="sum", include_last_offset=True, padding_idx=-1)
    output = layer(indices, offsets, fw.rand(5))
    yield repr(layer), settings(layer), output, gradients(fw, output, layer)
    frozen = fw.nn.EmbeddingBag.from_pretrained(fw.rand(5, 2), mode="max", padding_idx=3)
    yield frozen(indices[None]), frozen.weight.requires_grad


@like_torch
def test_adaptive_softmax(fw):
    layer = fw.nn.AdaptiveLogSoftmaxWithLoss(8, 10, [2, 6], 2.0, True)
    layer.reset_parameters()
    x, classes = fw.randn(12, 8).requires_grad_(), fw.arange(12) % 10
    result = layer(x, classes)
    yield repr(layer), settings(layer), result, gradients(fw, result.loss, x, layer)
    yield layer.log_prob(x), layer.predict(x * 5), layer(x[7], classes[7])
    yield failure(layer, x, classes + 1), failure(layer, x, classes[1:])


@pytest.mark.parametrize(
    ("name", "args"), [("LazyLinear", (3,)), ("LazyConv1d", (3, 2)), ("LazyBatchNorm1d", ())]
)
def test_a_lazy_layer_can_be_copied_cast_and_loaded_first(name, args):
    layer, x = getattr(tp.nn, name)(*args).double(), tp.randn(2, 4, 5).double()
    twins = [copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))]
    weight = layer.weight
    expected = layer(x)
    assert layer.weight is weight
    for twin in twins:
        assert twin.has_uninitialized_params()
        twin.load_state_dict(layer.state_dict())
        assert twin(x).equal(expected)
        assert repr(twin) == repr(layer)
        assert not twin._forward_pre_hooks


@like_torch
def test_batch_norm_checkpoints_and_conversion(fw):
    model = fw.nn.Sequential(fw.nn.Linear(3, 3), fw.nn.BatchNorm1d(3))
    model(fw.randn(4, 3))
    state = model.state_dict()
    del state["1.num_batches_tracked"]
    yield failure(model.load_state_dict, state), model.load_state_dict(dict(state))
    weight = model[1].weight
    model = fw.nn.SyncBatchNorm.convert_sync_batchnorm(model.eval())
    yield repr(model), model.state_dict(), model[1].weight is weight, model(fw.randn(4, 3))


@like_torch
def test_settings_and_inputs_that_are_refused(fw):
    nn = fw.nn
    for options in [
        {"groups": 0},
        {"groups": 3},
        {"padding": "full"},
        {"padding": "same", "stride": 2},
        {"padding_mode": "wrap"},
    ]:
        yield failure(nn.Conv2d, 4, 4, 3, **options)
    yield failure(nn.ConvTranspose1d, 2, 2, 2, padding_mode="reflect"), failure(nn.GroupNorm, 3, 4)
    yield failure(nn.Hardtanh, 1, 0), failure(nn.MultiMarginLoss, 3), failure(nn.Bilinear, 0, 1, 1)
    yield failure(nn.TripletMarginLoss, 0), failure(nn.FractionalMaxPool2d, 2)
    yield failure(nn.AdaptiveLogSoftmaxWithLoss, 4, 5, [3, 3])
    yield failure(nn.LinearCrossEntropyLoss, 2, 3, weight=fw.ones(2))
    yield failure(nn.LinearCrossEntropyLoss, 2, 3, label_smoothing=2)
    for layer in (nn.BatchNorm2d(3), nn.InstanceNorm2d(3), nn.LazyConv2d(2, 2), nn.Softmax2d()):
        yield failure(layer, fw.ones(2, 3))
    yield failure(nn.BatchNorm1d(3), fw.ones(1, 3)), failure(nn.CircularPad2d(1), fw.ones(2, 3))
    yield failure(nn.InstanceNorm1d(3, affine=True), fw.ones(2, 4, 5))


@like_torch
def test_helpers_that_libraries_import(fw):
    utils = fw.nn.modules.utils
    yield utils._pair(1), utils._triple([1, 2]), utils._list_with_default([None, 2], [5, 6, 7])
    state = fw.nn.ModuleDict({"m": fw.nn.Linear(1, 1), "mm": fw.nn.PReLU()}).state_dict()
    utils.consume_prefix_in_state_dict_if_present(state, "m.")
    yield state, state._metadata
    yield fw.nn.factory_kwargs({"dtype": 1, "factory_kwargs": {"device": 2}})
    yield failure(fw.nn.factory_kwargs, {"size": 1}), fw.nn._reduction.get_enum("sum")
    yield fw.random.thread_safe_generator(), fw.nn.common_types._size_2_t
