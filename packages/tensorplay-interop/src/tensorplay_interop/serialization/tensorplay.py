"""TensorPlay tensors to and from safetensors bytes."""

from tensorplay_interop.serialization._binding import Binding

__all__ = ["deserialize", "serialize"]

serialize = Binding("tensorplay").serialize
deserialize = Binding("tensorplay").deserialize
