"""NumPy's ``.npy``, one array, and ``.npz``, a zip of them."""

from __future__ import annotations

import io
import math
import tokenize
import warnings
from collections.abc import Callable
from pickle import UnpicklingError
from typing import Any

import tensorplay as tp
from tensorplay import UntypedStorage
from tensorplay_serialization import _memory, _zip
from tensorplay_serialization._errors import CheckpointError, brief
from tensorplay_serialization._format import Format, LoadOptions
from tensorplay_serialization._pickles import reading
from tensorplay_serialization._source import Source

_MAGIC = b"\x93NUMPY"
_MAX_HEADER_BYTES = 10_000  # NumPy's own limit, as it parses the header as Python


def _header(head: bytes) -> tuple[tuple[int, ...], bool, Any, int]:
    """The shape, whether it is column-major, the dtype, and where the data start."""
    from numpy.lib import format

    file = io.BytesIO(head)
    try:
        with warnings.catch_warnings(action="ignore"):
            is_first = format.read_magic(file) == (1, 0)
            read = format.read_array_header_1_0 if is_first else format.read_array_header_2_0
            shape, fortran, dtype = read(file)
    except (
        ValueError,
        TypeError,
        LookupError,
        SyntaxError,
        RecursionError,
        tokenize.TokenError,
    ) as error:
        raise CheckpointError(f"the array's header is damaged: {brief(str(error))}") from None
    if min(shape, default=0) < 0 or math.prod(size or 1 for size in shape) >= 2**59:
        raise CheckpointError(f"an array cannot have the shape {brief(shape)}")
    return shape, fortran, dtype, file.tell()


def _array(
    size: int, head: bytes, fetch: Callable[[int, int, int], UntypedStorage], options: LoadOptions
) -> Any:
    """One ``.npy`` of that size. ``fetch`` takes an offset, a length and an alignment."""
    import numpy as np

    shape, fortran, kind, start = _header(head)
    if kind.hasobject:
        if options.weights_only:
            raise UnpicklingError(
                "an array holds Python objects; if you trust the file, pass weights_only=False"
            )
        return reading.unpickle(io.BytesIO(_memory.view_of(fetch(start, size - start, 1))), options)
    if (nbytes := math.prod(shape) * kind.itemsize) > size - start:
        raise CheckpointError(f"an array of {nbytes} bytes is truncated to {size - start}")
    dtype = getattr(tp, kind.name, None)
    if not isinstance(dtype, tp.dtype):  # Text, dates and records stay arrays.
        data = bytearray(_memory.view_of(fetch(start, nbytes, 1)))
        return np.ndarray(shape, kind, data, order="F" if fortran else "C")
    storage = _memory.zeros(nbytes) if options.skip_data else fetch(start, nbytes, dtype.itemsize)
    if not kind.isnative:
        storage = storage.clone()  # It may be mapped.
        _memory.swap_bytes(storage, dtype)
    tensor = _memory.dense(options.restore(storage, "cpu"), dtype, shape[:: -1 if fortran else 1])
    return tensor.permute(*reversed(range(len(shape)))).detach() if fortran and shape else tensor


class Npy(Format):
    name = "npy"

    def matches(self, source: Source) -> bool:
        return source.head.startswith(_MAGIC)

    def load(self, source: Source, options: LoadOptions) -> Any:
        def fetch(offset: int, nbytes: int, alignment: int) -> UntypedStorage:
            mapped = source.mapped(offset, nbytes, alignment) if options.mmap else None
            storage = source.storage(offset, nbytes) if mapped is None else mapped
            source.at(offset + nbytes)
            return storage

        head = source.read(0, min(source.size, _MAX_HEADER_BYTES))
        return _array(source.size, head, fetch, options)


class Npz(Format):
    name = "npz"

    def matches(self, source: Source) -> bool:
        if not source.head.startswith((_zip.SIGNATURE, b"PK\x05\x06")):
            return False
        return all(name.endswith(".npy") for name in _zip.records(source))

    def load(self, source: Source, options: LoadOptions) -> Any:
        def member(record: _zip.Record) -> Any:
            view = _memory.view_of(_zip.storage(source, record, checked=True))

            def fetch(offset: int, nbytes: int, alignment: int) -> UntypedStorage:
                storage = _memory.allocate(nbytes)
                _memory.view_of(storage)[:] = view[offset : offset + nbytes]
                return storage

            return _array(len(view), bytes(view[:_MAX_HEADER_BYTES]), fetch, options)

        return {name[:-4]: member(record) for name, record in _zip.records(source).items()}

    def verify(self, source: Source) -> bool:
        checked = [_zip.verify(source, record) for record in _zip.records(source).values()]
        return all(checked)


FORMATS = (Npy(), Npz())
