from collections import OrderedDict

import pytest
from side_by_side import failure, like_torch


def layers(fw, count):
    return [fw.nn.Softmax(dim) for dim in range(count)]


@pytest.mark.parametrize("kind", ["Sequential", "ModuleList"])
@like_torch
def test_sequences(fw, kind):
    items = layers(fw, 4)
    held = fw.nn.Sequential(*items) if kind == "Sequential" else fw.nn.ModuleList(items)
    yield repr(held), len(held), repr(held[-1]), repr(held[1::2]), repr(held + held[:1])
    held[-2] = fw.nn.ReLU()
    held.insert(1, fw.nn.Tanh())
    held.append(fw.nn.GELU()).extend(layers(fw, 2))
    yield repr(held), repr(held.pop(0)), repr(held)
    del held[1:3]
    del held[-1]
    held += held[:2]
    yield repr(held), list(held._modules)
    yield failure(held.__getitem__, 99), failure(held.__getitem__, "0"), failure(held.append, 3)
    yield failure(held.__delitem__, 99), failure(held.extend, 3)


@like_torch
def test_sequential(fw):
    named = fw.nn.Sequential(OrderedDict(first=fw.nn.Linear(2, 2), second=fw.nn.Tanh()))
    x = fw.rand(3, 2)
    yield named(x), repr(named[1:]), named.first is named[0], (2 * named)(x), repr(named * 2)
    repeated = fw.nn.Sequential(*named)
    repeated *= 2
    yield repr(repeated), fw.nn.Sequential()(x), repr(fw.nn.Sequential())
    yield failure(lambda: named * 0), failure(lambda: named * 1.5), failure(named.__add__, [])


@like_torch
def test_module_list_folds_repeats_in_its_repr(fw):
    block = fw.nn.Sequential(fw.nn.Linear(1, 1))
    yield repr(fw.nn.ModuleList([block, block, fw.nn.ReLU(), block])), repr(fw.nn.ModuleList())


@like_torch
def test_module_dict(fw):
    held = fw.nn.ModuleDict({"b": fw.nn.ReLU(), "a": fw.nn.Linear(1, 1)})
    held.update([("c", fw.nn.Tanh())])
    held.update(fw.nn.ModuleDict({"b": fw.nn.GELU()}))
    yield repr(held), list(held), len(held), "a" in held, held.state_dict(), repr(held.pop("a"))
    del held["b"]
    yield list(held.keys()), repr(list(held.items())), repr(list(held.values()))
    yield failure(held.update, 1), failure(held.update, [1]), failure(held.update, [(1, 2, 3)])
    yield failure(held.__getitem__, "z"), failure(held.__setitem__, "keys", fw.nn.ReLU())
    held.clear()
    yield repr(held)


@like_torch
def test_parameter_list(fw):
    held = fw.nn.ParameterList([fw.rand(2, 3), "text"])
    held.append(fw.nn.Parameter(fw.rand(1), False))
    held += [fw.rand(2).double()]
    held[0] = fw.rand(4, 1)
    yield repr(held), list(held), list(held[::-2]), held.state_dict(), held[-1].requires_grad
    yield failure(held), failure(held.extend, fw.ones(2)), failure(held.__getitem__, 4)


@like_torch
def test_parameter_dict(fw):
    held = fw.nn.ParameterDict({"b": fw.rand(2), "a": fw.rand(1, 2)})
    held.update(OrderedDict(z=fw.rand(1), c="text"))
    yield repr(held), list(reversed(held)), held.state_dict(), held.get("y", 1), "a" in held
    yield held.setdefault("y", fw.ones(1)), held.popitem(), held.pop("b"), list(held.copy().items())
    other = fw.nn.ParameterDict([("n", fw.rand(1)), ("a", fw.rand(1))])
    yield list((held | other).items()), list(held.fromkeys("qp", fw.ones(1)).values())
    yield failure(held, 1), failure(held.__getitem__, 1)
    held.clear()
    yield len(held), held.state_dict(), failure(held.popitem)
