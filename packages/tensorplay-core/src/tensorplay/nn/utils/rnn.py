"""Batches of sequences that differ in length: padded to the longest, or packed without gaps."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import tensorplay as tp
from tensorplay import Tensor
from tensorplay._ops.recurrent import step_sizes

__all__ = [
    "PackedSequence",
    "invert_permutation",
    "pack_padded_sequence",
    "pack_sequence",
    "pad_packed_sequence",
    "pad_sequence",
    "unpack_sequence",
    "unpad_sequence",
]


class _Fields(NamedTuple):
    data: Tensor
    batch_sizes: Tensor
    sorted_indices: Tensor | None
    unsorted_indices: Tensor | None


def _converter(dtype: tp.dtype) -> Any:
    return lambda self: self.to(dtype)


class PackedSequence(_Fields):
    """Sequences interleaved by step, longest first, as the recurrent layers take them.

    Attributes:
        data: The first element of every sequence, then the second of those that have one, and on.
        batch_sizes: How many elements each step has. It is always on the CPU.
        sorted_indices: The place in the original batch of each sequence, if they were reordered.
        unsorted_indices: The inverse of that permutation.
    """

    __slots__ = ()

    def __new__(
        cls,
        data: Any,
        batch_sizes: Tensor | None = None,
        sorted_indices: Tensor | None = None,
        unsorted_indices: Tensor | None = None,
    ) -> PackedSequence:
        if batch_sizes is None:
            if not isinstance(data, list | tuple) or len(data) != 2:
                raise AssertionError("without batch_sizes, data must be a pair that includes them")
            data, batch_sizes = data
        if isinstance(batch_sizes, Tensor) and batch_sizes.device.type != "cpu":
            raise ValueError(f"batch_sizes must be on the CPU, but is on {batch_sizes.device}")
        if unsorted_indices is None:
            unsorted_indices = invert_permutation(sorted_indices)
        return tuple.__new__(cls, (data, batch_sizes, sorted_indices, unsorted_indices))

    def to(self, *args: Any, **kwargs: Any) -> PackedSequence:
        """Converts the data as `Tensor.to` does. The indices follow it to its device."""
        data = self.data.to(*args, **kwargs)
        if data is self.data:
            return self
        indices = (None if each is None else each.to(data.device) for each in self[2:])
        return type(self)(data, self.batch_sizes, *indices)

    def cpu(self, *args: Any, **kwargs: Any) -> PackedSequence:
        return self.to("cpu", *args, **kwargs)

    def cuda(self, device: Any = None, *args: Any, **kwargs: Any) -> PackedSequence:
        return self.to("cuda" if device is None else device, *args, **kwargs)

    def pin_memory(self) -> PackedSequence:
        indices = (None if each is None else each.pin_memory() for each in self[2:])
        return type(self)(self.data.pin_memory(), self.batch_sizes, *indices)

    def is_pinned(self) -> bool:
        return self.data.is_pinned()

    @property
    def is_cuda(self) -> bool:
        return self.data.is_cuda

    double, float, half = map(_converter, (tp.float64, tp.float32, tp.float16))
    long, int, short = map(_converter, (tp.int64, tp.int32, tp.int16))
    char, byte = map(_converter, (tp.int8, tp.uint8))


def invert_permutation(permutation: Tensor | None) -> Tensor | None:
    """The permutation that undoes this one."""
    if permutation is None:
        return None
    places = tp.arange(permutation.numel(), dtype=permutation.dtype, device=permutation.device)
    return tp.empty_like(permutation).scatter_(0, permutation, places)


def _below(limits: Tensor, count: int) -> Tensor:
    """A row for each limit, true in that many of its `count` places."""
    return tp.arange(count, device="cpu") < limits.unsqueeze(1)


def _padded_rows(present: Tensor, order: Tensor | None, strides: Sequence[int]) -> Tensor:
    """Where each packed element lies in a padded batch, given the strides of step and sequence."""
    step, sequence = present.nonzero().unbind(1)
    if order is not None:
        sequence = order.cpu().index_select(0, sequence)
    return step * strides[0] + sequence * strides[1]


def pack_padded_sequence(
    input: Tensor,
    lengths: Tensor | list[int],
    batch_first: bool = False,
    enforce_sorted: bool = True,
) -> PackedSequence:
    """Drops the padding from a batch of shape (steps, batch, ...).

    Unless `enforce_sorted` is false, the sequences must come longest first.
    """
    lengths = tp.as_tensor(lengths, dtype=tp.int64, device="cpu")
    if input.ndim < 2 or not input.numel():
        raise RuntimeError(f"cannot pack an empty or unbatched tensor: {tuple(input.shape)}")
    steps, batch = input.size(int(batch_first)), input.size(int(not batch_first))
    if lengths.shape != (batch,):
        found = tuple(lengths.shape)
        raise RuntimeError(f"expected {batch} lengths, one per sequence, but got shape {found}")
    order = None
    if not enforce_sorted:
        order = lengths.new_tensor(tp._C.unstable_descending_order(lengths.tolist()))
        lengths = lengths[order]
    listed = lengths.tolist()
    if min(listed) < 1 or max(listed) > steps:
        wrong = min(listed) if min(listed) < 1 else max(listed)
        raise RuntimeError(f"a length must be from 1 to the {steps} steps, but one is {wrong}")
    if listed != sorted(listed, reverse=True):
        raise RuntimeError(
            f"lengths must be sorted in decreasing order, but are {listed}; "
            "pass enforce_sorted=False to have them sorted"
        )
    present = _below(lengths, listed[0]).T
    rows = _padded_rows(present, order, (1, steps) if batch_first else (batch, 1))
    data = input.flatten(0, 1).index_select(0, rows.to(input.device))
    return PackedSequence(data, present.sum(1), None if order is None else order.to(input.device))


def pad_packed_sequence(
    sequence: PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The padded batch and the lengths, both in the original order.

    It has `total_length` steps, or as many as the longest sequence.
    """
    data, batch_sizes, order, inverse = sequence
    sizes = step_sizes(batch_sizes, data.size(0))
    steps, batch = len(sizes) if total_length is None else total_length, sizes[0]
    if steps < len(sizes):
        raise ValueError(f"total_length is {steps}, but a sequence has {len(sizes)} steps")
    present = _below(batch_sizes, batch)
    lengths = present.sum(0)
    if inverse is not None:
        lengths = lengths.index_select(0, inverse.cpu())
        order = invert_permutation(inverse) if order is None else order
    # The layout is PyTorch's, because a later dropout draws in the order of memory.
    by_sequence = batch_first and inverse is not None
    rows = _padded_rows(present, order, (1, steps) if by_sequence else (batch, 1))
    padded = data.new_full((steps * batch, *data.shape[1:]), padding_value)
    padded = padded.index_copy_(0, rows.to(data.device), data)
    if by_sequence:
        return padded.unflatten(0, (batch, steps)), lengths
    padded = padded.unflatten(0, (steps, batch))
    return padded.transpose(0, 1) if batch_first else padded, lengths


def pad_sequence(
    sequences: Tensor | Iterable[Tensor],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Tensor:
    """Stacks sequences into a batch of shape (steps, batch, ...), padding the shorter ones."""
    if not isinstance(sequences, Iterable):
        raise RuntimeError(f"expected an iterable of sequences, not {type(sequences).__name__}")
    if padding_side not in ("left", "right"):
        raise RuntimeError(f"padding_side must be 'left' or 'right', but is {padding_side!r}")
    listed = list(sequences)
    if not listed:
        raise RuntimeError("cannot pad an empty list of sequences")
    for each in listed:
        if not isinstance(each, Tensor):
            raise TypeError(f"a sequence must be a Tensor, not {type(each).__name__}")
    steps = max(each.size(0) for each in listed)
    filler = listed[0].new_full((steps, *listed[0].shape[1:]), padding_value)
    pieces: list[Tensor] = []
    for each in listed:
        pair = each.to(filler).expand(-1, *filler.shape[1:]), filler[each.size(0) :]
        pieces += pair if padding_side == "right" else pair[::-1]
    padded = tp.cat(pieces).unflatten(0, (len(listed), steps))
    return padded if batch_first else padded.transpose(0, 1).contiguous()


def unpad_sequence(
    padded_sequences: Tensor, lengths: Tensor, batch_first: bool = False
) -> list[Tensor]:
    """A copy of each sequence of a padded batch, cut to its length."""
    sequences = padded_sequences.unbind(0 if batch_first else 1)
    pairs = zip(sequences, tp.as_tensor(lengths, device="cpu").tolist(), strict=True)
    return [sequence[: max(int(length), 0)].clone() for sequence, length in pairs]


def pack_sequence(sequences: list[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    """Packs a list of sequences. Unless `enforce_sorted` is false, the longest must come first."""
    lengths = [sequence.size(0) for sequence in sequences]
    return pack_padded_sequence(pad_sequence(sequences, True), lengths, True, enforce_sorted)


def unpack_sequence(packed_sequences: PackedSequence) -> list[Tensor]:
    """The sequences, in their original order."""
    return unpad_sequence(*pad_packed_sequence(packed_sequences))
