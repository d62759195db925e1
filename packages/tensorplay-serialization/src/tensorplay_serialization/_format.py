"""What a checkpoint format implements, and what it is given."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

from tensorplay_serialization._locations import Restore, restorer
from tensorplay_serialization._source import Source


@dataclasses.dataclass(frozen=True)
class LoadOptions:
    """The arguments of ``load`` and the settings in force, already checked."""

    #: Takes each filled CPU storage and its saved tag, such as "cpu", to the storage to use. It
    #: applies ``map_location`` and the deserializers. Call it once each, on the caller's thread.
    restore: Restore = dataclasses.field(default_factory=lambda: restorer(None))
    #: Whether to use ``Source.mapped`` where the data allow it.
    mmap: bool = False
    #: Whether to check the checksums of tensor data. Those of headers are always checked.
    verify: bool = True
    #: Whether to give zeros in place of the data, unverified.
    skip_data: bool = False
    #: False lets a pickle import and call anything.
    weights_only: bool = True
    #: What becomes of an object whose class is not allowed.
    unknown: Literal["error", "placeholder"] = "error"
    #: Supplies the ``Unpickler`` when ``weights_only`` is false.
    pickle_module: Any = None
    pickle_load_args: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    #: Of a file that should state its byte order and does not.
    byteorder: Literal["little", "big"] = "little"


@dataclasses.dataclass(frozen=True)
class SaveOptions:
    """The arguments of ``save`` and the settings in force, already checked.

    A format raises ValueError if it is given ``metadata`` or a ``checksum`` that it cannot store.
    """

    metadata: Mapping[Any, Any] | None = None
    alignment: int = 4096
    #: "none" also stands for ``set_crc32_options(False)``.
    checksum: Literal["none", "crc32", "sha256"] = "crc32"
    #: Whether to write zeros in place of the data.
    skip_data: bool = False
    #: Supplies the ``Pickler``. None means the standard library's.
    pickle_module: Any = None
    pickle_protocol: int = 2
    #: False asks for PyTorch's legacy stream. Only the default format, "torch_zip", gets False.
    use_zip: bool = True
    byteorder_record: bool = True


class Format:
    """A kind of checkpoint file. A plugin returns instances from ``tensorplay_checkpoint_formats``.

    Methods raise ``CheckpointError`` for a bad file; the caller adds the file's name.
    """

    #: As ``inspect_checkpoint`` reports it.
    name: str
    #: Lower-case endings, such as ".mega", of the paths that ``save`` writes in this format.
    suffixes: tuple[str, ...] = ()
    #: Lower is asked first. Built-in formats have 100, or more if their signature is weak.
    priority: int = 100

    def matches(self, source: Source) -> bool:
        """Whether the content, usually just ``source.head``, is in this format."""
        raise NotImplementedError(f"format {self.name!r} must define matches()")

    def load(self, source: Source, options: LoadOptions) -> Any:
        """The saved object. If more may follow it in a stream, leave the stream at its end."""
        raise NotImplementedError(f"format {self.name!r} cannot be read")

    def save(self, obj: Any, stream: Any, options: SaveOptions) -> None:
        """Write to an object that may have only ``write``. Tag storages with ``location_tag``.

        For a path it is a seekable draft, which replaces the old file only if this returns.
        """
        raise NotImplementedError(f"format {self.name!r} cannot be written")

    def inspect(self, source: Source) -> dict[str, Any]:
        """What ``inspect_checkpoint`` reports beside "format", without reading tensor data."""
        return {}

    def verify(self, source: Source) -> bool:
        """Check every checksum, or raise ``ChecksumError``. False if some data have none."""
        return False
