"""Calling SciPy's LAPACK and BLAS on batches of column-major CPU matrices, in place."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import tensorplay as tp
from tensorplay import _C, _dtypes
from tensorplay._C import Tensor
from tensorplay._types import DType, Ints

PREFIXES = {
    **{_dtypes.float32: "s", _dtypes.float64: "d"},
    **{_dtypes.complex64: "c", _dtypes.complex128: "z"},
}
_COMPLEX_NAMES = {"syevd": "heevd", "orgqr": "ungqr", "ormqr": "unmqr"}


class Shared(NamedTuple):
    """A tensor that every call gets whole."""

    tensor: Tensor


class Work(NamedTuple):
    """A workspace whose size the routine chooses. If ``counted``, its length follows it."""

    dtype: DType
    counted: bool = True


def by_columns(shape: Ints, dtype: DType) -> tuple[Ints, DType, Ints]:
    """For a shape rule: an output whose matrices are column-major."""
    *batch, rows, columns = shape
    *outer, column_step, row_step = _C.row_major_strides((*batch, columns, rows))
    return shape, dtype, (*outer, row_step, column_step)


def new_matrices(like: Tensor, shape: Ints) -> Tensor:
    return like.new_empty_strided(shape, by_columns(shape, like.dtype)[2])


def copy_by_columns(matrices: Tensor) -> Tensor:
    return new_matrices(matrices, matrices.shape).copy_(matrices)


def read_only(tensor: Tensor, batch: Ints, rank: int = 2) -> Tensor | Shared:
    """Matrices, or vectors if ``rank`` is 1, that a routine only reads, broadcast to a batch."""
    shared = math.prod(tensor.shape[:-rank]) == 1
    if not shared:
        tensor = tensor.expand(*batch, *tensor.shape[-rank:])
    packed = (tensor.mT if rank == 2 else tensor).contiguous()
    return Shared(packed) if shared else packed


def scratch(like: Tensor, length: int, dtype: DType) -> Shared:
    return Shared(like.new_empty(max(length, 1), dtype=dtype))


def new_info(like: Tensor, batch: Ints) -> Tensor:
    return like.new_zeros(batch, dtype=tp.int32)


@functools.cache
def _routine(name: str, dtype: DType) -> object:
    from scipy.linalg import cython_blas, cython_lapack

    name = PREFIXES[dtype] + (_COMPLEX_NAMES.get(name, name) if dtype.is_complex else name)
    routine = cython_lapack.__pyx_capi__.get(name) or cython_blas.__pyx_capi__[name]
    # A capsule's name is its C signature.
    if "int *" not in repr(routine).replace("_int", ""):
        raise RuntimeError(f"SciPy's LAPACK must take 32-bit integers, but has {routine!r}")
    return routine


def _call(routine: object, calls: int, count: int, arguments: list[Any]) -> None:
    pairs: list[Any] = []
    for argument in arguments:
        if isinstance(argument, Tensor):
            pairs += argument, argument.numel() // count
        else:
            pairs += argument.tensor if type(argument) is Shared else argument, 0
    _C.call_fortran(routine, calls, *pairs)


def run(name: str, dtype: DType, batch: Ints, *arguments: Any) -> None:
    """Call a routine, named without its dtype's letter, once for each member of a batch.

    An argument is an int, a letter, a ``Shared``, a ``Work``, or a dense tensor of which each call
    gets the next equal part.
    """
    count = math.prod(batch)
    if not count:
        return
    routine = _routine(name, dtype)
    asked = {
        position: scratch(tp.empty(0, device="cpu"), 1, argument.dtype)
        for position, argument in enumerate(arguments)
        if type(argument) is Work
    }

    def with_workspaces(lengths: dict[int, int]) -> list[Any]:
        filled = list(arguments)
        for position, length in reversed(lengths.items()):
            work, answer = arguments[position], asked[position]
            space = answer if length < 0 else scratch(answer.tensor, length, work.dtype)
            filled[position : position + 1] = (space, length) if work.counted else (space,)
        return filled

    if asked:
        _call(routine, 1, count, with_workspaces(dict.fromkeys(asked, -1)))
    # An answer in float32 may have been rounded down.
    lengths = {at: int(abs(each.tensor.item()) * (1 + 1e-6)) + 1 for at, each in asked.items()}
    _call(routine, count, count, with_workspaces(lengths))
