"""Exchanging tensors with other libraries through DLPack, without copying."""

from tensorplay._dlpack import from_dlpack, to_dlpack

__all__ = ["from_dlpack", "to_dlpack"]
