"""The sharing strategies: two ways to hold the file behind a shared storage, and to pass it on.

Pickling a hold gives the receiver a hold of its own on the same file.
"""

from __future__ import annotations

import os
from multiprocessing import context, reduction, resource_sharer, resource_tracker, util
from typing import Any

from tensorplay import _shared_memory

_FOLDER = "/dev/shm"
_MOST_INHERITED = 200  # a fork server passes fewer than 256 descriptors to a new process


class DescriptorHold:
    """An open file that has no name."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        _shared_memory.when_freed(self, os.close, descriptor)

    @classmethod
    def create(cls, nbytes: int) -> DescriptorHold:
        return cls(_shared_memory.create_file(nbytes))

    def open(self) -> int:
        return os.dup(self._descriptor)

    def __reduce__(self) -> tuple[Any, ...]:
        if (launcher := context.get_spawning_popen()) is not None:
            # The new process inherits the descriptor later, so it has to stay open until then.
            inherited = vars(launcher).setdefault("_tensorplay_holds", [])
            if len(inherited) < _MOST_INHERITED:
                inherited.append(self)
                return _fetch_descriptor, (reduction.DupFd(self._descriptor),)
        return _fetch_descriptor, (resource_sharer.DupFd(self._descriptor),)


def _fetch_descriptor(ticket: Any) -> DescriptorHold:
    try:
        descriptor = ticket.detach()
    except (ConnectionError, FileNotFoundError, EOFError) as error:
        raise type(error)(
            "cannot receive a tensor from a process that has ended. Keep the sender alive until "
            "its tensors arrive, or call set_sharing_strategy('file_system') before starting it"
        ) from error
    os.set_inheritable(descriptor, False)
    return DescriptorHold(descriptor)


class NameHold:
    """A hard link to a file. Each holder and each message has one, so the system counts them.

    The standard resource tracker removes those that a killed process leaves.
    """

    def __init__(self, name: str) -> None:
        self._path = _FOLDER + name
        _owners[name] = os.getpid()
        _shared_memory.when_freed(self, _remove, name)

    @classmethod
    def create(cls, nbytes: int) -> NameHold:
        name = _new_name()
        descriptor = os.open(_FOLDER + name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            hold = cls(name)
            _shared_memory.reserve(descriptor, nbytes)
        finally:
            os.close(descriptor)
        return hold

    def open(self) -> int:
        return os.open(self._path, os.O_RDWR)

    def is_lost(self) -> bool:
        """Whether the name was a parent's, who has let it go since the fork."""
        return not os.path.exists(self._path)

    def __reduce__(self) -> tuple[Any, ...]:
        name = _new_name()
        os.link(self._path, _FOLDER + name)
        return NameHold, (name,)


def _new_name() -> str:
    name = f"/tensorplay_{os.getpid()}_{os.urandom(8).hex()}"
    resource_tracker.register(name, "shared_memory")
    return name


def _remove(name: str) -> None:
    if _owners.pop(name, None) == os.getpid() and os.path.exists(_FOLDER + name):
        os.unlink(_FOLDER + name)
        resource_tracker.unregister(name, "shared_memory")


def _remove_all_at_exit(*_: object) -> None:
    # Children skip `atexit`. The priority is below that at which queues send what they still hold.
    util.Finalize(None, lambda: list(map(_remove, list(_owners))), exitpriority=-50)


_owners: dict[str, int] = {}  # a forked child inherits names, but they are not its to remove
_remove_all_at_exit()
util.register_after_fork(NameHold, _remove_all_at_exit)


Hold = DescriptorHold | NameHold
_strategy = "file_descriptor"


def create(nbytes: int) -> Hold:
    return (NameHold if _strategy == "file_system" else DescriptorHold).create(nbytes)


def get_all_sharing_strategies() -> set[str]:
    """The strategies that this system supports."""
    return {"file_descriptor", "file_system"} if os.path.isdir(_FOLDER) else {"file_descriptor"}


def get_sharing_strategy() -> str:
    """How this process shares the tensors that it moves to shared memory."""
    return _strategy


def set_sharing_strategy(new_strategy: str) -> None:
    """Choose ``"file_descriptor"``, or ``"file_system"``, which keeps no descriptors open."""
    global _strategy
    if new_strategy not in (known := get_all_sharing_strategies()):
        raise AssertionError(f"invalid sharing strategy {new_strategy!r}; use {sorted(known)}")
    if new_strategy == "file_system":
        resource_tracker.ensure_running()  # now, so that children use this one
    _strategy = new_strategy
