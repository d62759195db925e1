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
    if " int *" not in repr(routine):
        raise RuntimeError(f"SciPy's LAPACK must take 32-bit integers, but has {routine!r}")
    return routine


@functools.cache
def _thread_controls() -> tuple[Any, Any] | None:
    """The getter and the setter of the thread count, if SciPy's LAPACK is OpenBLAS."""
    import ctypes

    from scipy.linalg import cython_lapack

    library = ctypes.CDLL(cython_lapack.__file__)
    for prefix in ("scipy_openblas", "openblas"):
        if hasattr(library, f"{prefix}_set_num_threads"):
            return library[f"{prefix}_get_num_threads"], library[f"{prefix}_set_num_threads"]
    return None


def _call_within(limit: int, routine: object, calls: int, pairs: list[Any]) -> None:
    """Call with at most ``limit`` threads, and leave SciPy's own setting as it was."""
    controls = _thread_controls()
    if controls is None or (threads := controls[0]()) <= limit:
        return _C.call_fortran(routine, calls, *pairs)
    controls[1](limit)
    try:
        return _C.call_fortran(routine, calls, *pairs)
    finally:
        controls[1](threads)


def _values_and_steps(arguments: Any, count: int, spaces: list[tuple[Tensor, int]]) -> list[Any]:
    pairs: list[Any] = []
    remaining = iter(spaces)
    for argument in arguments:
        kind = type(argument)
        if kind is int or kind is str:
            pairs += argument, 0
        elif kind is Shared:
            pairs += argument.tensor, 0
        elif kind is Work:
            space, length = next(remaining)
            pairs += (space, 0, length, 0) if argument.counted else (space, 0)
        else:
            pairs += argument, argument.numel() // count
    return pairs


#: What each routine answered when asked for its workspaces, by its sizes and options.
_workspace_lengths: dict[tuple[Any, ...], list[int]] = {}


def _workspaces(routine: object, count: int, arguments: Any) -> list[tuple[Tensor, int]]:
    dtypes = [argument.dtype for argument in arguments if type(argument) is Work]
    if not dtypes:
        return []
    key = routine, *(argument for argument in arguments if type(argument) in (int, str))
    lengths = _workspace_lengths.get(key)
    if lengths is None:
        answers = [(tp.zeros(1, dtype=dtype, device="cpu"), -1) for dtype in dtypes]
        _C.call_fortran(routine, 1, *_values_and_steps(arguments, count, answers))
        # An answer in float32 may have been rounded down.
        lengths = [int(abs(answer.item()) * (1 + 1e-6)) + 1 for answer, _ in answers]
        if len(_workspace_lengths) >= 1024:
            _workspace_lengths.clear()
        _workspace_lengths[key] = lengths
    return [
        (tp.empty(length, dtype=dtype, device="cpu"), length)
        for length, dtype in zip(lengths, dtypes, strict=True)
    ]


def run(name: str, dtype: DType, batch: Ints, *arguments: Any) -> None:
    """Call a routine, named without its dtype's letter, once for each member of a batch.

    An argument is an int, a letter, a ``Shared``, a ``Work``, or a dense tensor of which each call
    gets the next equal part.
    """
    if count := math.prod(batch):
        routine = _routine(name, dtype)
        spaces = _workspaces(routine, count, arguments)
        # OpenBLAS wakes its threads for some routines however small each matrix is.
        tiny = count > 1 and max(each for each in arguments if type(each) is int) < 64
        limit = 1 if tiny else _C.get_num_threads()
        _call_within(limit, routine, count, _values_and_steps(arguments, count, spaces))
