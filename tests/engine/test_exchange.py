"""DLPack, storages and shared memory."""

import gc
import os
import pickle
import sys
import weakref

import numpy as np
import pytest
import torch

import tensorplay as tp
from tensorplay._dtypes import BY_NAME


@pytest.mark.parametrize("name", BY_NAME)
def test_dlpack_shares_memory_with_pytorch(name):
    ours = tp.ones(4, 6).to(BY_NAME[name])[1:, ::2].t()
    theirs = torch.from_dlpack(ours)
    back = tp.from_dlpack(theirs)
    assert theirs.dtype is getattr(torch, name)
    for each in (theirs, back):
        assert (each.data_ptr(), each.shape, each.stride()) == (
            ours.data_ptr(),
            ours.shape,
            ours.stride(),
        )
    assert back.dtype is ours.dtype


def test_plain_capsules_are_consumed_once():
    capsule = torch.utils.dlpack.to_dlpack(torch.arange(3))
    assert tp.from_dlpack(capsule).tolist() == [0, 1, 2]
    with pytest.raises(RuntimeError, match="only once"):
        tp.from_dlpack(capsule)
    assert torch.from_dlpack(tp.utils.dlpack.to_dlpack(tp.tensor(7))).item() == 7


def test_the_read_only_flag_travels_both_ways():
    tensor = tp.from_dlpack(np.frombuffer(b"abcd", np.uint8))
    with pytest.raises(RuntimeError, match="read-only"):
        tensor[0] = 1
    assert not np.from_dlpack(tensor).flags.writeable
    assert np.from_dlpack(tensor, copy=True).flags.writeable
    with pytest.raises(BufferError, match="read-only"):
        tensor.__dlpack__()


def test_negative_strides_and_empty_arrays():
    array = np.arange(12).reshape(3, 4)[::-1, 1::2]
    assert tp.from_dlpack(array).tolist() == array.tolist()
    with pytest.raises(ValueError, match="negative"):
        tp.from_dlpack(array, copy=False)
    assert np.from_dlpack(tp.from_dlpack(np.ones((0, 2)))).shape == (0, 2)


def test_each_side_keeps_the_other_alive_and_then_lets_go():
    array = np.arange(5)
    alive, tensor = weakref.ref(array), tp.from_dlpack(array)
    del array
    assert alive() is not None
    del tensor
    assert alive() is None
    tensor = tp.arange(5)
    alive, unused, array = (
        weakref.ref(tensor.untyped_storage()),
        tensor.__dlpack__(),
        np.from_dlpack(tensor),
    )
    del tensor, unused
    assert alive() is not None
    del array
    assert alive() is None


def test_what_cannot_be_exported():
    for tensor in (tp.ones(1, requires_grad=True), tp.ones(1, device="meta")):
        with pytest.raises(BufferError):
            np.from_dlpack(tensor)


@pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")
def test_storages_match_pytorch():
    def program(fw):
        tensor, big = fw.arange(4, dtype=fw.int16), fw.empty(1000)
        untyped, typed = tensor[1:].untyped_storage(), tensor.storage()
        typed[1], untyped[0] = 9, 5
        copy = untyped.clone().resize_(2)
        return (
            tensor.tolist(),
            len(typed),
            typed.nbytes(),
            untyped[2],
            copy.tolist(),
            fw.is_storage(typed),
            [sys.getsizeof(each) // 1000 for each in (big.untyped_storage(), big.storage())],
        )

    assert program(tp) == program(torch)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_shared_memory_reaches_views_and_child_processes():
    tensor = tp.zeros(100_000)
    view, array = tensor[5:], tensor.numpy()
    assert not tensor.is_shared()
    tensor.share_memory_()
    if (child := os.fork()) == 0:
        view.fill_(3)
        os._exit(0)
    os.waitpid(child, 0)
    gc.collect()
    tp.ones(100_000)
    assert view.is_shared()
    assert (tensor[4:6].tolist(), array.sum()) == ([0, 3], 0)


def test_results_and_ops_pickle():
    result, op, size = pickle.loads(
        pickle.dumps((tp.arange(3).max(0), tp.nn.functional.gelu, tp.Size([2])))
    )
    assert (type(result), result.values.item()) == (tp.return_types.max, 2)
    assert (op, type(size)) == (tp.nn.functional.gelu, tp.Size)
    assert tp.functional.tanh is tp.tanh


@pytest.mark.parametrize("module", [tp, torch])
def test_slices_of_a_mapped_storage_share_its_memory(module, tmp_path):
    (path := tmp_path / "bytes").write_bytes(bytes(range(8)))
    storage = module.UntypedStorage.from_file(str(path), shared=False, nbytes=8)
    part = module.asarray(storage.untyped()[2:5], dtype=module.uint8)
    part[0] = 9
    assert part.tolist() == [9, 3, 4] and storage[2] == 9
    assert path.read_bytes() == bytes(range(8))
    assert module.asarray(storage[3:3], dtype=module.uint8).shape == (0,)
    with pytest.raises(RuntimeError, match="step of"):
        storage[::2]
