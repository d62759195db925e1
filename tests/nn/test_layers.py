import pytest
from side_by_side import failure, gradients, like_torch

LAYERS = [
    ("Identity", (3,), {"anything": 1}),
    ("Linear", (6, 5), {}),
    ("Linear", (6, 20), {"bias": False}),
    ("Flatten", (), {}),
    ("Flatten", (0, 1), {}),
    ("Unflatten", (-1, (2, -1)), {}),
    ("LayerNorm", (6,), {}),
    ("LayerNorm", ([4, 6], 0.1), {"bias": False}),
    ("LayerNorm", (6,), {"elementwise_affine": False}),
    ("RMSNorm", (6,), {}),
    ("RMSNorm", ((4, 6), 0.1, False), {}),
    ("Dropout", (0.3,), {}),
    ("Dropout", (0.3, True), {}),
    ("ReLU", (), {}),
    ("ReLU", (True,), {}),
    ("SiLU", (), {}),
    ("SiLU", (True,), {}),
    ("LeakyReLU", (), {}),
    ("LeakyReLU", (0.2, True), {}),
    ("ELU", (), {}),
    ("ELU", (0.5, True), {}),
    ("GELU", (), {}),
    ("GELU", ("tanh",), {}),
    ("Tanh", (), {}),
    ("Sigmoid", (), {}),
    ("Softplus", (2, 1), {}),
    ("Softmax", (1,), {}),
    ("LogSoftmax", (-1,), {}),
]


@pytest.mark.parametrize(("name", "args", "kwargs"), LAYERS)
@like_torch
def test_layer(fw, name, args, kwargs):
    layer = getattr(fw.nn, name)(*args, **kwargs)
    x = fw.randn(3, 4, 6).requires_grad_()
    given = x * 1
    output = layer(given)
    yield repr(layer), layer.state_dict(), output, given, gradients(fw, output, x, layer)
    yield layer.eval()(x * 1)


@pytest.mark.parametrize(
    "options",
    [{}, {"padding_idx": -2}, {"max_norm": 1.0, "norm_type": 1.0}, {"scale_grad_by_freq": True}],
)
@like_torch
def test_embedding(fw, options):
    layer = fw.nn.Embedding(5, 4, **options)
    output = layer(fw.tensor([[0, 3, 3], [1, 0, 3]]))
    yield repr(layer), layer.weight, output, gradients(fw, output, layer)


@like_torch
def test_pretrained_embedding(fw):
    layer = fw.nn.Embedding.from_pretrained(fw.rand(3, 2), padding_idx=1)
    yield repr(layer), layer(fw.arange(3)), layer.weight.requires_grad


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@like_torch
def test_losses(fw, reduction):
    classes, weight = fw.tensor([0, 2, 1, 2, 3]), fw.rand(4)
    for name, target, options in [
        ("MSELoss", fw.randn(5, 4), {}),
        ("L1Loss", fw.randn(5, 4), {}),
        ("NLLLoss", classes, {"weight": weight, "ignore_index": 1}),
        ("CrossEntropyLoss", classes, {}),
        ("CrossEntropyLoss", classes, {"weight": weight, "ignore_index": 2}),
        ("CrossEntropyLoss", classes, {"label_smoothing": 0.1}),
        ("CrossEntropyLoss", fw.rand(5, 4).softmax(1), {}),
    ]:
        loss = getattr(fw.nn, name)(reduction=reduction, **options)
        x = fw.randn(5, 4).requires_grad_()
        value = loss(x, target)
        yield repr(loss), loss.state_dict(), value, gradients(fw, value, x)


@pytest.mark.filterwarnings("ignore:size_average")
@like_torch
def test_legacy_reductions(fw):
    for size_average in (None, True, False):
        yield [fw.nn.MSELoss(size_average, reduce).reduction for reduce in (None, True, False)]


@like_torch
def test_factory_arguments_and_empty_layers(fw):
    for name, args in [("Linear", (2, 3)), ("Embedding", (2, 3, 0)), ("LayerNorm", (2,))]:
        yield getattr(fw.nn, name)(*args, dtype=fw.float64).state_dict()
        yield getattr(fw.nn, name)(*args, device="meta").state_dict()
    yield fw.nn.Linear(0, 2).state_dict()


@like_torch
def test_bad_settings(fw):
    yield failure(fw.nn.Dropout, 1.5), failure(fw.nn.Embedding, 3, 2, 3)
    yield failure(fw.nn.Unflatten, 0, (1.0, 2)), failure(fw.nn.Linear, -1, 2)
    yield failure(fw.nn.Embedding.from_pretrained, fw.ones(3))
