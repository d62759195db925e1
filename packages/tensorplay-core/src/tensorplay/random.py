"""Random number generators."""

from __future__ import annotations

import contextlib
import operator
import os
import struct
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from tensorplay import _C, _devices, _state
from tensorplay._C import Tensor
from tensorplay._families import no_result
from tensorplay._registry import op
from tensorplay._storage import as_bytes
from tensorplay._types import HostTensor

__all__ = [
    "fork_rng",
    "get_rng_state",
    "initial_seed",
    "manual_seed",
    "seed",
    "set_rng_state",
    "thread_safe_generator",
]

_STATE_BYTES, _WORDS = 5056, 624  # csrc/cpu/generator.h has the layout
_UNSEEDED = 67280421310721  # what a new generator starts from in PyTorch


@op(no_result)
def _seed(state: HostTensor, seed: int) -> None:
    """Put a generator's state at the start of the seed's sequence."""


class Generator:
    """A Mersenne Twister that gives the numbers, and has the state, of PyTorch's CPU generator."""

    __module__ = "tensorplay"

    def __init__(self, device: _devices.device | str = "cpu") -> None:
        self.device = _devices.resolve(device)
        self._state = as_bytes(_C.UntypedStorage(_STATE_BYTES, device=_devices.HOST))
        self.manual_seed(_UNSEEDED)

    def manual_seed(self, seed: int) -> Generator:
        """Restart from a seed. A negative one counts down from 2**64."""
        seed = operator.index(seed)
        if not -(2**63) <= seed < 2**64:
            raise ValueError(f"a seed must fit in 64 bits, but got {seed}")
        with _state.setting(_state.HANDLER, None):
            _seed(self._state, seed % 2**64)
        return self

    def seed(self) -> int:
        """Restart from a seed that the operating system picks, and return it."""
        return self.manual_seed(int.from_bytes(os.urandom(8))).initial_seed()

    def initial_seed(self) -> int:
        """The seed it last started from."""
        return int.from_bytes(self._bytes()[:8], sys.byteorder)

    def get_state(self) -> Tensor:
        """A copy of the state, as a uint8 tensor."""
        return self._state.clone()

    def set_state(self, new_state: Tensor) -> Generator:
        """Continue from a state that ``get_state`` gave."""
        if not isinstance(new_state, Tensor) or new_state.dtype is not self._state.dtype:
            raise TypeError("a generator's state must be a uint8 tensor")
        if new_state.shape != self._state.shape:
            raise RuntimeError(
                f"a generator's state has {_STATE_BYTES} bytes, not {new_state.numel()}"
            )
        state = bytes(new_state.tolist())
        left, seeded, used = struct.unpack_from("=iiQ", state, 8)
        if not seeded or not 1 <= left <= _WORDS or used > _WORDS + 1 - left:
            raise RuntimeError(f"invalid mt19937 state: {seeded=}, {left=} and {used=}")
        self._bytes()[:] = state
        return self

    def clone_state(self) -> Generator:
        """A new generator that goes on from where this one is."""
        return Generator(self.device).set_state(self._state)

    def graphsafe_get_state(self) -> Generator:
        """A generator that shares this one's state."""
        return Generator(self.device).graphsafe_set_state(self)

    def graphsafe_set_state(self, state: Generator) -> Generator:
        """Share another generator's state from now on."""
        self._state = _state_of(state)
        return self

    def get_offset(self) -> int:
        """Always raises: only counter-based generators have an offset."""
        raise RuntimeError("a Mersenne Twister does not use an offset; use get_state()")

    def set_offset(self, offset: int) -> Generator:
        """Always raises: only counter-based generators have an offset."""
        raise RuntimeError(f"a Mersenne Twister cannot go to offset {offset}; use set_state()")

    def _bytes(self) -> memoryview:
        return memoryview(self._state.untyped_storage())

    def __reduce__(self) -> tuple[Any, ...]:
        return Generator, (self.device,), self.get_state()

    __setstate__ = set_state


default_generator: Generator


def _create_default_generator() -> Generator:
    global default_generator
    default_generator = Generator()
    default_generator.seed()
    return default_generator


def _state_of(generator: Generator | None) -> Tensor:
    if generator is None:
        return default_generator._state
    if not isinstance(generator, Generator):
        raise TypeError(f"argument 'generator' must be a Generator, not {type(generator).__name__}")
    return generator._state


def manual_seed(seed: Any) -> Generator:
    """Seed the default generator, and return it."""
    return default_generator.manual_seed(int(seed))


def seed() -> int:
    """Seed the default generator from the operating system, and return the seed."""
    return default_generator.seed()


def initial_seed() -> int:
    """The seed that the default generator last started from."""
    return default_generator.initial_seed()


def get_rng_state() -> Tensor:
    """A copy of the default generator's state."""
    return default_generator.get_state()


def set_rng_state(new_state: Tensor) -> None:
    """Continue the default generator from a state that ``get_rng_state`` gave."""
    default_generator.set_state(new_state)


@contextlib.contextmanager
def fork_rng(
    devices: Iterable[Any] | None = None,
    enabled: bool = True,
    _caller: str = "fork_rng",
    _devices_kw: str = "devices",
    device_type: str | None = None,
) -> Iterator[None]:
    """Put the default generator back, after the block, to where it was before.

    Every device draws from that one generator, so this covers any ``devices``. Nothing is put back
    if ``enabled`` is False or ``device_type`` is "meta".
    """
    if not enabled or device_type == "meta":
        yield
        return
    state = get_rng_state()
    try:
        yield
    finally:
        set_rng_state(state)


def thread_safe_generator() -> Generator | None:
    """The ``generator`` for a dataset's random ops: None, as each loader worker is a process.

    A process has its own default generator, which the loader seeds.
    """
    return None
