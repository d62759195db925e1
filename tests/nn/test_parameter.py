import copy
import pickle

import pytest
from side_by_side import failure, like_torch

import tensorplay as tp
from tensorplay import nn
from tensorplay.nn.parameter import is_lazy

COPIERS = [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]
LAZY = [nn.UninitializedParameter, nn.UninitializedBuffer]


@like_torch
def test_parameter(fw):
    data = fw.rand(2, 3)
    with fw.no_grad():
        parameter = fw.nn.Parameter(data)
    data.add_(1)
    yield parameter, parameter.requires_grad, parameter.is_leaf, data.requires_grad
    yield type(parameter * 2) is fw.Tensor, type(parameter.data) is fw.Tensor
    yield isinstance(data, fw.nn.Parameter), fw.nn.Parameter(), repr(parameter)
    yield fw.nn.Parameter(parameter * 2).grad_fn, fw.nn.Parameter(data, False).requires_grad
    yield failure(fw.nn.Parameter, fw.arange(3))


@like_torch
def test_parameter_of_a_tensor_subclass_keeps_the_class(fw):
    class Tagged(fw.Tensor):
        pass

    parameter = fw.nn.Parameter(fw.Tensor._make_subclass(Tagged, fw.ones(2), False))
    yield type(parameter) is Tagged, isinstance(parameter, fw.nn.Parameter), repr(parameter)


@pytest.mark.parametrize("copier", COPIERS)
@like_torch
def test_copies(fw, copier):
    parameter = fw.nn.Parameter(fw.rand(3))
    parameter.sum().backward()
    first, second, frozen = copier([parameter, parameter, fw.nn.Parameter(fw.ones(1), False)])
    parameter.data.zero_()
    yield first, first is second, type(first) is fw.nn.Parameter, first.grad
    yield first.requires_grad, frozen.requires_grad
    buffer = copier(fw.nn.Buffer(fw.ones(2), persistent=False))
    yield buffer, isinstance(buffer, fw.nn.Buffer), buffer.persistent


@pytest.mark.parametrize("cls", [nn.Parameter, nn.Buffer])
def test_data_must_be_a_tensor(cls):
    with pytest.raises(TypeError, match="must be a Tensor, but got list"):
        cls([1.0])


@pytest.mark.parametrize("name", ["UninitializedParameter", "UninitializedBuffer"])
@like_torch
def test_uninitialized(fw, name):
    lazy = getattr(fw.nn, name)(dtype=fw.float64)
    yield repr(lazy), fw.nn.parameter.is_lazy(lazy), lazy.requires_grad, str(lazy.dtype)
    yield failure(lambda: lazy.shape), failure(lazy.share_memory_)
    yield failure(lazy.sum), failure(fw.add, fw.ones(1), lazy)
    lazy.materialize((2, 3))
    yield type(lazy).__name__, fw.nn.parameter.is_lazy(lazy), lazy.requires_grad
    yield fw.nn.init.ones_(lazy) * 2


@pytest.mark.parametrize("copier", COPIERS)
@pytest.mark.parametrize("cls", LAZY)
def test_uninitialized_survives_copies(cls, copier):
    lazy = cls(requires_grad=False, dtype=tp.float64)
    lazy.note = "kept"
    twin = copier(lazy)
    assert twin is not lazy
    assert (type(twin), twin.dtype, twin.requires_grad) == (cls, tp.float64, False)
    assert vars(twin) == vars(lazy)


@pytest.mark.parametrize("cls", LAZY)
def test_uninitialized_survives_conversion(cls):
    module = nn.Module()
    module.lazy = cls()
    module.double().to("meta").to_empty(device="cpu")
    assert (type(module.lazy), module.lazy.dtype) == (cls, tp.float64)
    assert is_lazy(module.state_dict()["lazy"])
    module.load_state_dict({"lazy": tp.ones(2)})
    assert not is_lazy(module.lazy)
    assert (module.lazy.tolist(), module.lazy.dtype) == ([1, 1], tp.float64)
