"""The checkpoint subcommands of ``tensorplay``. Every ``import tensorplay`` imports this file."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable

import pluggy

hookimpl = pluggy.HookimplMarker("tensorplay")

_SUMMARIES = {
    "inspect": "List what a checkpoint holds.",
    "verify": "Check that checkpoints are whole.",
    "diff": "Compare two checkpoints, of any formats.",
    "convert": "Write a checkpoint in another format, dtype or number of files.",
}


def _command(name: str) -> Callable[[list[str]], int]:
    def run(arguments: list[str]) -> int:
        import argparse

        from tensorplay_serialization._commands.contents import FAILURES, printable

        module = importlib.import_module(f"{__name__}.{name}")
        parser = argparse.ArgumentParser(f"tensorplay {name}", description=module.__doc__)
        module.add_arguments(parser)
        try:
            status = module.run(parser.parse_args(arguments))
            sys.stdout.flush()
            return status
        except BrokenPipeError:  # as after `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        except FAILURES as error:
            print(f"{parser.prog}: error: {printable(str(error))}", file=sys.stderr)
            return 2

    run.__doc__ = _SUMMARIES[name]
    return run


@hookimpl
def tensorplay_commands() -> dict[str, Callable[[list[str]], int]]:
    return {name: _command(name) for name in _SUMMARIES}
