"""Deciding which layer of the target each layer of the source is."""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Hashable, Mapping

from tensorplay_interop._porting import model as m
from tensorplay_interop._porting.model import Layer, Model
from tensorplay_interop._porting.report import refusal

Pair = tuple[Layer, Layer]


def _within(layer: Layer, name: str) -> bool:
    return f"{layer.name}.".startswith(f"{name}.")


def _take(layers: list[Layer], name: str) -> list[Layer]:
    taken = [layer for layer in layers if _within(layer, name)]
    layers[:] = [layer for layer in layers if not _within(layer, name)]
    return taken


def pair_layers(
    source: Model, target: Model, names: Mapping[str, str], skip: Collection[str]
) -> tuple[list[Pair], list[str]]:
    """The pairs in the source's order, and notes on what was skipped."""
    sources, targets = list(source.layers), list(target.layers)
    pairs: list[Pair] = []
    notes, problems = [], []
    for name in skip:
        if not any(_within(layer, name) for layer in source.layers + target.layers):
            problems.append(f"skip: neither model has a layer {name!r}")
        notes += [f"skipped the source's {layer}" for layer in _take(sources, name)]
        notes += [f"skipped the target's {layer}" for layer in _take(targets, name)]
    groups = []
    for old in sorted(names, key=len, reverse=True):  # a module's parts go before the module
        groups.append((_take(sources, old), _take(targets, names[old])))
        sides = zip(("source", "target"), (old, names[old]), groups[-1], strict=True)
        for side, name, found in sides:
            if not found:
                problems.append(f"names: the {side} has no layer {name!r} left to pair")
    for olds, news in [*groups, (sources, targets)]:
        if olds is not sources and len(olds) == len(news) == 1 and olds[0].kind == news[0].kind:
            pairs.append((olds.pop(), news.pop()))
        pairs += _pair_among(olds, news, source.family == target.family)
        for side, other, left in (("source", "target", olds), ("target", "source", news)):
            problems += [
                f"the {side}'s {layer} has no partner in the {other}; list it in names or skip"
                for layer in left
                if layer.slots
            ]
    if not problems and not any(new.slots for _, new in pairs):
        problems.append("there are no weights to port")
    if problems:
        raise refusal(problems)
    order = {layer: index for index, layer in enumerate(source.layers)}
    return sorted(pairs, key=lambda pair: order[pair[0]]), notes


def _pair_among(olds: list[Layer], news: list[Layer], same_family: bool) -> list[Pair]:
    """Pair what can be paired, and leave the rest in the lists."""
    pairs: list[Pair] = []

    def pair_by(key: Callable[[Layer], Hashable | None]) -> None:
        waiting: dict[Hashable, collections.deque[Layer]]
        waiting = collections.defaultdict(collections.deque)
        for new in news:
            waiting[key(new)].append(new)
        waiting.pop(None, None)
        found = {old: waiting[key(old)].popleft() for old in olds if waiting[key(old)]}
        pairs.extend(found.items())
        taken = set(found.values())
        olds[:] = [old for old in olds if old not in found]
        news[:] = [new for new in news if new not in taken]

    # One equal name may be chance, as with the numbers in a Sequential; all of a kind's are not.
    labels = [{(layer.kind, layer.name) for layer in layers} for layers in (olds, news)]
    renamed = {kind for kind, _ in labels[0] ^ labels[1]}

    def by_name(layer: Layer) -> Hashable | None:
        trusted = same_family if layer.kind == m.LOOSE else layer.kind not in renamed
        return (layer.kind, layer.name) if trusted else None

    pair_by(by_name)
    pair_by(lambda layer: None if layer.kind == m.LOOSE else (layer.kind, layer.shape))
    # What is left is a norm without weights, or fails later with an error that shows both shapes.
    pair_by(lambda layer: None if layer.kind == m.LOOSE else layer.kind)
    return pairs


def differing_settings(pairs: list[Pair]) -> list[str]:
    return [
        f"the {setting} is {value} in the source's {old.name!r}, "
        f"but {new.settings[setting]} in the target's {new.name!r}"
        for old, new in pairs
        for setting, value in old.settings.items()
        if value is not None and new.settings.get(setting) not in (None, value)
    ]
