"""Nested dicts, lists and tuples of tensors, and their flat form with dotted names."""

from __future__ import annotations

import copy
import json
from collections.abc import Callable, Collection, Mapping
from typing import Any

from tensorplay_interop._codec import FormatError

METADATA_KEY = "tensorplay.tree"
MAX_DEPTH = 64
_MAX_OUTLINE_CHARACTERS = 8_000_000  # bounds the memory that parsing a crafted one takes


def _child_name(parent: str | None, key: object, depth: int) -> str:
    if depth >= MAX_DEPTH:
        raise ValueError(f"nested more than {MAX_DEPTH} deep, or circular, at {parent!r}")
    return str(key) if parent is None else f"{parent}.{key}"


def map_leaves(
    function: Callable[[Any, str | None], Any], tree: Any, name: str | None = None, depth: int = 0
) -> Any:
    """A new tree of ``function(leaf, name)``. A mapping that is not a dict becomes one."""

    def child(key: object, value: Any) -> Any:
        return map_leaves(function, value, _child_name(name, key, depth), depth + 1)

    if isinstance(tree, Mapping):
        # A copy keeps a dict's class and attributes, such as a state dict's versions.
        mapped = copy.copy(tree) if isinstance(tree, dict) else {}
        for key, value in tree.items():
            mapped[key] = child(key, value)
        return mapped
    if isinstance(tree, list | tuple):
        items = [child(index, value) for index, value in enumerate(tree)]
        return items if isinstance(tree, list) else getattr(tree, "_make", tuple)(items)
    return function(tree, name)


def flatten(tree: Mapping[Any, Any]) -> tuple[dict[str, Any], str | None]:
    """The leaves by dotted name and, unless the tree was flat, its outline in JSON.

    In an outline a leaf is null, and a container is its kind followed by its children:
    ``["list", child, ...]``, ``["tuple", child, ...]`` or ``["dict", key, child, ...]``.
    """
    leaves: dict[str, Any] = {}

    def visit(node: Any, name: Any, depth: int) -> list[Any] | None:
        if isinstance(node, Mapping):
            outline: list[Any] = ["dict"]
            for key, value in node.items():
                if not isinstance(key, str | int) or isinstance(key, bool):
                    raise TypeError(f"keys must be strings or integers, but got {key!r}")
                plain = str.__str__(key) if isinstance(key, str) else int(key)
                outline += plain, visit(value, _child_name(name, plain, depth), depth + 1)
            return outline
        if isinstance(node, list | tuple):
            children = [
                visit(value, _child_name(name, index, depth), depth + 1)
                for index, value in enumerate(node)
            ]
            return ["list" if isinstance(node, list) else "tuple", *children]
        if name in leaves:
            raise ValueError(f"duplicate tensor name {name!r}, once nested keys are joined by dots")
        leaves[name] = node
        return None

    outline = visit(tree, None, 0)
    if outline == ["dict", *(part for name in leaves for part in (name, None))]:
        return leaves, None
    text = json.dumps(outline, separators=(",", ":"))
    if len(text) > _MAX_OUTLINE_CHARACTERS:
        raise ValueError(f"{len(leaves)} tensors are too many to nest; pass a flat dict")
    return leaves, text


def skeleton(text: str, names: Collection[str]) -> dict[Any, Any] | None:
    """The tree with names for leaves, or None if another tool has since changed the names."""
    used: list[str] = []

    def build(node: Any, name: Any, depth: int) -> Any:
        def child(key: object, value: Any) -> Any:
            return build(value, _child_name(name, key, depth), depth + 1)

        match node:
            case None if depth:
                used.append(name)
                return name
            case ["dict", *parts] if all(type(key) in (str, int) for key in parts[::2]):
                pairs = dict(zip(parts[::2], parts[1::2], strict=True))
                return {key: child(key, value) for key, value in pairs.items()}
            case ["list" | "tuple" as kind, *children] if depth:
                items = [child(index, value) for index, value in enumerate(children)]
                return items if kind == "list" else tuple(items)
        raise ValueError("a node is not a dict, list, tuple or leaf")

    try:
        if len(text) > _MAX_OUTLINE_CHARACTERS:
            raise ValueError(f"it is longer than {_MAX_OUTLINE_CHARACTERS} characters")
        tree = build(json.loads(text), None, 0)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"invalid metadata {METADATA_KEY!r}: {error!s:.200}") from None
    return tree if sorted(used) == sorted(names) else None
