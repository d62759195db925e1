"""The nodes of the graph, and hooks on what they save."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from tensorplay import _C, _state
from tensorplay._C import Node, Tensor
from tensorplay._registry import extends
from tensorplay.autograd import _hooks
from tensorplay.utils.hooks import RemovableHandle

__all__ = ["GradientEdge", "Node", "get_gradient_edge", "increment_version", "saved_tensors_hooks"]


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


class saved_tensors_hooks(_state.setting):
    """Inside it, nodes keep ``pack_hook(tensor)``, and get the tensor back from ``unpack_hook``."""

    def __init__(
        self, pack_hook: Callable[[Tensor], Any], unpack_hook: Callable[[Any], Tensor]
    ) -> None:
        super().__init__(_state.SAVED_TENSOR_HOOKS, (pack_hook, unpack_hook))
