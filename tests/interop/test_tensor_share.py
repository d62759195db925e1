"""TensorShare, TensorProcessor, Backend and require_backend."""

import asyncio
import base64
import inspect

import numpy as np
import pydantic
import pytest

from tensorplay_interop import Backend, FormatError, TensorProcessor, TensorShare, require_backend

TENSORS = {"embeddings": np.zeros((1, 1), np.float32)}
PAYLOAD = (
    "SAAAAAAAAAB7ImVtYmVkZGluZ3MiOnsiZHR5cGUiOiJGMzIiLCJzaGFwZSI6WzEsMV0sImRhdGFfb2Zmc2V0cyI6WzAsNF19"
    "fSAgICAgICAAAAAA"
)


def test_the_known_payload():
    share = TensorShare.from_dict(TENSORS)
    assert share.model_dump_json() == f'{{"tensors":"{PAYLOAD}","size":84}}'
    assert TensorShare.model_validate_json(share.model_dump_json()) == share
    assert share.size_as_str == "84B"
    assert TensorProcessor.serialize(TENSORS, backend=Backend.NUMPY) == (PAYLOAD.encode(), 84)
    assert TensorProcessor.deserialize(PAYLOAD, "numpy") == share.to_tensors("numpy") == TENSORS


@pytest.mark.parametrize("count", [1, 2, 3])
def test_size_counts_decoded_bytes_and_metadata_reads_back(count):
    share = TensorShare.from_dict({"x": np.ones(count, np.uint8)}, {"step": "3"})
    assert share.size == len(base64.b64decode(share.tensors))
    assert share.open().metadata == {"step": "3"}
    assert share.open().tensors["x"].shape == (count,)


def test_the_model_is_frozen():
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        TensorShare.from_dict(TENSORS).size = 1


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tensors": PAYLOAD}, "size\n  Field required"),
        ({"tensors": PAYLOAD, "size": 84, "more": 1}, "Extra inputs"),
        ({"tensors": PAYLOAD, "size": 2**60}, "decodes to 84 bytes"),
        ({"tensors": "AA!A", "size": 3}, "invalid base64: b'!' at 2"),
        ({"tensors": "AA==AAAA", "size": 6}, "invalid base64: b'=' at 2"),
        ({"tensors": "AAAAA", "size": 3}, "not a multiple of 4"),
    ],
)
def test_bad_fields(fields, message):
    with pytest.raises(pydantic.ValidationError, match=message):
        TensorShare(**fields)


def test_bad_payloads():
    for text in ("AA!A", "é", PAYLOAD[:-1]):
        with pytest.raises(FormatError, match="invalid base64"):
            TensorProcessor.deserialize(text, "numpy")
    with pytest.raises(FormatError, match="truncated"):
        TensorShare(tensors=PAYLOAD[:-4], size=81).to_tensors("numpy")


@pytest.mark.parametrize(
    ("tensors", "backend", "error", "message"),
    [
        (np.ones(2), None, TypeError, "must be a dict"),
        (TENSORS, 3, TypeError, "backend must be a string or a Backend, not int"),
        ({}, None, ValueError, "empty"),
        (TENSORS, "theano", ValueError, "unknown backend 'theano'; expected one of flax, numpy"),
    ],
)
def test_bad_arguments(tensors, backend, error, message):
    with pytest.raises(error, match=message):
        TensorShare.from_dict(tensors, backend=backend)


def test_backend_names():
    assert [member.value for member in Backend] == [member.name.lower() for member in Backend]
    spellings = {"JAX": "flax", "Paddle": "paddlepaddle", "tf": "tensorflow", "PyTorch": "torch"}
    share = TensorShare.from_dict(TENSORS)
    for spelling, name in {**spellings, "NumPy": "numpy", "TENSORPLAY": "tensorplay"}.items():
        assert Backend(spelling) == name
        (spelt,), (plain,) = (share.to_tensors(key).values() for key in (spelling, Backend(name)))
        assert type(spelt) is type(plain)
    with pytest.raises(ValueError, match="theano"):
        Backend("theano")


def test_require_backend():
    @require_backend("numpy", "absent_one", "absent_two.part")
    def needy(): ...

    @require_backend("numpy")
    async def double(value):
        return 2 * value

    with pytest.raises(
        ImportError, match=r"`needy` requires absent_one, absent_two; run `pip inst"
    ):
        needy()
    assert inspect.iscoroutinefunction(double) and asyncio.run(double(value=2)) == 4
