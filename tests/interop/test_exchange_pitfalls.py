"""The inputs that other tools scramble, refuse or crash on."""

import collections
import gc
import warnings

import flax.linen
import jax
import keras
import numpy as np
import paddle
import pytest
import safetensors.numpy
import tensorflow as tf
import torch
from flax import nnx
from interop_frameworks import NAMES, address, aligned, assert_exact, make, sample, values

import tensorplay as tp
import tensorplay_interop as interop

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

GRID = np.arange(24, dtype=np.float32).reshape(4, 6)


def round_trip(tensors, target, **options):
    return interop.deserialize(interop.serialize(tensors), target, **options)


ROUTES = pytest.mark.parametrize("route", [round_trip, interop.convert])


def check_everywhere(tensor, expected):
    expected = np.asarray(expected)
    for target in NAMES:
        assert_exact(round_trip({"x": tensor}, target)["x"], target, expected)
        assert_exact(interop.convert(tensor, target, copy=True), target, expected)
        converted = interop.convert(tensor, target)
        if converted is not tensor:
            assert_exact(converted, target, expected)
            np.testing.assert_array_equal(values(converted + converted), expected * 2)
    theirs = safetensors.numpy.load(interop.serialize({"x": tensor}))["x"]
    assert_exact(theirs, "numpy", expected)


def field_of_records(array):
    records = np.zeros(array.shape, [("pad", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a.T,
        np.asfortranarray,
        lambda a: a[::2, 1::3],
        lambda a: a[::-1, ::-1],
        lambda a: a[:1][::-1],
        lambda a: np.broadcast_to(a[1], (3, 6)),
        lambda a: a.astype(">f4"),
        lambda a: aligned(a, past=1),
        lambda a: a[1, 2],
        field_of_records,
    ],
)
def test_numpy_views(view):
    array = view(aligned(GRID))
    check_everywhere(array, np.array(array, np.float32, order="C"))


@pytest.mark.parametrize("shape", [(700, 900), (600_000, 1), (300_000, 2), (2, 400, 700)])
def test_large_views_are_rearranged_in_parts(shape):
    array = sample("int32", shape)[::-1].T
    assert_exact(round_trip({"x": array}, "numpy")["x"], "numpy", array)


@pytest.mark.parametrize("source", ["torch", "tensorplay", "paddle"])
@pytest.mark.parametrize("view", [lambda t: t.T, lambda t: t[1:, 1::2], lambda t: t[2]])
def test_strided_tensors(source, view):
    check_everywhere(view(make(source, GRID)), view(GRID))


@pytest.mark.parametrize("dtype", [np.longlong, np.ulonglong, np.intc])
def test_other_spellings_of_a_dtype(dtype):
    with jax.enable_x64():
        for target in NAMES:
            assert_exact(
                interop.convert(aligned(GRID.astype(dtype)), target), target, GRID.astype(dtype)
            )


def test_reversed_paddle_and_expanded_torch_tensors():
    check_everywhere(paddle.to_tensor(GRID)[::-1], GRID[::-1])
    check_everywhere(torch.tensor(GRID)[0].expand(3, 6), GRID[[0, 0, 0]])


def test_a_tensorflow_scalar_and_an_empty_paddle_tensor():
    check_everywhere(tf.constant(2.5), np.float32(2.5))
    check_everywhere(paddle.zeros([0, 3]), np.zeros((0, 3), np.float32))


@pytest.mark.parametrize("module", [torch, tp])
def test_conjugated_and_negated_views(module):
    numbers = (GRID + 1 + 1j * (GRID + 2)).astype(np.complex64)
    tensor = module.tensor(numbers)
    check_everywhere(tensor.conj(), numbers.conj())
    check_everywhere(tensor.conj().imag, -numbers.imag)
    both = round_trip({"plain": tensor, "conj": tensor.conj()}, "numpy")
    assert_exact(both["conj"], "numpy", numbers.conj())


@ROUTES
@pytest.mark.parametrize("target", NAMES)
@pytest.mark.parametrize("source", NAMES)
def test_ties_are_restored(source, target, route):
    weight = make(source, GRID)
    result = route({"embed": weight, "equal": make(source, GRID), "head": {"w": weight}}, target)
    assert result["embed"] is result["head"]["w"]
    assert address(result["embed"]) != address(result["equal"])


@pytest.mark.parametrize("module", [torch, tp, paddle])
def test_any_reader_finds_every_tied_name(module):
    weight = make(module.__name__, GRID[:, :4])
    data = interop.serialize({"a": weight, "b": weight.detach(), "turned": weight.T})
    theirs, ours = safetensors.numpy.load(data), interop.deserialize(data)
    for name, expected in {"a": GRID[:, :4], "b": GRID[:, :4], "turned": GRID[:, :4].T}.items():
        assert_exact(theirs[name], "numpy", expected)
        assert_exact(ours[name], "numpy", expected)
    assert ours["a"] is ours["b"]


@pytest.mark.parametrize("source", NAMES)
def test_the_dict_is_not_changed(source):
    tensor = make(source, GRID)
    tensors = {"x": tensor, "inner": {"y": tensor}}
    metadata = {"note": "kept"}
    getattr(interop.serialization, source).serialize(tensors, metadata)
    interop.convert(tensors, "numpy", copy=True)
    assert tensors["x"] is tensors["inner"]["y"] is tensor
    assert metadata == {"note": "kept"}


def test_tensors_are_not_changed():
    view, resizable = paddle.to_tensor(GRID).T, torch.ones(3)
    before = view.strides, view.data_ptr()
    interop.serialize({"view": view, "resizable": resizable})
    for target in NAMES:
        interop.convert(view, target)
        interop.convert(resizable, target, copy=True)
    assert (view.strides, view.data_ptr()) == before
    assert resizable.resize_(1000).shape == (1000,)


def test_nested_flax_parameters():
    model = flax.linen.Sequential([flax.linen.Dense(3), flax.linen.Dense(2)])
    parameters = model.init(jax.random.key(0), GRID)
    data = interop.serialization.flax.serialize(flax.core.freeze(parameters))
    restored = interop.serialization.flax.deserialize(data)
    assert jax.tree.structure(restored) == jax.tree.structure(parameters)
    np.testing.assert_array_equal(model.apply(restored, GRID), model.apply(parameters, GRID))
    assert "params.layers_0.kernel" in safetensors.numpy.load(data)


def test_nnx_state_with_integer_keys():
    model = nnx.Sequential(nnx.Linear(2, 3, rngs=nnx.Rngs(0)))
    restored = round_trip(nnx.state(model), "flax")
    assert_exact(restored["layers"][0]["kernel"], "flax", np.asarray(model.layers[0].kernel[...]))


@pytest.mark.parametrize(
    "wrap",
    [
        tf.Variable,
        keras.Variable,
        lambda a: nnx.Param(jax.numpy.array(a)),
        lambda a: flax.linen.Partitioned(jax.numpy.array(a), (None, None)),
        lambda a: torch.nn.Parameter(torch.tensor(a)),
        lambda a: tp.nn.Parameter(tp.tensor(a)),
        lambda a: torch.tensor(a, requires_grad=True) * 1,
        lambda a: tp.tensor(a, requires_grad=True) * 1,
        lambda a: paddle.to_tensor(a, stop_gradient=False) * 1,
        lambda a: paddle.create_parameter(
            a.shape, "float32", default_initializer=paddle.nn.initializer.Assign(a)
        ),
        lambda a: torch.tensor(a).as_subclass(type("Subclass", (torch.Tensor,), {})),
        lambda a: a.view(type("Subclass", (np.ndarray,), {})),
    ],
)
def test_variables_parameters_and_subclasses(wrap):
    check_everywhere(wrap(GRID.copy()), GRID)


def test_a_variable_may_change_after_it_is_converted():
    variable = tf.Variable(GRID)
    before = interop.convert(variable, "numpy")
    variable.assign_add(GRID)
    assert_exact(before, "numpy", GRID)


@ROUTES
@pytest.mark.parametrize(
    "array", [np.array([2**40 + 5]), np.array([-(2**31) - 1]), np.array([0.1]), np.array([0.1j])]
)
def test_jax_refuses_to_lose_values(route, array):
    with pytest.raises(ValueError, match=r"tensor 'deep\.x'.*jax_enable_x64.*narrow=True"):
        route({"deep": {"x": array}}, "jax")


@ROUTES
def test_jax_narrows_when_asked_or_when_integers_fit(route):
    narrowed = route({"x": np.array([0.1]), "i": np.array([7])}, "jax", narrow=True)
    assert_exact(narrowed["x"], "flax", np.float32([0.1]))
    with pytest.warns(UserWarning, match="'x': 1099511627781 wrapped around"):
        assert route({"x": np.array([2**40 + 5])}, "jax", narrow=True)["x"].tolist() == [5]
    with pytest.warns(UserWarning, match="'x': narrowed from uint64 to uint32") as caught:
        fitting = route({"x": np.uint64([2**32 - 1])}, "jax")
    assert_exact(fitting["x"], "flax", np.uint32([2**32 - 1]))
    assert caught[0].filename == __file__


@pytest.mark.parametrize("past", [4, 16, 32])
def test_tensorflow_computes_on_memory_that_was_not_aligned(past):
    array = aligned(GRID, past)
    assert float(tf.reduce_sum(interop.convert(array, "tf") + 1)) == 300


@pytest.mark.parametrize("target", ["torch", "paddle", "tensorplay"])
@pytest.mark.parametrize("source", ["numpy", "tensorflow", "flax"])
def test_writes_do_not_reach_immutable_memory(source, target):
    tensor = np.frombuffer(GRID.tobytes(), "f4") if source == "numpy" else make(source, GRID)
    converted = interop.convert(tensor, target)
    converted[...] = -1.0
    assert values(tensor).tobytes() == GRID.tobytes()
    assert (values(converted) == -1).all()


@pytest.mark.parametrize("source", ["tensorflow", "flax"])
def test_an_array_over_immutable_memory_is_read_only(source):
    assert not interop.convert(make(source, GRID), "numpy").flags.writeable


@pytest.mark.parametrize("target", ["numpy", "torch", "paddle", "tensorplay"])
@pytest.mark.parametrize("source", ["numpy", "torch", "paddle", "tensorplay"])
def test_writes_reach_mutable_memory(source, target):
    tensor = make(source, GRID)
    interop.convert(tensor, target)[1, 1] = -1.0
    assert values(tensor)[1, 1] == -1


def test_paddle_to_jax():
    assert float(interop.convert(paddle.to_tensor(GRID), "jax").sum()) == 276


@pytest.mark.parametrize("target", NAMES)
@pytest.mark.parametrize("source", NAMES)
def test_a_result_outlives_its_source(source, target):
    expected = sample("int32", (300, 300))
    result = interop.convert(make(source, expected), target)
    others = [make(source, np.zeros_like(expected)) for _ in range(3)]
    gc.collect(0)
    assert_exact(result, target, expected)
    assert not any(values(other).any() for other in others)


@pytest.mark.parametrize("module", [torch, tp])
def test_resizing_the_source_cannot_free_shared_memory(module):
    tensor = module.ones(4)
    shared = interop.convert(tensor, "numpy")
    with pytest.raises(RuntimeError):
        tensor.untyped_storage().resize_(1 << 20)
    assert shared.tolist() == [1] * 4


@pytest.mark.parametrize(
    ("tensor", "target", "reason"),
    [
        (GRID[::-1], "torch", "strides .* are negative"),
        (aligned(GRID, 4), "tensorflow", "not aligned to 64 bytes"),
        (aligned(GRID).T, "jax", "not contiguous"),
        (GRID.T, "paddle", "not contiguous"),
        (GRID.astype(">f4"), "tensorplay", "byte order"),
        (torch.ones(2, dtype=torch.cfloat).conj(), "numpy", "conjugated"),
        (aligned(np.arange(3)), "jax", "must become int32"),
        (aligned(sample("float8_e5m2")), "tensorflow", "no float8"),
    ],
)
def test_copy_false_says_why(tensor, target, reason):
    with pytest.raises(ValueError, match=f"tensor 'x': copy=False.*{reason}"):
        interop.convert({"x": tensor}, target, copy=False)


def test_convert_keeps_a_tree_and_its_plain_values():
    Pair = collections.namedtuple("Pair", "tensor step")
    state = torch.nn.BatchNorm1d(2).state_dict()
    result = interop.convert([state, Pair(torch.ones(1), 3), (None, "adam", 0.1)], "numpy")
    assert list(result[0]) == list(state) and result[0]._metadata == state._metadata
    assert isinstance(result[1].tensor, np.ndarray) and result[1].step == 3
    assert result[2] == (None, "adam", 0.1)
    assert isinstance(state["weight"], torch.Tensor)


def test_one_dict_may_mix_frameworks():
    tensors = {name: make(name, GRID + index) for index, name in enumerate(NAMES)}
    for index, tensor in enumerate(
        interop.TensorShare.from_dict(tensors).to_tensors("tf").values()
    ):
        assert_exact(tensor, "tensorflow", GRID + index)
    with pytest.raises(TypeError, match="'numpy': it belongs to numpy, but the backend is torch"):
        interop.serialization.torch.serialize(tensors)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: torch.eye(2).to_sparse(), "to_dense"),
        (lambda: tp.eye(2).to_sparse(), "to_dense"),
        (lambda: torch.ones(2, device="meta"), "no values"),
        (lambda: tp.ones(2, device="meta"), "no values"),
        (lambda: torch.nn.LazyLinear(2).weight, "uninitialized"),
        (lambda: torch.nested.nested_tensor([[1], [2, 3]], layout=torch.jagged), "nested"),
        (lambda: torch.zeros(2, dtype=torch.complex32), "complex32"),
        (lambda: paddle.eye(2).to_sparse_coo(2), "sparse"),
        (lambda: tf.constant("text"), "string"),
        (lambda: tf.ragged.constant([[1], [2, 3]]), "RaggedTensor"),
        (lambda: jax.random.key(0), "key"),
        (lambda: np.array([None]), "object"),
        (lambda: np.ma.masked_equal([1, 2], 1), "mask"),
        (object, "not object"),
    ],
)
def test_a_refusal_names_the_tensor(build, reason):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tensors = {"odd": build()}
    for attempt in (interop.serialize, lambda x: interop.convert(x, "numpy", copy=True)):
        with pytest.raises((TypeError, ValueError), match=f"tensor 'odd': .*{reason}"):
            attempt(tensors)


def test_traced_tensors_are_refused():
    with pytest.raises(TypeError, match="traced"):
        jax.jit(lambda x: interop.convert(x, "numpy"))(GRID)
    with pytest.raises(TypeError, match="symbolic"):
        tf.function(lambda x: interop.convert(x, "numpy"), autograph=False)(tf.ones(2))
