"""The JSON index of a sharded model, whose shards may be in any other format."""

from __future__ import annotations

import collections
import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from tensorplay_serialization import _limits
from tensorplay_serialization._checkpoints import opened
from tensorplay_serialization._errors import CheckpointError, brief
from tensorplay_serialization._format import Format, LoadOptions
from tensorplay_serialization._mega.values import from_json
from tensorplay_serialization._source import Source


def _contents(source: Source) -> dict[str, Any]:
    _limits.check_header_size(source.size, "the index")
    index = from_json(source.read(0, source.size), "the index", dict)
    files = index.get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise CheckpointError("this is JSON, but not an index: no weight_map maps names to files")
    return index


def _shard_paths(source: Source, index: dict[str, Any]) -> dict[str, str]:
    if source.path is None:
        raise CheckpointError("an index must be given by its path, to find its shards")
    folder, paths = Path(source.path).parent, {}
    for name in sorted(set(index["weight_map"].values())):
        spelled = PureWindowsPath(name)  # which knows both kinds of separator, and drives
        is_relative = name.isprintable() and not spelled.anchor and ".." not in spelled.parts
        # The file itself may be a link, as in Hugging Face's cache.
        if not (is_relative and (folder / name).parent.resolve().is_relative_to(folder.resolve())):
            raise CheckpointError(f"the shard name {brief(name)} leads outside the index's folder")
        paths[name] = str(folder / name)
        if not os.path.isfile(paths[name]):
            raise FileNotFoundError(f"{source.name}: the shard {brief(name)} is missing")
    return paths


@contextlib.contextmanager
def _shard(path: str) -> Iterator[tuple[Format, Source]]:
    with opened(path) as (found, source):
        if isinstance(found, Index):
            raise CheckpointError("a shard cannot itself be an index")
        yield found, source


class Index(Format):
    priority = 150

    def __init__(self, of_mega: bool) -> None:
        self.name, self._of_mega = "mega_shard_index" if of_mega else "shard_index", of_mega

    def matches(self, source: Source) -> bool:
        if not source.head.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{"):
            return False
        files = _contents(source)["weight_map"].values()
        return any(name.lower().endswith(".mega") for name in files) == self._of_mega

    def load(self, source: Source, options: LoadOptions) -> Any:
        index, shards = _contents(source), {}
        for name, path in _shard_paths(source, index).items():
            with _shard(path) as (found, shard):
                shards[name] = found.load(shard, options)
        for key, name in index["weight_map"].items():
            if not isinstance(shards[name], Mapping) or key not in shards[name]:
                raise KeyError(f"{source.name}: the shard {brief(name)} lacks {brief(key)}")
        return collections.OrderedDict((k, shards[n][k]) for k, n in index["weight_map"].items())

    def inspect(self, source: Source) -> dict[str, Any]:
        index = _contents(source)
        files = index["weight_map"]
        shards = sorted(set(files.values()))
        return {"metadata": index.get("metadata", {}), "weight_map": files, "shards": shards}

    def verify(self, source: Source) -> bool:
        is_covered = True
        for path in _shard_paths(source, _contents(source)).values():
            with _shard(path) as (found, shard):
                is_covered &= found.verify(shard)
        return is_covered


FORMATS = (Index(of_mega=True), Index(of_mega=False))
