"""Programs and libraries written for PyTorch give its numbers under `tensorplay run`."""

import functools
import importlib.util
import json
import re
import sysconfig
import venv
from pathlib import Path

import numpy as np
import pytest
import torch
from launching import PYTHON, TENSORPLAY_RUN, finish, output_of

import tensorplay as tp

FOLDER = Path(__file__).parent
# How far a loss may be from PyTorch's. bfloat16 has three digits.
PROGRAMS = {
    **dict.fromkeys(("cnn_classifier", "gan", "lstm_tagger", "vae"), 2e-4),
    "transformer": 5e-3,
}
LIBRARIES = re.findall(r"^def use_(\w+)", (FOLDER / "libraries.py").read_text(), re.MULTILINE)


@functools.cache
def output(name, *launcher):
    return output_of(*launcher, FOLDER / f"{name}.py")


def assert_same_curve(name, launcher):
    ours, theirs = (
        [float(loss) for loss in re.findall(r"loss (\S+)", output(name, *each))]
        for each in (launcher, PYTHON)
    )
    assert len(theirs) >= 30 and np.mean(theirs[-4:]) < 0.8 * theirs[0]
    np.testing.assert_allclose(ours, theirs, rtol=PROGRAMS[name], atol=PROGRAMS[name] / 2)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_follows_pytorchs_loss_curve(name):
    assert_same_curve(name, TENSORPLAY_RUN)


def test_a_program_runs_where_there_is_no_pytorch(tmp_path):
    venv.create(tmp_path, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": tmp_path}))
    for name in ("tensorplay", "ml_dtypes", "numpy", "packaging", "pluggy", "scipy"):
        package = Path(importlib.util.find_spec(name).origin).parent
        for folder in (package, package.with_suffix(".libs")):
            if folder.exists():
                (site / folder.name).symlink_to(folder)
    python = tmp_path / "bin/python"
    assert "No module named 'torch'" in finish(python, FOLDER / "cnn_classifier.py").stderr
    assert_same_curve("cnn_classifier", [python, *TENSORPLAY_RUN[1:]])


@pytest.mark.parametrize("name", LIBRARIES)
def test_a_library_gives_its_results_under_pytorch(name):
    ours, theirs = (
        dict(map(json.loads, output("libraries", *launcher).splitlines()))[name]
        for launcher in (TENSORPLAY_RUN, PYTHON)
    )
    for results in (theirs, ours):
        assert not isinstance(results, str), results
    for (our_dtype, got), (dtype, want) in zip(ours, theirs, strict=True):
        assert (our_dtype, np.shape(got)) == (dtype, np.shape(want))
        if isinstance(want, str):
            assert got == want
        else:
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5, equal_nan=False)


@pytest.mark.parametrize("count", [16, 17, 64, 500])
def test_equal_lengths_are_packed_in_pytorchs_order(count):
    """The order decides which dropout mask each sequence draws, and so the tagger's curve."""
    lengths = [index * index % 7 + 1 for index in range(count)]
    ours, theirs = (
        lib.nn.utils.rnn.pack_padded_sequence(lib.zeros(8, count), lengths, enforce_sorted=False)
        for lib in (tp, torch)
    )
    assert ours.sorted_indices.tolist() == theirs.sorted_indices.tolist()
