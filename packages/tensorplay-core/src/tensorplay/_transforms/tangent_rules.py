"""The tangents of a primitive's results. All come from the op itself, or from its vjp formulas.

A rule gets the op, its arguments, a tangent or None for each of them, and its result.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import tensorplay as tp
from tensorplay import _registry
from tensorplay._C import Op, Tensor
from tensorplay._transforms.base import is_inexact, map_results
from tensorplay._transforms.reverse import linearized
from tensorplay.utils._pytree import tree_flatten

Args = tuple[Any, ...]
Rule = Callable[[Op[Any], Args, Args, Any], Any]


def tangents_of(op: Op[Any], args: Args, tangents: Args, result: Any) -> Any:
    if isinstance(result, Tensor) and not is_inexact(result):
        return None
    return _rule_for(op)(op, args, tangents, result)


def _constant(op: Op[Any], args: Args, tangents: Args, result: Any) -> None:
    return None


def _or_zeros(primal: Any, tangent: Any) -> Any:
    if isinstance(primal, tuple):
        return tuple(map(_or_zeros, primal, tangent or [None] * len(primal)))
    if tangent is not None or not is_inexact(primal):
        return primal if tangent is None else tangent
    return primal.new_zeros(()).expand(primal.shape)


def _linear(op: Op[Any], args: Args, tangents: Args, result: Any) -> Any:
    """For an op that is linear in its inexact tensors together."""
    if "reduce" in op.parameters and args[-1] not in ("assign", "sum"):
        return _by_double_vjp(op, args, tangents, result)
    if op.name in ("cat", "copy"):  # they also take integers, whose tangents are zero
        args = map_results(lambda x: x if is_inexact(x) else x.to(result.dtype), args)
    given = list(map(_or_zeros, args, tangents))
    if op.name == "_splice":
        given[2] = 0  # the value of the border
    return op.redispatch(*given)


def _bilinear(op: Op[Any], args: Args, tangents: Args, result: Any) -> Any:
    """For a product of the first two arguments, to which a bias may be added."""
    rest = list(args[2:])
    bias = None
    if "bias" in op.parameters:
        rest[0], bias = None, tangents[2]
    terms = [
        op.redispatch(*factors, *rest)
        for factors in ((tangents[0], args[1]), (args[0], tangents[1]))
        if factors[0] is not None and factors[1] is not None
    ]
    if bias is not None:
        terms.append(bias if op.name == "linear" else bias.reshape(-1, *[1] * (result.ndim - 2)))
    return functools.reduce(tp.add, terms)


def _by_formula(op: Op[Any], args: Args, tangents: Args, result: Any) -> Any:
    """For an op whose Jacobians are symmetric, as a real pointwise op's diagonal ones are."""
    if not op.formulas:
        return (_by_decomposition if op.decomposition else _by_double_vjp)(
            op, args, tangents, result
        )
    if result.is_complex() or any(each is not None and each.is_complex() for each in tangents):
        return _by_double_vjp(op, args, tangents, result)
    total = None
    for at, tangent in enumerate(tangents):
        if tangent is None:
            continue
        if at not in op.formulas:
            return _by_double_vjp(op, args, tangents, result)
        if tangent.dtype is not result.dtype:
            tangent = tangent.to(result.dtype)
        if tangent.shape != result.shape:
            tangent = tangent.expand(result.shape)
        term = _registry.apply_formula(op, at, args, result, tangent)
        if term is not None:
            total = term if total is None else total + term
    return total


def _by_decomposition(op: Op[Any], args: Args, tangents: Args, result: Any) -> Any:
    from tensorplay._transforms.forward import push_forward

    found = push_forward(op.decompose, args, tangents)
    if not isinstance(found, tuple):
        return found
    return [each if at < op.differentiable else None for at, each in enumerate(found)]


def _by_double_vjp(op: Op[Any], args: Args, tangents: Args, result: Any) -> Any:
    moving: list[tuple[int, int | None, Tensor, Tensor]] = []
    for at, tangent in enumerate(tangents):
        if isinstance(tangent, tuple):
            pairs = enumerate(zip(args[at], tangent, strict=True))
            moving += [(at, place, *pair) for place, pair in pairs if pair[1] is not None]
        elif tangent is not None:
            moving.append((at, None, args[at], tangent))

    def run(*leaves: Tensor) -> Any:
        given = list(args)
        for (at, place, _, _), leaf in zip(moving, leaves, strict=True):
            old = given[at]
            given[at] = leaf if place is None else (*old[:place], leaf, *old[place + 1 :])
        return tree_flatten(op.redispatch(*given))[0]

    _, push = linearized(run, [entry[2] for entry in moving])
    return tree_flatten(result)[1].unflatten(push(*(entry[3] for entry in moving)))


_NAMED: dict[Rule, str] = {
    _linear: """
        _convert copy cat complex neg _conjugate sum mean _cumsum _triangle _masked_fill
        _index _index_put _gather _gather_sparsely _scatter _embedding _splice _splice_backward
        _to_patches _from_patches _resample _unpool _fft_complex _fft_from_real _fft_to_real
    """,
    _bilinear: "mul _bmm linear _conv _conv_transpose _conv_weight_grad",
    _by_formula: "_softmax _binary_cross_entropy _floored _root_of_square",
    # Elsewhere a formula comes first, as it may say what the decomposition does not.
    _by_decomposition: """
        _layer_norm _channel_norm _attention _cross_entropy _log_softmax _recurrence
    """,
}
_RULES = {name: rule for rule, names in _NAMED.items() for name in names.split()}


def _rule_for(op: Op[Any]) -> Rule:
    if rule := _RULES.get(op.name):
        return rule
    assert op.family
    if op.family.name == "opaque":
        return _by_double_vjp
    if not op.differentiable or op.family.name in ("fill", "overwrite"):
        return _constant
    if op.family.name == "pointwise":
        return _by_formula
    return _by_decomposition if op.decomposition and not op.formulas else _by_double_vjp
