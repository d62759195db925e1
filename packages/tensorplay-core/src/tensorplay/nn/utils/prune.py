"""Zeroing parts of a parameter with a mask.

Pruning `name` keeps the parameter as `name_orig` and the mask as the buffer `name_mask`. A hook
sets `name` to their product before each call. An `amount` is a count if it is an int, and else a
share of what is not yet pruned.
"""

from __future__ import annotations

import abc
import numbers
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import tensorplay as tp
from tensorplay import Tensor
from tensorplay.nn.modules.module import Module
from tensorplay.nn.utils._recomputed import find_hook, remove_hook
from tensorplay.nn.utils.convert_parameters import parameters_to_vector

__all__ = [
    "BasePruningMethod",
    "CustomFromMask",
    "Identity",
    "L1Unstructured",
    "LnStructured",
    "PruningContainer",
    "RandomStructured",
    "RandomUnstructured",
    "custom_from_mask",
    "global_unstructured",
    "identity",
    "is_pruned",
    "l1_unstructured",
    "ln_structured",
    "random_structured",
    "random_unstructured",
    "remove",
]

_M = TypeVar("_M", bound=Module)


def _scores(tensor: Tensor, given: Tensor | None) -> Tensor:
    if given is not None and given.shape != tensor.shape:
        raise AssertionError(
            f"expected a tensor of shape {tuple(tensor.shape)}, but got {tuple(given.shape)}"
        )
    return tensor if given is None else given


class BasePruningMethod(abc.ABC):
    """A subclass defines `compute_mask` and `PRUNING_TYPE`.

    The type says what a later pruning sees: the remaining entries (`"unstructured"`), the
    remaining slices along `self.dim` (`"structured"`), or the whole tensor (`"global"`).
    """

    PRUNING_TYPE: str
    _tensor_name: str

    @abc.abstractmethod
    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        """`default_mask` with more zeros, chosen from the scores `t`."""

    def apply_mask(self, module: Module) -> Tensor:
        """The pruned tensor."""
        original = getattr(module, f"{self._tensor_name}_orig")
        return original * getattr(module, f"{self._tensor_name}_mask").to(original.dtype)

    def __call__(self, module: Module, inputs: Any) -> None:
        setattr(module, self._tensor_name, self.apply_mask(module))

    @classmethod
    def apply(
        cls,
        module: Module,
        name: str,
        *args: Any,
        importance_scores: Tensor | None = None,
        **kwargs: Any,
    ) -> BasePruningMethod:
        """Prune the module's tensor with `cls(*args, **kwargs)`, and return its hook."""
        method: BasePruningMethod = cls(*args, **kwargs)
        method._tensor_name = name
        tensor = getattr(module, name)
        scores = _scores(tensor, importance_scores)
        key = find_hook(module, BasePruningMethod, name, "_tensor_name")
        if key is None:
            mask = method.compute_mask(scores, tp.ones_like(tensor))
            module.register_parameter(f"{name}_orig", tensor)
            del module._parameters[name]
        else:
            earlier: Any = module._forward_pre_hooks[key]
            steps = earlier if isinstance(earlier, PruningContainer) else [earlier]
            method = PruningContainer(*steps, method)
            mask = method.compute_mask(scores, getattr(module, f"{name}_mask"))
            del module._forward_pre_hooks[key]
        module.register_buffer(f"{name}_mask", mask)
        method(module, ())
        module.register_forward_pre_hook(method)
        return method

    def prune(
        self, t: Tensor, default_mask: Tensor | None = None, importance_scores: Tensor | None = None
    ) -> Tensor:
        """A pruned copy of `t`."""
        start = tp.ones_like(t) if default_mask is None else default_mask
        return t * self.compute_mask(_scores(t, importance_scores), start)

    def remove(self, module: Module) -> None:
        """Write the zeros into the parameter, and give it its name back."""
        name = self._tensor_name
        original = getattr(module, f"{name}_orig")
        original.data = self.apply_mask(module).detach()
        for suffix in ("", "_orig", "_mask"):
            delattr(module, name + suffix)
        setattr(module, name, original)


class PruningContainer(BasePruningMethod):
    """The prunings of one tensor so far. Its mask is the last one's, over what was left."""

    def __init__(self, *args: BasePruningMethod) -> None:
        self._pruning_methods: tuple[BasePruningMethod, ...] = ()
        for method in args:
            self.add_pruning_method(method)

    def add_pruning_method(self, method: BasePruningMethod) -> None:
        """Add one more pruning of the same tensor."""
        if not isinstance(method, BasePruningMethod):
            raise TypeError(f"expected a BasePruningMethod, but got {type(method).__name__}")
        name = getattr(method, "_tensor_name", None)
        if name is not None and vars(self).setdefault("_tensor_name", name) != name:
            raise ValueError(f"expected a pruning of '{self._tensor_name}', but got '{name}'")
        self._pruning_methods += (method,)

    def __len__(self) -> int:
        return len(self._pruning_methods)

    def __iter__(self) -> Iterator[BasePruningMethod]:
        return iter(self._pruning_methods)

    def __getitem__(self, idx: int) -> BasePruningMethod:
        return self._pruning_methods[idx]

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        last: Any = self[-1]
        mask = default_mask.to(t.dtype, copy=True)
        left: Any = ...
        if last.PRUNING_TYPE == "unstructured":
            left = mask == 1
        elif last.PRUNING_TYPE == "structured":
            left = (slice(None),) * (last.dim % t.dim()) + (_slices(mask, last.dim).any(1),)
        elif last.PRUNING_TYPE != "global":
            raise ValueError(f"unknown PRUNING_TYPE {last.PRUNING_TYPE!r}")
        mask[left] = last.compute_mask(t[left], mask[left]).to(mask.dtype)
        return mask


def _slices(tensor: Tensor, dim: int) -> Tensor:
    if tensor.dim() < 2:
        raise ValueError(f"structured pruning needs 2 or more dims, got {tuple(tensor.shape)}")
    return tensor.movedim(dim, 0).flatten(1)


class _ByAmount(BasePruningMethod):
    def __init__(self, amount: float) -> None:
        if not isinstance(amount, numbers.Real):
            raise TypeError(f"amount must be an int or a float, but got {amount!r}")
        if amount < 0 or (amount > 1 and not isinstance(amount, numbers.Integral)):
            raise ValueError(f"amount must be a count, or a share from 0 to 1, but got {amount}")
        self.amount: Any = amount

    def _count(self, total: int) -> int:
        amount = self.amount
        count = int(amount) if isinstance(amount, numbers.Integral) else round(amount * total)
        if count > total:
            raise ValueError(f"cannot prune {count} of {total}")
        return count


class _Unstructured(_ByAmount):
    PRUNING_TYPE = "unstructured"

    @abc.abstractmethod
    def _choose(self, entries: Tensor, count: int) -> Tensor:
        """The indices of the entries to prune."""

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        mask = default_mask.clone(memory_format=tp.contiguous_format)
        if count := self._count(t.numel()):
            mask.view(-1)[self._choose(t.detach().flatten(), count)] = 0
        return mask


class _Structured(_ByAmount):
    PRUNING_TYPE = "structured"

    def __init__(self, amount: float, dim: int = -1) -> None:
        super().__init__(amount)
        self.dim = dim

    @abc.abstractmethod
    def _choose(self, slices: Tensor, count: int) -> Tensor:
        """The indices of the slices to prune."""

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        slices = _slices(t.detach(), self.dim)
        if count := self._count(len(slices)):
            return default_mask.index_fill(self.dim, self._choose(slices, count), 0)
        return default_mask


class Identity(BasePruningMethod):
    """Prunes nothing."""

    PRUNING_TYPE = "unstructured"

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        return default_mask


class RandomUnstructured(_Unstructured):
    """Prunes entries at random."""

    def _choose(self, entries: Tensor, count: int) -> Tensor:
        return tp.rand_like(entries).topk(count).indices


class L1Unstructured(_Unstructured):
    """Prunes the entries nearest to zero."""

    def _choose(self, entries: Tensor, count: int) -> Tensor:
        return entries.abs().topk(count, largest=False).indices


class RandomStructured(_Structured):
    """Prunes slices along `dim` at random."""

    def _choose(self, slices: Tensor, count: int) -> Tensor:
        return tp.rand(len(slices)).topk(count, largest=False).indices.to(slices.device)


class LnStructured(_Structured):
    """Prunes the slices along `dim` with the smallest norms of order `n`."""

    def __init__(self, amount: float, n: float | str, dim: int = -1) -> None:
        super().__init__(amount, dim)
        self.n = n

    def _choose(self, slices: Tensor, count: int) -> Tensor:
        return tp.norm(slices, self.n, 1).topk(count, largest=False).indices


class CustomFromMask(BasePruningMethod):
    """Prunes where `mask` is zero."""

    PRUNING_TYPE = "global"

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        return default_mask * _scores(default_mask, self.mask).to(default_mask.dtype)


def identity(module: _M, name: str) -> _M:
    """Add a mask of ones, so that the module can load a pruned one's state."""
    Identity.apply(module, name)
    return module


def random_unstructured(module: _M, name: str, amount: float) -> _M:
    """Prune entries at random."""
    RandomUnstructured.apply(module, name, amount)
    return module


def l1_unstructured(
    module: _M, name: str, amount: float, importance_scores: Tensor | None = None
) -> _M:
    """Prune the entries whose values, or else scores, are nearest to zero."""
    L1Unstructured.apply(module, name, amount, importance_scores=importance_scores)
    return module


def random_structured(module: _M, name: str, amount: float, dim: int) -> _M:
    """Prune slices along `dim` at random."""
    RandomStructured.apply(module, name, amount, dim)
    return module


def ln_structured(
    module: _M,
    name: str,
    amount: float,
    n: float | str,
    dim: int,
    importance_scores: Tensor | None = None,
) -> _M:
    """Prune the slices along `dim` whose values, or else scores, have the least `n`-norm."""
    LnStructured.apply(module, name, amount, n, dim, importance_scores=importance_scores)
    return module


def custom_from_mask(module: _M, name: str, mask: Tensor) -> _M:
    """Prune where `mask` is zero."""
    CustomFromMask.apply(module, name, mask)
    return module


def global_unstructured(
    parameters: Iterable[tuple[Module, str]],
    pruning_method: type[BasePruningMethod],
    importance_scores: dict[tuple[Module, str], Tensor] | None = None,
    **kwargs: Any,
) -> None:
    """Prune several tensors as if they were one, with `pruning_method(**kwargs)`."""
    method = pruning_method(**kwargs)
    if method.PRUNING_TYPE != "unstructured":
        raise TypeError(f"expected an unstructured method, but got a {method.PRUNING_TYPE} one")
    tensors = {(module, name): getattr(module, name) for module, name in parameters}
    scores = [_scores(t, (importance_scores or {}).get(place)) for place, t in tensors.items()]
    masks = [getattr(m, f"{name}_mask", tp.ones_like(t)) for (m, name), t in tensors.items()]
    whole = PruningContainer(method).compute_mask(*map(parameters_to_vector, (scores, masks)))
    parts = whole.split([mask.numel() for mask in masks])
    for (place, tensor), part in zip(tensors.items(), parts, strict=True):
        custom_from_mask(*place, part.view_as(tensor))


def remove(module: _M, name: str) -> _M:
    """Make the pruning permanent: the tensor is a parameter again, and keeps its zeros."""
    remove_hook(module, BasePruningMethod, name, "_tensor_name")
    return module


def is_pruned(module: Module) -> bool:
    """Whether any module of the tree has a pruning hook."""
    hooks = (hook for each in module.modules() for hook in each._forward_pre_hooks.values())
    return any(isinstance(hook, BasePruningMethod) for hook in hooks)
