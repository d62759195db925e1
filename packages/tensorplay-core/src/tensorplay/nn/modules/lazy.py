"""Modules that take their sizes from their first input."""

from __future__ import annotations

from typing import Any

from tensorplay.nn.parameter import UninitializedBuffer, UninitializedParameter, is_lazy

__all__ = ["LazyModuleMixin"]


class LazyModuleMixin:
    """Mix this in before `Module` for a layer with uninitialized parameters or buffers.

    The first call passes its arguments to `initialize_parameters`, which must materialize
    whatever a state dict has not. The object then turns into a `cls_to_become`, if there is one.
    """

    cls_to_become: type[Any] | None = None

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Unbound, so that a copy of the module initializes itself and not its original.
        hook = type(self)._infer_parameters_of
        self._initialize_hook = self.register_forward_pre_hook(hook, with_kwargs=True)

    def initialize_parameters(self, *args: Any, **kwargs: Any) -> None:
        """Give shapes and values to the uninitialized tensors, from the arguments of `forward`."""
        raise NotImplementedError(f"{type(self).__name__} must define initialize_parameters()")

    def has_uninitialized_params(self: Any) -> bool:
        """Whether a parameter or buffer of this module itself has no shape yet."""
        return any(map(is_lazy, (*self._parameters.values(), *self._buffers.values())))

    @staticmethod
    def _infer_parameters_of(module: Any, args: Any, kwargs: Any) -> None:
        module._infer_parameters(module, args, kwargs)

    def _infer_parameters(self, module: Any, args: Any, kwargs: Any = None) -> None:
        module.initialize_parameters(*args, **(kwargs or {}))
        if module.has_uninitialized_params():
            raise RuntimeError(
                f"{module._get_name()}.initialize_parameters() left a tensor uninitialized"
            )
        vars(module).pop("_initialize_hook").remove()
        become = module.cls_to_become
        if become is not None:
            module.__class__ = become


def _defer(module: Any, *names: str) -> None:
    """Replace the named tensors, where the module has them, with uninitialized ones."""
    for name in names:
        if (old := getattr(module, name)) is not None:
            kind = UninitializedParameter if name in module._parameters else UninitializedBuffer
            setattr(module, name, kind(device=old.device, dtype=old.dtype))


def _materialize(module: Any, **shapes: Any) -> None:
    """Give these shapes to the tensors that lack one and, if there were any, reset the module."""
    waiting = [name for name in shapes if is_lazy(getattr(module, name))]
    for name in waiting:
        getattr(module, name).materialize(shapes[name])
    if waiting:
        module.reset_parameters()
