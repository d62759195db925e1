import io
import pickle

import numpy as np
import pytest

import tensorplay as tp
from tensorplay.serialization import CheckpointError

MATRIX = np.arange(24).reshape(2, 3, 4)
ARRAYS = {
    "plain": MATRIX.astype("f4"),
    "fortran": np.asfortranarray(MATRIX),
    "big_endian": (MATRIX * 1j + 2).astype(">c16"),
    "scalar": np.array(True),
    "empty": np.zeros((0, 3), "u2"),
    "text": np.array(["a", "bc"]),
}


def check(got, array):
    assert isinstance(got, np.ndarray if array.dtype.kind == "U" else tp.Tensor)
    assert (tuple(got.shape), got.tolist()) == (array.shape, array.tolist())
    assert str(got.dtype).endswith(array.dtype.name if array.dtype.kind != "U" else "U2")


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("name", ARRAYS)
def test_npy(tmp_path, name, mmap):
    np.save(tmp_path / "a.npy", ARRAYS[name])
    check(tp.load(tmp_path / "a.npy", mmap=mmap), ARRAYS[name])


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(tmp_path, save):
    arrays = ARRAYS | {"long": np.arange(400_000) % 7}
    save(tmp_path / "a.npz", **arrays)
    got = tp.load(tmp_path / "a.npz")
    assert list(got) == list(arrays)
    for name, array in arrays.items():
        check(got[name], array)


def test_objects_need_the_opt_in(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{"a": 1}]))
    with pytest.raises(pickle.UnpicklingError, match="weights_only=False"):
        tp.load(tmp_path / "a.npy")
    assert tp.load(tmp_path / "a.npy", weights_only=False).tolist() == [{"a": 1}]


@pytest.mark.parametrize("save", [np.save, np.savez_compressed])
def test_truncated_files_are_refused(save):
    save(stream := io.BytesIO(), MATRIX)
    for at in range(stream.tell()):
        with pytest.raises(CheckpointError):
            tp.load(io.BytesIO(stream.getvalue()[:at]))
