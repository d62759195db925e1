"""What plugins offer, asked of each one on the first save or load after it registers."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from tensorplay.plugins import _manager

Item = TypeVar("Item")


class Offers(Generic[Item]):
    """The items that one hook returns. A plugin whose answer fails ``check`` is skipped."""

    def __init__(self, hook: str, check: Callable[[Any], Item]) -> None:
        self._hook, self._check = hook, check
        self._answers: dict[Any, list[Item]] = {}
        self._lock = threading.RLock()

    def __call__(self) -> list[Item]:
        found: list[Item] = []
        for implementation in getattr(_manager._manager.hook, self._hook).get_hookimpls():
            with self._lock:
                if implementation not in self._answers:
                    self._answers[implementation] = self._ask(implementation)
            found += self._answers[implementation]
        return found

    def _ask(self, implementation: Any) -> list[Item]:
        try:
            answers = _manager._ask(implementation.plugin, self._hook)
            return [self._check(item) for answer in answers for item in answer]
        except Exception as error:
            name = implementation.plugin_name
            _manager._failures[name] = error
            warnings.warn(f"{self._hook} of plugin {name!r} was skipped: {error!r}", stacklevel=2)
            return []
