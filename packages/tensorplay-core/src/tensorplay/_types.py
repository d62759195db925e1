"""The annotations of an op's parameters.

Each says what the op's body receives. The dispatcher converts what the caller gave: a list or a
lone int to a tuple, a NumPy scalar to a Python number, a string to a device.
"""

from __future__ import annotations

from typing import Any, TypeAlias

from tensorplay._C import Tensor
from tensorplay._devices import device
from tensorplay._dtypes import dtype
from tensorplay._layouts import layout, memory_format

#: A bool, int, float or complex. Not their union, which no ordering would type-check against.
Number: TypeAlias = Any
#: A tensor or a number; in a pointwise op it takes part in broadcasting and promotion.
Operand: TypeAlias = Tensor | Number
Tensors: TypeAlias = tuple[Tensor, ...]
#: A tensor that stays on the CPU whatever device the op runs on.
HostTensor: TypeAlias = Tensor
Ints: TypeAlias = tuple[int, ...]
#: Ints that the caller may spread, if they are the last positional parameter: ``x.view(2, 3)``.
Sizes: TypeAlias = tuple[int, ...]
DType: TypeAlias = dtype
Device: TypeAlias = device
Layout: TypeAlias = layout
MemoryFormat: TypeAlias = memory_format
