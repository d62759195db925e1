"""The base class of optimizers: parameter groups, state dicts and hooks."""

from __future__ import annotations

import copy
import functools
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from tensorplay import Tensor
from tensorplay.nn.modules.module import _clear_gradients
from tensorplay.utils.hooks import RemovableHandle, _add_hook

__all__ = ["Optimizer", "register_optimizer_step_post_hook", "register_optimizer_step_pre_hook"]

ParamsT = Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]]
StateDict = dict[str, Any]
_Hook = Callable[..., Any]

_global_optimizer_pre_hooks: OrderedDict[int, _Hook] = OrderedDict()
_global_optimizer_post_hooks: OrderedDict[int, _Hook] = OrderedDict()
_HOOK_TABLES = tuple(
    f"_optimizer_{event}_{when}_hooks"
    for event in ("step", "state_dict", "load_state_dict")
    for when in ("pre", "post")
)


class _RequiredParameter:
    """The default of an option that every parameter group must then set."""

    def __repr__(self) -> str:
        return "<required parameter>"

    def __reduce__(self) -> str:
        return "required"


required = _RequiredParameter()


def register_optimizer_step_pre_hook(hook: _Hook) -> RemovableHandle:
    """`Optimizer.register_step_pre_hook` for every optimizer; it runs before their own hooks."""
    return _add_hook(_global_optimizer_pre_hooks, hook)


def register_optimizer_step_post_hook(hook: _Hook) -> RemovableHandle:
    """`Optimizer.register_step_post_hook` for every optimizer; it runs after their own hooks."""
    return _add_hook(_global_optimizer_post_hooks, hook)


def _with_hooks(step: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(step)
    def hooked_step(self: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        self._opt_called = True
        hooked = (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
        )
        # A subclass that calls super().step() must not run the hooks twice.
        if not hooked or self._inside_hooked_step:
            return step(self, *args, **kwargs)
        self._inside_hooked_step = True
        try:
            return _step_between_hooks(self, step, (self, *args), kwargs)
        finally:
            self._inside_hooked_step = False

    hooked_step.__dict__["hooked"] = True
    return hooked_step


def _step_between_hooks(
    optimizer: Optimizer, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    before, after = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    for hook in (*_global_optimizer_pre_hooks.values(), *before.values()):
        if (result := hook(optimizer, args, kwargs)) is not None:
            if not isinstance(result, tuple) or len(result) != 2:
                raise RuntimeError(
                    f"a step pre-hook must return None or (args, kwargs), but got {result!r}"
                )
            args, kwargs = result
    loss = step(*args, **kwargs)
    for hook in (*after.values(), *_global_optimizer_post_hooks.values()):
        hook(optimizer, args, kwargs)
    return loss


def _moved_to(parameter: Tensor, value: Any, key: Any = None) -> Any:
    """Saved state, with its tensors on the parameter's device and in its floating dtype."""
    if isinstance(value, Tensor):
        if key == "step":
            return value
        dtype = parameter.dtype if parameter.is_floating_point() else value.dtype
        return value.to(device=parameter.device, dtype=dtype)
    if isinstance(value, dict):
        return {name: _moved_to(parameter, item, name) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_moved_to(parameter, item) for item in value)
    return value


class Optimizer:
    """The base class of optimizers. A subclass passes its `defaults` here and defines `step`.

    `params` holds tensors, `(name, tensor)` pairs, or groups: dicts with `"params"` and any
    options that differ from the defaults. `param_groups` holds the groups with every option
    filled in, and `state` a dict for each parameter.
    """

    _optimizer_step_pre_hooks: OrderedDict[int, _Hook]
    _optimizer_step_post_hooks: OrderedDict[int, _Hook]
    _optimizer_state_dict_pre_hooks: OrderedDict[int, _Hook]
    _optimizer_state_dict_post_hooks: OrderedDict[int, _Hook]
    _optimizer_load_state_dict_pre_hooks: OrderedDict[int, _Hook]
    _optimizer_load_state_dict_post_hooks: OrderedDict[int, _Hook]
    _inside_hooked_step = False
    _opt_called = False  # Schedulers warn if they are stepped first.

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        if isinstance(params, Tensor):
            raise TypeError("an optimizer takes an iterable of Tensors or dicts, not one Tensor")
        self.defaults = defaults
        self.state: defaultdict[Any, Any] = defaultdict(dict)
        self.param_groups: list[dict[str, Any]] = []
        self._prepare_hooks()
        given: list[Any] = list(params)
        if not given:
            raise ValueError("optimizer got an empty parameter list")
        for group in given if isinstance(given[0], dict) else [{"params": given}]:
            self.add_param_group(group)

    def _prepare_hooks(self) -> None:
        for table in _HOOK_TABLES:
            self.__dict__.setdefault(table, OrderedDict())
        cls: Any = type(self)
        if not getattr(cls.step, "hooked", False):
            cls.step = _with_hooks(cls.step)

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("defaults", "state", "param_groups")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._prepare_hooks()

    def __repr__(self) -> str:
        blocks = [
            f"\nParameter Group {number}\n"
            + "".join(f"    {key}: {group[key]}\n" for key in sorted(group) if key != "params")
            for number, group in enumerate(self.param_groups)
        ]
        return f"{type(self).__name__} ({''.join(blocks)})"

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters once. `closure` recomputes the loss, which is then returned."""
        raise NotImplementedError(f"{type(self).__name__} does not define step()")

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop every parameter's gradient, or fill it with zeros."""
        for group in self.param_groups:
            _clear_gradients(group["params"], set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Start to optimize more parameters, with options of their own."""
        if not isinstance(param_group, dict):
            raise TypeError(f"param_group must be a dict, but got {type(param_group).__name__}")
        given = param_group["params"]
        if isinstance(given, set):
            raise TypeError("optimizer parameters need a fixed order, so use a list and not a set")
        entries = [given] if isinstance(given, Tensor) else list(given)
        names = [entry[0] for entry in entries if isinstance(entry, tuple)]
        parameters = [entry[1] if isinstance(entry, tuple) else entry for entry in entries]
        if names and len(names) != len(parameters):
            raise ValueError(f"only {len(names)} of a group's {len(entries)} parameters have names")
        self._check_new_parameters(parameters)

        param_group["params"] = parameters
        if names:
            param_group["param_names"] = names
        named = "param_names" in param_group
        if self.param_groups and named != ("param_names" in self.param_groups[0]):
            raise ValueError("either all parameter groups have names, or none does")
        for option, default in self.defaults.items():
            if param_group.setdefault(option, default) is required:
                raise ValueError(f"a parameter group gives no value for the required '{option}'")
        self.param_groups.append(param_group)

    def _check_new_parameters(self, parameters: list[Any]) -> None:
        for parameter in parameters:
            if not isinstance(parameter, Tensor):
                kind = type(parameter).__name__
                raise TypeError(f"optimizer can only optimize Tensors, but one of them is {kind}")
            if not (
                parameter.is_leaf or parameter.retains_grad or self.defaults.get("differentiable")
            ):
                raise ValueError("can't optimize a non-leaf Tensor")
        new = set(map(id, parameters))
        if len(new) < len(parameters):
            warnings.warn("a parameter group holds duplicate parameters", stacklevel=4)
        if any(id(known) in new for group in self.param_groups for known in group["params"]):
            raise ValueError("some parameters appear in more than one parameter group")

    def state_dict(self) -> StateDict:
        """The `"state"` and the `"param_groups"`, with a number in place of each parameter.

        The tensors in it are the optimizer's own, not copies.
        """
        for hook in tuple(self._optimizer_state_dict_pre_hooks.values()):
            hook(self)
        numbers: dict[int, int] = {}
        for number, parameter in enumerate(p for g in self.param_groups for p in g["params"]):
            numbers.setdefault(id(parameter), number)
        saved = {
            "state": {
                numbers[id(key)] if isinstance(key, Tensor) else key: value
                for key, value in self.state.items()
            },
            "param_groups": [
                {option: value for option, value in group.items() if option != "params"}
                | {"params": [numbers[id(parameter)] for parameter in group["params"]]}
                for group in self.param_groups
            ],
        }
        return self._edited_by(self._optimizer_state_dict_post_hooks, saved)

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Take over saved state and options. Parameters are matched by position, not by name."""
        saved = self._edited_by(self._optimizer_load_state_dict_pre_hooks, dict(state_dict))
        groups = copy.deepcopy(saved["param_groups"])
        theirs, ours = ([len(g["params"]) for g in side] for side in (groups, self.param_groups))
        if theirs != ours:
            raise ValueError(
                f"the loaded state dict has parameter groups of sizes {theirs}, "
                f"but the optimizer's have sizes {ours}"
            )
        parameters: dict[int, Tensor] = {}
        for group, current in zip(groups, self.param_groups, strict=True):
            parameters.update(zip(group["params"], current["params"], strict=True))
            group["params"] = current["params"]
            if "param_names" in current:
                group.setdefault("param_names", current["param_names"])
        state: defaultdict[Any, Any] = defaultdict(dict)
        for key, value in saved["state"].items():
            if key in parameters:
                state[parameters[key]] = _moved_to(parameters[key], value)
            else:
                state[key] = value
        self.__setstate__({"state": state, "param_groups": groups})
        for hook in tuple(self._optimizer_load_state_dict_post_hooks.values()):
            hook(self)

    def _edited_by(self, hooks: OrderedDict[int, _Hook], state_dict: StateDict) -> StateDict:
        for hook in tuple(hooks.values()):
            if (replacement := hook(self, state_dict)) is not None:
                state_dict = replacement
        return state_dict

    def register_step_pre_hook(self, hook: _Hook) -> RemovableHandle:
        """Call `hook(optimizer, args, kwargs)` before each step; it may return a new pair."""
        return _add_hook(self._optimizer_step_pre_hooks, hook)

    def register_step_post_hook(self, hook: _Hook) -> RemovableHandle:
        """Call `hook(optimizer, args, kwargs)` after each step."""
        return _add_hook(self._optimizer_step_post_hooks, hook)

    def register_state_dict_pre_hook(self, hook: _Hook, prepend: bool = False) -> RemovableHandle:
        """Call `hook(optimizer)` before the state is saved."""
        return _add_hook(self._optimizer_state_dict_pre_hooks, hook, prepend)

    def register_state_dict_post_hook(self, hook: _Hook, prepend: bool = False) -> RemovableHandle:
        """Call `hook(optimizer, state_dict)` after saving; a result replaces the dict."""
        return _add_hook(self._optimizer_state_dict_post_hooks, hook, prepend)

    def register_load_state_dict_pre_hook(
        self, hook: _Hook, prepend: bool = False
    ) -> RemovableHandle:
        """Call `hook(optimizer, state_dict)` before loading; a result replaces the dict."""
        return _add_hook(self._optimizer_load_state_dict_pre_hooks, hook, prepend)

    def register_load_state_dict_post_hook(
        self, hook: _Hook, prepend: bool = False
    ) -> RemovableHandle:
        """Call `hook(optimizer)` after loading."""
        return _add_hook(self._optimizer_load_state_dict_post_hooks, hook, prepend)
