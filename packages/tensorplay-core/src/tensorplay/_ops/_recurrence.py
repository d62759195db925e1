"""The primitive behind recurrent layers: one direction of one layer, over a whole sequence.

Sequences are packed. The input has a row for each element of each sequence, in order of time, and
``sizes`` says how many rows each step has. The longest sequences come first within a step.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorplay as tp
from tensorplay._C import Tensor
from tensorplay._families import shaped
from tensorplay._ops._common import conjugate
from tensorplay._ops.products import linear
from tensorplay._registry import op
from tensorplay._types import Ints

#: How many blocks of rows the weights of each mode have.
GATES = {"LSTM": 4, "GRU": 3, "RNN_TANH": 1, "RNN_RELU": 1}


def advance(
    mode: str, from_input: Tensor, from_hidden: Tensor, hidden: Tensor, cell: Any
) -> tuple[Tensor, Any, tuple[Tensor, ...]]:
    """One step: the next hidden and cell states, and the gates that its derivative needs."""
    if mode == "LSTM":
        admit, keep, candidate, emit = (from_input + from_hidden).tensor_split(4, 1)
        admit, keep, emit = admit.sigmoid(), keep.sigmoid(), emit.sigmoid()
        candidate = candidate.tanh()
        cell = keep * cell + admit * candidate
        return emit * cell.tanh(), cell, (admit, keep, candidate, emit)
    if mode == "GRU":
        given, recalled = from_input.tensor_split(3, 1), from_hidden.tensor_split(3, 1)
        reset, keep = (given[0] + recalled[0]).sigmoid(), (given[1] + recalled[1]).sigmoid()
        candidate = (given[2] + reset * recalled[2]).tanh()
        return candidate + keep * (hidden - candidate), None, (reset, keep, candidate, recalled[2])
    total = from_input + from_hidden
    hidden = total.tanh() if mode == "RNN_TANH" else total.relu()
    return hidden, None, (hidden,)


def _retreat(
    mode: str, grad: Tensor, grad_cell: Any, hidden: Tensor, cell: Any, gates: Sequence[Tensor]
) -> tuple[Tensor, Tensor, Any, Any]:
    """The gradients of the four tensors that ``advance`` takes."""
    gates = [conjugate(gate) for gate in gates]
    if mode == "LSTM":
        (admit, keep, candidate, emit), cell = gates, conjugate(cell)
        squashed = (keep * cell + admit * candidate).tanh()
        grad_cell = grad_cell + grad * emit * (1 - squashed * squashed)
        parts = [
            grad_cell * candidate * admit * (1 - admit),
            grad_cell * cell * keep * (1 - keep),
            grad_cell * admit * (1 - candidate * candidate),
            grad * squashed * emit * (1 - emit),
        ]
        both = tp.cat(parts, 1)
        return both, both, 0, grad_cell * keep
    if mode == "GRU":
        reset, keep, candidate, recalled = gates
        inner = grad * (1 - keep) * (1 - candidate * candidate)
        parts = [
            inner * recalled * reset * (1 - reset),
            grad * (conjugate(hidden) - candidate) * keep * (1 - keep),
        ]
        return tp.cat([*parts, inner], 1), tp.cat([*parts, inner * reset], 1), grad * keep, None
    out = gates[0]
    both = grad * (1 - out * out) if mode == "RNN_TANH" else grad.masked_fill(out <= 0, 0)
    return both, both, 0, None


def _first_rows(state: Any, count: int) -> Any:
    return state if state is None or state.size(0) == count else state[:count]


def _with_first_rows(state: Any, rows: Any) -> Any:
    if state is None or rows.size(0) == state.size(0):
        return rows
    return tp.cat([rows, state[rows.size(0) :]])


def unroll(
    input: Tensor,
    hidden: Tensor,
    cell: Any,
    weights: Sequence[Any],
    mode: str,
    sizes: Ints,
    reverse: bool,
    projection: Tensor | None = None,
) -> tuple[Tensor, Tensor, Any, list[Any]]:
    """The output and the final states, in plain ops; then each step's states and gates."""
    w_ih, w_hh, b_ih, b_hh = weights
    order = -1 if reverse else 1
    outputs, steps = [], []
    for from_input in linear(input, w_ih, b_ih).split(sizes)[::order]:
        before = _first_rows(hidden, from_input.size(0)), _first_rows(cell, from_input.size(0))
        output, after, gates = advance(mode, from_input, linear(before[0], w_hh, b_hh), *before)
        if projection is not None:
            output = linear(output, projection)
        hidden, cell = _with_first_rows(hidden, output), _with_first_rows(cell, after)
        outputs.append(output)
        steps.append((*before, gates))
    return tp.cat(outputs[::order]), hidden, cell, steps[::order]


def _outputs(input: Tensor, hidden: Tensor, cell: Tensor | None, *rest: Any) -> list[Any]:
    rows, (batch, width), dtype = input.size(0), hidden.shape, input.dtype
    each_step, last = ((rows, width), dtype), ((batch, width), dtype)
    gates = (rows, width * (4 if rest[4] in ("LSTM", "GRU") else 1)), dtype
    if cell is None:
        return [each_step, last, None, each_step, None, gates]
    return [each_step, last, last, each_step, each_step, gates]


@op(shaped(_outputs), differentiable=3)
def _recurrence(
    input: Tensor,
    hidden: Tensor,
    cell: Tensor | None,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None,
    b_hh: Tensor | None,
    mode: str,
    sizes: Ints,
    reverse: bool,
) -> Any:
    """The output and the final states; then, for the derivative, each row's states and gates."""
    *results, steps = unroll(input, hidden, cell, (w_ih, w_hh, b_ih, b_hh), mode, sizes, reverse)
    hiddens, cells, gates = zip(*steps, strict=True)
    joined = tp.cat([tp.cat(gate) for gate in zip(*gates, strict=True)], 1)
    return *results, tp.cat(hiddens), None if cell is None else tp.cat(cells), joined


def _gradient_outputs(*args: Any) -> list[Any]:
    pairs = zip(args[:7], args[-1], strict=True)
    return [(each.shape, each.dtype) if needed else None for each, needed in pairs]


@op(shaped(_gradient_outputs))
def _recurrence_backward(
    input: Tensor,
    hidden: Tensor,
    cell: Tensor | None,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None,
    b_hh: Tensor | None,
    mode: str,
    sizes: Ints,
    reverse: bool,
    grad_output: Tensor | None,
    grad_hidden: Tensor | None,
    grad_cell: Tensor | None,
    saved_hiddens: Tensor,
    saved_cells: Tensor | None,
    saved_gates: Tensor,
    needs: Ints,
) -> Any:
    # What was saved has no history, and a second derivative needs one.
    output, _, _, steps = unroll(
        input, hidden, cell, (w_ih, w_hh, b_ih, b_hh), mode, sizes, reverse
    )
    grads = (tp.zeros_like(output) if grad_output is None else grad_output).split(sizes)
    if grad_hidden is None:
        grad_hidden = tp.zeros_like(hidden)
    if grad_cell is None and cell is not None:
        grad_cell = tp.zeros_like(cell)
    order = 1 if reverse else -1
    w_ih, w_hh, sides = conjugate(w_ih), conjugate(w_hh), []
    for grad, size, step in list(zip(grads, sizes, steps, strict=True))[::order]:
        carried = grad + _first_rows(grad_hidden, size), _first_rows(grad_cell, size)
        to_input, to_hidden, direct, to_cell = _retreat(mode, *carried, *step)
        grad_hidden = _with_first_rows(grad_hidden, to_hidden @ w_hh + direct)
        grad_cell = _with_first_rows(grad_cell, to_cell)
        sides.append((to_input, to_hidden))
    to_input, to_hidden = (tp.cat(side[::order]) for side in zip(*sides, strict=True))
    return (
        to_input @ w_ih if needs[0] else None,
        grad_hidden if needs[1] else None,
        grad_cell if needs[2] else None,
        to_input.mT @ conjugate(input) if needs[3] else None,
        to_hidden.mT @ conjugate(tp.cat([step[0] for step in steps])) if needs[4] else None,
        to_input.sum(0) if needs[5] else None,
        to_hidden.sum(0) if needs[6] else None,
    )


@_recurrence.joint_vjp("input", "hidden", "cell", "w_ih", "w_hh", "b_ih", "b_hh")
def _(
    grads: Any,
    fourth_out: Tensor,
    fifth_out: Any,
    sixth_out: Tensor,
    needs: Any,
    input: Tensor,
    hidden: Tensor,
    cell: Any,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Any,
    b_hh: Any,
    mode: str,
    sizes: Ints,
    reverse: bool,
) -> Any:
    arguments = input, hidden, cell, w_ih, w_hh, b_ih, b_hh, mode, sizes, reverse
    saved = fourth_out, fifth_out, sixth_out
    return _recurrence_backward(*arguments, *grads[:3], *saved, tuple(map(int, needs)))
