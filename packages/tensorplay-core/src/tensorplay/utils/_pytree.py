"""Nested containers as a list of leaves and a structure. Libraries import it by this name."""

from __future__ import annotations

import functools
from collections import OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from tensorplay import Size

PyTree: TypeAlias = Any
Context: TypeAlias = Any
DumpableContext: TypeAlias = Any
KeyPath: TypeAlias = tuple[Any, ...]
FlattenFn: TypeAlias = Callable[[Any], tuple[list[Any], Context]]
UnflattenFn: TypeAlias = Callable[[Any, Context], Any]
FlattenFunc, UnflattenFunc = FlattenFn, UnflattenFn
_Test: TypeAlias = Callable[[Any], bool]


@dataclass(frozen=True)
class SequenceKey:
    idx: int

    def __str__(self) -> str:
        return f"[{self.idx}]"

    def get(self, node: Any) -> Any:
        return node[self.idx]


@dataclass(frozen=True)
class MappingKey:
    key: Any

    def __str__(self) -> str:
        return f"[{self.key!r}]"

    def get(self, node: Any) -> Any:
        return node[self.key]


@dataclass(frozen=True)
class GetAttrKey:
    name: str

    def __str__(self) -> str:
        return f".{self.name}"

    def get(self, node: Any) -> Any:
        return getattr(node, self.name)


class NodeDef(NamedTuple):
    type: Any
    flatten_fn: FlattenFn
    unflatten_fn: UnflattenFn
    flatten_with_keys_fn: FlattenFn | None


SUPPORTED_NODES: dict[Any, NodeDef] = {}


def register_pytree_node(
    cls: Any,
    flatten_fn: FlattenFn,
    unflatten_fn: UnflattenFn,
    *,
    serialized_type_name: str | None = None,
    to_dumpable_context: Any = None,
    from_dumpable_context: Any = None,
    flatten_with_keys_fn: FlattenFn | None = None,
) -> None:
    """Treat a class as a container. The serialization options are accepted; nothing dumps specs."""
    if cls in SUPPORTED_NODES:
        raise ValueError(f"{cls} is already registered as a pytree node")
    SUPPORTED_NODES[cls] = NodeDef(cls, flatten_fn, unflatten_fn, flatten_with_keys_fn)


_register_pytree_node = register_pytree_node
_MAPPINGS = (dict, OrderedDict, defaultdict)


def _register_builtin(
    cls: Any, unflatten: UnflattenFn, context_of: Callable[[Any], Context] = lambda node: None
) -> None:
    def flatten(node: Any) -> tuple[list[Any], Context]:
        return list(node.values() if cls in _MAPPINGS else node), context_of(node)

    def with_keys(node: Any) -> tuple[list[Any], Context]:
        children, context = flatten(node)
        keys: Iterable[Any] = map(SequenceKey, range(len(node)))
        if cls in _MAPPINGS:
            keys = map(MappingKey, node)
        elif cls is namedtuple:
            keys = map(GetAttrKey, node._fields)
        return list(zip(keys, children, strict=True)), context

    SUPPORTED_NODES[cls] = NodeDef(cls, flatten, unflatten, with_keys)


def _register_sequence(cls: Any) -> None:
    _register_builtin(cls, lambda items, _: cls(items))


for _cls in (tuple, list):
    _register_sequence(_cls)
_register_builtin(Size, lambda items, _: tuple(items))  # its new leaves need not be ints
_register_builtin(deque, deque, lambda node: node.maxlen)
_register_builtin(namedtuple, lambda items, cls: cls(*items), type)
_register_builtin(dict, lambda items, keys: dict(zip(keys, items, strict=True)), list)
_register_builtin(OrderedDict, lambda items, keys: OrderedDict(zip(keys, items, strict=True)), list)
_register_builtin(
    defaultdict,
    lambda items, context: defaultdict(context[0], zip(context[1], items, strict=True)),
    lambda node: [node.default_factory, list(node)],
)


def _node_of(tree: PyTree, is_leaf: _Test | None) -> NodeDef | None:
    if is_leaf is not None and is_leaf(tree):
        return None
    cls = type(tree)
    if cls not in SUPPORTED_NODES and isinstance(tree, tuple):
        if cls.__module__ == "tensorplay.return_types":
            _register_sequence(cls)
        elif hasattr(cls, "_fields"):
            return SUPPORTED_NODES[namedtuple]
    return SUPPORTED_NODES.get(cls)


class TreeSpec:
    """The structure of a tree, without its leaves."""

    def __init__(self, type: Any, context: Context, children_specs: Iterable[TreeSpec]) -> None:
        self.type, self.context, self.children_specs = type, context, list(children_specs)
        self.num_children = len(self.children_specs)
        self.num_nodes: int = 1 + sum(child.num_nodes for child in self.children_specs)
        self.num_leaves: int = sum(child.num_leaves for child in self.children_specs)
        self.num_leaves += self.is_leaf()

    def is_leaf(self) -> bool:
        return self.type is None

    def children(self) -> list[TreeSpec]:
        return list(self.children_specs)

    def child(self, index: int) -> TreeSpec:
        return self.children_specs[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TreeSpec) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.type, *self.children_specs))

    def __repr__(self) -> str:
        if self.is_leaf():
            return "*"
        return f"TreeSpec({self.type.__name__}, {self.context}, {self.children_specs})"

    def unflatten(self, leaves: Iterable[Any]) -> PyTree:
        """A tree of this structure with those leaves."""
        leaves = list(leaves)
        if len(leaves) != self.num_leaves:
            raise ValueError(f"{self} takes {self.num_leaves} leaves, but got {len(leaves)}")
        return self._build(iter(leaves))

    def _build(self, leaves: Iterator[Any]) -> PyTree:
        if self.is_leaf():
            return next(leaves)
        children = [child._build(leaves) for child in self.children_specs]
        return SUPPORTED_NODES[self.type].unflatten_fn(children, self.context)

    def flatten_up_to(self, tree: PyTree) -> list[PyTree]:
        """What another tree holds where this structure has its leaves."""
        if self.is_leaf():
            return [tree]
        pairs = zip(self.children_specs, self._children_of(tree), strict=True)
        return [part for spec, child in pairs for part in spec.flatten_up_to(child)]

    def _children_of(self, tree: PyTree) -> list[PyTree]:
        node = _node_of(tree, None)
        if node is not None and node.type in _MAPPINGS and self.type in _MAPPINGS:
            keys = self.context[1] if self.type is defaultdict else self.context
            if tree.keys() == set(keys):
                return [tree[key] for key in keys]
        elif node is not None and node.type is self.type:
            children, context = node.flatten_fn(tree)
            if len(children) == self.num_children and (
                node.type is deque or context == self.context
            ):
                return children
        raise ValueError(f"expected a tree like {self}, but got {tree_structure(tree)}")


class LeafSpec(TreeSpec):
    def __init__(self) -> None:
        super().__init__(None, None, ())


PyTreeSpec = TreeSpec
_LEAF = LeafSpec()


def _flatten_into(leaves: list[Any], tree: PyTree, is_leaf: _Test | None) -> TreeSpec:
    node = _node_of(tree, is_leaf)
    if node is None:
        leaves.append(tree)
        return _LEAF
    children, context = node.flatten_fn(tree)
    return TreeSpec(node.type, context, [_flatten_into(leaves, each, is_leaf) for each in children])


def tree_flatten(tree: PyTree, is_leaf: _Test | None = None) -> tuple[list[Any], TreeSpec]:
    """The leaves, depth first, and the structure."""
    leaves: list[Any] = []
    return leaves, _flatten_into(leaves, tree, is_leaf)


def tree_unflatten(leaves: Iterable[Any], treespec: TreeSpec) -> PyTree:
    """The inverse of ``tree_flatten``."""
    if isinstance(leaves, TreeSpec):
        raise ValueError("tree_unflatten() takes the leaves first, and then the TreeSpec")
    if not isinstance(treespec, TreeSpec):
        raise TypeError(f"expected a TreeSpec, not {type(treespec).__name__}")
    return treespec.unflatten(leaves)


def tree_is_leaf(tree: PyTree, is_leaf: _Test | None = None) -> bool:
    return _node_of(tree, is_leaf) is None


def tree_leaves(tree: PyTree, is_leaf: _Test | None = None) -> list[Any]:
    return tree_flatten(tree, is_leaf)[0]


def tree_iter(tree: PyTree, is_leaf: _Test | None = None) -> Iterator[Any]:
    return iter(tree_leaves(tree, is_leaf))


def tree_structure(tree: PyTree, is_leaf: _Test | None = None) -> TreeSpec:
    return tree_flatten(tree, is_leaf)[1]


def tree_map(func: Any, tree: PyTree, *rests: PyTree, is_leaf: _Test | None = None) -> PyTree:
    """A tree of the results of ``func`` on each leaf and on the matching parts of ``rests``."""
    leaves, spec = tree_flatten(tree, is_leaf)
    return spec.unflatten(map(func, leaves, *map(spec.flatten_up_to, rests)))


def tree_map_(func: Any, tree: PyTree, *rests: PyTree, is_leaf: _Test | None = None) -> PyTree:
    """Call ``func`` as ``tree_map`` does, for its effects, and return ``tree``."""
    leaves, spec = tree_flatten(tree, is_leaf)
    for parts in zip(leaves, *map(spec.flatten_up_to, rests), strict=True):
        func(*parts)
    return tree


def _only(chosen: Any, func: Any, otherwise: Callable[[Any], Any]) -> Callable[[Any], Any]:
    is_test = callable(chosen) and not isinstance(chosen, type)
    test = chosen if is_test else lambda leaf: isinstance(leaf, chosen)
    return lambda leaf: func(leaf) if test(leaf) else otherwise(leaf)


def tree_map_only(chosen: Any, /, func: Any, tree: PyTree, is_leaf: _Test | None = None) -> PyTree:
    """``tree_map`` on the leaves of some types, or that pass a test. The others are kept."""
    return tree_map(_only(chosen, func, lambda leaf: leaf), tree, is_leaf=is_leaf)


def tree_map_only_(chosen: Any, /, func: Any, tree: PyTree, is_leaf: _Test | None = None) -> PyTree:
    return tree_map_(_only(chosen, func, lambda leaf: leaf), tree, is_leaf=is_leaf)


def tree_all(pred: _Test, tree: PyTree, is_leaf: _Test | None = None) -> bool:
    return all(map(pred, tree_leaves(tree, is_leaf)))


def tree_any(pred: _Test, tree: PyTree, is_leaf: _Test | None = None) -> bool:
    return any(map(pred, tree_leaves(tree, is_leaf)))


def tree_all_only(chosen: Any, /, pred: _Test, tree: PyTree, is_leaf: _Test | None = None) -> bool:
    return tree_all(_only(chosen, pred, lambda leaf: True), tree, is_leaf)


def tree_any_only(chosen: Any, /, pred: _Test, tree: PyTree, is_leaf: _Test | None = None) -> bool:
    return tree_any(_only(chosen, pred, lambda leaf: False), tree, is_leaf)


def tree_leaves_with_path(tree: PyTree, is_leaf: _Test | None = None) -> list[tuple[KeyPath, Any]]:
    """Each leaf, after the keys that lead to it."""
    node = _node_of(tree, is_leaf)
    if node is None:
        return [((), tree)]
    if node.flatten_with_keys_fn is None:
        raise ValueError(f"{node.type} was registered without a flatten_with_keys_fn")
    return [
        ((key, *path), leaf)
        for key, child in node.flatten_with_keys_fn(tree)[0]
        for path, leaf in tree_leaves_with_path(child, is_leaf)
    ]


def tree_flatten_with_path(
    tree: PyTree, is_leaf: _Test | None = None
) -> tuple[list[tuple[KeyPath, Any]], TreeSpec]:
    return tree_leaves_with_path(tree, is_leaf), tree_structure(tree, is_leaf)


def tree_map_with_path(
    func: Any, tree: PyTree, *rests: PyTree, is_leaf: _Test | None = None
) -> PyTree:
    """``tree_map``, where ``func`` takes the leaf's path first."""
    paths = (path for path, _ in tree_leaves_with_path(tree, is_leaf))
    return tree_map(lambda *parts: func(next(paths), *parts), tree, *rests, is_leaf=is_leaf)


def keystr(kp: KeyPath) -> str:
    """A path as Python would spell it."""
    return "".join(map(str, kp))


def key_get(obj: PyTree, kp: KeyPath) -> Any:
    """The part of a tree at a path."""
    return functools.reduce(lambda node, key: key.get(node), kp, obj)
