"""Tensors of any frameworks to safetensors bytes, files and streams."""

from __future__ import annotations

import functools
import os
import tempfile
from collections.abc import Hashable, Iterator, Mapping
from typing import IO, Any

from tensorplay_interop import _arrays, _codec, _registry, _tensors, _trees
from tensorplay_interop.plugins import Framework

_SPOOL_CHUNK_BYTES = 1 << 20


def serialize(
    tensors: Mapping[Any, Any],
    metadata: Mapping[str, str] | None = None,
    backend: str | None = None,
) -> bytes:
    """Safetensors bytes of a dict, which may be nested and may mix frameworks.

    With a ``backend``, every tensor must be that framework's.
    """
    return _codec.encode(*_prepared(tensors, metadata, backend))


def save(
    tensors: Mapping[Any, Any] | Iterator[tuple[str, Any]],
    target: str | os.PathLike[str] | Any,
    metadata: Mapping[str, str] | None = None,
    backend: str | None = None,
) -> int:
    """Write what ``serialize`` gives, a tensor at a time, and return the number of bytes.

    ``target`` is a path, which is replaced atomically, or any object with ``write``. ``tensors``
    may be an iterator of (name, tensor), of which only one is then held at a time; as the header
    comes first, their data passes through a temporary file.
    """
    if not isinstance(tensors, Iterator):
        return _codec.write(target, *_prepared(tensors, metadata, backend))
    _check_metadata(metadata)
    _codec.encode([], metadata)  # refuse bad metadata before the iterator is spent
    expected = None if backend is None else _registry.named(backend)
    with _codec.opened(target) as stream, tempfile.TemporaryFile() as spool:
        spooled = []
        for name, value in tensors:
            tensor, start = _outgoing(name, value, expected)[0], spool.tell()
            spool.writelines(tensor.chunks())
            replay = functools.partial(_replay, spool, start, spool.tell())
            spooled.append(tensor._replace(chunks=replay))
            del tensor, value
        return _codec.write(stream, spooled, metadata)


def _replay(spool: IO[bytes], start: int, end: int) -> Iterator[bytes]:
    spool.seek(start)
    for at in range(start, end, _SPOOL_CHUNK_BYTES):
        yield spool.read(min(_SPOOL_CHUNK_BYTES, end - at))


def check_is_dict(tensors: object) -> None:
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors must be a dict of tensors by name, not {type(tensors).__name__}")


def _check_metadata(metadata: object) -> None:
    if metadata is not None and not isinstance(metadata, Mapping):
        raise TypeError(f"metadata must be a dict of strings, not {type(metadata).__name__}")
    if metadata and _trees.METADATA_KEY in metadata:
        raise ValueError(f"the metadata key {_trees.METADATA_KEY!r} is reserved")


def _prepared(
    tensors: Mapping[Any, Any], metadata: Mapping[str, str] | None, backend: str | None
) -> tuple[list[_codec.Outgoing], Mapping[str, str] | None]:
    check_is_dict(tensors)
    _check_metadata(metadata)
    expected = None if backend is None else _registry.named(backend)
    leaves, outline = _trees.flatten(tensors)
    first_names: dict[Hashable, str] = {}
    outgoing = []
    for name, value in leaves.items():
        tensor, identity = _outgoing(name, value, expected)
        first = first_names.setdefault(identity, name)
        outgoing.append(tensor if first == name else tensor._replace(tied_to=first))
    if outline is not None:
        metadata = {**(metadata or {}), _trees.METADATA_KEY: outline}
    return outgoing, metadata


def _outgoing(
    name: str, value: Any, expected: Framework | None
) -> tuple[_codec.Outgoing, Hashable]:
    with _tensors.naming(name):
        owner = _tensors.owner(value)
        if expected is not None and not expected.accepts(value):
            raise TypeError(f"it belongs to {owner.name}, but the backend is {expected.name}")
        dtype, shape = _tensors.describe(owner, value)
        identity = owner.name, owner.identity(value)

    def chunks() -> Iterator[Any]:
        with _tensors.naming(name):
            return _arrays.chunks(owner.to_numpy(value))

    return _codec.Outgoing(name, dtype, shape, chunks), identity
