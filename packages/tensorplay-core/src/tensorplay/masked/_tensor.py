"""A tensor that carries a mask through the ops applied to it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import tensorplay as tp
from tensorplay import _registry, _state, overrides
from tensorplay._C import Tensor

_MASKED = _registry.exports["masked"]


def _unintercepted() -> Any:
    return _state.switched(_state.NO_OVERRIDES, _state.NO_OVERRIDES)


def _check(data: Any, mask: Any) -> None:
    for name, value in (("data", data), ("mask", mask)):
        if not isinstance(value, Tensor) or isinstance(value, MaskedTensor):
            raise TypeError(f"{name} must be a plain Tensor, but is a {type(value).__name__}")
        if value.layout is not tp.strided:
            raise TypeError(f"{name} must be strided, but its layout is {value.layout}")
    if mask.dtype is not tp.bool:
        raise TypeError(f"the mask must have dtype bool, but has {mask.dtype}")
    if data.shape != mask.shape:
        raise ValueError(
            f"the data has shape {tuple(data.shape)}, but the mask has {tuple(mask.shape)}"
        )


class MaskedTensor(Tensor):
    """A copy of ``data`` whose elements count only where ``mask`` is true.

    It supports elementwise ops, reductions, ``softmax``, ``where``, and ops that only rearrange
    elements. No gradient, not even NaN, flows through an element that is left out.
    """

    _mask: Tensor

    def __new__(cls, data: Tensor, mask: Tensor, requires_grad: bool = False) -> MaskedTensor:
        _check(data, mask)
        made = Tensor._make_subclass(cls, data.detach().clone(), requires_grad)
        made._mask = mask.clone()
        return made

    def __init__(self, data: Tensor, mask: Tensor, requires_grad: bool = False) -> None:
        pass

    def get_data(self) -> Tensor:
        """All the values, as a plain tensor in the same graph."""
        return self.as_subclass(Tensor)

    def get_mask(self) -> Tensor:
        """True where an element counts."""
        return self._mask

    def to_tensor(self, value: Any) -> Tensor:
        """A plain tensor with ``value`` in place of the elements that are left out."""
        return self.get_data().masked_fill(~self._mask, value)

    @property
    def grad(self) -> Tensor | None:
        """The accumulated gradient, under the same mask."""
        plain = super().grad
        return None if plain is None else _joined(plain, self._mask)

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        vars(Tensor)["grad"].__set__(self, _data(value))

    def backward(self, gradient: Tensor | None = None, *args: Any, **kwargs: Any) -> None:
        """Accumulate the gradients of the elements that count."""
        seed = gradient.to_tensor(0) if isinstance(gradient, MaskedTensor) else gradient
        _guarded(self, self._mask).backward(seed, *args, **kwargs)

    def tolist(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Refused, as the mask would be lost."""
        raise RuntimeError("a MaskedTensor has gaps; call to_tensor() or get_data() first")

    numpy = tolist

    def __repr__(self) -> str:
        shown = _shown(self.get_data().detach(), self._mask, len("MaskedTensor("))
        return f"MaskedTensor({shown})"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, kwargs = getattr(func, "functional", func), kwargs or {}
        family = getattr(op, "family", None)
        if op is _MASKED.get(op.__name__):
            rule: Any = _with_own_mask
        else:
            is_elementwise = family is not None and family.name == "pointwise"
            rule = _RULES.get(op.__name__, _elementwise if is_elementwise else None)
        if rule is None and (body := overrides._body_of(func)) is not None:
            return body(*args, **kwargs)
        if rule is None or "out" in kwargs:
            return NotImplemented
        with _unintercepted():
            return rule(func, *args, **kwargs)


def _shown(data: Tensor, mask: Tensor, indent: int) -> str:
    if not data.ndim:
        return format(data.item(), ".4f" if data.is_floating_point() else "") if mask else "--"
    places = range(len(data)) if len(data) <= 8 else (0, 1, 2, None, -3, -2, -1)
    items = ["..." if at is None else _shown(data[at], mask[at], indent + 1) for at in places]
    return "[" + (", " if data.ndim == 1 else ",\n" + " " * (indent + 1)).join(items) + "]"


def _joined(data: Any, mask: Any) -> Any:
    if not isinstance(data, Tensor):
        return tuple(map(_joined, data, mask))
    made = data.as_subclass(MaskedTensor)
    made._mask = mask.to(data.device).expand(data.shape)
    return made


def _data(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_data, value))
    return value.get_data() if isinstance(value, MaskedTensor) else value


def _mask(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_mask, value))
    return value._mask if isinstance(value, MaskedTensor) else tp.ones_like(value, dtype=tp.bool)


def _guarded(value: Any, mask: Tensor) -> Any:
    """The plain value, which takes a gradient only where the mask is true."""
    data = _data(value)
    if not isinstance(data, Tensor) or not data.requires_grad:
        return data
    return tp.where(mask, data, data.detach())


def _elementwise(func: Any, *args: Any, **kwargs: Any) -> Any:
    mask, *others = (each._mask for each in (*args, *kwargs.values()) if is_masked_tensor(each))
    if not all(other is mask or other.equal(mask) for other in others):
        raise ValueError("the masks of the operands must be equal")
    keywords = {name: _guarded(value, mask) for name, value in kwargs.items()}
    rest = [_guarded(value, mask) for value in args[1:]]
    name = func.__name__
    changes_first = (
        name.startswith("__i") and name != "__invert__"
    ) or func is func.functional.inplace
    if changes_first and not is_masked_tensor(args[0]):
        raise TypeError("cannot write a MaskedTensor into a plain tensor, which has no mask")
    if changes_first:
        func(_data(args[0]), *rest, **keywords)
        return args[0]
    return _joined(func(*[_guarded(first, mask) for first in args[:1]], *rest, **keywords), mask)


def _rearranging(func: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
    if func is not getattr(func, "functional", func) or any(map(is_masked_tensor, args)):
        return NotImplemented
    return _joined(func(_data(input), *args, **kwargs), func(_mask(input), *args, **kwargs))


def _converting(func: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
    return _joined(func(_data(input), *_data(args), **kwargs), _mask(input))


def _ignoring_values(func: Any, *args: Any, **kwargs: Any) -> Any:
    return func(*_data(args), **kwargs)


def _with_own_mask(func: Any, input: Any, *args: Any, mask: Any = None, **kwargs: Any) -> Any:
    if any(map(is_masked_tensor, (*args, *kwargs.values(), mask))):
        return NotImplemented
    return func(_data(input), *args, mask=input._mask if mask is None else mask, **kwargs)


def _reducing(func: Any, input: Any, dim: Any = None, keepdim: bool = False, **kwargs: Any) -> Any:
    name = func.__name__
    if name in ("all", "any"):
        values = func(input.to_tensor(name == "all"), dim, keepdim, **kwargs)
    else:
        values = _with_own_mask(_MASKED[name], input, dim=dim, keepdim=keepdim, **kwargs)
    return _joined(values, input._mask.any(None if dim in ((), []) else dim, keepdim))


def _dispersing(
    func: Any, input: Any, dim: Any = None, unbiased: Any = None, keepdim: bool = False, **rest: Any
) -> Any:
    dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
    return _reducing(func, input, dim, keepdim, unbiased=unbiased, **rest)


def _measuring(func: Any, input: Any, p: Any = "fro", *args: Any, **kwargs: Any) -> Any:
    return _reducing(func, input, *args, ord=2 if p in ("fro", None) else p, **kwargs)


def _normalising(func: Any, input: Any, dim: int, dtype: Any = None) -> Any:
    return _joined(_with_own_mask(_MASKED[func.__name__], input, dim, dtype=dtype), input._mask)


def _choosing(func: Any, condition: Any, input: Any, other: Any) -> Any:
    if is_masked_tensor(condition):
        return NotImplemented
    masks = [each._mask if is_masked_tensor(each) else True for each in (input, other)]
    return _joined(tp.where(condition, _data(input), _data(other)), tp.where(condition, *masks))


_SERVED: dict[Callable[..., Any], str] = {
    # Pointwise primitives need no listing; these are the composites.
    _elementwise: "clamp conj_physical deg2rad div fmax fmin frac nan_to_num positive "
    "rad2deg round sinc square",
    _rearranging: "__getitem__ select transpose t permute split chunk unbind narrow slice "
    "expand view reshape flatten squeeze unsqueeze unfold cat stack flip",
    _converting: "clone contiguous detach to float double half bfloat16 int long bool cpu",
    _ignoring_values: "empty_like zeros_like ones_like full_like new_empty new_zeros new_ones "
    "new_full",
    _reducing: "sum mean prod amax amin argmax argmin all any",
    _dispersing: "var std",
    _measuring: "norm",
    _normalising: "softmax log_softmax",
    _choosing: "where",
}
_RULES = {name: rule for rule, names in _SERVED.items() for name in names.split()}


def masked_tensor(data: Tensor, mask: Tensor, requires_grad: bool = False) -> MaskedTensor:
    """A new leaf with copies of the data and the mask."""
    return MaskedTensor(data, mask, requires_grad)


def as_masked_tensor(data: Tensor, mask: Tensor) -> MaskedTensor:
    """Like ``masked_tensor``, but gradients flow back to ``data``."""
    _check(data, mask)
    return _joined(data.clone(), mask.clone())


def is_masked_tensor(obj: object, /) -> bool:
    """Whether the object is a ``MaskedTensor``."""
    return isinstance(obj, MaskedTensor)
