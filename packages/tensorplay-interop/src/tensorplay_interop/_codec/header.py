"""The header: eight bytes of length, then a JSON object that places each tensor in the data."""

from __future__ import annotations

import json
import math
import re
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

MAX_HEADER_BYTES = 100_000_000  # the limit of the safetensors library
MAX_ENTRY_CHARACTERS = 4096
MAX_DIMS = 64

METADATA = "__metadata__"
# What the format cannot say goes into its metadata, which other readers pass over.
COMPLEX128 = "tensorplay.complex128:"  # + a name: that F64 tensor's last dim is (real, imaginary)
TIED = "tensorplay.tied:"  # + a name: the earlier tensor that it shared memory with


class FormatError(ValueError):
    """The data is not valid safetensors."""


class Stored(NamedTuple):
    code: str
    bits: int


DTYPES = {
    "bool": Stored("BOOL", 8),
    **{f"uint{bits}": Stored(f"U{bits}", bits) for bits in (8, 16, 32, 64)},
    **{f"int{bits}": Stored(f"I{bits}", bits) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": Stored(f"F{bits}", bits) for bits in (16, 32, 64)},
    "bfloat16": Stored("BF16", 16),
    "float8_e4m3fn": Stored("F8_E4M3", 8),
    "float8_e4m3fnuz": Stored("F8_E4M3FNUZ", 8),
    "float8_e5m2": Stored("F8_E5M2", 8),
    "float8_e5m2fnuz": Stored("F8_E5M2FNUZ", 8),
    "float8_e8m0fnu": Stored("F8_E8M0", 8),
    "complex64": Stored("C64", 64),
    "complex128": Stored("F64", 128),
    "float4_e2m1fn": Stored("F4", 4),
    "float6_e2m3fn": Stored("F6_E2M3", 6),
    "float6_e3m2fn": Stored("F6_E3M2", 6),
}
_BY_CODE = {stored.code: name for name, stored in DTYPES.items() if name != "complex128"}


class TensorInfo(NamedTuple):
    """What the header says of one tensor."""

    dtype: str
    shape: tuple[int, ...]
    offset: int
    """Of its first byte, from the start of the file."""
    nbytes: int
    tied_to: str | None = None
    """An earlier tensor that was the same memory when the file was written."""


_brief = reprlib.Repr()
_brief.maxstring = 200
brief = _brief.repr  # values from a file go into messages, and may be of any length


def build(tensors: Mapping[str, TensorInfo], metadata: Mapping[str, str] | None) -> bytes:
    """The length and the header, for tensors whose offsets count from the start of the data."""
    notes = _checked_metadata(metadata)
    entries: dict[str, Any] = {}
    for name, info in tensors.items():
        shape = list(info.shape)
        if info.dtype == "complex128":
            shape.append(2)
            notes[COMPLEX128 + name] = "pairs"
        if info.tied_to is not None:
            notes[TIED + name] = info.tied_to
        span = [info.offset, info.offset + info.nbytes]
        entries[name] = {"dtype": DTYPES[info.dtype].code, "shape": shape, "data_offsets": span}
    whole = {METADATA: notes, **entries} if notes else entries
    text = json.dumps(whole, separators=(",", ":"), ensure_ascii=False)
    try:
        encoded = text.encode()
    except UnicodeEncodeError as error:
        near = text[max(error.start - 30, 0) : error.end + 30]
        raise ValueError(f"names and metadata must be valid Unicode, but got {near!r}") from None
    encoded += b" " * (-len(encoded) % 8)
    if len(encoded) > MAX_HEADER_BYTES:
        raise ValueError(f"the header needs {len(encoded)} bytes; the limit is {MAX_HEADER_BYTES}")
    return len(encoded).to_bytes(8, "little") + encoded


def _checked_metadata(metadata: Mapping[str, str] | None) -> dict[str, str]:
    if metadata is None:
        return {}
    if not isinstance(metadata, Mapping):
        raise TypeError(f"metadata must be a dict of strings, not {type(metadata).__name__}")
    for key, value in metadata.items():
        if not isinstance(key, str) or not isinstance(value, str):
            raise TypeError(f"metadata must map str to str, but got {brief(key)}: {brief(value)}")
        if key.startswith((COMPLEX128, TIED)):
            raise ValueError(f"the metadata key {brief(key)} is reserved")
    return dict(metadata)


def length(prefix: bytes | bytearray, total: int) -> int:
    """The header's length, from the first eight of ``total`` bytes."""
    if total < 8:
        raise FormatError(f"truncated data: {total} bytes cannot hold the header's 8-byte length")
    size = int.from_bytes(prefix, "little")
    if size > MAX_HEADER_BYTES:
        raise FormatError(
            f"not safetensors, or the header is too large: it claims {size} bytes, "
            f"and the limit is {MAX_HEADER_BYTES}"
        )
    if size > total - 8:
        raise FormatError(f"truncated data: the header claims {size} bytes, but {total - 8} follow")
    return size


def parse(raw: bytes | bytearray, total: int) -> tuple[dict[str, TensorInfo], dict[str, str]]:
    """The tensors, in the header's order, and the metadata of a file of ``total`` bytes."""
    try:
        scanner = _Scanner(raw.decode())
    except UnicodeDecodeError as error:
        raise FormatError(f"the header is not UTF-8: {error.reason} at {error.start}") from None
    start = 8 + len(raw)

    def member(name: str) -> Any:
        if name != METADATA:
            return _info(name, scanner.entry(name), start)
        return {} if scanner.take("null") else scanner.members(lambda key: scanner.string())

    tensors = scanner.members(member)
    scanner.finish()
    metadata = tensors.pop(METADATA, {})
    _check_coverage(tensors, start, total)
    _apply_notes(tensors, metadata)
    return tensors, {k: v for k, v in metadata.items() if not k.startswith((COMPLEX128, TIED))}


class _Scanner:
    """Parses a member at a time: ``json.loads`` would build gigabytes from a crafted header."""

    _SPACE = re.compile(r"[ \t\r\n]+")

    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0
        self._decode = json.JSONDecoder().raw_decode
        self._decode_entry = json.JSONDecoder(object_pairs_hook=self._without_repeats).raw_decode

    @staticmethod
    def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields = dict(pairs)
        if len(fields) != len(pairs):
            raise ValueError("a field is given twice")
        return fields

    def _skip_space(self) -> None:
        if space := self._SPACE.match(self._text, self._at):
            self._at = space.end()

    def _error(self, wanted: str) -> FormatError:
        found = self._text[self._at : self._at + 20]
        return FormatError(f"invalid header: expected {wanted} at {self._at}, found {found!r}")

    def take(self, token: str) -> bool:
        self._skip_space()
        found = self._text.startswith(token, self._at)
        self._at += len(token) * found
        return found

    def _expect(self, token: str) -> None:
        if not self.take(token):
            raise self._error(repr(token))

    def finish(self) -> None:
        self._skip_space()
        if self._at != len(self._text):
            raise self._error("its end")

    def string(self) -> str:
        self._skip_space()
        if not self._text.startswith('"', self._at):
            raise self._error("a string")
        try:
            value, end = self._decode(self._text, self._at)
            value.encode()  # an escape may spell half a surrogate pair
        except ValueError:
            raise self._error("a valid string") from None
        self._at = end
        return value

    def entry(self, name: str) -> Any:
        self._skip_space()
        try:
            value, used = self._decode_entry(self._text[self._at : self._at + MAX_ENTRY_CHARACTERS])
        except RecursionError:
            raise FormatError(f"tensor {brief(name)}: its entry is nested too deeply") from None
        except ValueError as error:
            raise FormatError(
                f"tensor {brief(name)}: its entry is not valid JSON of at most "
                f"{MAX_ENTRY_CHARACTERS} characters ({error})"
            ) from None
        self._at += used
        return value

    def members(self, read_value: Callable[[str], Any]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        self._expect("{")
        while not self.take("}"):
            if found:
                self._expect(",")
            name = self.string()
            if name in found:
                raise FormatError(f"invalid header: duplicate name {brief(name)}")
            self._expect(":")
            found[name] = read_value(name)
        return found


def _are_sizes(values: Any) -> bool:
    return type(values) is list and all(type(value) is int and value >= 0 for value in values)


def _info(name: str, entry: Any, start: int) -> TensorInfo:
    def invalid(problem: str) -> FormatError:
        return FormatError(f"tensor {brief(name)}: {problem}")

    if not isinstance(entry, dict) or not {"dtype", "shape", "data_offsets"} <= entry.keys():
        raise invalid(f"expected dtype, shape and data_offsets, but got {brief(entry)}")
    code, shape, span = entry["dtype"], entry["shape"], entry["data_offsets"]
    if not isinstance(code, str) or code not in _BY_CODE:
        raise invalid(f"unknown dtype {brief(code)}")
    dtype = _BY_CODE[code]
    if not _are_sizes(shape) or len(shape) > MAX_DIMS:
        raise invalid(f"a shape is up to {MAX_DIMS} non-negative integers, not {brief(shape)}")
    if math.prod(filter(None, shape)) * DTYPES[dtype].bits >= 8 << 63:
        raise invalid(f"the shape {brief(shape)} is too large")
    if not _are_sizes(span) or len(span) != 2 or span[0] > span[1]:
        raise invalid(f"data_offsets must be a start and an end, not {brief(span)}")
    nbytes, spare_bits = divmod(math.prod(shape) * DTYPES[dtype].bits, 8)
    if spare_bits:
        raise invalid(f"{code} of shape {shape} does not fill whole bytes")
    if nbytes != span[1] - span[0]:
        raise invalid(f"{code} of shape {shape} takes {nbytes} bytes, unlike offsets {brief(span)}")
    return TensorInfo(dtype, tuple(shape), start + span[0], nbytes)


def _check_coverage(tensors: dict[str, TensorInfo], start: int, total: int) -> None:
    end, previous = start, ""
    for offset, nbytes, name in sorted((i.offset, i.nbytes, n) for n, i in tensors.items()):
        if offset + nbytes > total:
            raise FormatError(
                f"tensor {brief(name)}: truncated data or offsets out of range: it ends at byte "
                f"{brief(offset + nbytes - start)} of {total - start}"
            )
        if offset < end:
            raise FormatError(f"tensor {brief(name)} overlaps tensor {brief(previous)}")
        if offset > end:
            raise FormatError(f"tensor {brief(name)}: a gap of {offset - end} bytes precedes it")
        end, previous = offset + nbytes, name
    if end != total:
        raise FormatError(f"{total - end} bytes after the last tensor belong to none")


def _apply_notes(tensors: dict[str, TensorInfo], metadata: dict[str, str]) -> None:
    """Another tool may have changed the tensors and kept the metadata: drop notes that misfit."""
    seen: set[str] = set()
    for name, info in tensors.items():
        if COMPLEX128 + name in metadata and info.dtype == "float64" and info.shape[-1:] == (2,):
            info = info._replace(dtype="complex128", shape=info.shape[:-1])
        first = metadata.get(TIED + name)
        if first in seen and tensors[first][:2] == info[:2]:
            info = info._replace(tied_to=first)
        tensors[name] = info
        seen.add(name)
