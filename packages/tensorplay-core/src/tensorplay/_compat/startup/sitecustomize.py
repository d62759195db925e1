"""Keeps the ``torch`` of this folder ahead of any that a program puts earlier on ``sys.path``.

Every Python process under ``tensorplay run`` runs this as it starts, so it imports nothing.
"""

import os
import sys

_FOLDER = os.path.dirname(__file__)


class _TorchFinder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name != "torch":
            return None
        from importlib.machinery import PathFinder

        return PathFinder.find_spec(name, [_FOLDER])


def _run_the_one_that_this_hides() -> None:
    place = sys.path.index(_FOLDER)
    del sys.path[place], sys.modules[__name__]
    try:
        __import__(__name__)  # if there is none, `site` expects the error
    finally:
        sys.path.insert(place, _FOLDER)


sys.meta_path.insert(0, _TorchFinder())  # type: ignore[arg-type]
_run_the_one_that_this_hides()
