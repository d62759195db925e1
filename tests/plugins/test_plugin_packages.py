"""`tensorplay new-backend`, and installing its package and the example plugins with pip."""

import shutil
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest
from launching import finish, output_of
from opencl_driver import require_driver

from tensorplay.plugins import get_include
from tensorplay.plugins._new_backend import main as new_backend

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_package_is_small_and_needs_none_of_our_names(capsys):
    assert new_backend(["my_npu2"]) == 0
    assert "pip install --editable ./tensorplay-my_npu2" in capsys.readouterr().out
    folder = Path("tensorplay-my_npu2")
    texts = [path.read_text() for path in folder.rglob("*") if path.is_file()]
    assert len(texts) == 6 and sum(text.count("\n") for text in texts) < 300
    project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    assert project["dependencies"] == ["numpy"]
    assert project["entry-points"] == {"tensorplay": {"my_npu2": "tensorplay_my_npu2"}}
    assert (folder / "src" / "tensorplay_my_npu2" / "kernels.py").exists()


@pytest.mark.parametrize(
    ("message", "names"),
    [
        (
            "must be a word",
            ["", "Npu", "2d", "a-b", "a b", "../a", "_a", "a_", "é", "a\n", "a" * 21],
        ),
        ("already a device type", ["cpu", "meta"]),
        ("is reserved", ["nn", "exp", "load", "class", "core", "framework", "interop"]),
        ("choose another name", ["cuda"]),
    ],
)
def test_a_bad_name_is_refused(message, names, capsys, tmp_path):
    for name in names:
        with pytest.raises(SystemExit, match="2"):
            new_backend([name])
        assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("make", [Path.mkdir, Path.touch, lambda path: path.symlink_to("absent")])
def test_what_exists_is_left_alone(make, capsys, tmp_path):
    make(tmp_path / "tensorplay-fresh")
    with pytest.raises(SystemExit, match="2"):
        new_backend(["fresh"])
    assert "./tensorplay-fresh already exists" in capsys.readouterr().err
    assert list(tmp_path.rglob("*")) == [tmp_path / "tensorplay-fresh"]


def test_a_failed_write_leaves_nothing(monkeypatch, capsys, tmp_path):
    def full(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_text", full)
    with pytest.raises(SystemExit, match="2"):
        new_backend(["fresh"])
    assert "No space left" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_the_c_example_has_the_current_header():
    (copy,) = (EXAMPLES / "tensorplay-c-kernel" / "src").rglob("tensorplay.h")
    assert copy.read_text() == Path(get_include(), "tensorplay.h").read_text()


USE = """
import tensorplay as tp
from tensorplay.testing import check_backend

for device in ("fresh", "opencl"):
    with tp.plugins.set_fallback("raise"):
        print((tp.ones(2, device=device) * 3).tolist())
report = check_backend("cpu", only="nn.functional.hardswish")
print(report.ok, report.kernels["hardswish"]["native"])
"""


def test_pip_installs_and_uninstalls_each(tmp_path, monkeypatch):
    require_driver()
    # PoCL's cache is not safe between processes.
    monkeypatch.setenv("POCL_CACHE_DIR", str(tmp_path / "pocl"))
    # An empty environment that sees this one's packages, pip and setuptools among them.
    venv.create("env", symlinks=True)
    (site,) = Path("env").glob("lib/*/site-packages")
    (site / "outer.pth").write_text(
        f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})"
    )
    python = tmp_path / "env" / "bin" / "python"
    pip, info = (
        [python, "-m", "pip", "--disable-pip-version-check"],
        [python, "-m", "tensorplay", "info"],
    )
    names = ["tensorplay-fresh", "tensorplay-opencl", "tensorplay-c-kernel"]
    new_backend(["fresh"])
    for name in names[1:]:
        shutil.copytree(EXAMPLES / name, name, ignore=shutil.ignore_patterns("build", "*.egg-info"))
    before = output_of(*info), output_of(*info, "hardswish")

    output_of(*pip, "install", "--no-build-isolation", "--no-index", *[f"./{x}" for x in names])
    assert output_of(python, "-c", USE) == "[3.0, 3.0]\n[3.0, 3.0]\nTrue ['float32']\n"
    assert "c_kernel" in output_of(*info, "hardswish")
    own_tests = finish(python, "-m", "pytest", "-k", "trains or [copies] or [exp]", cwd=names[0])
    assert "3 passed" in own_tests.stdout and own_tests.returncode == 0, own_tests.stdout

    output_of(*pip, "uninstall", "--yes", *names)
    assert [path.name for path in site.iterdir()] == ["outer.pth"]
    assert (output_of(*info), output_of(*info, "hardswish")) == before
    assert "unknown device type 'fresh'" in finish(python, "-c", USE).stderr
