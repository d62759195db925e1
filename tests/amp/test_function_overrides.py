"""``__torch_function__`` on subclasses, other types and modes."""

import copy
import inspect
import pickle

import pytest
import torch

import tensorplay as tp
from tensorplay import overrides

USES = [
    *("x.to(fw.float64)", "x.detach().numpy()", "x.sum().backward()", "x.data", "x.T", "x.mT"),
    *("x.tolist()", "x[0, 0].item()", "len(x)", "x.is_cuda", "x.requires_grad_()", "x.norm()"),
    *("x.register_hook(id)", "x.is_contiguous()", "float(x.detach()[0, 0])", "x.as_subclass(Sub)"),
    *("1 in x", "x.type(fw.float64)", "reversed(x)"),
]


def recorder(fw):
    calls = []

    class Sub(fw.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            calls.append(func.__name__)
            return super().__torch_function__(func, types, args, kwargs)

    class Mode(fw.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            calls.append(f"mode {func.__name__}")
            return func(*args, **(kwargs or {}))

    return calls, Sub, Mode


@pytest.mark.parametrize("use", USES)
def test_methods_and_properties_are_offered_as_in_pytorch(use):
    def observed(fw):
        calls, Sub, Mode = recorder(fw)
        plain = fw.ones(2, 2, requires_grad=True)
        result = eval(use, {"x": plain.as_subclass(Sub), "fw": fw, "Sub": Sub})
        with Mode():
            eval(use, {"x": plain, "fw": fw, "Sub": Sub})
        return calls, type(result).__name__

    assert observed(tp) == observed(torch)


@pytest.mark.parametrize("switch", ["DisableTorchFunctionSubclass", "DisableTorchFunction"])
def test_disabling(switch):
    def observed(fw):
        calls, Sub, Mode = recorder(fw)
        x, mode = fw.ones(2).as_subclass(Sub), Mode()
        with mode, mode, getattr(fw._C, switch)():
            results = x.sin(), x.to(fw.float64)
            asked = fw.overrides.has_torch_function_unary(x)
        return calls, asked, [type(each).__name__ for each in (*results, x.cos())]

    assert observed(tp) == observed(torch)


def test_an_override_gets_the_public_object():
    class Echo(tp.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return NotImplemented if func is tp.Tensor.__len__ else (func, kwargs)

    x = tp.ones(2).as_subclass(Echo)
    assert x.to(dtype=tp.int8) == (tp.Tensor.to, {"dtype": tp.int8})
    assert (x.T[0], x.data[0]) == (tp.Tensor.T.__get__, tp.Tensor.data.__get__)
    with pytest.raises(TypeError, match="no implementation found for __len__"):
        len(x)
    assert pickle.loads(pickle.dumps(tp.Tensor.to)) is tp.Tensor.to
    assert "force" in inspect.signature(x.numpy).parameters


class Labelled(tp.Tensor):
    __slots__ = ("unit",)


class Packed(tp.Tensor):
    def __getstate__(self):
        return f"{self.unit} {self.note}"

    def __setstate__(self, state):
        self.unit, self.note = state.split()


@pytest.mark.parametrize("cls", [Labelled, Packed])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_subclasses_survive_copying(cls, duplicate):
    x = tp.arange(3.0).as_subclass(cls).requires_grad_()
    x.unit, x.note = "m", "measured"
    twin = duplicate(x)
    assert (type(twin), twin.unit, twin.note, twin.requires_grad) == (cls, "m", "measured", True)
    assert twin.tolist() == [0, 1, 2] and twin.data_ptr() != x.data_ptr()


def test_a_library_function_can_be_made_overridable():
    @overrides.wrap_torch_function(lambda x, scale=1: (x,))
    def double(x, scale=1):
        return x * 2 * scale

    class Passing(overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            calls.append(func.__name__)
            return overrides.redispatch_function(func, types, args, kwargs)

    calls, Sub, _ = recorder(tp)
    x = tp.ones(1).as_subclass(Sub)
    assert type(double(x, scale=3)) is Sub and calls == ["double"]
    with Passing():
        double(x)
    assert calls[1:] == ["double", "__mul__", "__mul__"]


def test_the_lists_of_functions():
    found = overrides.get_overridable_functions()
    assert tp.add in found[tp] and tp.linalg.inv in found[tp.linalg]
    assert {tp.Tensor.to, tp.Tensor.T.__get__, tp.Tensor.__getitem__} <= set(found[tp.Tensor])
    assert tp.Tensor.as_subclass in overrides.get_ignored_functions()
    assert overrides.get_testing_overrides()[tp.add](1, 2) == -1
    assert overrides.is_tensor_method_or_property(tp.Tensor.shape.__get__)
    assert not overrides.is_tensor_method_or_property(tp.cat)
    names = map(overrides.resolve_name, (tp.add, tp.Tensor.to, tp.nn.functional.linear, print))
    expected = ["tensorplay.add", "tensorplay.Tensor.to", "tensorplay.nn.functional.linear", None]
    assert list(names) == expected
