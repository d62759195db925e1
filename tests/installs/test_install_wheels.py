"""The routes that need no compiler, given the wheels that `make wheels` has built."""

import shutil
import sys
import zipfile

import pytest
from installing import HERE, PARTS, ROOT, VERSION, Environment, strangers_wheel

WHEELS = ROOT / "dist/wheels"


def core_wheel():
    (wheel,) = WHEELS.glob("tensorplay_core-*.whl")
    return wheel


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("whole"))
    wheels = shutil.copytree(WHEELS, environment.folder / "wheels")
    environment.pip("install", "--find-links", wheels, f"tensorplay-framework=={VERSION}")
    shutil.rmtree(wheels)
    shutil.copy(HERE / "typed_script.py", environment.folder)
    return environment


@pytest.fixture(scope="module")
def core_alone(tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("core"))
    environment.pip("install", core_wheel())
    return environment


def test_a_folder_of_wheels(whole):
    whole.check(*PARTS, framework=True)


def test_a_script_runs_and_passes_mypy(whole):
    whole.run(whole.python, "typed_script.py")
    mypy = (sys.executable, "-m", "mypy", "--strict", "--python-executable", whole.python)
    whole.run(*mypy, "typed_script.py")


def test_a_script_passes_pyright(whole):
    whole.run(sys.executable, "-m", "pyright", "--pythonpath", whole.python, "typed_script.py")


def test_core_alone(core_alone):
    core_alone.check("core")


@pytest.mark.parametrize(
    ("code", "package"),
    [
        ("tp.save(tp.ones(1), 'one.pt')", "tensorplay-serialization"),
        ("from tensorplay.interop import convert", "tensorplay-interop"),
        ("assert not tp.cuda.is_available(); tp.ones(1).cuda()", "tensorplay-cuda"),
    ],
)
def test_core_alone_names_a_missing_package(core_alone, code, package):
    said = core_alone.run(
        core_alone.python, "-c", f"import tensorplay as tp; {code}", succeeds=False
    )
    assert package in said.splitlines()[-1]


def test_interop_alone(tmp_path):
    environment = Environment(tmp_path)
    environment.variables["CXX"] = "false"
    environment.pip(
        "install", shutil.copytree(ROOT / "packages/tensorplay-interop", tmp_path / "it")
    )
    environment.check("interop")


def test_the_other_tensorplay_is_noticed(tmp_path):
    environment = Environment(tmp_path)

    def on_import():
        return environment.run(environment.python, "-c", "import tensorplay")

    environment.pip("install", "--no-deps", core_wheel())
    environment.pip("install", strangers_wheel(tmp_path, "tensorplay", "1.0.0"))
    assert "tensorplay-1.0.0 is an unrelated project" in on_import()
    assert environment.run(environment.python, "-c", "import json") == ""
    environment.pip("uninstall", "--yes", "tensorplay")
    assert "files of tensorplay-core are missing" in on_import()
    environment.pip("install", "--no-deps", "--force-reinstall", core_wheel(), "pluggy")
    assert on_import() == ""


def test_the_core_wheel_is_small_and_passes_auditwheel(tmp_path):
    Environment(tmp_path).run(sys.executable, "-m", "auditwheel", "repair", core_wheel())
    (repaired,) = tmp_path.glob("wheelhouse/*manylinux*.whl")
    assert repaired.stat().st_size < 10_000_000
    with zipfile.ZipFile(repaired) as wheel:
        libraries = [name for name in wheel.namelist() if ".so" in name]
    assert [name.partition(".")[0] for name in libraries] == ["tensorplay/_C"]


@pytest.mark.slow
def test_an_example_with_the_latest_of_its_extra(tmp_path):
    """In the other tests, transformers holds these libraries back."""
    environment = Environment(tmp_path)
    environment.pip("install", "--find-links", WHEELS, f"tensorplay-framework[hub]=={VERSION}")
    script = ROOT / "examples/generate.py"
    assert "one, two, and a half" in environment.run(environment.python, script, "one, two,")
