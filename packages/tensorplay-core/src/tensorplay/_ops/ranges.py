"""Factories of evenly spaced values, and grids of them."""

from __future__ import annotations

import math
import warnings
from typing import Any

import tensorplay as tp
from tensorplay._C import Tensor
from tensorplay._families import overwrite
from tensorplay._ops._common import require_same_dtype, tensor_list
from tensorplay._ops.creation import _empty, finish
from tensorplay._registry import op
from tensorplay._types import Device, DType, Layout, Number, Operand


@op(overwrite, differentiable=0)
def _arange(input: Tensor, start: Number, step: Number) -> Tensor: ...


def _check_range(start: Number, end: Number, step: Number) -> None:
    finite = math.isfinite(start) and math.isfinite(end)
    if not step or not finite or not (end - start) / step >= 0:
        raise RuntimeError(f"cannot count from {start} to {end} in steps of {step}")


@op()
def arange(
    start: Number = None,
    end: Number = None,
    step: Number = 1,
    *,
    dtype: DType | None = None,
    layout: Layout | None = None,
    device: Device | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """``start``, ``start + step``, ... up to but not including ``end``. One argument is the end."""
    if start is None and end is None:
        raise TypeError("missing required argument 'end'")
    start, end = (0, start) if end is None else (start or 0, end)
    _check_range(start, end, step)
    whole = all(isinstance(each, int) for each in (start, end, step))
    if dtype is tp.int64 and not whole:
        if not int(step):
            raise ValueError(f"the step must be nonzero, but {step} is 0 as {dtype}")
        start, end, step, whole = int(start), int(end), int(step), True
    count = -((start - end) // step) if whole else math.ceil(min((end - start) / step, 2.0**63))
    if dtype and not (dtype.is_floating_point or dtype.is_complex):
        start, step = int(start), int(step)
    made = _empty((count,), None, dtype or (tp.int64 if whole else None), device)
    return finish(_arange.inplace(made, start, step), layout, requires_grad, pin_memory)


@op(name="range")
def closed_range(
    start: Number,
    end: Number,
    step: Number = 1,
    *,
    dtype: DType | None = None,
    layout: Layout | None = None,
    device: Device | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """``arange``, but including ``end`` and floating point by default."""
    warnings.warn("range() includes its end, unlike Python's; prefer arange()", stacklevel=2)
    _check_range(start, end, step)
    made = _empty((int(min((end - start) / step, 2.0**63)) + 1,), None, dtype, device)
    return finish(_arange.inplace(made, start, step), layout, requires_grad, pin_memory)


def _spaced(
    start: Operand, end: Operand, steps: int, dtype: DType | None, device: Device | None
) -> tuple[Tensor, DType]:
    """The points in double precision, and the dtype that the result should have."""
    if steps < 0:
        raise RuntimeError(f"the number of steps must be non-negative, but is {steps}")
    ends = [each for each in (start, end) if isinstance(each, Tensor)]
    if any(each.ndim for each in ends):
        shapes = " and ".join(str(tuple(each.shape)) for each in ends)
        raise RuntimeError(f"start and end must be 0-dimensional, but got shape {shapes}")
    start, end = (each.detach() if isinstance(each, Tensor) else each for each in (start, end))
    if tp._C.result_dtype(start, end).is_complex:
        if dtype and not dtype.is_complex:
            raise RuntimeError(f"complex start or end needs a complex dtype, not {dtype}")
        dtype = dtype or tp.get_default_dtype().to_complex()
    dtype = dtype or tp.get_default_dtype()
    if dtype is tp.bool and steps > 1:
        raise NotImplementedError(f"does not support dtype {dtype}")
    wide = tp.complex128 if dtype.is_complex else tp.float64
    start, end = (
        each.to(device or each.device, wide) if isinstance(each, Tensor) else each
        for each in (start, end)
    )
    counts = arange(steps, dtype=tp.float64, device=device or (ends[0].device if ends else None))
    if steps < 2:
        return counts + start, dtype
    # Each half counts from its own end, so that both ends are exact.
    step, half = (end - start) / (steps - 1), steps // 2
    return tp.cat((counts[:half] * step + start, (counts[half:] - (steps - 1)) * step + end)), dtype


@op()
def linspace(
    start: Operand,
    end: Operand,
    steps: int,
    *,
    dtype: DType | None = None,
    layout: Layout | None = None,
    device: Device | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """``steps`` evenly spaced values from ``start`` to ``end``, both included."""
    if dtype and not (dtype.is_floating_point or dtype.is_complex):
        start, end = (_whole(each) for each in (start, end))
    elif (
        steps > 1 and {type(start), type(end)} <= {int, float} and not (dtype and dtype.is_complex)
    ):
        made = _arange.inplace(
            _empty((steps,), None, dtype, device), start, (end - start) / (steps - 1)
        )
        made[-1] = end
        return finish(made, layout, requires_grad, pin_memory)
    points, dtype = _spaced(start, end, steps, dtype, device)
    return finish(points.to(dtype), layout, requires_grad, pin_memory)


def _whole(value: Operand) -> Operand:
    if isinstance(value, Tensor):
        return value.long() if value.is_floating_point() else value
    return int(value) if isinstance(value, float) else value


@op()
def logspace(
    start: Operand,
    end: Operand,
    steps: int,
    base: float = 10.0,
    *,
    dtype: DType | None = None,
    layout: Layout | None = None,
    device: Device | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """``base`` to the power of each value of ``linspace(start, end, steps)``."""
    if dtype and not (dtype.is_floating_point or dtype.is_complex) and steps > 1:
        start, end = (_whole(each) for each in (start, end))
    points, dtype = _spaced(start, end, steps, dtype, device)
    return finish(tp.pow(base, points).to(dtype), layout, requires_grad, pin_memory)


@op()
def meshgrid(*tensors: Any, indexing: str | None = None) -> tuple[Tensor, ...]:
    """Views of vectors, each along its own dim of one grid. "xy" exchanges the first two dims."""
    vectors = tensor_list(tensors)
    if indexing not in (None, "ij", "xy"):
        raise RuntimeError(f'indexing must be "ij" or "xy", not {indexing!r}')
    if not vectors or any(each.ndim > 1 for each in vectors):
        shapes = [tuple(each.shape) for each in vectors]
        raise RuntimeError(f"expected one or more vectors or scalars, but got shapes {shapes}")
    require_same_dtype(*vectors)
    if len({each.device for each in vectors}) > 1:
        raise RuntimeError(f"expected one device, but got {[each.device for each in vectors]}")
    dims = list(range(len(vectors)))
    if indexing == "xy":
        dims[:2] = dims[:2][::-1]
    shape = [vectors[dim].numel() for dim in dims]
    return tuple(
        vector.view(vector.numel(), *(1,) * (len(dims) - 1 - dim)).expand(shape)
        for vector, dim in zip(vectors, dims, strict=True)
    )


def _require_vectors(*tensors: Tensor) -> None:
    for tensor in tensors:
        if tensor.ndim != 1:
            raise RuntimeError(f"expected a 1D vector, but got shape {tuple(tensor.shape)}")


@op()
def cartesian_prod(*tensors: Any) -> Tensor:
    """A row for each way to take one element from every vector."""
    vectors = tensor_list(tensors)
    _require_vectors(*vectors)
    if len(vectors) == 1:
        return vectors[0]
    return tp.stack(meshgrid(vectors), -1).flatten(0, -2)


@op()
def combinations(input: Tensor, r: int = 2, with_replacement: bool = False) -> Tensor:
    """A row for each way to choose ``r`` elements of a vector, in their order."""
    _require_vectors(input)
    if r < 0:
        raise RuntimeError(f"r must be non-negative, but is {r}")
    if not r:
        return input.new_empty(0)
    size, gap = len(input), int(not with_replacement)
    # Allocated first, so that a result too large for memory is refused at once.
    chosen = tp.empty(math.comb(size + (r - 1) * (1 - gap), r), r, dtype=tp.int64, device="cpu")
    if not len(chosen):
        return input[chosen]
    chosen = arange(size - gap * (r - 1), device="cpu").unsqueeze(1)
    for remaining in range(r - 2, -1, -1):
        limit = size - gap * remaining
        counts = limit - gap - chosen[:, -1]
        owners = tp.repeat_interleave(counts)
        following = arange(len(owners), device="cpu") + (limit - counts.cumsum(0))[owners]
        chosen = tp.cat((chosen[owners], following.unsqueeze(1)), 1)
    return input[chosen]


@op()
def vander(x: Tensor, N: int | None = None, increasing: bool = False) -> Tensor:
    """A row for each element, with its powers from ``N - 1`` down to 0."""
    _require_vectors(x)
    count = len(x) if N is None else N
    if count < 0:
        raise RuntimeError(f"N must be non-negative, but is {count}")
    factors = x.unsqueeze(1).expand(-1, max(count - 1, 0))
    powers = tp.constant_pad_nd(factors, (min(count, 1), 0), 1).cumprod(1)
    return powers if increasing else powers.flip(1)
