"""The ``_foreach_*`` functions: one op on each tensor of a list."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorplay as tp
from tensorplay._C import Tensor
from tensorplay._ops.vector_norms import vector_norm
from tensorplay._registry import export
from tensorplay._types import DType, MemoryFormat, Number, Operand

_UNARY = (
    *("abs", "acos", "asin", "atan", "ceil", "cos", "cosh", "erf", "erfc", "exp", "expm1", "floor"),
    *("frac", "lgamma", "log", "log10", "log1p", "log2", "neg", "reciprocal", "round", "rsqrt"),
    *("sigmoid", "sign", "sin", "sinh", "sqrt", "tan", "tanh", "trunc"),
)


def _rows(name: str, tensors: Any, *others: Any) -> list[tuple[Any, ...]]:
    """The arguments of each call, all checked before any tensor is changed.

    Each of ``others`` is a list as long as ``tensors``, or one value for them all.
    """
    caller = f"_foreach_{name}()"
    if not isinstance(tensors, list | tuple) or not all(map(tp.is_tensor, tensors)):
        raise TypeError(f"{caller}: expected a list of tensors, but got {tensors!r:.80}")
    if not tensors:
        raise RuntimeError(f"{caller}: the list must have at least one tensor")
    columns = []
    for other in others:
        if isinstance(other, Tensor) and other.ndim:
            raise RuntimeError(
                f"{caller}: a tensor shared by the list must be 0-d, but has shape "
                f"{tuple(other.shape)}"
            )
        column = other if isinstance(other, list | tuple) else [other] * len(tensors)
        if len(column) != len(tensors):
            raise RuntimeError(
                f"{caller}: the lists must have one length, but have {len(tensors)} and "
                f"{len(column)} items"
            )
        columns.append(column)
    return list(zip(tensors, *columns, strict=True))


def _results(name: str, tensors: Sequence[Tensor], results: list[Tensor]) -> Sequence[Tensor]:
    return tensors if name.endswith("_") else tuple(results)


def _each(name: str, tensors: Any, *others: Any, **options: Any) -> Sequence[Tensor]:
    method = getattr(Tensor, name)
    rows = _rows(name, tensors, *others)
    return _results(name, tensors, [method(*row, **options) for row in rows])


def _unary(name: str) -> Callable[..., Any]:
    def function(self: Sequence[Tensor]) -> Sequence[Tensor]:
        return _each(name, self)

    return function


def _binary(name: str) -> Callable[..., Any]:
    def function(self: Sequence[Tensor], other: Any) -> Sequence[Tensor]:
        return _each(name, self, other)

    return function


def _scaled(name: str) -> Callable[..., Any]:
    def function(self: Sequence[Tensor], other: Any, *, alpha: Number = 1) -> Sequence[Tensor]:
        return _each(name, self, other, alpha=alpha)

    return function


def _extreme(name: str) -> Callable[..., Any]:
    def pick(tensor: Tensor, other: Operand) -> Tensor:
        is_maximum = name.startswith("maximum")
        if isinstance(other, Tensor) and not name.endswith("_"):
            return (tp.maximum if is_maximum else tp.minimum)(tensor, other)
        bound = "clamp_min" if is_maximum else "clamp_max"
        clamp: Callable[..., Tensor] = getattr(tensor, bound + "_" * name.endswith("_"))
        return clamp(other)

    def function(self: Sequence[Tensor], other: Any) -> Sequence[Tensor]:
        return _results(name, self, [pick(*row) for row in _rows(name, self, other)])

    return function


def _fused(name: str) -> Callable[..., Any]:
    def function(
        self: Sequence[Tensor], tensor1: Sequence[Tensor], tensor2: Sequence[Tensor], value: Any = 1
    ) -> Sequence[Tensor]:
        values = value.tolist() if isinstance(value, Tensor) and value.ndim else value
        method, rows = getattr(Tensor, name), _rows(name, self, tensor1, tensor2, values)
        return _results(name, self, [method(*row[:3], value=row[3]) for row in rows])

    return function


def _lerp(name: str) -> Callable[..., Any]:
    def function(
        self: Sequence[Tensor], tensors1: Sequence[Tensor], weight: Any
    ) -> Sequence[Tensor]:
        return _each(name, self, tensors1, weight)

    return function


def _pow(name: str) -> Callable[..., Any]:
    def function(self: Any, exponent: Any) -> Sequence[Tensor]:
        if isinstance(self, list | tuple) or name.endswith("_"):
            return _each(name, self, exponent)
        return tuple(tp.pow(base, power) for power, base in _rows(name, exponent, self))

    return function


def _offer(name: str, make: Callable[[str], Callable[..., Any]]) -> None:
    function = make(name)
    function.__name__ = function.__qualname__ = f"_foreach_{name}"
    function.__module__, function.__doc__ = "tensorplay", f"``{name}`` on each tensor of a list."
    export("", function.__name__, function)


for _make, _names in (
    (_unary, _UNARY),
    (_binary, ("mul", "div", "clamp_min", "clamp_max")),
    (_scaled, ("add", "sub")),
    (_extreme, ("maximum", "minimum")),
    (_fused, ("addcmul", "addcdiv")),
    (_lerp, ("lerp",)),
    (_pow, ("pow",)),
):
    for _name in _names:
        _offer(_name, _make)
        _offer(_name + "_", _make)
_offer("max", _unary)
_offer("zero_", _unary)


def _foreach_copy_(
    self: Sequence[Tensor], src: Sequence[Tensor], non_blocking: bool = False
) -> Sequence[Tensor]:
    """``copy_`` into each tensor of a list."""
    return _each("copy_", self, src, non_blocking=non_blocking)


def _foreach_clone(
    self: Sequence[Tensor], *, memory_format: MemoryFormat | None = None
) -> Sequence[Tensor]:
    """``clone`` of each tensor of a list."""
    return _each("clone", self, memory_format=memory_format)


def _foreach_mm(self: Sequence[Tensor], mat2: Sequence[Tensor]) -> Sequence[Tensor]:
    """``mm`` of each pair of matrices."""
    return _each("mm", self, mat2)


def _foreach_norm(
    self: Sequence[Tensor], ord: Number = 2, dtype: DType | None = None
) -> Sequence[Tensor]:
    """The vector norm of each tensor of a list."""
    return tuple(vector_norm(x, ord, dtype=dtype) for (x,) in _rows("norm", self))


def _foreach_powsum(
    self: Sequence[Tensor], ord: Number = 2, dtype: DType | None = None
) -> Sequence[Tensor]:
    """The sum of ``abs(tensor) ** ord`` for each tensor of a list."""
    return tuple((x.to(dtype or x.dtype).abs() ** ord).sum() for (x,) in _rows("powsum", self))


for _function in (_foreach_copy_, _foreach_clone, _foreach_mm, _foreach_norm, _foreach_powsum):
    export("", _function.__name__, _function)
