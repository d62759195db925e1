"""Hooks on gradients. A leaf keeps its own; any other tensor's are kept by its node."""

from __future__ import annotations

import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any

from tensorplay._C import Node, Tensor
from tensorplay._registry import tensor_method, tensor_property
from tensorplay.utils.hooks import RemovableHandle

Grads = tuple[Tensor | None, ...]
Table = OrderedDict[int, Callable[..., Any]]


class Hooks:
    """The backward pass calls these methods, in this order."""

    def __init__(self) -> None:
        self.by_output: dict[int, Table] = defaultdict(OrderedDict)
        self.retainers: list[tuple[int, weakref.ref[Tensor]]] = []
        self.pre: Table = OrderedDict()
        self.accumulated: Table = OrderedDict()
        self.post: Table = OrderedDict()
        self.failed: Table = OrderedDict()

    def on_gradients(self, grads: Grads) -> Grads:
        changed = list(grads)
        for index, table in list(self.by_output.items()):
            for hook in list(table.values()):
                grad = changed[index]
                if grad is not None and (answer := hook(grad)) is not None:
                    changed[index] = _checked_like(answer, grad)
        for index, reference in self.retainers:
            if (tensor := reference()) is not None and (grad := changed[index]) is not None:
                tensor.grad = grad.clone() if tensor.grad is None else tensor.grad + grad
        return tuple(changed)

    def before(self, grads: Grads) -> Grads:
        for hook in list(self.pre.values()):
            grads = _replaced(hook(grads), grads)
        return grads

    def on_accumulated(self, leaf: Tensor) -> None:
        for hook in list(self.accumulated.values()):
            hook(leaf)

    def after(self, grad_inputs: Grads, grads: Grads) -> Grads:
        for hook in list(self.post.values()):
            grad_inputs = _replaced(hook(grad_inputs, grads), grad_inputs)
        return grad_inputs

    def on_failure(self) -> None:
        for hook in list(self.failed.values()):
            hook()


def _checked_like(new: Any, old: Tensor | None) -> Any:
    if new is None or old is None:
        return new
    if not isinstance(new, Tensor):
        raise TypeError(f"a hook must return a Tensor or None, not {type(new).__name__}")
    looks = [(tuple(each.shape), each.dtype, str(each.device)) for each in (old, new)]
    if looks[0] != looks[1]:
        raise RuntimeError(f"a hook has changed a gradient of {looks[0]} into one of {looks[1]}")
    return new


def _replaced(answer: Any, grads: Grads) -> Grads:
    if answer is None:
        return grads
    if not isinstance(answer, tuple) or len(answer) != len(grads):
        raise RuntimeError(f"a hook must return None or a tuple of {len(grads)} gradients")
    return tuple(map(_checked_like, answer, grads))


def of(owner: Node | Tensor) -> Hooks:
    if owner._hooks is None:
        owner._hooks = Hooks()
    return owner._hooks


def add(table: Table, hook: Callable[..., Any]) -> RemovableHandle:
    if not callable(hook):
        raise TypeError(f"a hook must be callable, but got {type(hook).__name__}")
    handle = RemovableHandle(table)
    table[handle.id] = hook
    return handle


def _require_grad(tensor: Tensor, action: str) -> None:
    if not tensor.requires_grad:
        raise RuntimeError(f"cannot {action} a tensor that doesn't require gradient")


@tensor_method
def register_hook(self: Tensor, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
    """Call ``hook(grad)`` whenever this tensor's gradient is ready. It may return another."""
    _require_grad(self, "register a hook on")
    return add(of(self.grad_fn or self).by_output[self.output_nr], hook)


@tensor_method
def register_post_accumulate_grad_hook(
    self: Tensor, hook: Callable[[Tensor], Any]
) -> RemovableHandle:
    """Call ``hook(tensor)`` each time this leaf's ``.grad`` has been updated."""
    _require_grad(self, "register a hook on")
    if not self.is_leaf:
        raise RuntimeError("post accumulate grad hooks cannot be registered on non-leaf tensors")
    return add(of(self).accumulated, hook)


@tensor_method
def retain_grad(self: Tensor) -> None:
    """Fill this tensor's ``.grad`` in the backward pass, although it is not a leaf."""
    _require_grad(self, "retain the grad of")
    if self.grad_fn is not None and not self._retains_grad:
        self._retains_grad = True
        move_retained(self, None, self.grad_fn, self.output_nr)


@tensor_property
def retains_grad(self: Tensor) -> bool:
    return self._retains_grad


def move_retained(tensor: Tensor, old: Node | None, new: Node, index: int) -> None:
    """After an in-place op, the gradient to retain is that of the new value."""
    if old is not None:
        of(old).retainers = [entry for entry in of(old).retainers if entry[1]() is not tensor]
    of(new).retainers.append((index, weakref.ref(tensor)))
