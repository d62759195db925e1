"""Exact tensor exchange with other frameworks, from the tensorplay-interop package."""

from typing import TYPE_CHECKING

from tensorplay._facade import Facade as _Facade

if TYPE_CHECKING:
    from tensorplay_interop import *  # noqa: F403

_facade = _Facade(__name__, "tensorplay_interop")
__getattr__, __dir__ = _facade.attribute, _facade.names
