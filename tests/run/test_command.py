"""The `tensorplay` command, and the ways in which `run` is just `python`."""

import sys
import textwrap
import types

import pytest
from launching import PYTHON, TENSORPLAY_RUN, finish, output_of

import tensorplay as tp
from tensorplay import _cli
from tensorplay.plugins import hookimpl, register

TENSORPLAY = TENSORPLAY_RUN[:-1]
DESCRIBE = """
import os, signal, sys
print(sys.argv, __name__, sys.path[0], sys.modules["__main__"].__file__, sys.stdin.read())
def fail():
    raise KeyError("gone")
exec(sys.argv[1])
"""


@pytest.fixture
def command(monkeypatch, capsys):
    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["tensorplay", *arguments])
        return _cli.main(), *capsys.readouterr()

    return call


def test_info_describes_this_installation(command):
    status, out, _ = command("info")
    rows = dict(line.split(maxsplit=1) for line in out.splitlines())
    assert (status, rows["version"]) == (0, tp.__version__)
    assert rows["ISA"].split()[0] == tp._C.active_isa()
    assert int(rows["threads"]) == tp.get_num_threads()
    assert rows["plugins"].startswith("builtin")


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ((), "a command is needed"),
        (("walk",), "no command 'walk'"),
        (("run",), "a script, -m MODULE or -c CODE is needed"),
    ],
)
def test_a_wrong_command_line_is_explained(command, arguments, reason):
    status, out, err = command(*arguments)
    assert (status, out) == (2, "") and reason in err


def test_a_plugin_adds_a_command(tmp_path):
    (tmp_path / "demo-1.dist-info").mkdir()
    (tmp_path / "demo-1.dist-info/METADATA").write_text("Name: demo\nVersion: 1\n")
    entries = "[tensorplay]\ndemo = demo\nbroken = no_such_module\n"
    (tmp_path / "demo-1.dist-info/entry_points.txt").write_text(entries)
    source = """
        from tensorplay.plugins import hookimpl

        def count(arguments):
            "Count the arguments."
            return len(arguments)

        @hookimpl
        def tensorplay_commands():
            return {"count": count}
    """
    (tmp_path / "demo.py").write_text(textwrap.dedent(source))
    assert finish(*TENSORPLAY, "count", "a", "--help", "c", cwd=tmp_path).returncode == 3
    listing = output_of(*TENSORPLAY, "--help", cwd=tmp_path)
    assert "count Count the arguments." in " ".join(listing.split())
    info = output_of(*TENSORPLAY, "info", cwd=tmp_path)
    assert ", demo" in info and "broken: ModuleNotFoundError" in info


@pytest.mark.parametrize(
    ("commands", "message"),
    [({"new": print, "run": print}, "already a command named 'run'"), ({"new": 1}, "'new': 1")],
)
def test_a_faulty_command_is_refused_whole(command, commands, message):
    plugin = types.ModuleType("faulty")
    plugin.tensorplay_commands = hookimpl(lambda: commands)
    with pytest.raises((TypeError, ValueError), match=message):
        register(plugin)
    assert command("new")[0] == 2


@pytest.mark.parametrize(
    "arguments",
    [
        ("describe.py", "pass", "-I", "--help", "two words", ""),
        ("describe.py", "sys.exit(7)"),
        ("describe.py", "fail()"),
        ("describe.py", "os.kill(os.getpid(), signal.SIGTERM)"),
        ("-m", "describe", "fail()", "-E"),
        ("-OW", "ignore::ImportWarning", "describe.py", "print(__debug__, sys.warnoptions)"),
        ("missing.py",),
    ],
)
def test_a_program_cannot_tell_run_from_python(tmp_path, arguments):
    (tmp_path / "describe.py").write_text(DESCRIBE)
    ours, theirs = (
        finish(*launcher, *arguments, cwd=tmp_path, input="typed")
        for launcher in (TENSORPLAY_RUN, PYTHON)
    )
    assert vars(ours) | {"args": None} == vars(theirs) | {"args": None}


def test_the_options_of_the_launching_interpreter_carry_over():
    program = "import sys; print(sys.flags.dont_write_bytecode, sys._xoptions)"
    launcher = (*PYTHON, "-X", "faulthandler", "-Bm", "tensorplay", "run")
    assert output_of(*launcher, "-c", program) == "1 {'faulthandler': True}\n"


@pytest.mark.parametrize(
    "launcher", [(*TENSORPLAY_RUN, "-uI"), (*PYTHON, "-E", *TENSORPLAY_RUN[1:])]
)
def test_options_that_would_reach_pytorch_are_refused(launcher):
    done = finish(*launcher, "-c", "print('ran')")
    assert (done.returncode, done.stdout) == (2, "") and "ignore PYTHONPATH" in done.stderr
