import argparse
import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import safetensors.torch
import torch

import tensorplay as tp
from tensorplay_serialization import _commands

SUFFIXES = [".pt", ".mega", ".safetensors"]
ROOT = Path(__file__).parents[2]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run a command line in an empty folder, check its status, and return what it printed."""
    monkeypatch.chdir(tmp_path)

    def run_command(line, status=0):
        name, *arguments = line.split()
        got = _commands.tensorplay_commands()[name](arguments)
        printed = "".join(capsys.readouterr())
        assert got == status, printed
        return printed

    return run_command


def weights():
    return {"w": tp.arange(6.0).view(2, 3) / 3, "b": tp.ones(40), "n": tp.tensor([2**60])}


def test_inspect_lists_tensors_and_values(run):
    options = argparse.Namespace(rate=float("nan"))
    tp.save({"model": weights(), "epoch\x1b": 3, "options": options}, "a.pt")
    table = run("inspect a.pt")
    assert "torch_zip: 3 tensors, 47 elements, 192 bytes" in table
    assert "model.w  float32  (2, 3)     24" in table
    assert "epoch\\x1b = 3" in table
    report = json.loads(run("inspect a.pt --json"))
    assert report["tensors"]["model.n"] == {"dtype": "int64", "shape": [1], "nbytes": 8}
    assert report["values"]["options.__class__"] == "argparse.Namespace"
    assert report["values"]["options.__state__.rate"] == "nan"
    assert "missing.pt" in run("inspect missing.pt", 2)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_damage_is_found_and_not_passed_on(run, suffix):
    tp.save(weights(), path := Path(f"a{suffix}"))
    assert "every checksum matches" in run(f"verify --strict {path}")
    path.write_bytes(path.read_bytes().replace(b"\0\0\x80\x3f" * 40, bytes(160)))
    assert "FAILED" in run(f"verify {path}", 1)
    run(f"convert {path} b.pt", 2)
    run(f"diff {path} {path}", 2)
    assert list(Path().iterdir()) == [path]


def test_verify_says_when_there_is_no_checksum(run):
    safetensors.torch.save_file({"w": torch.ones(2)}, "a.safetensors")
    assert "no checksum" in run("verify a.safetensors")
    run("verify --strict a.safetensors", 1)
    run("verify missing.pt", 2)


def test_diff_names_each_difference(run):
    shared = {"nan": tp.tensor([float("nan"), float("inf")]), "rate": float("nan")}
    tp.save(weights() | shared | {"old": 1, "step": 1}, "a.pt")
    changed = {"w": weights()["w"] + 0.25, "b": tp.ones(4), "n": tp.tensor([2**60 + 1]), "step": 2}
    tp.save(changed | shared, "b.pt")
    assert run("diff a.pt a.pt") == "0 of 7 values differ\n"
    printed = run("diff a.pt b.pt", 1)
    assert [line.partition(":")[0] for line in printed.splitlines()[:-1]] == [
        *weights(),
        "old",
        "step",
    ]
    assert "w: 6 of 6 elements differ, by up to 0.25" in printed
    assert "old: only in a.pt" in printed
    assert "w:" not in run("diff a.pt b.pt --atol 0.3", 1)


@pytest.mark.parametrize("source", SUFFIXES)
@pytest.mark.parametrize("target", SUFFIXES)
def test_convert_keeps_the_values(run, source, target):
    tp.save(weights(), f"a{source}")
    run(f"convert a{source} b{target}")
    run(f"diff a{source} b{target}")
    assert "--force" in run(f"convert a{source} b{target}", 2)
    run(f"convert a{source} out/model{target} --max-shard-size 170B")
    index = Path(f"out/model{target}.index.json")
    assert len(set(json.loads(index.read_text())["weight_map"].values())) == 2
    run(f"diff a{source} {index}")
    run(f"verify --strict {index}")


def test_convert_casts_in_place_keeping_structure_and_ties(run):
    weight, wide = tp.nn.Parameter(tp.randn(3, 2)), tp.randn(3, 400_000).t()
    tp.save(
        {"a": [weight, weight.detach()], 1: (tp.arange(2), wide, tp.eye(2).to_sparse())}, "a.pt"
    )
    run("convert a.pt a.pt --dtype bfloat16 --force")
    got = torch.load("a.pt")
    assert isinstance(got["a"][0], torch.nn.Parameter)
    assert got["a"][0].data_ptr() == got["a"][1].data_ptr()
    assert got["a"][0].tolist() == weight.bfloat16().tolist()
    assert [tensor.dtype for tensor in got[1]] == [torch.int64, torch.bfloat16, torch.bfloat16]
    assert tp.equal(tp.load("a.pt")[1][1], wide.bfloat16())


def test_convert_loses_nothing_unasked(run):
    tp.save({"model": {"w": tp.tensor([1e6])}, "epoch": 3}, "a.pt")
    assert "--tensors-only" in run("convert a.pt a.safetensors", 2)
    assert "'model.w' has values beyond" in run("convert a.pt b.pt --dtype float16", 2)
    run("convert a.pt a.safetensors --tensors-only")
    assert safetensors.torch.load_file("a.safetensors")["model.w"].item() == 1e6


def test_convert_carries_metadata(run):
    tp.save(weights(), "a.safetensors", metadata={"author": "me"})
    run("convert a.safetensors b.mega")
    assert json.loads(run("inspect b.mega --json"))["metadata"]["author"] == "me"


def test_the_entry_point_adds_the_commands(tmp_path):
    project = (ROOT / "packages/tensorplay-serialization/pyproject.toml").read_text()
    ((name, module),) = tomllib.loads(project)["project"]["entry-points"]["tensorplay"].items()
    (installed := tmp_path / "tensorplay_serialization-0.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: tensorplay-serialization\nVersion: 0\n")
    (installed / "entry_points.txt").write_text(f"[tensorplay]\n{name} = {module}\n")
    tp.save(weights(), tmp_path / "a.pt")
    command = [sys.executable, "-m", "tensorplay", "verify", "a.pt"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True).startswith("a.pt: ok")


def test_the_fuzzer_runs_every_target():
    command = [sys.executable, ROOT / "tools/fuzz_checkpoints.py", "--seconds", "0.1"]
    assert subprocess.check_output(command, text=True).count(" 0 findings") == 10
