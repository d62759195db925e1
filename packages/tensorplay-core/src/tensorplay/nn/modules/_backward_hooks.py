"""Full backward hooks: one identity node on a call's inputs and one on its outputs."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import tensorplay as tp
from tensorplay import Tensor
from tensorplay.autograd import Function

Gradients = tuple[Tensor | None, ...]


class BackwardHookFunction(Function):
    """Passes tensors on unchanged, and their gradients back through `edit`."""

    @staticmethod
    def forward(ctx: Any, edit: Callable[[Gradients], Gradients], *tensors: Tensor) -> Any:
        ctx.edit = edit
        ctx.set_materialize_grads(False)
        return tensors

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Gradients:
        return None, *ctx.edit(grads)


def _tap(values: tuple[Any, ...], edit: Callable[[Gradients], Gradients]) -> tuple[Any, ...]:
    """Route the gradients of `values` through `edit`, which sees None where there is none.

    Gives back `values` itself if nothing in it needs a gradient.
    """
    places = [i for i, v in enumerate(values) if isinstance(v, Tensor) and v.requires_grad]
    if not places or not tp.is_grad_enabled():
        return values
    count = len(values)

    def edit_in_place_order(grads: Gradients) -> Gradients:
        by_place = dict(zip(places, grads, strict=True))
        edited = edit(tuple(by_place.get(i) for i in range(count)))
        return tuple(edited[i] for i in places)

    tensors = BackwardHookFunction.apply(edit_in_place_order, *(values[i] for i in places))
    tapped = dict(zip(places, tensors, strict=True))
    items = [tapped.get(i, value) for i, value in enumerate(values)]
    return type(values)(*items) if hasattr(values, "_fields") else type(values)(items)


def _replacement(result: Any, grads: Gradients, kind: str) -> Gradients:
    if result is None:
        return grads
    if len(result) != len(grads):
        raise RuntimeError(
            f"a {kind} returned an invalid number of gradients: "
            f"got {len(result)}, expected {len(grads)}"
        )
    return tuple(result)


class BackwardHooks:
    """The backward hooks of one call of `module`."""

    def __init__(self, module: Any, pre_hooks: list[Any], hooks: list[Any]) -> None:
        self.module, self.pre_hooks, self.hooks = module, pre_hooks, hooks
        self.input_layouts: list[dict[str, Any] | None] = []
        self.inputs_need_grad = False
        self.grad_output: Gradients | None = None

    def watch_inputs(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        tapped = _tap(args, self._at_inputs)
        self.inputs_need_grad = tapped is not args
        self.input_layouts = [
            {"size": x.shape, "dtype": x.dtype, "device": x.device}
            if isinstance(x, Tensor)
            else None
            for x in args
        ]
        return tapped

    def watch_output(self, output: Any) -> Any:
        if isinstance(output, tuple):
            return _tap(output, self._at_output)
        if not isinstance(output, Tensor):
            warnings.warn(
                "backward hooks run only for a module that returns a Tensor or a tuple, "
                f"but {type(self.module).__name__} returned {type(output).__name__}",
                stacklevel=2,
            )
        return _tap((output,), self._at_output)[0]

    def _at_output(self, grads: Gradients) -> Gradients:
        for hook in self.pre_hooks:
            grads = _replacement(hook(self.module, grads), grads, "backward pre-hook")
        if self.inputs_need_grad:
            self.grad_output = grads
            return grads
        # The backward pass will never reach the inputs, so the hooks run here.
        for hook in self.hooks:
            result = hook(self.module, (None,) * len(self.input_layouts), grads)
            if result is not None and any(grad is not None for grad in result):
                raise RuntimeError(
                    f"a backward hook of {type(self.module).__name__} returned a gradient, "
                    "but no input of the module requires one"
                )
        return grads

    def _at_inputs(self, grads: Gradients) -> Gradients:
        grad_output, self.grad_output = self.grad_output, None
        # A second-order pass can reach the inputs without crossing the output.
        if grad_output is None or not self.hooks:
            return grads
        # As in PyTorch, hooks see zeros for a tensor that got no gradient.
        grads = tuple(
            tp.zeros(**layout) if grad is None and layout else grad
            for grad, layout in zip(grads, self.input_layouts, strict=True)
        )
        for hook in self.hooks:
            grads = _replacement(hook(self.module, grads, grad_output), grads, "backward hook")
        return grads
