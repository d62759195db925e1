"""One module per framework, each with ``serialize`` and ``deserialize`` for safetensors bytes."""

from tensorplay_interop.serialization import flax, numpy, paddle, tensorflow, tensorplay, torch

__all__ = ["flax", "numpy", "paddle", "tensorflow", "tensorplay", "torch"]
