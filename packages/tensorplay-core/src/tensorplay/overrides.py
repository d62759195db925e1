"""Lets tensor subclasses, other types and modes take over ops, through ``__torch_function__``."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

from tensorplay import _C, _state
from tensorplay._C import Tensor
from tensorplay._registry import export

__all__ = ["TorchFunctionMode", "handle_torch_function", "has_torch_function", "is_tensor_like"]

_OFF = _C._disabled_torch_function_impl


class TorchFunctionMode:
    """Inside its ``with`` block, every op goes to this object's ``__torch_function__``."""

    _outer: TorchFunctionMode | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))

    def __enter__(self) -> Self:
        self._outer = _C.set_setting(_state.OVERRIDE_MODE, self)
        return self

    def __exit__(self, *error: object) -> None:
        _C.set_setting(_state.OVERRIDE_MODE, self._outer)


def is_tensor_like(inp: object) -> bool:
    """Whether the value is a tensor, or of a type that overrides ops."""
    return hasattr(type(inp), "__torch_function__")


def _overriders(values: Iterable[Any], depth: int = 0) -> Iterator[Any]:
    for value in values:
        kind = type(value)
        if kind in (tuple, list):
            yield from _overriders(value, depth + 1) if depth < 2 else ()
        elif kind is not Tensor and getattr(kind, "__torch_function__", _OFF) is not _OFF:
            yield value


def has_torch_function(relevant_args: Iterable[Any]) -> bool:
    """Whether a call with these arguments would be overridden."""
    if _C.get_switches() & _state.NO_OVERRIDES:
        return False
    mode = _C.get_setting(_state.OVERRIDE_MODE)
    return mode is not None or any(True for _ in _overriders(relevant_args))


def handle_torch_function(
    public_api: Callable[..., Any], relevant_args: Iterable[Any], *args: Any, **kwargs: Any
) -> Any:
    """Offer a call to the mode, then to each overriding type, subclasses before their bases."""
    return _offer(public_api, relevant_args, args, kwargs)


def _offer(
    function: Any, relevant: Iterable[Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    ordered: list[Any] = []
    for value in _overriders(relevant):
        if type(value) not in map(type, ordered):
            bases = (at for at, other in enumerate(ordered) if isinstance(value, type(other)))
            ordered.insert(next(bases, len(ordered)), value)
    types = tuple(map(type, ordered))
    if (mode := _C.get_setting(_state.OVERRIDE_MODE)) is not None:
        with _state.setting(_state.OVERRIDE_MODE, mode._outer):
            result = mode.__torch_function__(function, types, args, kwargs)
        if result is not NotImplemented:
            return result
    for value in ordered:
        result = value.__torch_function__(function, types, args, kwargs)
        if result is not NotImplemented:
            return result
    name = getattr(function, "__name__", repr(function))
    if name.startswith("__") and not name.endswith("item__"):
        return NotImplemented  # Python then asks the other operand
    raise TypeError(f"no implementation found for {name}() on the overriding types {list(types)}")


def _call_override(function: Any, given: tuple[Any, ...], names: tuple[str, ...] | None) -> Any:
    count = len(given) - len(names or ())
    return _offer(
        function, given, given[:count], dict(zip(names or (), given[count:], strict=True))
    )


def _as_subclass(value: Any, cls: type[Tensor]) -> Any:
    if isinstance(value, Tensor):
        return value if isinstance(value, cls) else value.as_subclass(cls)
    if isinstance(value, tuple | list):
        return type(value)([_as_subclass(item, cls) for item in value])
    return value


def _keep_subclass(
    cls: type[Tensor], func: Any, types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    """Run the op as usual, and give the results this class."""
    if not all(issubclass(cls, kind) for kind in types):
        return NotImplemented
    with _state.switched(_state.NO_OVERRIDES, _state.NO_OVERRIDES):
        return _as_subclass(func(*args, **(kwargs or {})), cls)


export("Tensor", "__torch_function__", classmethod(_keep_subclass))
