"""A model of any framework, seen as layers whose variables play known roles."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from tensorplay_interop import _tensors
from tensorplay_interop._conversion import convert
from tensorplay_interop._porting import steps
from tensorplay_interop._porting.steps import Step

LINEAR, EMBEDDING = "linear layer", "embedding"
CONV, CONV_TRANSPOSE = "convolution", "transposed convolution"
BATCH_NORM, LAYER_NORM, GROUP_NORM, RMS_NORM = "batch norm", "layer norm", "group norm", "RMS norm"
LSTM, GRU, GRU_RESET_FIRST = "LSTM", "GRU", "GRU with reset_after=False"
LOOSE = "tensor outside any known layer"

CONVS = (CONV, CONV_TRANSPOSE)
NORMS = (BATCH_NORM, LAYER_NORM, GROUP_NORM, RMS_NORM)
GATES = {LSTM: "ifgo", GRU: "rzn"}


def gated(role: str, gates: str) -> tuple[str, ...]:
    return tuple(f"{role} of gate {gate}" for gate in gates)


def joined(*parts: object) -> str:
    return ".".join(str(part) for part in parts if part != "")


def constant(value: Any) -> Callable[[], Any]:
    return lambda: value


@dataclasses.dataclass
class Variable:
    name: str
    identity: Hashable
    """Equal for tied variables."""
    get: Callable[[], Any]
    set: Callable[[np.ndarray], object]

    def read(self) -> np.ndarray:
        """The values, perhaps in the variable's own memory."""
        with _tensors.naming(self.name):
            tensor = self.get()
            owner = _tensors.owner(tensor)
            _tensors.describe(owner, tensor)
            return owner.to_numpy(tensor)


@dataclasses.dataclass
class Slot:
    """A variable that ``steps`` take to PyTorch's layout, where ``roles`` share its first axis."""

    variable: Variable
    roles: tuple[str, ...]
    steps: tuple[Step, ...]

    def parts(self) -> dict[str, np.ndarray]:
        array = steps.applied(self.steps, self.variable.read())
        pieces = np.split(array, len(self.roles)) if len(self.roles) > 1 else [array]
        return dict(zip(self.roles, pieces, strict=True))


@dataclasses.dataclass(eq=False)
class Layer:
    name: str
    kind: str
    slots: list[Slot]
    groups: int = 1
    channels_last: bool | None = None
    time_major: bool | None = None
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    """What changes the output but not the weights. None is unknown."""

    def __post_init__(self) -> None:
        parts = [part for slot in self.slots for part in slot.parts().items()]
        self.shapes = {role: array.shape for role, array in parts}

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the main weight, or of one gate's."""
        return next(iter(self.shapes.values()), ())

    @property
    def channels(self) -> tuple[int, int]:
        """The inputs and outputs of a linear layer or a convolution."""
        first, second = self.shape[0], self.shape[1] * self.groups
        return (first, second) if self.kind == CONV_TRANSPOSE else (second, first)

    def __str__(self) -> str:
        groups = f", {self.groups} groups" if self.groups > 1 else ""
        return f"{self.name!r} ({self.kind}, {self.shape}{groups})"


def conv_settings(rank: int, stride: Any, dilation: Any) -> dict[str, Any]:
    def per_axis(value: Any) -> tuple[int, ...]:
        return tuple(np.broadcast_to(1 if value is None else value, rank).tolist())

    return {"stride": per_axis(stride), "dilation": per_axis(dilation)}


class Model(abc.ABC):
    family: str
    """Models of one family lay out even their unknown layers alike."""
    backend: str

    def __init__(self) -> None:
        self.layers: list[Layer] = []
        self.unclaimed: dict[str, Variable] = {}

    def claim(self, path: str, name: str, roles: str | Sequence[str], *steps: Step) -> list[Slot]:
        """The slot for a module's variable, if it has one of that name."""
        variable = self.unclaimed.pop(joined(path, name), None)
        roles = (roles,) if isinstance(roles, str) else tuple(roles)
        return [] if variable is None else [Slot(variable, roles, steps)]

    def add(self, path: str, kind: str, *claims: list[Slot], **details: Any) -> None:
        """Add a layer. Unless it is a norm, it needs its first claim, which is its main weight."""
        slots = [slot for claim in claims for slot in claim]
        if claims[0] or kind in NORMS:
            self.layers.append(Layer(path, kind, slots, **details))
        else:
            self.unclaimed.update((slot.variable.name, slot.variable) for slot in slots)

    def add_norm(self, path: str, kind: str, names: Iterable[str], **details: Any) -> None:
        roles = ("scale", "bias", "running mean", "running variance", "batch count")
        claims = [self.claim(path, name, role) for name, role in zip(names, roles, strict=False)]
        self.add(path, kind, *claims, **details)

    def add_unclaimed(self) -> None:
        for name in list(self.unclaimed):
            self.add(name, LOOSE, self.claim("", name, "value"))

    def imported(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return convert(inputs, self.backend, copy=True, narrow=True)

    @abc.abstractmethod
    def run(self, inputs: tuple[Any, ...]) -> Any:
        """The outputs in inference mode. It leaves the model as it was."""
