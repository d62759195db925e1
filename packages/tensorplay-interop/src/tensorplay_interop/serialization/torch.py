"""PyTorch tensors to and from safetensors bytes."""

from tensorplay_interop.serialization._binding import Binding

__all__ = ["deserialize", "serialize"]

serialize = Binding("torch").serialize
deserialize = Binding("torch").deserialize
