"""``tensorplay run``.

It becomes a new interpreter, so ``sys.argv``, ``__main__``, tracebacks, signals and the exit status
are Python's own.
"""

from __future__ import annotations

import os
import sys

from tensorplay._compat import pass_to_children

_USAGE = "usage: tensorplay run [PYTHON OPTION ...] (SCRIPT | -m MODULE | -c CODE) [ARGUMENT ...]"


def run(arguments: list[str]) -> int:
    if arguments[:1] in (["-h"], ["--help"]):
        print(f"{_USAGE}\n\nRuns the program as python does, but `import torch` gives TensorPlay.")
        return 0
    if not arguments:
        return _refuse("a script, -m MODULE or -c CODE is needed")
    # Those of `python -u -m tensorplay` are the user's; those of a script's #! line are not.
    inherited, is_module = _python_options(sys.orig_argv[1:])
    inherited = inherited if is_module else []
    for option in inherited + _python_options(arguments)[0]:
        if option in ("-E", "-I"):
            return _refuse(f"{option} makes Python ignore PYTHONPATH, which carries the alias")
    pass_to_children()
    command = [sys.executable, *inherited, *arguments]
    if os.name == "nt":  # where exec would not keep the process
        import subprocess

        return subprocess.call(command)
    sys.stdout.flush()
    os.execv(sys.executable, command)


def _refuse(problem: str) -> int:
    print(f"{_USAGE}\ntensorplay run: error: {problem}", file=sys.stderr)
    return 2


def _python_options(arguments: list[str]) -> tuple[list[str], bool]:
    """The interpreter's own options on a command line, one by one, and whether ``-m`` ends them."""
    options: list[str] = []
    words = iter(arguments)
    for word in words:
        if word == "--check-hash-based-pycs":
            options += [word, next(words, "")]
            continue
        if word == "-" or word.startswith("--") or not word.startswith("-"):
            break
        for end, letter in enumerate(word[1:], 2):
            if letter in "cm":
                return options, letter == "m"
            if letter in "WX":
                options.append(f"-{letter}{word[end:] or next(words, '')}")
                break
            options.append(f"-{letter}")
    return options, False
