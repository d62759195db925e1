"""Cuts a graph into the runs of nodes that a program can replay, and keeps their plans."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any

import tensorplay as tp
from tensorplay import _C, _state
from tensorplay._C import Op
from tensorplay._graph import Graph, Node, TensorInfo, map_values, name_of, targets
from tensorplay.stax._eager import Interpreter
from tensorplay.stax._lowering import Stuck
from tensorplay.stax._plan import Lessons, Plan
from tensorplay.stax._steps import Unsupported

Runner = Callable[[Sequence[Any]], list[Any]]

_MOST_PLANS, _MOST_SIGHTINGS = 64, 1024
# Each of these has its own copy of the weights that it rearranges.
_PLANS_THAT_KEEP_WEIGHTS = 4
# Each of these expects to see the ops one by one.
_WATCHERS = (_state.HANDLER, _state.SAVED_TENSOR_HOOKS, _state.NODE_OBSERVER)
_PLAIN = (Node, int, float, complex, str, range, type, type(None), type(...))
_SETTINGS = (tp.dtype, tp.device, tp.layout, tp.memory_format)


def _may_keep_weights() -> bool:
    setting = os.environ.get("TENSORPLAY_KEEP_WEIGHTS", "1")
    if setting not in ("0", "1"):
        raise ValueError(f"TENSORPLAY_KEEP_WEIGHTS must be 0 or 1, but is {setting!r}")
    return setting == "1"


def runner_for(graph: Graph) -> Runner:
    """Nodes that must run eagerly get parts of their own."""
    outputs: set[Node] = set()
    map_values(graph.outputs, Node, outputs.add)
    eager = set(filter(must_run_eagerly, graph.nodes))
    cuts, exposed = {0, len(graph.nodes)}, set[Node]()
    for place, node in enumerate(graph.nodes):
        if place and (node in eager) != (graph.nodes[place - 1] in eager):
            cuts.add(place)
            exposed.clear()
        # The user can hook an output or ask for its gradient, so what uses it must come later.
        if _requires_grad(node.example) and not exposed.isdisjoint(node.inputs):
            cuts.add(place)
            exposed.clear()
        if node in outputs and _requires_grad(node.example):
            exposed.add(node)
    if len(cuts) == 2 and not eager:
        return Region(graph)
    return Chain(graph, sorted(cuts), eager)


def _requires_grad(example: Any) -> bool:
    if isinstance(example, TensorInfo):
        return example.requires_grad
    return isinstance(example, tuple | list) and any(map(_requires_grad, example))


def _is_plain(value: Any) -> bool:
    """An array or a generator may be another at the next call."""
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    if isinstance(value, slice):
        return _is_plain((value.start, value.stop, value.step))
    return isinstance(value, _PLAIN + _SETTINGS)


def must_run_eagerly(node: Node) -> bool:
    target = node.target
    if isinstance(target, Op):
        is_ours = not (target.family and target.family.name == "opaque")
    else:
        is_ours = targets.is_public(target)
    # These depend on where a tensor lies in its storage, or give it another.
    knows_storage = any(part in name_of(target) for part in ("as_strided", "storage", "set_"))
    is_plain = _is_plain((node.args, *node.kwargs.values()))
    return node.reshapes or knows_storage or not is_ours or not is_plain


class Chain:
    """Runs a graph in parts, cut before the nodes at those places."""

    def __init__(self, graph: Graph, cuts: list[int], eager: set[Node]) -> None:
        self.graph, self.parts = graph, list[tuple[Graph, Runner, list[Node]]]()
        needed: dict[Node, None] = {}
        map_values(graph.outputs, Node, needed.setdefault)
        for start, stop in reversed(list(itertools.pairwise(cuts))):
            nodes = graph.nodes[start:stop]
            inside = set(nodes)
            inputs = list({each: 0 for node in nodes for each in node.inputs if each not in inside})
            part = Graph(inputs, nodes, [node for node in nodes if node in needed])
            finished = [node for node in inputs if node not in needed]
            self.parts.insert(
                0, (part, Interpreter(part) if inside <= eager else Region(part), finished)
            )
            needed |= dict.fromkeys(inputs)

    def __call__(self, values: Sequence[Any]) -> list[Any]:
        known = dict(zip(self.graph.inputs, values, strict=True))
        for part, run, finished in self.parts:
            known.update(zip(part.outputs, run([known[node] for node in part.inputs]), strict=True))
            for node in finished:
                del known[node]
        return map_values(self.graph.outputs, Node, known.__getitem__)


class Region:
    """Has a plan for each layout of its inputs that it has met twice, and for the first."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self._eager = graph, Interpreter(graph)
        self.plans: dict[Any, Plan | Runner] = {}
        self._sighted: set[Any] = set()
        self._chains: dict[Any, Runner] = {}

    def __call__(self, values: Sequence[Any]) -> list[Any]:
        signature = _C.signature(*values)
        if signature is None or any(map(_C.get_setting, _WATCHERS)):
            return self._eager(values)
        key = signature, _C.get_switches()
        plan = self.plans.get(key)
        if (
            plan is None
            and self.plans
            and (key not in self._sighted or len(self.plans) >= _MOST_PLANS)
        ):
            # Planning costs more than a run, so sizes that never come back must not pay for it.
            if len(self._sighted) >= _MOST_SIGHTINGS:
                self._sighted.clear()
            self._sighted.add(key)
            return self._eager(values)
        if plan is None or (isinstance(plan, Plan) and plan.is_outdated):
            plan = self.prepare(values)
        results = plan(values)
        return self._eager(values) if results is None else results

    def prepare(self, values: Sequence[Any]) -> Plan | Runner:
        key = _C.signature(*values), _C.get_switches()
        previous = self.plans.get(key)
        plan: Plan | Runner
        try:
            plan = Plan(
                self._eager,
                values,
                previous.lessons
                if isinstance(previous, Plan)
                else Lessons(_may_keep_weights() and len(self.plans) < _PLANS_THAT_KEEP_WEIGHTS),
            )
        except Unsupported as error:
            plan = self._split(error.node if isinstance(error, Stuck) else None)
        self.plans[key] = plan
        return plan

    def _split(self, culprit: Node | None) -> Runner:
        """Around the node at fault, or in halves until that is found."""
        nodes = self.graph.nodes
        if len(nodes) < 2:
            return self._eager
        if culprit not in self._chains:
            place = len(nodes) // 2 if culprit is None else nodes.index(culprit)
            cuts = sorted({0, place, place + (culprit is not None), len(nodes)})
            self._chains[culprit] = Chain(self.graph, cuts, {culprit} if culprit else set())
        return self._chains[culprit]
