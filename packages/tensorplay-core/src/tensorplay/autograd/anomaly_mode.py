"""Finding the forward op behind a backward pass that fails, or that makes NaN."""

from __future__ import annotations

import os
import warnings
from typing import Any

from tensorplay import _C, _state
from tensorplay._C import Node
from tensorplay.autograd import _hooks

__all__ = ["detect_anomaly", "set_detect_anomaly"]

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class _Observer:
    def __init__(self, check_nan: bool) -> None:
        self.check_nan = check_nan

    def __call__(self, node: Node) -> None:
        import traceback

        frames = [
            frame for frame in traceback.extract_stack() if not frame.filename.startswith(_PACKAGE)
        ]
        name, trace = node.name(), traceback.format_list(frames)
        node.metadata["traceback_"] = trace

        def explain() -> None:
            warnings.warn(
                f"Error detected in {name}. Its forward call was:\n{''.join(trace)}", stacklevel=2
            )

        def check(results: tuple[Any, ...], grads: object) -> None:
            for position, result in enumerate(results):
                if result is not None and not result.is_meta and result.isnan().any():
                    raise RuntimeError(
                        f"Function '{name}' returned nan values in its {position}th output. "
                        f"Its forward call was:\n{''.join(trace[-1:])}"
                    )

        _hooks.add(_hooks.of(node).failed, explain)
        if self.check_nan:
            _hooks.add(_hooks.of(node).post, check)


class detect_anomaly(_state.setting):
    """Ops recorded inside it remember their line, and check their gradients for NaN. It is slow."""

    def __init__(self, check_nan: bool = True) -> None:
        super().__init__(_state.NODE_OBSERVER, _Observer(check_nan))


class set_detect_anomaly:
    """Switches ``detect_anomaly`` for this thread at once; as a context, it switches back after."""

    def __init__(self, mode: bool, check_nan: bool = True) -> None:
        self._previous = _C.set_setting(
            _state.NODE_OBSERVER, _Observer(check_nan) if mode else None
        )

    def __enter__(self) -> None: ...

    def __exit__(self, *error: object) -> None:
        _C.set_setting(_state.NODE_OBSERVER, self._previous)


def is_anomaly_enabled() -> bool:
    """Whether this thread is in anomaly mode."""
    return _C.get_setting(_state.NODE_OBSERVER) is not None


def is_anomaly_check_nan_enabled() -> bool:
    """Whether anomaly mode, if it is on, checks for NaN."""
    return getattr(_C.get_setting(_state.NODE_OBSERVER), "check_nan", True)
