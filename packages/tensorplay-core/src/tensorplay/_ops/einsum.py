"""``einsum``: a plan made once for each equation and shapes, then products of pairs."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorplay._C import Tensor
from tensorplay._ops._common import tensor_list
from tensorplay._ops.products import _bmm
from tensorplay._registry import op
from tensorplay._types import Ints

_LETTERS = string.ascii_uppercase + string.ascii_lowercase
#: With more operands than this, trying every order would take longer than it saves.
_MOST_TO_SEARCH = 6

#: A letter's label is its position in ``_LETTERS``; an ellipsis covers ..., -2, -1.
Labels = tuple[int, ...]
#: Methods to call in turn, each with its arguments.
Steps = list[tuple[str, tuple[Any, ...]]]


class _Product(NamedTuple):
    """Takes two operands off the list, and appends their product."""

    positions: tuple[int, int]
    preparations: tuple[Steps, Steps]
    #: The shape of a matrix product's result, or None for an elementwise product.
    shape: Ints | None


class _Plan(NamedTuple):
    first: list[Steps]
    products: list[_Product]
    last: Steps


def _labels(term: str, covered: int) -> Labels:
    before, ellipsis, after = term.partition("...")
    for letter in before + after:
        if letter not in _LETTERS:
            raise RuntimeError(
                f"subscripts are letters and at most one '...', but {term!r} has {letter!r}"
            )
    middle = range(-covered, 0) if ellipsis else ()
    return (*map(_LETTERS.index, before), *middle, *map(_LETTERS.index, after))


def _parse(equation: str, shapes: Sequence[Ints]) -> tuple[list[Labels], Labels]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(shapes):
        raise RuntimeError(f"{equation!r} names {len(terms)} operands, but got {len(shapes)}")
    inputs = [
        _labels(term, len(shape) - len(term) + 3) for term, shape in zip(terms, shapes, strict=True)
    ]
    for term, labels, shape in zip(terms, inputs, shapes, strict=True):
        if len(labels) != len(shape):
            raise RuntimeError(f"subscripts {term!r} do not suit shape {tuple(shape)}")
    used = [label for labels in inputs for label in labels]
    if not arrow:
        kept = {label for label in used if label < 0 or used.count(label) == 1}
        return inputs, tuple(sorted(kept))
    output = _labels(right, -min(used, default=0))
    if len(set(output)) < len(output) or not set(output) <= set(used):
        raise RuntimeError(f"each subscript of the output {right!r} must be an input's, used once")
    return inputs, output


def _sizes(inputs: list[Labels], shapes: Sequence[Ints]) -> dict[int, int]:
    sizes: dict[int, int] = {}
    for position, (labels, shape) in enumerate(zip(inputs, shapes, strict=True)):
        for label, size in zip(labels, shape, strict=True):
            known = sizes.get(label, 1)
            if size != shape[labels.index(label)] or (1 not in (size, known) and size != known):
                raise RuntimeError(
                    f"subscript {_LETTERS[label] if label >= 0 else '...'} has size {size} in "
                    f"operand {position} of shape {tuple(shape)}, but {known} before that"
                )
            sizes[label] = known if size == 1 else size
    return sizes


def _simplify(labels: Labels, shape: Ints, needed: set[int]) -> tuple[Steps, Labels]:
    """Drop dims of size 1, take diagonals, and sum over what nothing else needs."""
    steps: Steps = []
    left = [label for label, size in zip(labels, shape, strict=True) if size != 1]
    if len(left) < len(labels):
        steps.append(("squeeze", ()))
    while repeated := [label for label in left if left.count(label) > 1]:
        first, second, *_ = (dim for dim, label in enumerate(left) if label == repeated[0])
        steps.append(("diagonal", (0, first, second)))
        del left[second], left[first]
        left.append(repeated[0])
    if summed := tuple(dim for dim, label in enumerate(left) if label not in needed):
        steps.append(("sum", (summed,)))
    return steps, tuple(label for label in left if label in needed)


def _arrange(labels: Labels, groups: Sequence[Sequence[int]], sizes: dict[int, int]) -> Steps:
    """Give an operand one dim for each group of labels."""
    present = [[label for label in group if label in labels] for group in groups]
    order = tuple(labels.index(label) for group in present for label in group)
    steps: Steps = [] if order == tuple(sorted(order)) else [("permute", (order,))]
    if any(len(group) != 1 for group in present):
        shape = tuple(math.prod(sizes[label] for label in group) for group in present)
        steps.append(("reshape", (shape,)))
    return steps


def _best_order(
    terms: list[frozenset[int]], output: frozenset[int], sizes: dict[int, int]
) -> tuple[int, list[tuple[int, int]]]:
    """The multiplications that it takes, and the pairs to multiply."""
    if len(terms) == 1:
        return 0, []
    options = []
    for first, second in itertools.combinations(range(len(terms)), 2):
        rest = [term for at, term in enumerate(terms) if at not in (first, second)]
        both = terms[first] | terms[second]
        result = both & output.union(*rest)
        work, made, *freed = (
            math.prod(sizes[label] for label in each)
            for each in (both, result, terms[first], terms[second])
        )
        options.append((made - sum(freed), work, (first, second), [*rest, result]))
    if len(terms) > _MOST_TO_SEARCH:
        options = [min(options, key=lambda option: option[:2])]
    orders = []
    for _, work, pair, remaining in options:
        later_work, later = _best_order(remaining, output, sizes)
        orders.append((work + later_work, [pair, *later]))
    return min(orders)


@functools.lru_cache(maxsize=1024)
def _plan(equation: str, shapes: tuple[Ints, ...]) -> _Plan:
    inputs, output = _parse(equation, shapes)
    sizes = _sizes(inputs, shapes)
    varying = [
        {label for label, size in zip(*each, strict=True) if size != 1}
        for each in zip(inputs, shapes, strict=True)
    ]
    first, terms = [], []
    for at, shape in enumerate(shapes):
        needed = set(output).union(*varying[:at], *varying[at + 1 :])
        steps, labels = _simplify(inputs[at], shape, needed)
        first.append(steps)
        terms.append(labels)
    if len(shapes) == 1 and any(sizes[label] == 1 for label in set(inputs[0]) - set(output)):
        # A sum of one term still copies, and widens integers.
        first[0] += [("unsqueeze", (0,)), ("sum", (0,))]
    products = []
    for pair in _best_order(list(map(frozenset, terms)), frozenset(output), sizes)[1]:
        right, left = terms.pop(pair[1]), terms.pop(pair[0])
        needed = set(output).union(*terms)
        inner = [label for label in left if label not in needed]
        batch = [label for label in left if label in right and label in needed]
        rows = [label for label in left if label not in right]
        columns = [label for label in right if label not in left]
        result = [*batch, *rows, *columns]
        if inner:
            leading = [[label] for label in batch]
            groups = [*leading, rows, inner], [*leading, inner, columns]
        else:
            result.sort(key=lambda label: output.index(label) if label in output else len(output))
            groups = ([[label] for label in result],) * 2
        preparations = _arrange(left, groups[0], sizes), _arrange(right, groups[1], sizes)
        made = tuple(sizes[label] for label in result) if inner else None
        products.append(_Product(pair, preparations, made))
        terms.append(tuple(result))
    return _Plan(first, products, _arrange(terms[0], [[label] for label in output], sizes))


def _apply(tensor: Tensor, steps: Steps) -> Tensor:
    for method, args in steps:
        tensor = getattr(tensor, method)(*args)
    return tensor


def _spelled(sublist: Any) -> str:
    for each in sublist:
        if each is not Ellipsis and not 0 <= operator.index(each) < len(_LETTERS):
            raise ValueError(f"subscript {each} is not in the range [0, {len(_LETTERS)})")
    return "".join("..." if each is Ellipsis else _LETTERS[each] for each in sublist)


@op()
def einsum(*args: Any) -> Tensor:
    """Sums of products in Einstein's notation: ``einsum("ij,jk->ik", a, b)``.

    Subscripts may also be lists of ints: ``einsum(a, [0, 1], b, [1, 2], [0, 2])``. Three or more
    operands are multiplied in an order chosen to need few multiplications.
    """
    if len(args) < 2:
        raise ValueError("expected an equation and an operand, or an operand and its subscripts")
    if isinstance(args[0], str):
        equation, tensors = args[0], tensor_list(args[1:])
    else:
        equation = ",".join(map(_spelled, args[1::2]))
        equation += "->" + _spelled(args[-1]) if len(args) % 2 else ""
        tensors = tensor_list(args[:-1:2])
    plan = _plan(equation, tuple([each.shape for each in tensors]))
    operands = list(map(_apply, tensors, plan.first))
    for (first, second), preparations, shape in plan.products:
        right = _apply(operands.pop(second), preparations[1])
        left = _apply(operands.pop(first), preparations[0])
        product = left * right if shape is None else _bmm(left, right)
        operands.append(product if shape in (None, product.shape) else product.view(shape))
    result = _apply(operands[0], plan.last)
    return result[...] if result is tensors[0] else result
