"""Exception types, and how an error comes to name its op."""

from __future__ import annotations


class OutOfMemoryError(RuntimeError):
    """An allocation was larger than the device can give."""

    __module__ = "tensorplay"


class AcceleratorError(RuntimeError):
    """For a plugin to raise when its device fails."""

    __module__ = "tensorplay"


class LinAlgError(RuntimeError):
    """A matrix lacks what an algorithm needs, such as being invertible or positive definite."""

    __module__ = "tensorplay.linalg"


def name_op(error: BaseException, op: str) -> None:
    """Put ``op()`` in front of the message, in place of any op that this one called."""
    kinds = (RuntimeError, TypeError, ValueError, IndexError, AssertionError)
    if isinstance(error, kinds) and len(error.args) == 1 and isinstance(error.args[0], str):
        reason = vars(error).setdefault("_reason", error.args[0])
        error.args = (f"{op}(): {reason}",)
