"""The safetensors format, on plain buffers. It imports no framework, not even NumPy.

To write, describe each tensor as an ``Outgoing`` and call ``write`` or ``encode``. To read, open a
``Reader``, allocate memory for one of its ``tensors``, and call ``read_into``. Dtypes go by their
NumPy and PyTorch names (``"float32"``); data is little-endian and in row-major order.
"""

from tensorplay_interop._codec.header import DTYPES, FormatError, TensorInfo
from tensorplay_interop._codec.reading import Reader
from tensorplay_interop._codec.writing import Outgoing, atomic_file, encode, opened, write

__all__ = [
    "DTYPES",
    "FormatError",
    "Outgoing",
    "Reader",
    "TensorInfo",
    "atomic_file",
    "encode",
    "opened",
    "write",
]
