"""What is imported when, plugins, and life without core or under ``tensorplay run``."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import tensorplay_interop as interop
from tensorplay_interop import plugins

NEEDS = ["annotated_types", "ml_dtypes", "numpy", "pluggy", "pydantic", "pydantic_core"]
NEEDS += ["typing_extensions", "typing_inspection"]


def run(code, *options, path=None):
    environment = {**os.environ, "PYTHONPATH": str(path)} if path else None
    command = [sys.executable, *options, "-c", textwrap.dedent(code)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    assert done.returncode == 0, done.stderr
    return done


def folder_with(folder, module_names):
    """For ``python -S``: an installation of these modules and no others."""
    for name in module_names:
        file = Path(__import__(name).__file__)
        source = file.parent if file.stem == "__init__" else file
        (folder / source.name).symlink_to(source)
    return folder


def test_nothing_is_imported_before_it_is_needed():
    run("""
        import sys
        heavy = {"torch", "tensorflow", "keras", "paddle", "jax", "flax", "tensorplay", "pydantic"}
        import tensorplay_interop as interop, tensorplay_interop._codec
        assert not (heavy | {"numpy"}) & sys.modules.keys()
        import numpy, tensorplay_interop.serialization.tensorflow
        interop.deserialize(interop.serialize(interop.convert({"x": numpy.ones(2)}, "numpy")))
        assert not heavy & sys.modules.keys()
    """)


def test_it_works_without_core(tmp_path):
    code = """
        import importlib.util, numpy, tensorplay_interop as interop
        assert importlib.util.find_spec("tensorplay") is None
        share = interop.TensorShare.from_dict({"x": numpy.arange(6).reshape(2, 3).T})
        print(share.to_tensors("numpy")["x"].tolist())
        for backend in ("tensorplay", "paddle"):
            try:
                share.to_tensors(backend)
            except ImportError as error:
                print(error)
    """
    done = run(code, "-S", path=folder_with(tmp_path, [*NEEDS, "tensorplay_interop"]))
    result, core, paddle = done.stdout.splitlines()
    assert result == "[[0, 3], [1, 4], [2, 5]]"
    assert "packages/tensorplay-core" in core and "pip install paddlepaddle" in paddle


def test_the_facade_forwards_lazily():
    run("""
        import sys, tensorplay, tensorplay.interop
        assert "tensorplay_interop" not in sys.modules
        from tensorplay.interop import *
        from tensorplay.interop.serialization.numpy import serialize
        import tensorplay_interop as real
        assert serialize is real.serialization.numpy.serialize and convert is real.convert
        assert tensorplay.interop.serialization.torch is real.serialization.torch
        assert "TensorShare" in dir(tensorplay.interop)
    """)


def test_the_facade_says_what_to_install(tmp_path):
    code = """
        import tensorplay
        for line in (
            "tensorplay.interop.convert",
            "from tensorplay.interop import convert",
            "import tensorplay.interop.serialization",
        ):
            try:
                exec(line)
            except (AttributeError, ImportError) as error:
                print(error)
    """
    done = run(code, "-S", path=folder_with(tmp_path, ["pluggy", "tensorplay"]))
    assert done.stdout.count("needs the tensorplay-interop package") == 3


def test_torch_means_tensorplay_under_the_alias(tmp_path):
    code = f"""
        import numpy, tensorplay_interop as interop
        made = interop.convert(numpy.ones(2), "torch")
        import safetensors.torch, tensorplay, torch
        assert type(made) is tensorplay.Tensor and interop.convert(made, "pytorch") is made
        tensors = {{"x": torch.arange(6.0).reshape(2, 3).bfloat16(), "e": torch.ones(0, 2)}}
        data = interop.serialization.torch.serialize(tensors)
        assert data == interop.serialize(tensors) == interop.serialize(tensors, None, "tensorplay")
        path = {str(tmp_path / "f.safetensors")!r}
        safetensors.torch.save_file(tensors, path)
        for loaded in (
            safetensors.torch.load(data),
            safetensors.torch.load_file(path),
            interop.load(path, "torch"),
            interop.serialization.torch.deserialize(safetensors.torch.save(tensors)),
        ):
            assert all(torch.equal(loaded[k], v) for k, v in tensors.items())
            assert type(loaded["x"]) is tensorplay.Tensor and loaded["x"].dtype is torch.bfloat16
    """
    run(code, "-m", "tensorplay", "run")


SEVENTH = """
import array
import numpy as np
from tensorplay_interop.plugins import Framework, hookimpl

class Stdlib(Framework):
    name = "Stdlib"
    dtypes = {"float32", "float64"}

    def owns(self, value):
        return isinstance(value, array.array)

    def to_numpy(self, tensor):
        return np.asarray(tensor)

    def import_obstacle(self, values):
        return "an array.array owns its memory"

    def from_numpy(self, values):
        return array.array(values.dtype.char, values.tobytes())

@hookimpl
def tensorplay_interop_frameworks():
    return [Stdlib()]
"""


def test_a_seventh_framework_joins_and_a_broken_one_is_skipped(tmp_path):
    (tmp_path / "seventh.py").write_text(SEVENTH)
    (tmp_path / "broken.py").write_text("raise RuntimeError('no luck')")
    (info := tmp_path / "seventh-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: seventh\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[tensorplay_interop]\nbad = broken\ngood = seventh\n")
    code = """
        import array, numpy, tensorplay_interop as interop
        tensors = {"x": array.array("f", [1, 2])}
        assert interop.TensorShare.from_dict(tensors).to_tensors("STDLIB") == tensors
        assert interop.convert(numpy.arange(4.0)[::2], "stdlib") == array.array("d", [0, 2])
        assert interop.convert(tensors["x"], "numpy").tolist() == [1, 2]
    """
    assert "plugin 'bad': RuntimeError('no luck')" in run(code, path=tmp_path).stderr


def test_a_plugin_cannot_take_a_name_or_misspell_the_hook():
    class Impostor(plugins.Framework):
        name = "JAX"
        owns = to_numpy = from_numpy = lambda self, value: True

    class Plugin:
        @plugins.hookimpl
        def tensorplay_interop_frameworks(self):
            return [Impostor()]

    class Misspelt:
        @plugins.hookimpl
        def tensorplay_interop_framework(self): ...

    with pytest.raises(ValueError, match="'jax' is taken"):
        plugins.register(Plugin())
    with pytest.raises(Exception, match="unknown hook 'tensorplay_interop_framework'"):
        plugins.register(Misspelt())
    assert interop.convert(np.ones(1), "numpy", copy=True).tolist() == [1]
