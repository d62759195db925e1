"""NumPy values from their pickles, built without NumPy's own unpickling, which trusts its input."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from pickle import UnpicklingError
from typing import Any

import tensorplay as tp
from tensorplay_serialization._errors import brief
from tensorplay_serialization._pickles.tensors import counts, expect

_PLAIN_DTYPE = re.compile(r"[biufcSU][0-9]{1,7}")


class Unfinished:
    """A dtype or an array whose contents come with a later BUILD opcode."""

    def __init__(self, finish: Callable[[Any], Any]) -> None:
        self.finish = finish
        #: How many entries the memo had when it was made, which tells where it is memoised.
        self.memo_size = 0


def dtype(code: Any, align: Any = False, copy: Any = True) -> Unfinished:
    import numpy as np

    if not isinstance(code, str) or not _PLAIN_DTYPE.fullmatch(code):
        raise UnpicklingError(
            f"a safe load takes NumPy numbers and text, but not the dtype {brief(code)}; "
            "if you trust the file, pass weights_only=False"
        )
    return Unfinished(lambda state: np.dtype(code).newbyteorder(expect(state[1], str, "an order")))


def from_buffer(data: Any, kind: Any, shape: Any, order: Any) -> Any:
    import numpy as np

    if isinstance(data, str):  # Python 2 wrote bytes as text.
        data = data.encode("latin-1")
    expect(data, (bytes, bytearray), "the bytes of an array")
    size = math.prod(counts(shape)) * expect(kind, np.dtype, "a NumPy dtype").itemsize
    if size != len(data) or (not kind.itemsize and shape):
        raise UnpicklingError(f"an array of {size} bytes comes with {len(data)}")
    flat = np.frombuffer(data, kind) if size else np.zeros(math.prod(shape), kind)
    return flat.reshape(shape, order=order).copy(order="K")


def scalar(kind: Any, data: Any) -> Any:
    return from_buffer(data, kind, (), "C")[()]


def reconstruct(convert: Callable[[Any], Any], cls: Any, shape: Any, code: Any) -> Unfinished:
    def finish(state: Any) -> Any:
        shape, kind, fortran, data = expect(state, tuple, "the state of an array")[-4:]
        return convert(from_buffer(data, kind, shape, "F" if fortran is True else "C"))

    return Unfinished(finish)


def as_tensor(array: Any) -> Any:
    """A CPU tensor over a writable array. One of text or dates, which no tensor holds, is kept."""
    if not isinstance(getattr(tp, array.dtype.name, None), tp.dtype):
        return array
    return tp.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))
