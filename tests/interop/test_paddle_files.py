import pickle

import numpy as np
import paddle
import pytest

import tensorplay as tp


@pytest.mark.parametrize("protocol", [2, 3, 4])
def test_a_state_dict(tmp_path, protocol):
    state = paddle.nn.Sequential(paddle.nn.Linear(2, 3), paddle.nn.BatchNorm1D(3)).state_dict()
    paddle.save(state, path := str(tmp_path / "model.pdparams"), protocol)
    got = {name: tensor.tolist() for name, tensor in tp.load(path).items()}
    assert got == {name: tensor.tolist() for name, tensor in state.items()}


@pytest.mark.parametrize("weights_only", [True, False])
def test_tensors_within_other_objects(tmp_path, weights_only):
    x = paddle.to_tensor([1.5, -2.0])
    obj = {"epoch": 3, "inner": [x.astype("bfloat16"), {"x": x}], "pair": ("name", 1)}
    paddle.save(obj, path := str(tmp_path / "all.pdopt"))
    got = tp.load(path, weights_only=weights_only)
    assert (got["epoch"], got["pair"], got["inner"][0].dtype) == (3, ("name", 1), tp.bfloat16)
    assert got["inner"][0].tolist() == got["inner"][1]["x"].tolist() == [1.5, -2.0]


def test_a_static_graph_tensor(tmp_path):
    owner = paddle.to_tensor([1.0, 2.0])
    paddle.save([owner.value().get_tensor()], path := str(tmp_path / "static"))
    assert tp.load(path)[0].tolist() == [1, 2]


def test_slices_of_a_large_array_are_joined(tmp_path):
    # Paddle cuts only arrays of a gibibyte, so this is its layout in small.
    info = {"w": {"OriginShape": (2, 2), "slices": ["w@@.0", "w@@.1"]}}
    state = {"w@@.0": np.arange(3.0), "w@@.1": np.ones(1), "UnpackBigParamInfor@@": info}
    (path := tmp_path / "big.pdparams").write_bytes(pickle.dumps(state, 2))
    got = tp.load(path)
    assert list(got) == ["w"]
    assert got["w"].tolist() == paddle.load(str(path))["w"].tolist() == [[0, 1], [2, 1]]
