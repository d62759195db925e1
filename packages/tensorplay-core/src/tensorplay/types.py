"""Names for type annotations."""

import os
from collections.abc import Sequence
from typing import IO, TypeAlias

from tensorplay import Size, Tensor, TypedStorage, UntypedStorage, device, dtype, layout

__all__ = ["Device", "FileLike", "Number", "Storage"]

Number: TypeAlias = int | float | bool
Device: TypeAlias = device | str | int | None
FileLike: TypeAlias = str | os.PathLike[str] | IO[bytes]
Storage: TypeAlias = UntypedStorage | TypedStorage

# Private in PyTorch too, but libraries import them for their signatures.
_bool, _int, _float, _complex, _str, _bytes = bool, int, float, complex, str, bytes
_device, _dtype, _layout = device, dtype, layout
_size: TypeAlias = Size | list[int] | tuple[int, ...]
_TensorOrTensors: TypeAlias = Tensor | Sequence[Tensor]
