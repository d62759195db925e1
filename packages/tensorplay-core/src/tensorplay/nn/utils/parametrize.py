"""Making a module's tensor a function of other tensors, which are trained in its place."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import tensorplay as tp
from tensorplay import Tensor
from tensorplay.nn.modules.container import ModuleDict, ModuleList
from tensorplay.nn.modules.module import Module
from tensorplay.nn.parameter import Parameter

__all__ = [
    "ParametrizationList",
    "cached",
    "is_parametrized",
    "register_parametrization",
    "remove_parametrizations",
    "transfer_parametrizations_and_params",
    "type_before_parametrizations",
]

_M = TypeVar("_M", bound=Module)
_results: contextvars.ContextVar[dict[Module, Tensor] | None]
_results = contextvars.ContextVar("parametrized_results", default=None)


@contextlib.contextmanager
def cached() -> Iterator[None]:
    """Within this block, each parametrized tensor is computed once, and not at every read."""
    outer = _results.get()
    token = _results.set({} if outer is None else outer)
    try:
        yield
    finally:
        _results.reset(token)


def _as_tensors(value: Any) -> list[Tensor]:
    tensors = list(value) if isinstance(value, Sequence) else [value]
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise ValueError(
                f"right_inverse must give a Tensor or several, but gave {type(tensor).__name__}"
            )
    return tensors


def _require_like(result: Any, model: Tensor, source: str) -> None:
    if not isinstance(result, Tensor):
        raise ValueError(f"{source} must return a Tensor, but returned {type(result).__name__}")
    if (result.dtype, result.shape) != (model.dtype, model.shape):
        raise ValueError(
            f"{source} may not change the dtype or the shape without unsafe=True, but turns "
            f"{model.dtype} {tuple(model.shape)} into {result.dtype} {tuple(result.shape)}"
        )


def _preimage(step: Module, value: Any) -> Any:
    """What `step` maps to `value`; `value` itself if the step cannot say."""
    if hasattr(step, "right_inverse"):
        with contextlib.suppress(NotImplementedError):
            return step.right_inverse(value)
    return value


def _store(module: Module, name: str, tensor: Tensor) -> None:
    if isinstance(tensor, Parameter):
        module.register_parameter(name, tensor)
    else:
        module.register_buffer(name, tensor)


def _adopt(target: Tensor, value: Tensor) -> None:
    """Give `target` a new value and keep the object, which an optimizer may hold."""
    if value is not target:
        with tp.no_grad():
            target.set_(value)


class ParametrizationList(ModuleList):
    """The steps that compute one tensor, and what they start from.

    That is `original`, or `original0`, `original1`, ... if the first step takes several tensors.
    """

    def __init__(self, modules: Sequence[Module], original: Tensor, unsafe: bool = False) -> None:
        if not modules:
            raise ValueError("a ParametrizationList needs at least one module")
        super().__init__(modules)
        self.unsafe = unsafe
        before = original.detach()
        start: Any = original
        with tp.no_grad():
            for step in reversed(list(self)):
                start = _preimage(step, start)
        tensors = _as_tensors(start)
        self.is_tensor, self.ntensors = isinstance(start, Tensor), len(tensors)
        if self.is_tensor:
            self._check_dtypes([original], tensors)
            _adopt(original, start)
            tensors = [original]
        elif isinstance(original, Parameter):
            tensors = [Parameter(tensor, original.requires_grad) for tensor in tensors]
        for name, tensor in zip(self._original_names(), tensors, strict=True):
            _store(self, name, tensor)
        if not unsafe:
            try:
                _require_like(self(), before, "a parametrization")
            except BaseException:
                _adopt(original, before)
                raise

    def _original_names(self) -> list[str]:
        return ["original"] if self.is_tensor else [f"original{i}" for i in range(self.ntensors)]

    def _originals(self) -> list[Tensor]:
        return [getattr(self, name) for name in self._original_names()]

    @staticmethod
    def _check_dtypes(old: list[Tensor], new: list[Tensor]) -> None:
        expected, got = ([tensor.dtype for tensor in tensors] for tensors in (old, new))
        if expected != got:
            raise ValueError(f"right_inverse must give tensors of {expected}, but gave {got}")

    def right_inverse(self, value: Tensor) -> None:
        """Set the originals to what the steps map to `value`."""
        with tp.no_grad():
            for step in reversed(list(self)):
                if not hasattr(step, "right_inverse"):
                    raise RuntimeError(f"cannot assign: {step._get_name()} has no right_inverse")
                value = step.right_inverse(value)
        originals, tensors = self._originals(), _as_tensors(value)
        self._check_dtypes(originals, tensors)
        for original, tensor in zip(originals, tensors, strict=True):
            _adopt(original, tensor)

    def forward(self) -> Tensor:
        values = self._originals()
        for step in self:
            values = [step(*values)]
        return values[0]


def _computed(name: str) -> property:
    def read(module: Module) -> Tensor:
        steps, results = module.parametrizations[name], _results.get()
        if results is None:
            return steps()
        if steps not in results:
            results[steps] = steps()
        return results[steps]

    def write(module: Module, value: Tensor) -> None:
        module.parametrizations[name].right_inverse(value)

    return property(read, write)


@functools.cache
def _class_computing(base: type, names: tuple[str, ...]) -> Any:
    """`base` with a property for each name. It never changes, so copies of a module share it."""
    if not names:
        return base

    def reduce(module: Module, protocol: int) -> Any:
        return _blank, (base, names), module.__getstate__()

    members = {name: _computed(name) for name in names}
    own = {"__module__": __name__, "__reduce_ex__": reduce}
    return type(base)(f"Parametrized{base.__name__}", (base,), members | own)


def _blank(base: type, names: tuple[str, ...]) -> Module:
    return object.__new__(_class_computing(base, names))


def is_parametrized(module: Module, tensor_name: str | None = None) -> bool:
    """Whether that tensor of the module, or else any of them, is parametrized."""
    table = getattr(module, "parametrizations", None)
    if not isinstance(table, ModuleDict):
        return False
    return len(table) > 0 if tensor_name is None else tensor_name in table


def type_before_parametrizations(module: Module) -> type:
    """The class that the module has without its parametrizations."""
    return type(module).__bases__[0] if is_parametrized(module) else type(module)


def register_parametrization(
    module: _M, tensor_name: str, parametrization: Module, *, unsafe: bool = False
) -> _M:
    """Make each read of the tensor give `parametrization(tensor)`, after any earlier ones.

    If the parametrization has a `right_inverse`, that gives the starting value, and lets the
    tensor be assigned. Unless `unsafe`, one trial checks that the shape and dtype stay the same.
    """
    parametrization.train(module.training)
    if is_parametrized(module, tensor_name):
        if not unsafe:
            current = getattr(module, tensor_name)
            _require_like(result := parametrization(current), current, "a parametrization")
            _require_like(_preimage(parametrization, result), current, "right_inverse")
        steps = module.parametrizations[tensor_name].append(parametrization)
        steps.unsafe = steps.unsafe or unsafe
        return module
    original = (module._parameters | module._buffers).get(tensor_name)
    if original is None:
        raise ValueError(f"{module._get_name()} has no parameter or buffer '{tensor_name}'")
    steps = ParametrizationList([parametrization], original, unsafe)
    base = type_before_parametrizations(module)
    delattr(module, tensor_name)
    if not is_parametrized(module):
        module.parametrizations = ModuleDict()
    module.parametrizations[tensor_name] = steps
    module.__class__ = _class_computing(base, tuple(module.parametrizations))
    return module


def remove_parametrizations(module: _M, tensor_name: str, leave_parametrized: bool = True) -> _M:
    """Make the tensor an ordinary one again, with its computed value or else its original."""
    if not is_parametrized(module, tensor_name):
        raise ValueError(f"'{tensor_name}' of {module._get_name()} is not parametrized")
    steps = module.parametrizations[tensor_name]
    if steps.is_tensor:
        tensor = steps.original
        if leave_parametrized:
            with tp.no_grad():
                _adopt(tensor, getattr(module, tensor_name))
    elif leave_parametrized:
        tensor, first = getattr(module, tensor_name).detach(), steps.original0
        if isinstance(first, Parameter):
            tensor = Parameter(tensor, any(each.requires_grad for each in steps._originals()))
    else:
        raise ValueError(f"'{tensor_name}' has several originals, so it must be left parametrized")
    base = type_before_parametrizations(module)
    del module.parametrizations[tensor_name]
    module.__class__ = _class_computing(base, tuple(module.parametrizations))
    if not is_parametrized(module):
        del module.parametrizations
    _store(module, tensor_name, tensor)
    return module


def transfer_parametrizations_and_params(
    from_module: Module, to_module: _M, tensor_name: str | None = None
) -> _M:
    """Make `to_module` share the steps and originals of one parametrized tensor, or of all."""
    if not is_parametrized(from_module):
        return to_module
    for name in list(from_module.parametrizations) if tensor_name is None else [tensor_name]:
        source = from_module.parametrizations[name]
        if not hasattr(to_module, name):
            setattr(to_module, name, Parameter(getattr(from_module, name)))
        for step in source:
            register_parametrization(to_module, name, step, unsafe=source.unsafe)
        for original in source._original_names():
            setattr(to_module.parametrizations[name], original, getattr(source, original))
    return to_module
