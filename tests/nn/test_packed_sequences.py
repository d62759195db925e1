"""`nn.utils.rnn`, beside PyTorch's."""

import pickle

import pytest
from side_by_side import failure, gradients, like_torch

import tensorplay as tp

either_layout = pytest.mark.parametrize("batch_first", [False, True])


@either_layout
@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("features", [(), (2, 3)])
@like_torch
def test_packing_and_padding(fw, batch_first, is_sorted, features):
    rnn = fw.nn.utils.rnn
    lengths = fw.randint(1, 6, (40,))
    lengths = lengths.sort(descending=True)[0] if is_sorted else lengths
    x = fw.rand(*((40, 6) if batch_first else (6, 40)), *features, requires_grad=True)
    packed = rnn.pack_padded_sequence(x, lengths, batch_first, is_sorted)
    yield packed, rnn.unpack_sequence(packed), rnn.pad_packed_sequence(packed)
    padded, lengths = rnn.pad_packed_sequence(packed, batch_first, -2.0, 7)
    yield padded, padded.stride(), lengths, gradients(fw, padded, x)


@either_layout
@pytest.mark.parametrize("side", ["left", "right"])
@like_torch
def test_lists_of_sequences(fw, batch_first, side):
    rnn = fw.nn.utils.rnn
    sequences = [fw.rand(length, 2, requires_grad=True) for length in (2, 4, 1, 0)]
    padded = rnn.pad_sequence(sequences, batch_first, 7.0, side)
    yield padded, padded.stride(), gradients(fw, padded, *sequences)
    yield rnn.unpad_sequence(padded.detach().clone(), fw.tensor([2, 4, 1, 0]), batch_first)
    yield rnn.pack_sequence(sequences[:3], enforce_sorted=False)
    yield rnn.pad_sequence([fw.tensor([1, 2]), fw.tensor([3.5])], batch_first, -100.0, side)
    yield rnn.pad_sequence(fw.rand(2, 3), batch_first)


@like_torch
def test_the_packed_sequence_type(fw):
    rnn = fw.nn.utils.rnn
    packed = rnn.pack_sequence([fw.rand(1) * 9, fw.rand(3) * 9], enforce_sorted=False)
    for name in ("double", "float", "half", "long", "int", "short", "char", "byte", "cpu"):
        yield getattr(packed, name)()
    yield packed.to("cpu") is packed, packed.to(dtype=fw.float64), packed.is_cuda, packed._fields
    yield packed.to("meta"), packed.is_pinned(), packed._replace(data=packed.data + 1)
    yield rnn.PackedSequence(packed[:2]), rnn.PackedSequence(*packed[:3]), repr(packed)
    yield pickle.loads(pickle.dumps(packed)), rnn.invert_permutation(fw.tensor([2, 0, 1]))


@like_torch
def test_refusals(fw):
    rnn, x = fw.nn.utils.rnn, fw.rand(3, 2)
    yield [failure(rnn.pack_padded_sequence, x, each) for each in ([1, 2], [2, 0], [2], [[2, 1]])]
    yield failure(rnn.pack_padded_sequence, x[:0], [1, 1]), failure(rnn.PackedSequence, x)
    yield failure(rnn.pad_packed_sequence, rnn.pack_sequence([x]), total_length=2)
    yield [failure(rnn.pad_sequence, each) for each in ([], 3, [x, x.T], [[1.0]])]
    yield failure(rnn.pad_sequence, [x], padding_side="top")


def test_a_length_past_the_padding_is_refused():
    with pytest.raises(RuntimeError, match="from 1 to the 3 steps, but one is 4"):
        tp.nn.utils.rnn.pack_padded_sequence(tp.rand(3, 2), [4, 2])
