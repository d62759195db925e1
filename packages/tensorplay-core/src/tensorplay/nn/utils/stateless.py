"""Calling a module with other tensors in place of its own."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from tensorplay import Tensor
from tensorplay.nn.modules.module import Module

__all__ = ["functional_call"]

_ABSENT: Any = object()


def _own_tensors(module: Module) -> dict[str, Tensor]:
    parameters = module.named_parameters(remove_duplicate=False)
    return dict([*parameters, *module.named_buffers(remove_duplicate=False)])


def _with_ties(own: dict[str, Tensor], given: dict[str, Tensor]) -> dict[str, Tensor]:
    """`given`, and the same values for the other names of the tensors that it replaces."""
    named: dict[int, str] = {}
    for name, value in given.items():
        if name in own and given[first := named.setdefault(id(own[name]), name)] is not value:
            raise ValueError(
                f"{first} and {name} are tied, but got different values; "
                "give one value, or pass tie_weights=False"
            )
    return {name: given[named[id(old)]] for name, old in own.items() if id(old) in named} | given


def _exchange(module: Module, path: str, value: Any) -> Any:
    """Put `value` at `path`, past the checks of `__setattr__`, and return what was there."""
    parent, _, name = path.rpartition(".")
    owner = module.get_submodule(parent)
    tables = (owner._parameters, owner._buffers, vars(owner))
    table: Any = next((table for table in tables if name in table), None)
    old = getattr(owner, name, _ABSENT) if table is None else table[name]
    for each in (value, old):
        if not (each is None or each is _ABSENT or isinstance(each, Tensor)):
            raise TypeError(f"{path}: expected a Tensor or None, but got {type(each).__name__}")
    if value is _ABSENT:
        delattr(owner, name)
    elif table is None:
        # A parametrized tensor is computed anew at each read, so `old` outlives the write.
        setattr(owner, name, value)
    else:
        table[name] = value
    return old


@contextlib.contextmanager
def _reparametrize_module(
    module: Module,
    parameters_and_buffers: dict[str, Tensor],
    tie_weights: bool = False,
    strict: bool = False,
) -> Iterator[None]:
    """Lend the module these tensors. The dict receives any that it assigns meanwhile."""
    own = _own_tensors(module) if tie_weights or strict else {}
    lent = _with_ties(own, parameters_and_buffers) if tie_weights else parameters_and_buffers
    if strict and own.keys() != lent.keys():
        raise RuntimeError(
            f"cannot call {module._get_name()} with these tensors. "
            f"Unexpected key(s): {sorted(lent.keys() - own.keys())}. "
            f"Missing key(s): {sorted(own.keys() - lent.keys())}."
        )
    originals = {}
    try:
        for path, value in lent.items():
            originals[path] = _exchange(module, path, value)
        yield
    finally:
        # Backwards, because two paths may lead to one place.
        for path in reversed(originals):
            final = _exchange(module, path, originals[path])
            if path in parameters_and_buffers and final is not _ABSENT:
                parameters_and_buffers[path] = final


def _functional_call(
    module: Module,
    parameters_and_buffers: dict[str, Tensor],
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    if not isinstance(args, tuple):
        args = () if args is None else (args,)
    with _reparametrize_module(module, parameters_and_buffers, tie_weights, strict):
        return module(*args, **(kwargs or {}))


def functional_call(
    module: Module,
    parameters_and_buffers: dict[str, Tensor],
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    """`module(*args, **kwargs)`, with the given tensors in place of those at their dotted names.

    With `tie_weights`, a shared tensor is replaced under all its names. With `strict`, the names
    must be exactly those of the module's parameters and buffers.
    """
    return _functional_call(
        module, parameters_and_buffers, args, kwargs, tie_weights=tie_weights, strict=strict
    )
