"""The new value of every variable in the target, worked out before any is written."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence

import numpy as np

from tensorplay_interop._porting import model as m
from tensorplay_interop._porting import steps
from tensorplay_interop._porting.model import Layer, Slot, Variable
from tensorplay_interop._porting.pairing import Pair
from tensorplay_interop._porting.report import PortedTensor, PortError, refusal
from tensorplay_interop._porting.seams import Seam


@dataclasses.dataclass
class Write:
    variable: Variable
    value: np.ndarray
    entry: PortedTensor


@dataclasses.dataclass
class _Part:
    """One role's values in the source, in PyTorch's layout."""

    slot: Slot
    array: np.ndarray
    changes: list[str]


def plan(pairs: list[Pair], seams: Sequence[Seam], narrow: bool) -> tuple[list[Write], list[str]]:
    """The writes, and notes on what they leave out."""
    writes: list[Write] = []
    notes: list[str] = []
    problems = []
    for old, new in pairs:
        try:
            routes = _routes(old, new, seams, notes)
            slots = [
                slot
                for slot in new.slots
                if slot.roles != ("batch count",) or routes[slot.roles[0]]
            ]
            writes += [_write(slot, new, routes, narrow) for slot in slots]
        except PortError as error:
            problems.append(f"{old} -> {new}: {error}")
    firsts: dict[Hashable, Write] = {}
    for write in writes:
        first = firsts.setdefault(write.variable.identity, write)
        if first is not write and first.value.tobytes() != write.value.tobytes():
            names = f"{first.variable.name!r} and {write.variable.name!r}"
            problems.append(
                f"the target ties {names}, but the source has different values for them"
            )
    if problems:
        raise refusal(problems)
    return writes, notes


def _neutral(role: str) -> int | None:
    """The value with which a layer behaves as if it had no such weight."""
    return 0 if "bias" in role else 1 if role == "scale" else None


def _twin(role: str, kind: str) -> str:
    """A gate's two biases are only ever added, except where a GRU's reset comes between them."""
    side, _, rest = role.partition(" ")
    if not rest.startswith("bias") or (kind == m.GRU and role.endswith(" n")):
        return role
    return f"{'hidden' if side == 'input' else 'input'} {rest}"


def _routes(
    old: Layer, new: Layer, seams: Sequence[Seam], notes: list[str]
) -> dict[str, list[_Part]]:
    """For each role in the target, the parts of the source that add up to it."""
    if old.groups != new.groups:
        raise PortError("their numbers of groups differ")
    routes: dict[str, list[_Part]] = {role: [] for role in new.shapes}
    for slot in old.slots:
        for role, array in slot.parts().items():
            part = _Part(slot, array, [])
            for seam in seams:
                if (reordered := seam.reordered(old, role, part.array)) is not None:
                    part.array = reordered
                    part.changes.append(str(seam))
            place = role if role in routes else _twin(role, old.kind)
            if place in routes:
                if array.shape != new.shapes[place]:
                    raise PortError(f"the {role} is {array.shape}, not {new.shapes[place]}")
                routes[place].append(part)
            elif role == "batch count" or np.all(array == _neutral(role)):
                notes.append(f"left out the {role} in {slot.variable.name}: it changes no output")
            else:
                raise PortError(f"the target has no place for the {role} in {slot.variable.name}")
    return routes


def _write(slot: Slot, layer: Layer, routes: dict[str, list[_Part]], narrow: bool) -> Write:
    dtype = slot.variable.read().dtype
    pieces, sources, changes = [], [], []
    for role in slot.roles:
        parts = routes[role]
        if not parts:
            if (neutral := _neutral(role)) is None:
                raise PortError(f"the source has no {role} for {slot.variable.name}")
            pieces.append(np.full(layer.shapes[role], neutral, dtype))
            changes.append(f"filled with {neutral}")
            continue
        first, *rest = (_cast(part, dtype, narrow) for part in parts)
        pieces.append(sum(rest, first))
        for part in parts:
            sources.append(part.slot.variable.name)
            changes += steps.described([*part.slot.steps, *steps.inverted(slot.steps)])
            changes += part.changes + _regrouping(part.slot, slot)
            if part.array.dtype != dtype:
                changes.append(f"cast from {part.array.dtype} to {dtype}")
        if rest:
            changes.append("summed")
    value = np.concatenate(pieces) if len(pieces) > 1 else pieces[0]
    # Always a copy: the source may share memory with the target.
    value = np.array(steps.applied(steps.inverted(slot.steps), value), order="C")
    unique = [tuple(dict.fromkeys(items)) for items in (sources, changes)]
    return Write(slot.variable, value, PortedTensor(slot.variable.name, *unique))


def _regrouping(old: Slot, new: Slot) -> list[str]:
    if len(old.roles) == len(new.roles) == 1:
        return []
    before, after = ("".join(role[-1] for role in slot.roles) for slot in (old, new))
    return [] if before == after else [f"gates {before} -> {after}"]


def _cast(part: _Part, dtype: np.dtype, narrow: bool) -> np.ndarray:
    array = part.array
    if array.dtype == dtype:
        return array
    change = f"{part.slot.variable.name} from {array.dtype} to {dtype}"
    if array.dtype.kind == "c" and dtype.kind != "c":
        raise PortError(f"casting {change} would lose its imaginary part")
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
        if not narrow and not np.array_equal(cast.astype(array.dtype), array, equal_nan=True):
            raise PortError(f"casting {change} would change it; pass narrow=True to allow that")
    return cast
