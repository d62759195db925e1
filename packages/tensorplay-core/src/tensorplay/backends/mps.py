"""Apple's GPUs, which only a plugin could provide."""

from tensorplay import _devices


def is_built() -> bool:
    """Whether a plugin provides the "mps" device type."""
    return "mps" in _devices.backends


def is_available() -> bool:
    return _devices.is_present("mps")
