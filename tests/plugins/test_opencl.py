"""The example OpenCL backend, on PoCL."""

import ast
import re
from pathlib import Path

import pytest
from launching import PYTHON, finish, output_of
from opencl_driver import require_driver

import tensorplay as tp

EXAMPLES = Path(__file__).parents[2] / "examples"
SOURCE = EXAMPLES / "tensorplay-opencl" / "src"


@pytest.fixture
def installed(tmp_path):
    """Options for a process that finds it, and a generated backend, through their entry points."""
    output_of(*PYTHON, "-m", "tensorplay", "new-backend", "npu", cwd=tmp_path)
    (tmp_path / "both-1.dist-info").mkdir()
    (tmp_path / "both-1.dist-info" / "entry_points.txt").write_text(
        "[tensorplay]\nopencl = tensorplay_opencl\nnpu = tensorplay_npu\n"
    )
    return {
        "cwd": tmp_path,
        "PYTHONPATH": f"{tmp_path}:{tmp_path}/tensorplay-npu/src:{SOURCE}",
        "POCL_CACHE_DIR": str(tmp_path / "pocl"),
        "POCL_DEVICES": "pthread pthread",
        "POCL_MAX_PTHREAD_COUNT": "1",
    }


def test_it_works_beside_a_generated_backend(installed, tmp_path):
    require_driver()
    cases = Path(__file__).with_name("opencl_cases.py")
    done = finish(*PYTHON, "-m", "pytest", "-p", "no:cacheprovider", cases, **installed)
    assert done.returncode == 0, done.stdout + done.stderr

    # This process has no such plugin.
    with pytest.raises(RuntimeError, match=r"opencl.*map_location='cpu'"):
        tp.load(tmp_path / "opencl.pt")
    weights = tp.load(tmp_path / "opencl.pt", map_location="cpu")["model"]
    tp.testing.assert_close(dict(weights), tp.load(tmp_path / "weights.pt"), rtol=0, atol=0)


def test_work_on_the_cpu_does_not_load_the_driver(installed):
    program = """if True:
        import sys, tensorplay as tp
        tp.manual_seed(0)
        tp.nn.Linear(2, 2)(tp.randn(2)).sum().backward()
        tp.save(tp.ones(2), "x.pt"), tp.load("x.pt")
        print(tp.opencl.__name__, "pyopencl" in sys.modules)"""
    assert output_of(*PYTHON, "-c", program, **installed) == "tensorplay.opencl False\n"


def test_it_says_when_it_has_no_driver(installed, tmp_path):
    (tmp_path / "pyopencl.py").write_text("raise ImportError('no loader')")
    program = (
        "import tensorplay as tp; print(tp.opencl.is_available()); tp.ones(1, device='opencl')"
    )
    done = finish(*PYTHON, "-c", program, **installed)
    assert done.stdout == "False\n" and "pyopencl cannot be imported: no loader" in done.stderr


def test_it_says_when_the_driver_is_too_old(installed, tmp_path):
    (tmp_path / "pyopencl.py").write_text("""if True:
        from types import SimpleNamespace as Made
        device = Made(version="OpenCL 3.0 PoCL HSTR: pthread-x86_64-unknown-linux-gnu-generic")
        get_platforms = lambda: [Made(get_devices=lambda: [device])]""")
    program = "import tensorplay as tp; tp.ones(1, device='opencl')"
    assert "too old for the processor" in finish(*PYTHON, "-c", program, **installed).stderr


def test_it_uses_only_public_names():
    for path in SOURCE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute | ast.Import | ast.ImportFrom):
                assert not re.search(r"(?<!self)[. ]_[A-Za-z]", ast.unparse(node)), path


@pytest.mark.slow
def test_the_whole_training_script(installed):
    require_driver()

    def losses(device):
        script = [EXAMPLES / "train_gpt.py", "--steps", "20", "--device", device]
        output = output_of(*PYTHON, *script, TENSORPLAY_FALLBACK="raise", **installed)
        return [float(each) for each in re.findall(r"validation loss (\S+)", output)]

    expected = losses("cpu")
    assert len(expected) == 6 and losses("opencl") == pytest.approx(expected, abs=0.005)
