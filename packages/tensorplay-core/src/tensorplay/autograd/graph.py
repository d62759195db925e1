"""The nodes of the graph, and hooks on what they save."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from tensorplay import _C, _state
from tensorplay._C import Node, Tensor
from tensorplay._registry import extends
from tensorplay.autograd import _hooks, _passes
from tensorplay.utils.hooks import RemovableHandle

__all__ = [
    "GradientEdge",
    "Node",
    "allow_mutation_on_saved_tensors",
    "disable_saved_tensors_hooks",
    "get_gradient_edge",
    "increment_version",
    "register_multi_grad_hook",
    "save_on_cpu",
    "saved_tensors_hooks",
]


@extends(Node)
class _NodeMethods:
    """A step of the backward pass; a tensor's ``grad_fn``."""

    def name(self: Any) -> str:
        if self._op is not None:
            return self._op.name.title().replace("_", "") + "Backward0"
        return "AccumulateGrad" if self._leaf is not None else type(self).__name__

    @property
    def variable(self: Any) -> Tensor:
        """The leaf whose ``.grad`` this node adds to."""
        if self._leaf is None:
            raise AttributeError(f"{self.name()} has no attribute 'variable'")
        return self._leaf

    @property
    def metadata(self) -> dict[Any, Any]:
        return vars(self).setdefault("_metadata", {})

    def register_prehook(self: Any, hook: Callable[..., Any]) -> RemovableHandle:
        """Call ``hook(grad_outputs)`` before the node runs. It may return replacements."""
        return _hooks.add(_hooks.of(self).pre, hook)

    def register_hook(self: Any, hook: Callable[..., Any]) -> RemovableHandle:
        """Call ``hook(grad_inputs, grad_outputs)`` after it runs. It may replace the former."""
        return _hooks.add(_hooks.of(self).post, hook)

    def __repr__(self: Any) -> str:
        return f"<{self.name()} object at {id(self):#x}>"


class GradientEdge(NamedTuple):
    """One output of a node: the place where a tensor's gradient arrives."""

    node: Node
    output_nr: int


def get_gradient_edge(tensor: Tensor) -> GradientEdge:
    """Where this tensor's gradient arrives. It can stand for the tensor in ``grad``."""
    node = tensor._gradient_node
    if node is None:
        raise RuntimeError("a tensor that does not require grad has no gradient edge")
    return GradientEdge(node, tensor.output_nr)


def increment_version(tensor: Tensor | list[Tensor] | tuple[Tensor, ...]) -> None:
    """Tell autograd of a write that it did not see, such as one through NumPy."""
    for each in [tensor] if isinstance(tensor, Tensor) else tensor:
        _C.advance_version(each)


class _Ban(threading.local):
    message: str | None = None


_ban = _Ban()


@contextmanager
def disable_saved_tensors_hooks(error_message: str) -> Iterator[None]:
    """Raise this message if saved-tensor hooks are on, or are turned on inside the block."""
    if _C.get_setting(_state.SAVED_TENSOR_HOOKS) is not None:
        raise RuntimeError(error_message)
    outer, _ban.message = _ban.message, error_message
    try:
        yield
    finally:
        _ban.message = outer


class saved_tensors_hooks(_state.setting):
    """Inside it, nodes keep ``pack_hook(tensor)``, and get the tensor back from ``unpack_hook``."""

    def __init__(
        self, pack_hook: Callable[[Tensor], Any], unpack_hook: Callable[[Any], Tensor]
    ) -> None:
        super().__init__(_state.SAVED_TENSOR_HOOKS, (pack_hook, unpack_hook))

    def __enter__(self) -> None:
        if _ban.message is not None:
            raise RuntimeError(_ban.message)
        super().__enter__()


class save_on_cpu(saved_tensors_hooks):
    """Inside it, what nodes save waits on the CPU until the backward pass needs it."""

    def __init__(self, pin_memory: bool = False) -> None:
        def pack(tensor: Tensor) -> tuple[Any, Tensor]:
            kept = tensor.cpu()
            return tensor.device, kept.pin_memory() if pin_memory and kept is not tensor else kept

        super().__init__(pack, lambda packed: packed[1].to(packed[0]))


class allow_mutation_on_saved_tensors(saved_tensors_hooks):
    """Inside it, nodes save copies, so the originals may change before the backward pass."""

    def __init__(self) -> None:
        super().__init__(Tensor.clone, lambda kept: kept)


class _Handles(ExitStack):
    remove = ExitStack.close


def register_multi_grad_hook(
    tensors: Sequence[Tensor], fn: Callable[[Any], None], *, mode: str = "all"
) -> Any:
    """Call ``fn`` once in each backward pass that reaches any of the tensors.

    In mode "all" it gets a list of their gradients, with None for those that the pass does not
    compute; in mode "any", the first gradient. The result's ``remove()`` takes the hook off.
    """
    if mode not in ("all", "any"):
        raise ValueError(f"mode must be 'all' or 'any', but got {mode!r}")
    handles, count = _Handles(), len(tensors)

    def finish(arrived: dict[int, Any]) -> None:
        if not arrived.setdefault(-1, False):
            arrived[-1] = True
            fn([arrived.get(position) for position in range(count)])

    def on_gradient(position: int, grad: Tensor) -> None:
        arrived = _passes.current().notes.setdefault(handles, {})
        arrived[position] = grad
        if len(arrived) == 1:
            fn(grad) if mode == "any" else _passes.queue_callback(lambda: finish(arrived))
        if len(arrived) == count and mode == "all":
            finish(arrived)

    for position, tensor in enumerate(tensors):
        if tensor.requires_grad:
            handles.enter_context(tensor.register_hook(functools.partial(on_gradient, position)))
    return handles
