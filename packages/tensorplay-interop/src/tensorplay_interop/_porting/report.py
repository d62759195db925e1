"""What a port tells its caller."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence


class PortError(ValueError):
    """The weights could not be ported. The target is as it was."""


def refusal(problems: Sequence[str]) -> PortError:
    return PortError("\n  ".join(["cannot port the weights; the target is unchanged:", *problems]))


@dataclasses.dataclass(frozen=True)
class PortedTensor:
    """One tensor of the target: the source tensors that it came from, and what was done to them."""

    target: str
    sources: tuple[str, ...]
    changes: tuple[str, ...]

    def __str__(self) -> str:
        line = f"{', '.join(self.sources) or '(nothing)'} -> {self.target}"
        return f"{line}: {'; '.join(self.changes)}" if self.changes else line


@dataclasses.dataclass(frozen=True)
class PortReport:
    """Everything that ``port_weights`` did. Print it for a line per tensor."""

    tensors: tuple[PortedTensor, ...]
    notes: tuple[str, ...]
    """What was left out, and the settings in which paired layers differ."""
    max_difference: float | None
    """The largest absolute difference between the outputs; None without an example input."""

    def __str__(self) -> str:
        verdict = "outputs were not compared: there was no example input"
        if self.max_difference is not None:
            verdict = f"outputs differ by at most {self.max_difference:.1e}"
        return "\n".join([*map(str, self.tensors), *self.notes, verdict])
