"""Bounds on what a file can make a reader do. docs/checkpoints.md states them."""

from tensorplay_serialization._errors import CheckpointError

MAX_HEADER_BYTES = 100_000_000  # of a header, an index or a compressed pickle
MAX_DEPTH = 100  # of containers within containers
MAX_DIMS = 64
# A file's compressed data may grow to the larger of these two.
MAX_EXPANSION = 1000  # times the size of the file
FREE_EXPANSION_BYTES = 256 << 20


def check_header_size(size: int, what: str = "the header") -> None:
    if size > MAX_HEADER_BYTES:
        raise CheckpointError(f"{what} takes {size} bytes, but the limit is {MAX_HEADER_BYTES}")


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise CheckpointError(f"containers are nested deeper than the limit of {MAX_DEPTH}")


def check_expansion(total: int, file_size: int) -> None:
    """Call with the size of all of a file's data once decompressed, before allocating any."""
    if total > (limit := max(FREE_EXPANSION_BYTES, MAX_EXPANSION * file_size)):
        raise CheckpointError(
            f"the data would decompress to {total} bytes, but the limit for a file of "
            f"{file_size} bytes is {limit}"
        )
