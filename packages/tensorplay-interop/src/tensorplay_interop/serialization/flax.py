"""JAX arrays and Flax parameters to and from safetensors bytes."""

from tensorplay_interop.serialization._binding import Binding

__all__ = ["deserialize", "serialize"]

serialize = Binding("flax").serialize
deserialize = Binding("flax").deserialize
