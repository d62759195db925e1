"""An old checkpoint outlives a failed save, and damage never passes unnoticed."""

import contextlib
import io
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from checkpoint_samples import described, training_state, weights

import tensorplay as tp

every_suffix = pytest.mark.parametrize("suffix", [".mega", ".safetensors", ".pt"])


def sample(suffix):
    return weights() if suffix == ".safetensors" else training_state()


def save_past_a_size_limit(path, handler):
    source = f"""
import resource, signal, sys, tensorplay as tp
save, big = tp.save, {{"big": tp.ones(1 << 20)}}
sys.dont_write_bytecode = True
signal.signal(signal.SIGXFSZ, {handler})
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
save(big, sys.argv[1])
"""
    return subprocess.run([sys.executable, "-c", source, path], capture_output=True, text=True)


@every_suffix
def test_a_kill_midway_leaves_the_old_file(tmp_path, suffix):
    tp.save(weights(), path := tmp_path / f"a{suffix}")
    assert save_past_a_size_limit(path, "signal.SIG_DFL").returncode == -signal.SIGXFSZ
    assert described(tp.load(path)) == described(weights())


@every_suffix
def test_running_out_of_space_leaves_only_the_old_file(tmp_path, suffix):
    tp.save(weights(), path := tmp_path / f"a{suffix}")
    assert "OSError" in save_past_a_size_limit(path, "signal.SIG_IGN").stderr
    assert described(tp.load(path)) == described(weights())
    assert os.listdir(tmp_path) == [path.name]


@every_suffix
def test_an_unsavable_object_leaves_only_the_old_file(tmp_path, suffix):
    tp.save(weights(), path := tmp_path / f"a{suffix}")
    with pytest.raises(TypeError):
        tp.save({"a": tp.ones(2), "b": (x for x in ())}, path)
    assert described(tp.load(path)) == described(weights())
    assert os.listdir(tmp_path) == [path.name]


@every_suffix
def test_saving_over_a_mapped_file_keeps_its_link_and_mode(tmp_path, suffix):
    tp.save({"a": tp.ones(5000)}, real := tmp_path / f"real{suffix}")
    real.chmod(0o640)
    (link := tmp_path / f"link{suffix}").symlink_to(real)
    mapped = tp.load(link, mmap=True)["a"]
    tp.save({"a": mapped[:3] * 2}, link)
    assert mapped.sum() == 5000 and tp.load(real)["a"].tolist() == [2, 2, 2]
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("suffix", [".mega", ".pt"])
def test_no_flip_or_cut_changes_the_result_silently(tmp_path, suffix):
    options = {"alignment": 16} if suffix == ".mega" else {}
    tp.save(sample(suffix), path := tmp_path / f"a{suffix}", **options)
    data, expected = path.read_bytes(), described(sample(suffix))
    for at, byte in enumerate(data):
        flips = [data[:at] + bytes([byte ^ mask]) + data[at + 1 :] for mask in (1, 255)]
        for damaged in (*flips, data[:at]):
            with contextlib.suppress(tp.serialization.CheckpointError, pickle.UnpicklingError):
                assert described(tp.load(io.BytesIO(damaged))) == expected, at


@pytest.mark.parametrize("checksum", ["crc32", "sha256"])
@pytest.mark.parametrize("suffix", [".mega", ".safetensors"])
def test_damaged_data_are_named_and_can_be_salvaged(tmp_path, suffix, checksum):
    tp.save({"w": tp.zeros(3, dtype=tp.uint8)}, path := tmp_path / f"a{suffix}", checksum=checksum)
    assert tp.serialization.inspect_checkpoint(path, verify_checksums=True)["checksums_verified"]
    path.write_bytes(path.read_bytes()[:-1] + b"\x05")
    for options in ({}, {"mmap": True, "verify": True}):
        with pytest.raises(ValueError, match="checksum mismatch in 'w'"):
            tp.load(path, **options)
    with pytest.raises(ValueError, match="checksum mismatch in 'w'"):
        tp.serialization.inspect_checkpoint(path, verify_checksums=True)
    assert tp.load(path, verify=False)["w"].tolist() == [0, 0, 5]


@every_suffix
def test_files_of_the_first_release_open(suffix):
    stored = Path(__file__).parent / "stored" / f"version_1{suffix}"
    assert described(tp.load(stored)) == described(sample(suffix))


@every_suffix
def test_equal_input_gives_equal_bytes(tmp_path, suffix):
    for name in "ab":
        tp.save(sample(suffix), tmp_path / f"{name}{suffix}")
    assert (tmp_path / f"a{suffix}").read_bytes() == (tmp_path / f"b{suffix}").read_bytes()


@every_suffix
def test_saved_and_loaded_tensors_stay_resizable(tmp_path, suffix):
    tp.save({"a": (saved := tp.ones(2))}, path := tmp_path / f"a{suffix}")
    for tensor in (saved, tp.load(path)["a"]):
        assert tensor.resize_(100)[:2].tolist() == [1, 1]


def test_lent_memory_outlives_a_resize():
    tensor = tp.full((1 << 22,), 7, dtype=tp.uint8)
    view = tp._storage.lend(tensor.untyped_storage())
    tensor.untyped_storage().resize_(8)
    del tensor
    tp.zeros(1 << 22, dtype=tp.uint8)
    assert view == bytes([7]) * (1 << 22)
