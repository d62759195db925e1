"""Detection, indexes, devices, settings and plugins."""

import io
import json
import mmap
import os
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from checkpoint_samples import described, weights

import tensorplay as tp
from tensorplay import serialization

every_suffix = pytest.mark.parametrize("suffix", [".mega", ".safetensors", ".pt"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>", "HTML"),
        (b'{"error": 404}', "not an index"),
        (b"\1\2\3", "known format"),
    ],
)
def test_other_content_is_named(content, message):
    with pytest.raises(ValueError, match=message):
        tp.load(io.BytesIO(content))


@every_suffix
def test_content_decides_the_format(tmp_path, suffix):
    tp.save(weights(), path := tmp_path / f"a{suffix}")
    (stream := io.BytesIO(b"abc" + path.read_bytes())).seek(3)
    name = serialization.inspect_checkpoint(stream)["format"]
    assert name == suffix[1:].replace("pt", "torch_zip")
    for source in (stream, path.rename(tmp_path / "a.npz")):
        assert described(tp.load(source)) == described(weights())


def test_the_safetensors_library_reads_ours(tmp_path):
    weight = tp.arange(6.0).view(2, 3).bfloat16()
    tp.save(
        {"a": weight, "tied": weight.detach(), "t": weight.T}, path := tmp_path / "a.safetensors"
    )
    theirs, ours = safetensors.torch.load_file(path), tp.load(path)
    assert theirs["tied"].dtype == torch.bfloat16 and theirs["t"].tolist() == weight.T.tolist()
    assert ours["a"].data_ptr() == ours["tied"].data_ptr()


def test_an_index_follows_links_but_not_names_out_of_its_folder(tmp_path):
    torch.save({"w": torch.ones(2)}, blob := tmp_path / "blob")
    (folder := tmp_path / "snapshot").mkdir()
    (folder / "shard.bin").symlink_to(blob)

    def load(name, key="w"):
        (folder / "pytorch_model.bin.index.json").write_text(
            json.dumps({"weight_map": {key: name}})
        )
        return tp.load(folder)

    assert load("shard.bin")["w"].tolist() == [1, 1]
    for name in ("../blob", str(blob), "..\\blob"):
        with pytest.raises(ValueError, match="leads outside"):
            load(name)
    with pytest.raises(FileNotFoundError, match="shard 'gone' is missing"):
        load("gone")
    with pytest.raises(KeyError, match="lacks 'v'"):
        load("shard.bin", "v")
    with pytest.raises(ValueError, match="itself be an index"):
        load("pytorch_model.bin.index.json")


@every_suffix
def test_map_location(tmp_path, suffix):
    tp.save({"w": tp.ones(2)}, path := tmp_path / f"a{suffix}")
    for place in ("meta", tp.device("meta"), {"cpu": "meta"}, lambda storage, tag: "meta"):
        assert tp.load(path, place)["w"].is_meta
    for place in ("cpu:0", lambda storage, tag: storage, lambda storage, tag: tp.empty(2)):
        assert tp.load(path, place)["w"].tolist() == [1, 1]
    with pytest.raises(RuntimeError, match="cpux"):
        tp.load(path, "cpux")
    assert serialization.resolve_map_location({"cuda:0": "cpu"}, "cuda:0") == "cpu"


@every_suffix
def test_settings_take_effect(tmp_path, suffix):
    tp.save({"w": tp.ones(2)}, path := tmp_path / f"a{suffix}")
    tp.load(path, mmap=True)["w"].fill_(3)
    assert tp.load(path)["w"].tolist() == [1, 1]
    with serialization.set_default_mmap_options(mmap.MAP_SHARED):
        tp.load(path, mmap=True)["w"].fill_(3)
    assert tp.load(path, verify=False)["w"].tolist() == [3, 3]
    with serialization.skip_data():
        assert tp.load(path)["w"].tolist() == [0, 0]
        tp.save({"w": tp.ones(2)}, path)
    assert tp.load(path)["w"].tolist() == [0, 0]
    serialization.set_crc32_options(False)
    try:
        tp.save({"w": tp.ones(2)}, path)
    finally:
        serialization.set_crc32_options(True)
    assert not serialization.inspect_checkpoint(path, verify_checksums=True)["checksums_verified"]


PLUGIN = """
from tensorplay.plugins import hookimpl

@hookimpl
def tensorplay_storage_packages():
    return [(5, lambda storage: "vault:0", lambda storage, tag: storage.fill_(9))]

@hookimpl
def tensorplay_checkpoint_formats():
    from tensorplay.serialization import Format

    class Note(Format):
        name, suffixes = "note", (".note",)
        matches = lambda self, source: source.head.startswith(b"NOTE")
        load = lambda self, source, options: source.read(4, source.size - 4)
        save = lambda self, obj, stream, options: stream.write(b"NOTE" + obj)

    return [Note()]
"""
PROGRAM = """
import sys, tensorplay as tp
print("importlib.metadata" in sys.modules, "tensorplay_serialization.api" in sys.modules)
tp.save(b"hello", "a.note")
tp.save(tp.ones(1, dtype=tp.uint8), "a.mega")
print(tp.load("a.note"), tp.load("a.mega").item())
tp.serialization.register_package(1, lambda storage: None, lambda storage, tag: storage.fill_(8))
print(tp.load("a.mega").item())
"""


def test_an_installed_plugin_adds_a_format_and_tags(tmp_path):
    (tmp_path / "vault.py").write_text(PLUGIN)
    (info := tmp_path / "vault-1.dist-info").mkdir()
    (info / "entry_points.txt").write_text("[tensorplay]\nvault = vault\n")
    folders = [str(tmp_path), *map(os.path.abspath, sys.path)]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(folders)}
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM], cwd=tmp_path, env=env)
    assert printed.decode().splitlines() == ["False False", "b'hello' 9", "8"]
    assert tp.load(tmp_path / "a.mega", "cpu").item() == 1
    with pytest.raises(RuntimeError, match=r"vault:0.*map_location='cpu'"):
        tp.load(tmp_path / "a.mega")
