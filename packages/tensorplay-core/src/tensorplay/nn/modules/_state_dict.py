"""Saving a module's state to a flat dict, and loading it back."""

from __future__ import annotations

import warnings
import weakref
from collections import OrderedDict, namedtuple
from collections.abc import Callable, Mapping
from typing import Any

import tensorplay as tp
from tensorplay import Tensor
from tensorplay.nn.parameter import Parameter, is_lazy
from tensorplay.utils.hooks import RemovableHandle, _add_hook

Hook = Callable[..., Any]

_EXTRA_STATE_KEY_SUFFIX = "_extra_state"


class _IncompatibleKeys(namedtuple("_IncompatibleKeys", ["missing_keys", "unexpected_keys"])):
    __slots__ = ()

    def __repr__(self) -> str:
        return super().__repr__() if any(self) else "<All keys matched successfully>"


class _BoundHook:
    """A hook that gets its module first. The reference is weak, so that they form no cycle."""

    def __init__(self, hook: Hook, module: Any) -> None:
        self.__setstate__((hook, module))

    def __call__(self, *args: Any) -> Any:
        return self.hook(self.module(), *args)

    def __getstate__(self) -> tuple[Hook, Any]:
        return self.hook, self.module()

    def __setstate__(self, state: tuple[Hook, Any]) -> None:
        self.hook, self.module = state[0], weakref.ref(state[1])


class _InPlaceHook:
    """A state dict hook that may edit the dict but not replace it."""

    def __init__(self, hook: Hook) -> None:
        self.hook = hook

    def __call__(self, *args: Any) -> None:
        if self.hook(*args) is not None:
            raise RuntimeError("a state_dict post-hook must edit the dict and return None")


class StateDicts:
    """The part of `Module` that saves and loads its state."""

    #: Saved in a state dict's `_metadata`, so that a class can convert older checkpoints.
    _version: int = 1

    _parameters: dict[str, Any]
    _buffers: dict[str, Any]
    _modules: dict[str, Any]
    _non_persistent_buffers_set: set[str]
    _state_dict_pre_hooks: OrderedDict[int, Hook]
    _state_dict_hooks: OrderedDict[int, Hook]
    _load_state_dict_pre_hooks: OrderedDict[int, Hook]
    _load_state_dict_post_hooks: OrderedDict[int, Hook]

    def get_extra_state(self) -> Any:
        """Override this, with `set_extra_state`, to save any other object in the state dict."""
        raise RuntimeError(f"{type(self).__name__} does not define get_extra_state()")

    def set_extra_state(self, state: Any) -> None:
        """Override this to receive what `get_extra_state` saved."""
        raise RuntimeError(f"{type(self).__name__} does not define set_extra_state()")

    def register_state_dict_pre_hook(self, hook: Hook) -> RemovableHandle:
        """Call `hook(module, prefix, keep_vars)` before this module's state is saved."""
        return _add_hook(self._state_dict_pre_hooks, hook)

    def register_state_dict_post_hook(self, hook: Hook) -> RemovableHandle:
        """Call `hook(module, state_dict, prefix, local_metadata)` after; it may edit the dict."""
        return self._register_state_dict_hook(_InPlaceHook(hook))

    def _register_state_dict_hook(self, hook: Hook) -> RemovableHandle:
        return _add_hook(self._state_dict_hooks, hook)

    def register_load_state_dict_pre_hook(self, hook: Hook) -> RemovableHandle:
        """Call `hook` before loading, with the module and `_load_from_state_dict`'s arguments."""
        return self._register_load_state_dict_pre_hook(hook, with_module=True)

    def _register_load_state_dict_pre_hook(
        self, hook: Hook, with_module: bool = False
    ) -> RemovableHandle:
        bound = _BoundHook(hook, self) if with_module else hook
        return _add_hook(self._load_state_dict_pre_hooks, bound)

    def register_load_state_dict_post_hook(self, hook: Hook) -> RemovableHandle:
        """Call `hook(module, incompatible_keys)` after loading; it may edit the two lists."""
        return _add_hook(self._load_state_dict_post_hooks, hook)

    def _persistent_tensors(self) -> dict[str, Tensor]:
        """This module's own parameters, then its persistent buffers."""
        skipped = self._non_persistent_buffers_set
        buffers = {name: value for name, value in self._buffers.items() if name not in skipped}
        return {k: v for k, v in {**self._parameters, **buffers}.items() if v is not None}

    def state_dict(self, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> Any:
        """The parameters and persistent buffers of the whole tree, by dotted name.

        The values share memory with the module, and are detached unless `keep_vars`.
        """
        if destination is None:
            destination = OrderedDict()
            destination._metadata = OrderedDict()
        metadata = {"version": self._version}
        if hasattr(destination, "_metadata"):
            destination._metadata[prefix[:-1]] = metadata
        for hook in tuple(self._state_dict_pre_hooks.values()):
            hook(self, prefix, keep_vars)
        self._save_to_state_dict(destination, prefix, keep_vars)
        for name, child in self._modules.items():
            if child is not None:
                below = f"{prefix}{name}."
                child.state_dict(destination=destination, prefix=below, keep_vars=keep_vars)
        for hook in tuple(self._state_dict_hooks.values()):
            if (replacement := hook(self, destination, prefix, metadata)) is not None:
                destination = replacement
        return destination

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Save this module's own state, without its children's. Subclasses may override it."""
        for name, tensor in self._persistent_tensors().items():
            destination[prefix + name] = tensor if keep_vars or is_lazy(tensor) else tensor.detach()
        if type(self).get_extra_state is not StateDicts.get_extra_state:
            destination[prefix + _EXTRA_STATE_KEY_SUFFIX] = self.get_extra_state()

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> _IncompatibleKeys:
        """Copy `state_dict` into the tree, and return the missing and the unexpected keys.

        With `strict`, any such key is an error. With `assign`, the module adopts the given
        tensors, with their dtype and device, instead of copying their values.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"Expected state_dict to be dict-like, got {type(state_dict)}.")
        metadata = getattr(state_dict, "_metadata", None) or {}
        keys = _IncompatibleKeys([], [])
        errors: list[str] = []

        def load(module: StateDicts, entries: dict[str, Any], prefix: str) -> None:
            own_metadata = dict(metadata.get(prefix[:-1], {}))
            if assign:
                own_metadata["assign_to_params_buffers"] = True
            module._load_from_state_dict(entries, prefix, own_metadata, True, *keys, errors)
            for name, child in module._modules.items():
                if child is not None:
                    below = f"{prefix}{name}."
                    load(child, {k: v for k, v in entries.items() if k.startswith(below)}, below)
            for hook in tuple(module._load_state_dict_post_hooks.values()):
                if hook(module, keys) is not None:
                    raise AssertionError(
                        "a load_state_dict post-hook must edit the keys and return None"
                    )

        # A copy, because hooks and overrides may rename entries.
        entries: Any = OrderedDict(state_dict)
        entries._metadata = metadata
        load(self, entries, "")
        if strict:
            errors[:0] = [
                f"{kind} key(s) in state_dict: " + ", ".join(f'"{key}"' for key in found) + ". "
                for kind, found in zip(("Missing", "Unexpected"), keys, strict=True)
                if found
            ]
        if errors:
            heading = f"Error(s) in loading state_dict for {type(self).__name__}:"
            raise RuntimeError("\n\t".join([heading, *errors]))
        return keys

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Load this module's own state, without its children's. Subclasses may override it."""
        reports = (missing_keys, unexpected_keys, error_msgs)
        for hook in tuple(self._load_state_dict_pre_hooks.values()):
            hook(state_dict, prefix, local_metadata, strict, *reports)

        assign = local_metadata.get("assign_to_params_buffers", False)
        tensors = self._persistent_tensors()
        expected = list(tensors)
        if type(self).set_extra_state is not StateDicts.set_extra_state:
            expected.append(_EXTRA_STATE_KEY_SUFFIX)
        for name in expected:
            key = prefix + name
            if key not in state_dict:
                if strict:
                    missing_keys.append(key)
            elif name not in tensors:
                self.set_extra_state(state_dict[key])
            elif problem := self._load_tensor(name, key, tensors[name], state_dict[key], assign):
                error_msgs.append(problem)

        if strict:
            for key in state_dict:
                if key.startswith(prefix):
                    name, dot, _ = key[len(prefix) :].partition(".")
                    if name not in (self._modules if dot else expected):
                        unexpected_keys.append(key)

    def _load_tensor(self, name: str, key: str, own: Any, saved: Any, assign: bool) -> str | None:
        """Load one tensor, or say what is wrong with it."""
        if not isinstance(saved, Tensor):
            return f'While copying "{key}": expected a Tensor, but got {type(saved).__name__}'
        if is_lazy(saved):
            return None if is_lazy(own) else f'While copying "{key}": it is uninitialized'
        if is_lazy(own):
            own.materialize(saved.shape)
        if own.dim() == 0 and saved.shape == (1,):  # how old checkpoints hold a scalar
            saved = saved[0]
        if saved.shape != own.shape:
            return (
                f"size mismatch for {key}: the checkpoint has shape {tuple(saved.shape)}, "
                f"but the model has {tuple(own.shape)}."
            )
        if own.is_meta and not saved.is_meta and not assign:
            warnings.warn(
                f"{key} is on the meta device, so copying a value into it does nothing; "
                "pass assign=True to adopt the checkpoint's tensors",
                stacklevel=2,
            )
        try:
            if not assign:
                with tp.no_grad():
                    own.copy_(saved)
            elif not isinstance(own, Parameter):
                setattr(self, name, saved)
            elif isinstance(saved, Parameter):
                setattr(self, name, saved.requires_grad_(own.requires_grad))
            else:
                setattr(self, name, Parameter(saved, own.requires_grad))
        except Exception as error:
            return f'While copying "{key}": {error}'
        return None
