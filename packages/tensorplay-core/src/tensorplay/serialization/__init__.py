"""Saving and loading checkpoints, from the tensorplay-serialization package."""

from typing import TYPE_CHECKING

from tensorplay._facade import Facade as _Facade

if TYPE_CHECKING:
    from tensorplay_serialization.api import *  # noqa: F403

_facade = _Facade(__name__, "tensorplay_serialization")
__getattr__, __dir__ = _facade.attribute, _facade.names
