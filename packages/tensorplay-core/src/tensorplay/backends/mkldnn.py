"""oneDNN, which is not used. Its settings are kept, and change no result."""

from __future__ import annotations

from contextlib import AbstractContextManager
from types import SimpleNamespace

from tensorplay.backends import _flags
from tensorplay.backends.mkl import VERBOSE_OFF, VERBOSE_ON, is_available, verbose

__all__ = ["VERBOSE_OFF", "VERBOSE_ON", "flags", "is_available", "verbose"]

enabled, deterministic, allow_tf32, fp32_precision = True, False, False, "none"
matmul, conv, rnn = (SimpleNamespace(fp32_precision="none") for _ in range(3))


def flags(
    enabled: bool = False,
    deterministic: bool = False,
    allow_tf32: bool = True,
    fp32_precision: str = "none",
) -> AbstractContextManager[None]:
    """Assign the settings for a ``with`` block."""
    return _flags.assigned(globals(), **locals())
