"""The format: bytes, files, streams, and data that is not what it claims."""

import io
import json
import os
import struct
import threading
import tracemalloc
import weakref

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import tensorplay_interop as interop
from tensorplay_interop import _codec

TENSORS = {"z": np.arange(3, dtype=np.uint8), "a": np.eye(2), "m": np.int16([[1, -2]])}
MIB = 1 << 20


def assert_same(actual, expected):
    assert list(actual) == list(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(actual[name], array, strict=True)


def peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def resaved(data, change):
    """What another tool writes when it edits the tensors and keeps the metadata."""
    size = int.from_bytes(data[:8], "little")
    metadata = json.loads(data[8 : 8 + size])["__metadata__"]
    tensors = safetensors.numpy.load(data)
    change(tensors)
    return safetensors.numpy.save(tensors, metadata)


def test_bytes_are_repeatable_and_keep_order_and_metadata():
    metadata = {key: f'"{key}" é\n' for key in "zyxabc"}
    data = interop.serialize(TENSORS, metadata)
    assert data == interop.serialize({k: v.copy() for k, v in TENSORS.items()}, dict(metadata))
    assert_same(interop.deserialize(data), TENSORS)
    assert list(interop.TensorFile(data).metadata.items()) == list(metadata.items())


def test_every_tensor_is_aligned_in_the_file():
    for name, info in interop.TensorFile(interop.serialize(TENSORS)).tensors.items():
        assert info.offset % TENSORS[name].itemsize == 0


def test_nesting_comes_back():
    one, two = np.array(1), np.array(2)
    tree = {"a.b": {"c": one, 0: [two, (one, {})], "": []}, 'q"\\': two, 7: one}
    data = interop.serialize(tree, {"k": "v"})
    assert interop.deserialize(data) == tree
    assert list(interop.TensorFile(data)) == ["a.b.c", "a.b.0.0", "a.b.0.1.0", 'q"\\', "7"]
    assert interop.TensorFile(data).metadata == {"k": "v"}
    assert interop.deserialize(interop.serialize({"a.b": one})) == {"a.b": one}
    assert interop.deserialize(interop.serialize({})) == {}


def test_notes_that_another_tool_outdated_are_dropped():
    shared = np.ones(2)
    data = interop.serialize({"n": {"a": shared, "b": shared}, "c": np.array([1j])})
    untied = interop.deserialize(resaved(data, lambda t: t.update({"n.b": np.zeros(2)})))
    assert (untied["n"]["a"].tolist(), untied["n"]["b"].tolist()) == ([1, 1], [0, 0])
    assert untied["c"].tolist() == [1j]
    flat = interop.deserialize(resaved(data, lambda t: t.update(c=np.ones(3), new=np.ones(1))))
    assert sorted(flat) == ["c", "n.a", "n.b", "new"] and flat["c"].tolist() == [1, 1, 1]


class CountingFile(io.BytesIO):
    count = 0

    def readinto(self, buffer):
        self.count += (size := super().readinto(buffer[:1000]))
        return size


def test_reading_is_lazy_and_starts_at_the_position():
    source = CountingFile(b"junk" + interop.serialize({"big": np.zeros(MIB), **TENSORS}))
    source.seek(4)
    with interop.TensorFile(source) as file:
        assert file.tensors["big"][:2] == ("float64", (MIB,))
        np.testing.assert_array_equal(file.get_tensor("m"), TENSORS["m"])
        with pytest.raises(KeyError, match="no tensor named 'absent'"):
            file.get_tensor("absent")
    assert source.count < 500 and not source.closed
    with pytest.raises(ValueError, match="closed"):
        file.get_tensor("m")


def test_loaded_tensors_have_their_own_memory():
    data = bytearray(interop.serialize(TENSORS))
    loaded = interop.deserialize(data)
    data.clear()
    assert_same(loaded, TENSORS)
    assert loaded["a"].flags.writeable


def test_a_file_that_shrinks_gives_an_error(tmp_path):
    interop.save(TENSORS, tmp_path / "f")
    with interop.TensorFile(tmp_path / "f") as file:
        os.truncate(tmp_path / "f", 20)
        with pytest.raises(interop.FormatError, match=r"(?s)truncated.*tensor 'a'"):
            file.get_tensor("a")


def test_a_failed_save_leaves_the_old_file(tmp_path):
    path = tmp_path / "f"
    path.write_bytes(b"old")

    def failing():
        yield b"1234"
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        _codec.write(path, [_codec.Outgoing("x", "uint8", (8,), failing)])
    with pytest.raises(ValueError, match="'x' gave 4 bytes, not 8"):
        _codec.write(path, [_codec.Outgoing("x", "uint8", (8,), lambda: [b"1234"])])
    assert os.listdir(tmp_path) == ["f"] and path.read_bytes() == b"old"
    with pytest.raises(FileNotFoundError, match="absent/f"):
        interop.save(TENSORS, tmp_path / "absent" / "f")


def test_saving_follows_links_and_keeps_permissions(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.touch(0o600)
    link.symlink_to(real)
    assert interop.save(TENSORS, str(link)) == real.stat().st_size
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o600
    assert_same(interop.load(link), TENSORS)


def test_saving_to_a_named_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=interop.save, args=(TENSORS, pipe))
    writer.start()
    assert pipe.read_bytes() == interop.serialize(TENSORS)
    writer.join()


@pytest.mark.parametrize("limit", [None, 5])
def test_saving_to_any_writable_object(limit):
    received = bytearray()

    class Sink:
        def write(self, piece):
            received.extend(piece[:limit])
            return limit and min(limit, len(piece))

    interop.save(TENSORS, Sink())
    assert received == interop.serialize(TENSORS)


def test_saving_an_iterator_holds_one_tensor(tmp_path):
    earlier = []

    def fresh(array):
        assert all(reference() is None for reference in earlier)
        earlier.append(weakref.ref(copy := array.copy()))
        return copy

    interop.save(((k, fresh(v)) for k, v in TENSORS.items()), tmp_path / "f", {"k": "v"})
    assert (tmp_path / "f").read_bytes() == interop.serialize(TENSORS, {"k": "v"})


@pytest.mark.parametrize("view", [lambda a: a, lambda a: a.T])
def test_memory_is_one_payload_for_bytes_and_none_for_files(view, tmp_path):
    tensors = {"x": view(np.ones((2048, 2048)))}
    data = interop.serialize(tensors)
    assert peak_bytes(lambda: interop.serialize(tensors)) < 1.1 * len(data)
    assert peak_bytes(lambda: interop.deserialize(data)) < 1.1 * len(data)
    assert peak_bytes(lambda: interop.save(tensors, tmp_path / "f")) < 0.1 * len(data)


def circular():
    tree = {}
    tree["self"] = tree
    return tree


@pytest.mark.parametrize(
    ("tensors", "metadata", "error", "message"),
    [
        ([np.ones(1)], None, TypeError, "must be a dict"),
        ({"x": 1.5}, None, TypeError, "'x': expected a tensor"),
        ({1.5: np.ones(1)}, None, TypeError, "keys must be strings or integers"),
        ({"a.b": np.ones(1), "a": {"b": np.ones(1)}}, None, ValueError, "duplicate"),
        ({"__metadata__": np.ones(1)}, None, ValueError, "reserves"),
        ({"\ud800": np.ones(1)}, None, ValueError, "valid Unicode"),
        (circular(), None, ValueError, "circular"),
        (TENSORS, {"step": 3}, TypeError, "'step': 3"),
        (TENSORS, "text", TypeError, "metadata must be a dict"),
        (TENSORS, {"tensorplay.tree": ""}, ValueError, "reserved"),
        (TENSORS, {"tensorplay.tied:a": "z"}, ValueError, "reserved"),
    ],
)
def test_bad_input_is_refused_before_any_write(tensors, metadata, error, message):
    sink = io.BytesIO()
    with pytest.raises(error, match=message):
        interop.save(tensors, sink, metadata)
    assert sink.getvalue() == b""


def crafted(header, data_bytes=0):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + bytes(data_bytes)


def entry(start, end, shape=None, dtype="U8"):
    shape = [end - start] if shape is None else shape
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


ENTRY = json.dumps(entry(0, 1)).encode()
INVALID = {
    "no bytes": (b"", "truncated"),
    "cut header": (crafted({"a": entry(0, 1)})[:-3], "truncated"),
    "cut data": (crafted({"a": entry(0, 4)}, 3), "'a': truncated"),
    "huge header": (struct.pack("<Q", 2**63) + b"{}", "too large"),
    "huge tensor": (crafted({"a": entry(0, 2**50)}, 3), "'a': .*out of range"),
    "huge shape": (crafted({"a": entry(0, 0, [2**62, 2**62, 0])}), "'a': .*too large"),
    "overlap": (crafted({"a": entry(0, 4), "b": entry(2, 6)}, 6), "'b' overlaps tensor 'a'"),
    "gap": (crafted({"a": entry(0, 1), "b": entry(2, 3)}, 3), "'b': a gap"),
    "trailing data": (crafted({"a": entry(0, 1)}, 2), "belong to none"),
    "backwards": (crafted({"a": entry(4, 0, [4])}, 4), "'a': data_offsets"),
    "wrong size": (crafted({"a": entry(0, 4, [2], "F32")}, 4), "'a': .*takes 8 bytes"),
    "negative dim": (crafted({"a": entry(0, 1, [-1, -1])}, 1), "'a': a shape"),
    "bool dim": (crafted({"a": entry(0, 1, [True])}, 1), "'a': a shape"),
    "half a byte": (crafted({"a": entry(0, 1, [3], "F4")}, 1), "'a': .*whole bytes"),
    "unknown dtype": (crafted({"a": entry(0, 1, dtype="F7")}, 1), "'a': unknown dtype 'F7'"),
    "missing field": (crafted({"a": {"dtype": "U8"}}), "'a': expected dtype"),
    "repeated field": (crafted(b'{"a":{"shape":[1],' + ENTRY[1:] + b"}", 1), "given twice"),
    "deep": (crafted(b'{"a":' + b"[" * MIB), "'a': .*nested too deeply"),
    "wide": (crafted(b'{"a":[' + b"{}," * (MIB // 3) + b"{}]}"), "'a': .*4096 characters"),
    "not an object": (crafted([]), "expected '{'"),
    "trailing comma": (crafted(b'{"a":' + ENTRY + b",}", 1), "expected a string"),
    "trailing text": (crafted(b"{} x"), "expected its end"),
    "not UTF-8": (crafted(b'{"\xff":1}'), "not UTF-8"),
    "half a surrogate": (crafted(b'{"\\ud800":' + ENTRY + b"}", 1), "valid string"),
    "numeric metadata": (crafted({"__metadata__": {"k": 1}}), "expected a string"),
}
# The safetensors library opens these.
AMBIGUOUS = {
    "duplicate": (crafted(b'{"a":%s,"a":%s}' % (ENTRY, ENTRY), 1), "duplicate name 'a'"),
    "deep tree": (crafted({"__metadata__": {"tensorplay.tree": "[" * 10**5}}), "tensorplay.tree"),
    "odd tree": (crafted({"__metadata__": {"tensorplay.tree": '["dict","a"]'}}), "tensorplay.tree"),
}


@pytest.mark.parametrize("case", [*INVALID, *AMBIGUOUS])
def test_bad_data_is_refused_with_no_large_allocation(case):
    data, message = {**INVALID, **AMBIGUOUS}[case]
    interop.deserialize(crafted({}))

    def attempt():
        with pytest.raises(interop.FormatError, match=message):
            interop.deserialize(data)

    assert peak_bytes(attempt) < 3 * len(data) + MIB


@pytest.mark.parametrize("case", INVALID)
def test_the_safetensors_library_refuses_the_same(case):
    with pytest.raises(safetensors.SafetensorError):
        safetensors.deserialize(INVALID[case][0])


def test_damaged_headers_are_judged_as_the_safetensors_library_judges_them():
    data, random = interop.serialize(TENSORS, {"k": "v"}), np.random.default_rng(0)
    verdicts = set()
    for _ in range(3000):
        damaged = bytearray(data)
        damaged[random.integers(len(data) - 39)] = random.choice(list(b' ",:{}[]0129-.e\\\0'))
        try:
            expected = {k: v["data"] for k, v in safetensors.deserialize(bytes(damaged))}
        except safetensors.SafetensorError:
            expected = None
        try:
            actual = {k: v.tobytes() for k, v in interop.deserialize(damaged).items()}
        except interop.FormatError:
            actual = None
        assert actual == expected, damaged
        verdicts.add(actual is None)
    assert verdicts == {True, False}


def test_unusual_but_valid_headers():
    spaced = b' {\n"__metadata__" : null , "a" : {"extra":{"x":[]},' + ENTRY[1:] + b"}\t"
    assert interop.deserialize(crafted(spaced, 1))["a"].tolist() == [0]
    flags = interop.deserialize(crafted({"a": entry(0, 2, dtype="BOOL")}) + b"\x00\x07")["a"]
    assert flags.tobytes() == b"\x00\x01"
    file = interop.TensorFile(crafted({"a": entry(0, 1, [2], "F4")}, 1))
    assert file.tensors["a"].dtype == "float4_e2m1fn"
    with pytest.raises(TypeError, match="'a': numpy has no dtype float4_e2m1fn"):
        file.get_tensor("a")


def test_small_and_large_tensors_load_aligned_and_apart():
    sizes = [3, 0, 5 * MIB, 1, *[3 * MIB + 1] * 12, 0, 4 * MIB, 7]
    tensors = {f"t{index}": np.full(size, index, np.uint8) for index, size in enumerate(sizes)}
    loaded = interop.deserialize(interop.serialize(tensors))
    assert all(np.array_equal(loaded[name], array) for name, array in tensors.items())
    assert all(array.ctypes.data % 64 == 0 for array in loaded.values() if array.size)
