import copy
import gc
import pickle
import weakref

import pytest
from side_by_side import failure, like_torch

import tensorplay as tp
from tensorplay import nn


def tree(fw):
    """A model with a shared child, a tied weight, empty slots and both kinds of buffer."""
    model = fw.nn.Module()
    model.first = fw.nn.Linear(2, 2)
    model.rest = fw.nn.Sequential(fw.nn.Linear(2, 2, bias=False), model.first)
    model.rest[0].weight = model.first.weight
    model.scale = fw.nn.Parameter(fw.rand(()))
    model.count = fw.nn.Buffer(fw.arange(2))
    model.scratch = fw.nn.Buffer(fw.rand(2), persistent=False)
    model.plain = fw.ones(1)
    model.register_buffer("no_buffer", None)
    model.add_module("no_child", None)
    return model


def names(pairs):
    return [name for name, _ in pairs]


@like_torch
def test_walking(fw):
    model = tree(fw)
    for unique in (True, False):
        yield list(model.named_parameters("top", remove_duplicate=unique))
        yield names(model.named_modules(remove_duplicate=unique))
    yield list(model.named_buffers()), list(model.parameters(recurse=False))
    yield names(model.named_children()), repr(model)
    visited = []
    model.apply(lambda module: visited.append(type(module).__name__))
    yield visited, [module.training for module in model.eval().modules()]
    yield [p.requires_grad for p in model.requires_grad_(False).parameters()]
    yield [name for name in dir(model) if name in ("first", "scale", "count", "plain", "weight")]


@like_torch
def test_a_name_moves_between_kinds(fw):
    model = tree(fw)
    model.plain = fw.nn.Parameter(fw.ones(1))
    model.count = fw.nn.Parameter(fw.ones(2))
    model.rest = fw.nn.Parameter(fw.ones(3))
    model.scratch = fw.zeros(4)
    model.no_buffer = fw.nn.ReLU()
    model.scale = None
    del model.first
    yield model.state_dict(), list(model._modules), list(model._buffers), model.scratch
    yield model.count, model.rest, model.scale, hasattr(model, "first")


@like_torch
def test_misuse(fw):
    model, parameter = tree(fw), fw.nn.Parameter(fw.ones(1))
    for name, value in [("scale", fw.ones(1)), ("first", 3), ("count", "text")]:
        yield failure(setattr, model, name, value)
    for name in ("", "a.b", "plain", "train", 3):
        yield failure(model.register_parameter, name, parameter)
        yield failure(model.register_buffer, name, fw.ones(1))
        yield failure(model.add_module, name, fw.nn.ReLU())
    blank = fw.nn.Module.__new__(fw.nn.Module)
    yield failure(setattr, blank, "a", parameter), failure(setattr, blank, "a", model)
    yield failure(blank), failure(model), failure(fw.nn.Module, 1), failure(model.train, "yes")
    yield failure(getattr, model, "absent"), failure(delattr, model, "absent")
    yield failure(model.to, fw.int32)


@like_torch
def test_dotted_paths(fw):
    model = tree(fw)
    yield model.get_submodule("") is model, model.get_submodule("rest.1") is model.first
    yield model.get_parameter("rest.1.bias"), model.get_buffer("count")
    yield failure(model.get_submodule, "scale"), failure(model.get_parameter, "count")
    yield failure(model.get_buffer, "plain"), failure(model.set_submodule, "", model)
    yield failure(model.set_submodule, "rest.5", fw.nn.Tanh(), strict=True)
    model.set_submodule("rest.0", fw.nn.Tanh())
    yield repr(model)


@like_torch
def test_reads_follow_direct_edits_of_the_tables(fw):
    layer = fw.nn.Linear(2, 2)
    layer._parameters["weight"] = fw.ones(2, 2)
    yield layer(fw.ones(2))
    del layer._parameters["weight"]
    yield hasattr(layer, "weight"), "weight" in dir(layer), hasattr(fw.nn.Linear, "weight")
    layer._buffers["weight"] = fw.zeros(2, 2)
    yield layer.weight
    layer.__dict__["weight"] = 5
    yield layer.weight


@like_torch
def test_classes_keep_their_own_attributes(fw):
    class Base(fw.nn.Module):
        def __init__(self):
            super().__init__()
            self._parameters["value"] = fw.nn.Parameter(fw.ones(1))

    class Constant:
        value = "constant"

    class Mixed(Base, Constant):
        pass

    class Intercepting(Base):
        def __getattr__(self, name):
            return super().__getattr__(name) * 2

    base = Base()
    base.value = fw.nn.Parameter(fw.zeros(1))
    yield base.value, Mixed().value, Mixed.value, Intercepting().value


@like_torch
def test_conversion(fw):
    model = tree(fw)
    weight = model.first.weight
    model.rest(fw.ones(2)).sum().backward()
    yield model.double().state_dict(), weight is model.first.weight, weight.grad
    yield model.to(fw.ones(1)).state_dict(), weight.grad, model.scratch
    yield model.to(dtype=fw.bfloat16).state_dict(), model.half().float().cpu().state_dict()
    model.zero_grad(set_to_none=False)
    yield weight.grad
    model.zero_grad()
    yield weight.grad
    yield model.to("meta").state_dict(), weight, failure(model.to, "cpu")
    model.to_empty(device="cpu")
    yield [(p.device.type, p.requires_grad, type(p).__name__) for p in model.parameters()]


@like_torch
def test_type(fw):
    yield tree(fw).type(fw.float64).state_dict(), tree(fw).type("torch.HalfTensor").state_dict()
    for name in ("bool", "uint8", "uint16", "int64", "bfloat16", "complex64", "float8_e5m2"):
        yield fw.zeros(1, dtype=getattr(fw, name)).type()
    yield fw.ones(1, device="meta").type(), failure(fw.ones(1).type, "torch.Abacus")


@like_torch
def test_state_dict(fw):
    model = tree(fw)
    state = model.state_dict(prefix="top.")
    yield state, state._metadata, [value.requires_grad for value in state.values()]
    yield model.state_dict(keep_vars=True)["scale"] is model.scale
    other = tree(fw)
    yield repr(other.load_state_dict(model.state_dict())), other.state_dict()


@like_torch
def test_loading_the_wrong_keys(fw):
    model = tree(fw)
    state = model.state_dict()
    del state["first.bias"]
    state.update(dict.fromkeys(["scratch", "rest.9.a", "first.weight.a", "firstly"], fw.ones(2)))
    yield model.load_state_dict(state, strict=False)
    with pytest.raises(RuntimeError) as caught:
        model.load_state_dict(state)
    yield str(caught.value)
    for bad in ({"scale": fw.ones(2)}, {"scale": 1.0}, [1]):
        yield failure(model.load_state_dict, bad, strict=False)


@like_torch
def test_loading_by_assignment(fw):
    layer = fw.nn.Linear(2, 3, device="meta")
    layer.bias.requires_grad_(False)
    state = fw.nn.Linear(2, 3).double().state_dict()
    layer.load_state_dict(state, assign=True)
    state["weight"].add_(1)
    yield layer.state_dict(), [(type(p).__name__, p.requires_grad) for p in layer.parameters()]


def test_copying_into_meta_warns():
    with pytest.warns(UserWarning, match="assign=True"):
        nn.Linear(1, 1, False, "meta").load_state_dict({"weight": tp.ones(1, 1)})


@like_torch
def test_extra_state_and_versions(fw):
    class Versioned(fw.nn.Module):
        _version = 3
        note = "new"

        def get_extra_state(self):
            return {"note": self.note}

        def set_extra_state(self, state):
            self.note = state["note"]

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            self.loaded = metadata["version"] if metadata else None
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    source, target = fw.nn.Sequential(Versioned()), fw.nn.Sequential(Versioned())
    source[0].note = "saved"
    yield source.state_dict(), target.load_state_dict(source.state_dict())
    yield target[0].note, target[0].loaded, target.load_state_dict({}, strict=False)


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
@like_torch
def test_copies(fw, copier):
    model = tree(fw).eval()
    twin = copier(model)
    model.first.weight.data.zero_()
    yield twin.state_dict(), twin.training, twin.rest(fw.ones(2))
    yield twin.rest[1] is twin.first, twin.rest[0].weight is twin.first.weight


def test_a_module_is_freed_without_the_garbage_collector():
    model = tree(tp)
    model.register_load_state_dict_pre_hook(print)
    watched = [weakref.ref(model), weakref.ref(model.first.weight)]
    gc.disable()
    try:
        del model
        assert [reference() for reference in watched] == [None, None]
    finally:
        gc.enable()
