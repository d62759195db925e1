"""Intel's MKL, which is not used."""

import contextlib

VERBOSE_OFF, VERBOSE_ON = 0, 1


def is_available() -> bool:
    return False


def verbose(enable: int) -> contextlib.nullcontext[None]:
    """A context in which MKL would log its calls. There are none."""
    return contextlib.nullcontext()
