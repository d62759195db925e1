"""The sparse tensor itself: making one from entries, and reading them, both differentiably."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any, NoReturn

import tensorplay as tp
from tensorplay import _C
from tensorplay._C import Node, Op, Tensor
from tensorplay._handlers import Handler
from tensorplay._layouts import sparse_coo, strided
from tensorplay._registry import Function
from tensorplay._sparse.entries import (
    Entries,
    arranged_like,
    coalesced,
    densified,
    gathered,
    summed,
)
from tensorplay._sparse.pattern import COMPRESSED, Compressed, Coordinates, Pattern, matches
from tensorplay._types import Ints, Layout, Tensors


class Contents:
    """What a tensor shares with its detached aliases. An in-place op may replace the entries."""

    def __init__(self, entries: Entries, borrowed: bool) -> None:
        self.entries = entries
        #: The values belong to a tensor in a graph, so a write must leave them alone.
        self.borrowed = borrowed
        #: It stands for a view of some of another tensor, which a write would not reach.
        self.is_excerpt = False


def is_sparse(value: object) -> bool:
    return isinstance(value, Tensor) and isinstance(value._handler, Sparse)


def stored(tensor: Tensor) -> Entries:
    """The entries as they lie in memory, outside the graph."""
    if not is_sparse(tensor):
        raise RuntimeError(f"expected a sparse tensor, but got layout {tensor.layout}")
    return tensor._payload.entries


def _is_recorded(tensor: Tensor) -> bool:
    return tensor.requires_grad and tp.is_grad_enabled()


class _PatternNode(Node):
    pattern: Pattern

    @classmethod
    def record(cls, pattern: Pattern, input: Tensor, output: Tensor) -> None:
        node = cls()
        node.pattern = pattern
        node._connect((input,))
        node._adopt((output,), ())


class SparseTensorBackward(_PatternNode):
    def apply(self, grad: Tensor | None) -> tuple[Tensor | None]:
        return (None if grad is None else values_at(grad, self.pattern),)


class SparseValuesBackward(_PatternNode):
    def apply(self, grad: Tensor | None) -> tuple[Tensor | None]:
        return (None if grad is None else assemble(Entries(self.pattern, grad)),)


def assemble(entries: Entries) -> Tensor:
    """A sparse tensor over the same memory. Gradients flow back to the values."""
    pattern, values = entries
    if values._handler is not None and values._handler.level:
        raise NotImplementedError("a sparse tensor cannot be made inside a function transform")
    shape, recorded = entries.shape, _is_recorded(values)
    contents = Contents(Entries(pattern, values.detach()), recorded)
    handler = _HANDLERS[pattern.layout]
    made = handler.wrap(contents, shape, values.dtype, values.device, (0,) * len(shape))
    if recorded:
        SparseTensorBackward.record(pattern, values, made)
    return made


def entries_of(tensor: Tensor, distinct: bool = True) -> Entries:
    """The entries, through whose values gradients flow back.

    A linear op may do without ``distinct`` positions, which spares a sort. It gets them anyway if
    it is recorded, since a gradient has one value per position.
    """
    entries, recorded = stored(tensor), _is_recorded(tensor)
    if (distinct or recorded) and not entries.pattern.distinct:
        entries = arranged_like(coalesced(entries), entries.pattern)
    if recorded:
        entries = Entries(entries.pattern, entries.values.detach())
        SparseValuesBackward.record(entries.pattern, tensor, entries.values)
    return entries


def values_at(tensor: Tensor, pattern: Pattern) -> Tensor:
    """The slices of a tensor of any layout at a pattern's positions."""
    if not is_sparse(tensor):
        return gathered(tensor, pattern)
    own, values = entries_of(tensor)
    if own is pattern:
        return values
    require_same_sparse_dims(own, pattern)
    wanted, found = matches(pattern.keys(), own.keys())
    return summed(values[found], wanted, pattern.count)


def require_same_sparse_dims(first: Pattern, second: Pattern) -> None:
    if len(first.sizes) != len(second.sizes):
        raise RuntimeError(
            "the operands must have the same number of sparse dims, "
            f"but have {len(first.sizes)} and {len(second.sizes)}"
        )


def refuse(what: str = "this operation") -> NoReturn:
    raise NotImplementedError(
        f"{what} is not offered for sparse tensors; to_dense() gives a strided tensor"
    )


#: By the name of a primitive or its in-place form. Each is called with the op and its arguments.
_rules: dict[str, Callable[..., Any]] = {}


def serves(*names: str) -> Callable[[Function], Function]:
    def declare(rule: Function) -> Function:
        _rules.update(dict.fromkeys(names, rule))
        return rule

    return declare


@functools.cache
def _load_rules() -> None:
    for subject in ("arithmetic", "products", "shapes"):
        importlib.import_module(f"tensorplay._sparse.{subject}")


def dense_model(op: Op[Any], args: tuple[Any, ...]) -> Any:
    """The op's result on the meta device, which checks the arguments as for dense tensors."""
    devices = set()

    def stand_in(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(stand_in, value))
        if not isinstance(value, Tensor):
            return value
        if value.ndim or not value.is_cpu:
            devices.add(value.device)
        return tp.empty(value.shape, dtype=value.dtype, device="meta")

    models = stand_in(args)
    if len(devices) > 1:
        found = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"expected all tensors to be on the same device, but found {found}")
    return op.redispatch(*models)


class Sparse(Handler):
    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    def compose(self, op: Op[Any], args: tuple[Any, ...]) -> Any:
        _load_rules()
        if rule := _rules.get(op.name):
            return rule(op, *args)
        if op is not op.functional:
            return NotImplemented
        if op.family and op.family.name == "pointwise":
            return _rules["pointwise"](op, *args)
        return op.decompose(*args) if op.decomposition else refuse()

    def handle(self, op: Op[Any], args: tuple[Any, ...]) -> Any:
        """``copy_`` into a sparse tensor, the one op that ``compose`` leaves to the engine."""
        target, source = args
        if source.layout is strided or source.shape != target.shape:
            raise RuntimeError(
                f"a sparse tensor of shape {tuple(target.shape)} can only take the values of "
                f"another, but got layout {source.layout} and shape {tuple(source.shape)}"
            )
        contents, (pattern, values) = target._payload, stored(source)
        if contents.is_excerpt:
            raise RuntimeError("a slice of a sparse tensor is a copy; write to a clone() of it")
        if pattern is contents.entries.pattern and not contents.borrowed:
            contents.entries.values.copy_(values)
            return target
        moved = Entries(pattern.to(target.device), values.to(target, copy=True))
        if pattern.layout is not target.layout:
            moved = arranged_like(moved, contents.entries.pattern)
        contents.entries, contents.borrowed = moved, False
        return target

    def values(self, tensor: Tensor) -> Tensor:
        if tensor.numel() != 1:
            raise TypeError(f"cannot read a {self.layout} tensor as an array; use to_dense() first")
        return densified(stored(tensor))

    def reduce(self, tensor: Tensor) -> tuple[Any, ...]:
        pattern, values = stored(tensor)
        promised = pattern.ordered if self.layout is sparse_coo else pattern.distinct
        described = self.layout, pattern.sizes, pattern.indices, pattern.block, promised
        arguments = type(tensor), *described, values, tensor.requires_grad
        return _rebuild, arguments, vars(tensor) or None


_HANDLERS = {layout: Sparse(layout) for layout in (sparse_coo, *COMPRESSED)}


def _rebuild(
    cls: type[Tensor],
    layout: Layout,
    sizes: Ints,
    indices: Tensors,
    block: Ints,
    promised: bool,
    values: Tensor,
    requires_grad: bool,
) -> Tensor:
    pattern = (
        Coordinates(sizes, indices[0], promised)
        if layout is sparse_coo
        else Compressed(layout, sizes, indices, block, promised)
    )
    return _C.detach_as(cls, assemble(Entries(pattern, values))).requires_grad_(requires_grad)
