import copy
import importlib
import pickle

import pytest
from side_by_side import failure, gradients, like_torch

import tensorplay as tp

pytestmark = pytest.mark.filterwarnings("ignore:nn.utils.weight_norm")


def utility(fw, name):
    return importlib.import_module(f"{fw.__name__}.nn.utils.{name}")


def train(fw, layer, x):
    """Two steps, each with two calls before its backward pass."""
    for _ in range(2):
        layer.zero_grad()
        output = layer(x) + layer(-2 * x)
        yield output, gradients(fw, output, layer)
        with fw.no_grad():
            for parameter in layer.parameters():
                parameter -= 0.1 * parameter.grad
    yield repr(layer), layer.state_dict(), layer.eval()(x)


@pytest.mark.parametrize("hook_style", [True, False])
@pytest.mark.parametrize(
    ("norm", "options"),
    [
        ("weight_norm", {}),
        ("weight_norm", {"dim": None}),
        ("weight_norm", {"dim": 1}),
        ("spectral_norm", {}),
        ("spectral_norm", {"n_power_iterations": 3, "dim": 2}),
        ("spectral_norm", {"name": "bias", "dim": 0}),
    ],
)
@like_torch
def test_weight_and_spectral_norm(fw, hook_style, norm, options):
    utils, name = fw.nn.utils, options.get("name", "weight")
    for layer in (fw.nn.Conv1d(3, 4, 2), fw.nn.ConvTranspose1d(3, 4, 2)):
        getattr(utils if hook_style else utils.parametrizations, norm)(layer, **options)
        yield layer.state_dict(), layer.state_dict()._metadata
        yield from train(fw, layer, fw.randn(2, 3, 5))
        remove = getattr(utils, f"remove_{norm}")
        (remove if hook_style else utils.parametrize.remove_parametrizations)(layer, name)
        yield repr(layer), dict(layer.named_parameters()), failure(remove, layer)


@like_torch
def test_a_hook_style_checkpoint_loads_into_the_parametrization(fw):
    old = fw.nn.utils.weight_norm(fw.nn.Linear(3, 2))
    new = fw.nn.utils.parametrizations.weight_norm(fw.nn.Linear(3, 2))
    yield new.load_state_dict(old.state_dict()), new.weight, failure(fw.nn.utils.weight_norm, old)


@pytest.mark.parametrize("trivialize", [True, False])
@pytest.mark.parametrize("method", [None, "householder", "cayley", "matrix_exp"])
@like_torch
def test_orthogonal(fw, method, trivialize):
    for sizes in ((3, 5), (5, 3), (3, 3)):
        layer = fw.nn.Linear(*sizes)
        orthogonal = fw.nn.utils.parametrizations.orthogonal
        orthogonal(layer, orthogonal_map=method, use_trivialization=trivialize)
        yield from train(fw, layer, fw.randn(2, sizes[0]))
        if trivialize or method == "householder":
            layer.weight = fw.eye(*sizes[::-1])
            yield layer.weight


@like_torch
def test_parametrize(fw):
    parametrize, layer = fw.nn.utils.parametrize, fw.nn.BatchNorm1d(3)

    class Doubled(fw.nn.Module):
        def forward(self, x):
            return 2 * x

        def right_inverse(self, x):
            return x / 2

    weight = layer.weight
    for name, step in [("weight", Doubled()), ("weight", Doubled()), ("running_var", Doubled())]:
        parametrize.register_parametrization(layer, name, step)
    layer.weight = fw.rand(3)
    yield repr(layer), layer.state_dict(), layer.parametrizations.weight.original is weight
    with parametrize.cached():
        yield layer.weight is layer.weight
    yield layer.weight is layer.weight, parametrize.type_before_parametrizations(layer).__name__
    other = parametrize.transfer_parametrizations_and_params(layer, fw.nn.BatchNorm1d(3), "weight")
    yield other.weight, other.parametrizations.weight.original is weight
    yield failure(parametrize.register_parametrization, layer, "bias", fw.nn.Unflatten(0, (1, 3)))
    yield failure(parametrize.register_parametrization, layer, "absent", Doubled())
    parametrize.register_parametrization(layer, "bias", fw.nn.Sigmoid())
    yield layer.bias, failure(setattr, layer, "bias", fw.ones(3))
    for name, leave in [("weight", True), ("bias", False), ("running_var", True)]:
        parametrize.remove_parametrizations(layer, name, leave)
        yield layer.state_dict(), parametrize.is_parametrized(layer), type(layer).__name__
    yield layer.weight is weight, failure(parametrize.remove_parametrizations, layer, "bias")


def test_copies_of_a_parametrized_module_are_independent():
    layer = tp.nn.utils.parametrizations.weight_norm(tp.nn.Linear(3, 2))
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        tp.nn.utils.parametrize.remove_parametrizations(twin, "weight")
        assert type(twin) is tp.nn.Linear
        assert twin.weight.equal(layer.weight)


@like_torch
def test_functional_call(fw):
    call = fw.nn.utils.stateless.functional_call
    model = fw.nn.Sequential(fw.nn.Linear(3, 3), fw.nn.BatchNorm1d(3), fw.nn.Linear(3, 3))
    model[2].weight = own = model[0].weight
    x, weight = fw.randn(4, 3), fw.randn(3, 3).requires_grad_()
    given = {"0.weight": weight * 2, "1.running_mean": fw.zeros(3), "0.extra": x}
    output = call(model, given, x)
    yield output, gradients(fw, output, weight), own.grad, given, model.state_dict()
    yield call(model, given, (x,), tie_weights=False)
    yield failure(call, model, given, x, strict=True), failure(call, model, given, x[:, :2])
    yield failure(call, model, given | {"2.weight": weight}, x)
    yield failure(call, model, {"0.weight": weight, "0.bias": 1}, x)
    yield model[0].weight is own, model[2].weight is own, hasattr(model[0], "extra")


@like_torch
def test_vectors_formats_and_skipped_initialization(fw):
    utils, layer = fw.nn.utils, fw.nn.Conv2d(2, 3, 2)
    vector = utils.parameters_to_vector(layer.parameters())
    utils.vector_to_parameters(vector * 2, layer.parameters())
    yield vector, layer.state_dict(), failure(utils.vector_to_parameters, [1], layer.parameters())
    utils.convert_conv2d_weight_memory_format(fw.nn.Sequential(layer), fw.channels_last)
    yield layer.weight, layer.weight.stride()
    blank = utils.skip_init(fw.nn.Linear, 2, 3, dtype=fw.float64)
    yield blank.weight.detach().zero_(), blank.weight.requires_grad
    yield fw.rand(1), failure(utils.skip_init, fw.nn.ReLU)


@like_torch
def test_batch_norm_fusion(fw):
    nn, utils = fw.nn, fw.nn.utils
    for layer, shape, fuse, extra in [
        (nn.Conv1d(2, 3, 2, bias=False), (4, 2, 5), utils.fuse_conv_bn_eval, ()),
        (nn.ConvTranspose1d(2, 3, 2), (4, 2, 5), utils.fuse_conv_bn_eval, (True,)),
        (nn.Linear(2, 3), (4, 2), utils.fuse_linear_bn_eval, ()),
    ]:
        norm, x = nn.BatchNorm1d(3, momentum=0.9), fw.randn(shape)
        nn.init.normal_(norm.weight), nn.init.normal_(norm.bias), norm(layer(x))
        yield failure(fuse, layer, norm)
        fused = fuse(layer.eval(), norm.eval(), *extra)
        yield fused.state_dict(), [p.requires_grad for p in fused.parameters()], fused(x)


@pytest.mark.parametrize("dims", [1, 2, 3])
@like_torch
def test_convolution_gradients(fw, dims):
    x, weight, options = fw.randn(2, 4, *[6] * dims), fw.randn(6, 2, *[2] * dims), (2, 1, 2, 2)
    grad = fw.randn(getattr(fw, f"conv{dims}d")(x, weight, None, *options).shape)
    of_input, of_weight = (getattr(fw.nn.grad, f"conv{dims}d_{of}") for of in ("input", "weight"))
    yield of_input(x.shape, weight, grad, *options), of_weight(x, weight.shape, grad, *options)
    yield failure(of_weight, x, weight.shape, grad[:1], *options)


@like_torch
def test_pruning(fw):
    prune, layer, other = utility(fw, "prune"), fw.nn.Linear(8, 6), fw.nn.Linear(4, 4)
    yield prune.is_pruned(layer), prune.L1Unstructured(2).prune(fw.randn(5))
    for step, *args in [
        (prune.identity,),
        (prune.ln_structured, 1, 2, 0),
        (prune.random_structured, 0.3, 0),
        (prune.random_unstructured, 3),
        (prune.l1_unstructured, 0.25),
        (prune.l1_unstructured, 2, fw.rand(6, 8)),
        (prune.custom_from_mask, fw.rand(6, 8) > 0.1),
    ]:
        yield step(layer, "weight", *args).state_dict(), layer.weight
    prune.global_unstructured([(layer, "weight"), (other, "bias")], prune.L1Unstructured, amount=9)
    yield (
        other.state_dict(),
        prune.is_pruned(layer),
        [len(h) for h in layer._forward_pre_hooks.values()],
    )
    yield from train(fw, layer, fw.randn(2, 8))
    for amount in (-1, 1.5, 999, "1"):
        yield failure(prune.l1_unstructured, other, "weight", amount)
    yield failure(prune.random_structured, layer, "bias", 1, 0)
    yield prune.remove(layer, "weight").state_dict(), failure(prune.remove, layer, "weight")
