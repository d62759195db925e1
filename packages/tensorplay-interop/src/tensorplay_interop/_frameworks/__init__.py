"""The plugin that adds the six built-in frameworks."""

from __future__ import annotations

from tensorplay_interop._frameworks.flax import Flax
from tensorplay_interop._frameworks.numpy import NumPy
from tensorplay_interop._frameworks.paddle import Paddle
from tensorplay_interop._frameworks.tensorflow import TensorFlow
from tensorplay_interop._frameworks.torch import TensorPlay, Torch
from tensorplay_interop.plugins import Framework, hookimpl


@hookimpl
def tensorplay_interop_frameworks() -> list[Framework]:
    tensorplay = TensorPlay()
    return [Flax(), NumPy(), Paddle(), TensorFlow(), Torch(tensorplay), tensorplay]
