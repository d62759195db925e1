"""MEGA files."""

from __future__ import annotations

import collections
from typing import Any

from tensorplay_serialization import _checksums
from tensorplay_serialization._format import Format, LoadOptions, SaveOptions
from tensorplay_serialization._mega import header, reading, trees, writing
from tensorplay_serialization._source import Source


class Mega(Format):
    name = "mega"
    suffixes = (".mega",)

    def matches(self, source: Source) -> bool:
        return source.head.startswith(b"MEGA")

    def load(self, source: Source, options: LoadOptions) -> Any:
        parsed = header.parse(source)
        tensors = reading.tensors(source, parsed, options)
        return trees.rebuilt(parsed.metadata, tensors, has_data=not options.skip_data)

    def save(self, obj: Any, stream: Any, options: SaveOptions) -> None:
        flat = trees.Flattened(obj)
        writing.write(stream, list(flat.tensors.values()), options, flat.notes())

    def inspect(self, source: Source) -> dict[str, Any]:
        parsed = header.parse(source)
        tensors = {
            entry.name: {
                "shape": list(entry.shape),
                "dtype": entry.code,
                "nbytes": entry.whole.logical_size,
                "payload_offset": entry.whole.payload_offset,
                "checksum": _checksums.KINDS[len(d)] if (d := parsed.digest_of(entry)) else None,
            }
            for entry in parsed.entries
        }
        return {**_summary(source, parsed), "tensors": tensors}

    def verify(self, source: Source) -> bool:
        return reading.verify(source, header.parse(source))


def _summary(source: Source, parsed: header.Header) -> dict[str, Any]:
    sizes = {"header_length": parsed.length, "file_size": source.size}
    return {"version": 1, "metadata": parsed.metadata, **sizes}


def _checksum_fields(piece: header.Piece) -> dict[str, Any]:
    return dict(zip(("checksum_type", "checksum"), header.raw_digest(piece.digest), strict=True))


def _chunk_fields(owner: int, chunk: header.Piece) -> dict[str, Any]:
    fields = {key: value for key, value in chunk._asdict().items() if key != "digest"}
    return {"tensor_id": owner, **fields, **_checksum_fields(chunk)}


def parse_mega_header(path: Any) -> dict[str, Any]:
    """A MEGA file's metadata, with its footer applied, and every field of its directory."""
    with Source(path) as source:
        parsed = header.parse(source)
    tensors = collections.OrderedDict()
    for number, entry in enumerate(parsed.entries):
        tensors[entry.name] = {
            "shape": list(entry.shape),
            "dtype": entry.code,
            "itemsize": max(header.BITS[entry.code] // 8, 1),
            "payload_offset": entry.whole.payload_offset,
            "logical_nbytes": entry.whole.logical_size,
            "stored_nbytes": entry.whole.stored_size,
            "tensor_flags": entry.whole.flags,
            "compression_codec": entry.whole.codec,
            "shuffle_elem_size": entry.shuffle_width,
            **_checksum_fields(entry.whole),
            "checksum_hex": parsed.digests.get(entry.name),
            "storage_format": "raw_dense" if entry.chunks is None else "chunked_raw_dense",
            "chunks": [_chunk_fields(number, chunk) for chunk in entry.chunks or ()],
        }
    return {**_summary(source, parsed), "raw_header_size": parsed.length, "tensors": tensors}


FORMATS = (Mega(),)
