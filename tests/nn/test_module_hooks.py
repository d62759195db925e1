import copy
import pickle
from collections import OrderedDict

import pytest
from side_by_side import failure, like_torch

import tensorplay as tp
from tensorplay import nn
from tensorplay.utils.hooks import RemovableHandle


def two_in_two_out(fw):
    class Pair(fw.nn.Module):
        def forward(self, a, factor, b, shift=0):
            return a * b * factor + shift, "text", a + b

    return Pair()


def recorder(log, name):
    return lambda module, *seen: log.append((name, seen))


@like_torch
def test_forward_hooks_run_in_order(fw):
    layer, log, registry = fw.nn.Linear(2, 2), [], fw.nn.modules.module
    layer.register_forward_pre_hook(recorder(log, "pre"))
    layer.register_forward_pre_hook(recorder(log, "first pre"), prepend=True, with_kwargs=True)
    layer.register_forward_hook(recorder(log, "post"), with_kwargs=True)
    handle = layer.register_forward_hook(recorder(log, "first post"), prepend=True)
    with (
        registry.register_module_forward_pre_hook(recorder(log, "global pre")),
        registry.register_module_forward_hook(recorder(log, "global post"), with_kwargs=True),
    ):
        layer(fw.rand(2))
        fw.nn.Tanh()(fw.rand(2))
    handle.remove()
    handle.remove()
    layer(input=fw.rand(2))
    yield log


@like_torch
def test_forward_hooks_replace_values(fw):
    pair, a = two_in_two_out(fw), fw.rand(2)
    pair.register_forward_pre_hook(lambda _, args: (args[0], 3, args[2]))
    pair.register_forward_pre_hook(lambda _, args, kw: (args, {"shift": 1}), with_kwargs=True)
    once = pair.register_forward_hook(lambda _, args, out: once.remove() or out[0])
    yield pair(a, 2, a), pair(a, 2, a)
    pair.register_forward_pre_hook(lambda *_: 1, with_kwargs=True)
    yield failure(pair, a, 2, a)


@like_torch
def test_always_call(fw):
    layer, log = fw.nn.Linear(2, 2), []
    layer.register_forward_hook(recorder(log, "always"), always_call=True)
    layer.register_forward_hook(lambda *_: 1 / 0)
    layer.register_forward_hook(recorder(log, "never"))
    layer.register_forward_hook(recorder(log, "late"), always_call=True)
    yield failure(layer, fw.ones(3)), failure(layer, fw.ones(2)), log


@pytest.mark.parametrize("needs_grad", [(True, True), (True, False)])
@like_torch
def test_full_backward_hooks(fw, needs_grad):
    pair, log, registry = two_in_two_out(fw), [], fw.nn.modules.module
    a, b = (fw.rand(2).requires_grad_(flag) for flag in needs_grad)
    pair.register_full_backward_pre_hook(lambda _, grads: (grads[0] * 2, *grads[1:]))
    pair.register_full_backward_hook(recorder(log, "own"))
    pair.register_full_backward_hook(lambda _, grads, out: (grads[0] + 1, *grads[1:]), prepend=True)
    with (
        registry.register_module_full_backward_pre_hook(recorder(log, "global pre")),
        registry.register_module_full_backward_hook(recorder(log, "global")),
    ):
        product, text, total = pair(a, 3, b)
    (product + total).sum().backward()
    yield log, text, a.grad, b.grad
    with fw.no_grad():
        yield pair(a, 3, b)


@like_torch
def test_backward_hook_when_no_input_needs_grad(fw):
    layer, log = fw.nn.Linear(2, 2), []
    layer.register_full_backward_hook(recorder(log, "hook"))
    layer(fw.rand(2)).sum().backward()
    yield log, layer.weight.grad
    layer.register_full_backward_hook(lambda _, grads, out: out)
    yield failure(layer(fw.rand(2)).sum().backward)


@like_torch
def test_backward_hook_in_a_second_order_pass(fw):
    layer, log, x = fw.nn.Tanh(), [], fw.rand(2).requires_grad_()
    layer.register_full_backward_hook(recorder(log, "hook"))
    (slope,) = fw.autograd.grad(layer(x).sum(), x, create_graph=True)
    slope.sum().backward()
    yield log, x.grad


@like_torch
def test_backward_hook_misuse(fw):
    layer = fw.nn.Tanh()
    layer.register_full_backward_hook(lambda _, grads, out: grads * 2)
    yield failure(layer(fw.rand(2).requires_grad_()).sum().backward)
    yield failure(layer.register_backward_hook, print)


@pytest.mark.filterwarnings("ignore:register_backward_hook")
@like_torch
def test_deprecated_backward_hook(fw):
    layer, x = fw.nn.Tanh(), fw.rand(2).requires_grad_()
    layer.register_backward_hook(lambda _, grads, out: (grads[0] + out[0],))
    layer(x).sum().backward()
    yield x.grad


@like_torch
def test_registration_hooks(fw):
    log, registry = [], fw.nn.modules.module
    with (
        registry.register_module_parameter_registration_hook(recorder(log, "parameter")),
        registry.register_module_buffer_registration_hook(lambda _, name, value: value + 1),
        registry.register_module_module_registration_hook(lambda *_: fw.nn.Tanh()),
    ):
        model = fw.nn.Module()
        model.weight = fw.nn.Parameter(fw.ones(1))
        model.register_parameter("bias", None)
        model.register_buffer("count", fw.zeros(1))
        model.child = fw.nn.ReLU()
    yield log, model.count, repr(model)


def rename_on_save(module, state, prefix, metadata):
    state[prefix + "w"] = state.pop(prefix + "weight")


def rename_on_load(module, state, prefix, *rest):
    state[prefix + "weight"] = state.pop(prefix + "w") + module.bias.detach()


@like_torch
def test_state_dict_hooks(fw):
    model, log = fw.nn.Sequential(fw.nn.Linear(2, 2)), []
    model[0].register_state_dict_post_hook(rename_on_save)
    model[0].register_load_state_dict_pre_hook(rename_on_load)
    twin = pickle.loads(pickle.dumps(copy.deepcopy(model)))
    twin[0].bias.data.fill_(5)
    model[0].register_state_dict_pre_hook(recorder(log, "saving"))
    twin.register_load_state_dict_post_hook(lambda _, keys: keys.unexpected_keys.clear())
    state = model.state_dict() | {"stray": fw.ones(1)}
    yield twin.load_state_dict(state), twin.state_dict(), state, log
    model.register_state_dict_post_hook(lambda *_: {})
    yield failure(model.state_dict)


def test_a_copied_handle_removes_the_copied_hook():
    layer = nn.Tanh()
    layer.handle = layer.register_forward_hook(print, with_kwargs=True)
    twin = copy.deepcopy(layer)
    twin.handle.remove()
    assert not twin._forward_hooks
    assert not twin._forward_hooks_with_kwargs
    assert len(layer._forward_hooks) == 1


def test_new_hooks_do_not_displace_unpickled_ones(monkeypatch):
    layer = nn.Tanh()
    handle = layer.register_forward_hook(print)
    saved = pickle.dumps(layer)
    monkeypatch.setattr(RemovableHandle, "next_id", handle.id)
    loaded = pickle.loads(saved)
    loaded.register_forward_hook(repr)
    assert list(loaded._forward_hooks.values()) == [print, repr]


def test_a_handle_outlives_its_table():
    handle = RemovableHandle(OrderedDict())
    handle.remove()
    assert copy.deepcopy(handle).id == handle.id


def test_a_hook_must_be_callable():
    with pytest.raises(TypeError, match="callable, but got Tensor"):
        nn.Tanh().register_forward_hook(tp.ones(1))
