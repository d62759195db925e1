"""Every framework to every framework, in every dtype, by bytes, by file and by convert."""

import jax
import numpy as np
import paddle
import pytest
import safetensors
import safetensors.torch
import tensorflow as tf
from interop_frameworks import DTYPES, LACKS, NAMES, address, assert_exact, make, sample

import tensorplay_interop as interop

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SOURCES = [(name, dtype) for name in NAMES for dtype in DTYPES if (name, dtype) not in LACKS]
SHAPES = {"matrix": (4, 6), "scalar": (), "empty": (2, 0, 3)}


def by_bytes(tensors, source, target, folder):
    data = getattr(interop.serialization, source).serialize(tensors)
    return getattr(interop.serialization, target).deserialize(data)


def by_file(tensors, source, target, folder):
    interop.save(tensors, folder / "tensors.safetensors")
    return interop.load(folder / "tensors.safetensors", target)


def by_convert(tensors, source, target, folder):
    return interop.convert(tensors, target)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("matrix")


@pytest.mark.parametrize("route", [by_bytes, by_file, by_convert])
@pytest.mark.parametrize("target", NAMES)
@pytest.mark.parametrize(("source", "dtype"), SOURCES)
def test_every_cell(source, dtype, target, route, folder):
    expected = {name: sample(dtype, shape) for name, shape in SHAPES.items()}
    tensors = {name: make(source, array) for name, array in expected.items()}
    stays = route is by_convert and source == target
    with jax.enable_x64():
        if (target, dtype) in LACKS:
            with pytest.raises(TypeError, match=f"'matrix'.* has no dtype {dtype}"):
                route(tensors, source, target, folder)
            return
        if (target, dtype) == ("paddle", "uint16") and not stays:
            with pytest.warns(UserWarning, match="widened from uint16 to int32"):
                result = route(tensors, source, target, folder)
            expected = {name: array.astype(np.int32) for name, array in expected.items()}
        else:
            result = route(tensors, source, target, folder)
    assert list(result) == list(expected)
    for name, array in expected.items():
        assert_exact(result[name], target, array)


@pytest.mark.parametrize(("framework", "dtype"), sorted(LACKS))
def test_a_refused_dtype_is_one_that_the_framework_lacks(framework, dtype):
    namespaces = [paddle] if framework == "paddle" else [tf, tf.dtypes.experimental]
    assert not any(hasattr(namespace, dtype) for namespace in namespaces)


@pytest.mark.parametrize("target", NAMES)
@pytest.mark.parametrize("source", NAMES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool", "complex64"])
def test_memory_is_shared_or_copied_as_asked(source, target, dtype):
    expected = sample(dtype)
    tensor = interop.convert(make(source, expected), source, copy=True)
    shared = interop.convert(tensor, target, copy=False)
    copied = interop.convert(tensor, target, copy=True)
    default = interop.convert(tensor, target)
    would_expose = source in ("tensorflow", "flax") and target in ("torch", "paddle", "tensorplay")
    assert address(shared) == address(tensor) != address(copied)
    assert (address(default) == address(tensor)) == (not would_expose)
    for result in (shared, copied, default):
        assert_exact(result, target, expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_safetensors_library_reads_ours(dtype, folder):
    expected = sample(dtype)
    path = folder / "ours.safetensors"
    interop.save({"odd": sample("uint8", (3,)), "x": expected}, path, {"by": "us"})
    if dtype == "complex128":
        expected = expected.view(np.float64).reshape(4, 6, 2)
    with safetensors.safe_open(path, "pt") as file:
        assert file.metadata()["by"] == "us"
        assert_exact(file.get_tensor("x"), "torch", expected)


@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES if dtype != "complex128"])
def test_we_read_and_write_what_the_safetensors_library_writes(dtype):
    tensors = {"x": make("torch", sample(dtype))}
    data = safetensors.torch.save(tensors, {"by": "them"})
    assert_exact(interop.deserialize(data)["x"], "numpy", sample(dtype))
    assert interop.TensorFile(data).metadata == {"by": "them"}
    assert interop.serialize(tensors, {"by": "them"}) == data
