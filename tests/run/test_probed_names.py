"""The tensor classes of older programs, `jit`, `compiler` and `utils._pytree`."""

import collections
import pickle
import typing

import numpy as np
import pytest
import torch
from oracle import assert_same

import tensorplay as tp

CLASSES = [name for name in dir(torch) if name.endswith("Tensor") and name != "Tensor"]
Pair = collections.namedtuple("Pair", "left right")


@pytest.mark.parametrize("name", CLASSES)
def test_tensor_classes(name):
    def use(lib):
        cls = getattr(lib, name)
        made = [cls(), cls(2, 3).zero_(), cls([[1, 0]]), cls((1, 0)), cls(np.ones(2, "uint8"))]
        made += [cls(made[2]), cls(lib.Size([2])).zero_(), lib.ones(2).type(cls), cls.dtype]
        made.append(made[2].type(lib.Tensor))
        others = (made[2].to("meta"), made[2].to_sparse(), [1])
        matches = [isinstance(made[2], getattr(lib, other)) for other in CLASSES]
        return made, matches, [isinstance(other, cls) for other in others]

    assert_same(use(tp), use(torch))
    assert pickle.loads(pickle.dumps(getattr(tp, name))) is getattr(tp, name)


@pytest.mark.parametrize("lib", [tp, torch])
def test_a_tensor_class_refuses_another_dtype_or_device(lib):
    with pytest.raises(TypeError):
        lib.LongTensor(lib.ones(2))
    with pytest.raises(RuntimeError):
        lib.LongTensor([1], device="meta")


def test_scripted_and_marked_code_runs_eagerly():
    class Gate(tp.jit.ScriptModule):
        def __init__(self):
            super().__init__()
            self.scale = tp.jit.Attribute(2.0, float)

        @tp.jit.ignore(drop=False)
        @tp.jit.ignore
        @tp.jit.export
        @tp.compiler.disable(recursive=False)
        @tp.compiler.disable
        def forward(self, x):
            return tp.jit.annotate(tp.Tensor, x * self.scale if x.sum() > 0 else x)

    gate = tp.jit.trace(tp.jit.script(Gate()), tp.ones(1))
    assert [gate(tp.tensor(x)).item() for x in (3.0, -3.0)] == [6, -3]
    with pytest.raises(TypeError, match="not int"):
        tp.jit.script(3)


@pytest.mark.parametrize("value", [1, None, [1], [1, "a"], (1, "a"), (1,), {"a": [1]}, {1: [1]}])
def test_jit_isinstance(value):
    optional = typing.Optional[int]  # noqa: UP045
    for kind in (int, optional, list[int], tuple[int, str], dict[str, list[int]], (str, list[int])):
        assert tp.jit.isinstance(value, kind) == torch.jit.isinstance(value, kind), kind


def tree(lib):
    return {
        "b": [1, (2.5, None), []],
        "a": Pair(3, "text"),
        "c": collections.OrderedDict(x=4),
        "d": collections.defaultdict(list, y=5),
        "e": collections.deque([6], 3),
        "f": lib.Size([7, 8]),
    }


@pytest.mark.parametrize(
    "expression",
    [
        "p.tree_leaves(t), list(p.tree_iter(t, lambda x: isinstance(x, list)))",
        "p.tree_unflatten(range(11), p.tree_structure(t))",
        "[(s.num_leaves, s.num_nodes, s.context) for s in p.tree_structure(t).children()]",
        "[p.tree_structure([1]) == p.tree_structure(other) for other in ([2], (1,), [[1]])]",
        "p.tree_map(lambda a, b: (a, b), {'x': 1, 'y': [2]}, {'y': [[3]], 'x': 4})",
        "p.tree_map(max, [1], (1,))",
        "p.tree_map(max, [1], [1, 2])",
        "p.tree_map(max, {'x': 1}, {'y': 1})",
        "p.tree_unflatten([1], p.tree_structure(t))",
        "p.tree_unflatten(p.tree_structure(t), [1])",
        "p.tree_map_(id, t) is t, p.tree_map_only_(int, id, t) is t",
        "p.tree_map_only(int, lambda x: -x, t), p.tree_map_only(int | float, lambda x: 0, t)",
        "p.tree_map_only(lambda x: x is None, str, t), p.tree_map_only((str, float), repr, t)",
        "p.tree_all(bool, t), p.tree_any(bool, t), p.tree_all_only(int, bool, t)",
        "p.tree_any_only(bytes, bool, t), p.tree_is_leaf(t), p.tree_is_leaf(None)",
        "[(p.keystr(path), p.key_get(t, path)) for path, _ in p.tree_flatten_with_path(t)[0]]",
        "p.tree_map_with_path(lambda path, leaf: len(path), t)",
        "p.tree_map(lib.Tensor.tolist, lib.ones(2).max(0)).indices",
        "p.register_pytree_node(list, None, None)",
    ],
)
def test_pytree(expression):
    def answer(lib):
        try:
            found = eval(expression, {"lib": lib, "p": lib.utils._pytree, "t": tree(lib)})
        except (TypeError, ValueError) as error:
            return type(error)
        return repr(found).replace("tensorplay.", "torch.")

    assert answer(tp) == answer(torch)


def test_a_registered_class_is_a_container():
    class Box:
        def __init__(self, content, label):
            self.content, self.label = content, label

    pytree = tp.utils._pytree
    pytree.register_pytree_node(
        Box, lambda box: ([box.content], box.label), lambda items, label: Box(*items, label)
    )
    assert vars(pytree.tree_map(abs, Box([-1], -2))) == {"content": [1], "label": -2}
    with pytest.raises(ValueError, match="flatten_with_keys_fn"):
        pytree.tree_leaves_with_path(Box(1, 2))
