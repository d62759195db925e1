"""Element types and their limits."""

from __future__ import annotations

import builtins
from typing import Any

from tensorplay import _C, _state

_BOOLEAN, _INTEGER, _FLOATING, _COMPLEX = range(4)


class dtype:
    """The type of a tensor's elements, such as ``tensorplay.float32``."""

    __module__ = "tensorplay"
    __slots__ = ("_category", "_name", "is_complex", "is_floating_point", "is_signed", "itemsize")
    _name: str
    _category: int
    itemsize: int
    is_floating_point: builtins.bool
    is_complex: builtins.bool
    is_signed: builtins.bool

    def __new__(cls, *args: Any) -> dtype:
        raise TypeError("dtypes cannot be created; use one such as tensorplay.float32")

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"attribute '{name}' of a dtype is read-only")

    def to_real(self) -> dtype:
        """The dtype of the real part."""
        return {complex64: float32, complex128: float64}.get(self, self)

    def to_complex(self) -> dtype:
        """The complex dtype whose parts hold this one."""
        if self._category < _FLOATING:
            raise RuntimeError(f"{self} has no complex counterpart")
        return complex128 if self.to_real() is float64 else complex64

    def __repr__(self) -> str:
        return f"{_state.shown_package}.{self._name}"

    def __reduce__(self) -> str:
        return self._name


def _create(name: str, itemsize: int, category: int) -> dtype:
    made = object.__new__(dtype)
    signed = category != _BOOLEAN and not name.startswith("uint") and not name.endswith("fnu")
    values = (category, name, category == _COMPLEX, category == _FLOATING, signed, itemsize)
    for slot, value in zip(dtype.__slots__, values, strict=True):
        object.__setattr__(made, slot, value)
    return made


ALL_DTYPES = tuple(_create(*description) for description in _C.describe_dtypes())
BY_NAME = {item._name: item for item in ALL_DTYPES}

bool = BY_NAME["bool"]
uint8, uint16, uint32, uint64 = (BY_NAME[f"uint{bits}"] for bits in (8, 16, 32, 64))
int8, int16, int32, int64 = (BY_NAME[f"int{bits}"] for bits in (8, 16, 32, 64))
float16, float32, float64 = (BY_NAME[f"float{bits}"] for bits in (16, 32, 64))
bfloat16 = BY_NAME["bfloat16"]
complex64, complex128 = BY_NAME["complex64"], BY_NAME["complex128"]
float8_e4m3fn, float8_e4m3fnuz = BY_NAME["float8_e4m3fn"], BY_NAME["float8_e4m3fnuz"]
float8_e5m2, float8_e5m2fnuz = BY_NAME["float8_e5m2"], BY_NAME["float8_e5m2fnuz"]
float8_e8m0fnu = BY_NAME["float8_e8m0fnu"]

OF_PYTHON_TYPE: dict[Any, dtype] = {
    builtins.bool: bool,
    int: int64,
    float: float64,
    complex: complex128,
}


def is_inexact(kind: dtype) -> builtins.bool:
    return kind._category >= _FLOATING


def arithmetic_dtype(kind: dtype) -> dtype:
    """The dtype that arithmetic runs in: floats narrower than float32 are widened."""
    return float32 if kind.is_floating_point and kind.itemsize < 4 else kind


def _checked(kind: Any) -> dtype:
    found = OF_PYTHON_TYPE.get(kind, kind)
    if not isinstance(found, dtype):
        raise TypeError(f"expected a dtype, but got {kind!r}")
    return found


def can_cast(from_: dtype, to: dtype) -> builtins.bool:
    """Whether a result of the first dtype may be stored in a tensor of the second."""
    return _checked(from_)._category <= _checked(to)._category


def promote_types(type1: dtype, type2: dtype) -> dtype:
    """The smallest dtype that is of no lower kind or size than either."""
    return _C.promote_dtypes(type1, type2)


def get_default_dtype() -> dtype:
    """The dtype of tensors made from Python floats."""
    return _C.get_default_dtype()


def set_default_dtype(d: dtype) -> None:
    """Choose the dtype of tensors made from Python floats."""
    _C.set_default_dtype(d)


# Mantissa bits, the exponent of the smallest normal value, and the largest value.
_FLOAT_FORMATS = {
    float64: (52, -1022, (2 - 2.0**-52) * 2.0**1023),
    float32: (23, -126, (2 - 2.0**-23) * 2.0**127),
    float16: (10, -14, 65504.0),
    bfloat16: (7, -126, (2 - 2.0**-7) * 2.0**127),
    float8_e4m3fn: (3, -6, 448.0),
    float8_e5m2: (2, -14, 57344.0),
    float8_e4m3fnuz: (3, -7, 240.0),
    float8_e5m2fnuz: (2, -15, 57344.0),
    float8_e8m0fnu: (0, -127, 2.0**127),
}


class _Limits:
    def __eq__(self, other: object) -> builtins.bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value}" for name, value in vars(self).items())
        return f"{type(self).__name__}({fields})"


class finfo(_Limits):
    """The limits of a floating dtype, or of a complex one's parts."""

    def __init__(self, type: dtype | None = None) -> None:
        kind = _checked(type or get_default_dtype()).to_real()
        if kind not in _FLOAT_FORMATS:
            raise TypeError(f"finfo() needs a floating dtype, but got {kind}; use iinfo()")
        mantissa, lowest_exponent, self.max = _FLOAT_FORMATS[kind]
        self.tiny = self.smallest_normal = 2.0**lowest_exponent
        self.min = -self.max if kind.is_signed else self.tiny
        self.eps = 2.0**-mantissa
        self.resolution = 10.0 ** -int(mantissa * 0.30103)
        self.bits, self.dtype = kind.itemsize * 8, kind._name


class iinfo(_Limits):
    """The limits of an integer dtype."""

    def __init__(self, type: dtype) -> None:
        kind = _checked(type)
        if kind._category != _INTEGER:
            raise TypeError(f"iinfo() needs an integer dtype, but got {kind}")
        self.bits, self.dtype = kind.itemsize * 8, kind._name
        self.min: int = -(1 << (self.bits - 1)) if kind.is_signed else 0
        self.max: int = self.min + (1 << self.bits) - 1
