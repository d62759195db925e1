"""What programs ask before they train on several processes, which TensorPlay cannot do."""

__all__ = ["is_available", "is_initialized"]


def is_available() -> bool:
    """Whether there is a backend for process groups."""
    return False


def is_initialized() -> bool:
    """Whether this process has joined a process group."""
    return False
