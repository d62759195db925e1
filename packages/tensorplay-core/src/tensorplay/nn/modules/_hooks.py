"""Calling a module, and the hooks around the call: its own and the global ones."""

from __future__ import annotations

import functools
import warnings
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from tensorplay import Tensor
from tensorplay.nn.modules._backward_hooks import BackwardHooks
from tensorplay.utils.hooks import RemovableHandle, _add_hook

Hook = Callable[..., Any]

_global_forward_pre_hooks: OrderedDict[int, Hook] = OrderedDict()
_global_forward_hooks: OrderedDict[int, Hook] = OrderedDict()
_global_forward_hooks_with_kwargs: OrderedDict[int, bool] = OrderedDict()
_global_forward_hooks_always_called: OrderedDict[int, bool] = OrderedDict()
_global_backward_pre_hooks: OrderedDict[int, Hook] = OrderedDict()
_global_backward_hooks: OrderedDict[int, Hook] = OrderedDict()
_global_last_op_hooks: OrderedDict[int, bool] = OrderedDict()
_global_parameter_registration_hooks: OrderedDict[int, Hook] = OrderedDict()
_global_buffer_registration_hooks: OrderedDict[int, Hook] = OrderedDict()
_global_module_registration_hooks: OrderedDict[int, Hook] = OrderedDict()

_MIXED_KINDS = "regular and full backward hooks cannot be used together; use only the full ones"


def _chosen(*options: tuple[bool, OrderedDict[int, bool]]) -> list[OrderedDict[int, bool]]:
    return [table for wanted, table in options if wanted]


def _warn_of_last_op_hook(name: str, better: str) -> None:
    warnings.warn(
        f"{name}() is deprecated, as its hook sees only the module's last op; use {better}()",
        FutureWarning,
        stacklevel=3,
    )


def register_module_forward_pre_hook(hook: Hook) -> RemovableHandle:
    """`Module.register_forward_pre_hook` for every module. Global hooks run first."""
    return _add_hook(_global_forward_pre_hooks, hook)


def register_module_forward_hook(
    hook: Hook, *, with_kwargs: bool = False, always_call: bool = False
) -> RemovableHandle:
    """`Module.register_forward_hook` for every module. Global hooks run first."""
    marks = _chosen(
        (with_kwargs, _global_forward_hooks_with_kwargs),
        (always_call, _global_forward_hooks_always_called),
    )
    return _add_hook(_global_forward_hooks, hook, False, *marks)


def register_module_full_backward_pre_hook(hook: Hook) -> RemovableHandle:
    """`Module.register_full_backward_pre_hook` for every module. Global hooks run first."""
    return _add_hook(_global_backward_pre_hooks, hook)


def register_module_full_backward_hook(hook: Hook) -> RemovableHandle:
    """`Module.register_full_backward_hook` for every module. Global hooks run first."""
    if _global_last_op_hooks:
        raise RuntimeError(_MIXED_KINDS)
    return _add_hook(_global_backward_hooks, hook)


def register_module_backward_hook(hook: Hook) -> RemovableHandle:
    """`Module.register_backward_hook` for every module. Deprecated."""
    if len(_global_backward_hooks) > len(_global_last_op_hooks):
        raise RuntimeError(_MIXED_KINDS)
    _warn_of_last_op_hook("register_module_backward_hook", "register_module_full_backward_hook")
    return _add_hook(_global_backward_hooks, hook, False, _global_last_op_hooks)


def register_module_parameter_registration_hook(hook: Hook) -> RemovableHandle:
    """Call `hook(module, name, parameter)` for each new parameter; a result replaces it."""
    return _add_hook(_global_parameter_registration_hooks, hook)


def register_module_buffer_registration_hook(hook: Hook) -> RemovableHandle:
    """Call `hook(module, name, buffer)` for each new buffer; a result replaces it."""
    return _add_hook(_global_buffer_registration_hooks, hook)


def register_module_module_registration_hook(hook: Hook) -> RemovableHandle:
    """Call `hook(module, name, child)` for each new child; a result replaces it."""
    return _add_hook(_global_module_registration_hooks, hook)


class CallHooks:
    """The part of `Module` that runs `forward` between its hooks."""

    forward: Callable[..., Any]
    _forward_pre_hooks: OrderedDict[int, Hook]
    _forward_pre_hooks_with_kwargs: OrderedDict[int, bool]
    _forward_hooks: OrderedDict[int, Hook]
    _forward_hooks_with_kwargs: OrderedDict[int, bool]
    _forward_hooks_always_called: OrderedDict[int, bool]
    _backward_pre_hooks: OrderedDict[int, Hook]
    _backward_hooks: OrderedDict[int, Hook]
    _is_full_backward_hook: bool | None

    def register_forward_pre_hook(
        self, hook: Hook, *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, args)` before `forward`; a result replaces the arguments.

        With `with_kwargs` it is `hook(module, args, kwargs)`, and a result is that pair.
        """
        marks = _chosen((with_kwargs, self._forward_pre_hooks_with_kwargs))
        return _add_hook(self._forward_pre_hooks, hook, prepend, *marks)

    def register_forward_hook(
        self,
        hook: Hook,
        *,
        prepend: bool = False,
        with_kwargs: bool = False,
        always_call: bool = False,
    ) -> RemovableHandle:
        """Call `hook(module, args, output)` after `forward`; a result replaces the output.

        With `with_kwargs` it is `hook(module, args, kwargs, output)`. With `always_call` it
        also runs when the call raises.
        """
        marks = _chosen(
            (with_kwargs, self._forward_hooks_with_kwargs),
            (always_call, self._forward_hooks_always_called),
        )
        return _add_hook(self._forward_hooks, hook, prepend, *marks)

    def register_full_backward_pre_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """Call `hook(module, grad_output)` before the module's backward; a result replaces it."""
        return _add_hook(self._backward_pre_hooks, hook, prepend)

    def register_full_backward_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """Call `hook(module, grad_input, grad_output)` after the module's backward.

        `grad_input` has an entry for each positional argument; a result replaces it.
        """
        self._choose_backward_kind(full=True)
        return _add_hook(self._backward_hooks, hook, prepend)

    def register_backward_hook(self, hook: Hook) -> RemovableHandle:
        """Like `register_full_backward_hook`, with the gradients of the last op. Deprecated."""
        self._choose_backward_kind(full=False)
        _warn_of_last_op_hook("register_backward_hook", "register_full_backward_hook")
        return _add_hook(self._backward_hooks, hook)

    def _choose_backward_kind(self, full: bool) -> None:
        if self._is_full_backward_hook is (not full):
            raise RuntimeError(f"{type(self).__name__}: {_MIXED_KINDS}")
        self._is_full_backward_hook = full

    def _get_backward_hooks(self) -> tuple[list[Hook], list[Hook]]:
        """The full backward hooks, and those of the deprecated kind."""
        full: list[Hook] = []
        last_op: list[Hook] = []
        (last_op if _global_last_op_hooks else full).extend(_global_backward_hooks.values())
        (full if self._is_full_backward_hook else last_op).extend(self._backward_hooks.values())
        return full, last_op

    def _get_backward_pre_hooks(self) -> list[Hook]:
        return [*_global_backward_pre_hooks.values(), *self._backward_pre_hooks.values()]

    def _call_impl(self, /, *args: Any, **kwargs: Any) -> Any:
        state = self.__dict__
        try:
            hooked = (
                state["_forward_hooks"]
                or state["_forward_pre_hooks"]
                or state["_backward_hooks"]
                or state["_backward_pre_hooks"]
                or _global_forward_hooks
                or _global_forward_pre_hooks
                or _global_backward_hooks
                or _global_backward_pre_hooks
            )
        except KeyError:
            raise AttributeError(
                f"cannot call {type(self).__name__} before Module.__init__() has run"
            ) from None
        if hooked:
            return _HookedCall(self, args, kwargs).run()
        return self.forward(*args, **kwargs)

    __call__: Callable[..., Any] = _call_impl


class _HookedCall:
    """One call of a module that has hooks. Tables are copied, since a hook may remove itself."""

    def __init__(self, module: CallHooks, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.module, self.args, self.kwargs = module, args, kwargs
        self.output: Any = None
        self.started: set[int] = set()

    def run(self) -> Any:
        module = self.module
        full_hooks, last_op_hooks = module._get_backward_hooks()
        pre_hooks = module._get_backward_pre_hooks()
        backward = BackwardHooks(module, pre_hooks, full_hooks) if pre_hooks or full_hooks else None
        try:
            self._run_pre_hooks()
            if backward:
                self.args = backward.watch_inputs(self.args)
            self.output = module.forward(*self.args, **self.kwargs)
            for key, hook in self._forward_hooks():
                self._run_forward_hook(key, hook)
        except Exception:
            self._run_always_called_hooks()
            raise
        if backward:
            self.output = backward.watch_output(self.output)
        if last_op_hooks:
            self._hook_last_op(last_op_hooks)
        return self.output

    def _run_pre_hooks(self) -> None:
        module = self.module
        for key, hook in (*_global_forward_pre_hooks.items(), *module._forward_pre_hooks.items()):
            if key not in module._forward_pre_hooks_with_kwargs:
                if (result := hook(module, self.args)) is not None:
                    self.args = result if isinstance(result, tuple) else (result,)
            elif (result := hook(module, self.args, self.kwargs)) is not None:
                if not isinstance(result, tuple) or len(result) != 2:
                    raise RuntimeError(
                        "a forward pre-hook with kwargs must return None or (args, kwargs), "
                        f"but got {result!r}"
                    )
                self.args, self.kwargs = result

    def _forward_hooks(self) -> list[tuple[int, Hook]]:
        return [*_global_forward_hooks.items(), *self.module._forward_hooks.items()]

    def _run_forward_hook(self, key: int, hook: Hook) -> None:
        self.started.add(key)
        if (
            key in self.module._forward_hooks_with_kwargs
            or key in _global_forward_hooks_with_kwargs
        ):
            result = hook(self.module, self.args, self.kwargs, self.output)
        else:
            result = hook(self.module, self.args, self.output)
        if result is not None:
            self.output = result

    def _run_always_called_hooks(self) -> None:
        always = {*_global_forward_hooks_always_called, *self.module._forward_hooks_always_called}
        for key, hook in self._forward_hooks():
            if key in always and key not in self.started:
                try:
                    self._run_forward_hook(key, hook)
                except Exception as error:
                    warnings.warn(
                        f"an always_call hook raised {error!r} while another error was on its way",
                        stacklevel=2,
                    )

    def _hook_last_op(self, hooks: list[Hook]) -> None:
        first = self.output
        while not isinstance(first, Tensor):
            if isinstance(first, dict):
                first = [value for value in first.values() if isinstance(value, Tensor)]
            if not isinstance(first, (list, tuple)) or not first:
                raise TypeError(
                    f"a backward hook needs a tensor, but {type(self.module).__name__} "
                    f"returned {type(self.output).__name__}"
                )
            first = first[0]
        if first.grad_fn is not None:
            for hook in hooks:
                first.grad_fn.register_hook(functools.partial(hook, self.module))
