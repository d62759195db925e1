"""Installs the finder of ``torch``, and then runs the ``sitecustomize`` that this one hides."""

import os
import sys

import _tensorplay_torch_finder  # type: ignore[import-not-found]

_tensorplay_torch_finder.install()

_folder = os.path.dirname(__file__)
_place = sys.path.index(_folder)
del sys.path[_place], sys.modules[__name__]
try:
    __import__(__name__)  # if there is no other, `site` expects the error
finally:
    sys.path.insert(_place, _folder)
