"""``x[index]`` and ``x[index] = value`` beside PyTorch, on random indices from fixed seeds."""

import random
from typing import NamedTuple

import numpy as np
import pytest
import torch
from oracle import assert_same

import tensorplay as tp

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
SEEDS, ROUNDS = range(4), 400
ERRORS = (IndexError, RuntimeError, TypeError, ValueError)


class AsTensor(NamedTuple):
    array: np.ndarray


def realise(value, framework):
    if isinstance(value, AsTensor):
        return framework.tensor(value.array)
    return tuple(realise(each, framework) for each in value) if type(value) is tuple else value


def random_array(rng, shape, draw, dtype):
    """As a tensor, an array or nested lists."""
    array = np.array([draw() for _ in range(np.prod(shape, dtype=int))], dtype).reshape(shape)
    return rng.choice([AsTensor(array)] * 3 + [array, array.tolist()])


def random_entry(rng, sizes):
    """An entry for the dims of these sizes, and how many of them it uses."""
    size = sizes[0] if sizes else 1
    kind = rng.choice(["int", "slice", "slice", "positions", "positions", "mask", "other"])
    if kind == "slice":
        ends = [rng.choice([None, rng.randint(-5, 5), np.int64(1), 2**70]) for _ in range(2)]
        return slice(*ends, rng.choice([None, None, 1, 2, 3])), 1
    if kind == "other":
        truth = rng.random() < 0.8
        return rng.choice([None, None, truth, AsTensor(np.array(truth))]), 0
    if kind == "mask":
        shape = sizes[: rng.choice([1, 1, 2])] or (1,)
        mask = random_array(rng, shape, lambda: rng.random() < 0.6, bool)
        # PyTorch counts a mask that is not a tensor as one dim, whatever its rank.
        is_plain = len(shape) == 1 or isinstance(mask, AsTensor)
        return mask if is_plain else AsTensor(np.array(mask, bool).reshape(shape)), len(shape)

    def position():
        return rng.randrange(-size, size) if size else 0

    if kind == "int":
        return rng.choice([int, int, np.int32])(position()), 1
    shape = rng.choice([(), (1,), (2,), (2,), (2, 1), (1, 2), (0,)])
    return random_array(rng, shape, position, rng.choice([np.int64, np.int32])), 1


def random_index(rng, shape):
    entries, dim, ellipsis = [], 0, rng.random() < 0.3
    while rng.random() < (0.85 if dim < len(shape) else 0.1):
        if ellipsis and rng.random() < 0.5:
            entries.append(...)
            dim, ellipsis = rng.randint(min(dim, len(shape)), len(shape)), False
            continue
        entry, used = random_entry(rng, shape[dim:])
        entries.append(entry)
        dim += used
    return entries[0] if len(entries) == 1 and rng.random() < 0.7 else tuple(entries)


def problems(seed):
    rng = random.Random(seed)
    for _ in range(ROUNDS):
        shape = tuple(rng.choice([0, 1, 2, 2, 3, 3, 3, 4, 4]) for _ in range(rng.randint(0, 4)))
        index = random_index(rng, shape)
        print(shape, index)
        yield rng, shape, index


def numbered(framework, shape, start=1):
    count = int(np.prod(shape))
    return framework.arange(start, start + count, dtype=framework.float64).reshape(shape)


def outcome(function, *args):
    try:
        return function(*args)
    except ERRORS as error:
        return next(kind for kind in ERRORS if isinstance(error, kind))


def assert_same_outcome(function, *args):
    ours, theirs = (outcome(function, framework, *args) for framework in (tp, torch))
    if theirs in ERRORS or ours in ERRORS:
        assert ours is theirs
    else:
        assert_same(ours, theirs)
    return theirs not in ERRORS


def read(framework, shape, index):
    x = numbered(framework, shape).clone().requires_grad_()
    result = x[realise(index, framework)]
    (grad,) = framework.autograd.grad(result, x, numbered(framework, result.shape))
    return [result, grad, result._base is x]


def write(framework, shape, index, value):
    x = numbered(framework, shape).requires_grad_()
    leaves = [x]
    if isinstance(value, tuple):
        value = numbered(framework, value, start=1000).requires_grad_()
        leaves.append(value)
    result = x * 1
    result[realise(index, framework)] = value
    seed = numbered(framework, shape)
    return [result, *framework.autograd.grad(result, leaves, seed, materialize_grads=True)]


@pytest.mark.parametrize("seed", SEEDS)
def test_reading(seed):
    valid = sum(assert_same_outcome(read, shape, index) for _, shape, index in problems(seed))
    assert ROUNDS / 2 < valid < ROUNDS


@pytest.mark.parametrize("seed", SEEDS)
def test_writing(seed):
    valid = 0
    for rng, shape, index in problems(100 + seed):
        selected = outcome(read, torch, shape, index)
        whole = () if selected in ERRORS else tuple(selected[0].shape)
        stretched = tuple(rng.choice([1, size]) for size in whole[rng.randint(0, len(whole)) :])
        value = rng.choice([-2.5, True, (), whole, whole, stretched, (1, 1, *whole), (*whole, 5)])
        print("value", value)
        valid += assert_same_outcome(write, shape, index, value)
    assert ROUNDS / 3 < valid < ROUNDS


@pytest.mark.parametrize(
    "index",
    [
        3,
        (0, -5),
        2**40,
        1.0,
        "a",
        {0},
        [0, 3],
        [1.0],
        [[0], [0, 1]],
        [0, None],
        [True, False],
        [True, 1],
        range(2),
        ((0, 1), (1, 2)),
        (0, 0, 0),
        ([0, 1], [0, 1, 2]),
        slice(None, None, 0),
        slice(None, None, -1),
        slice(1.5),
        slice(AsTensor(np.array(1))),
        np.array([1], np.int16),
        np.array([1.0]),
        AsTensor(np.array([1.0])),
        AsTensor(np.array(1.0)),
        AsTensor(np.array([1], np.int16)),
        AsTensor(np.array(1, np.int16)),
        AsTensor(np.array([-4])),
        AsTensor(np.ones((3, 3), bool)),
    ],
    ids=str,
)
def test_odd_indices(index):
    assert_same_outcome(read, (3, 4), index)
    assert_same_outcome(write, (3, 4), index, 2.0)


@pytest.mark.parametrize("dtype", ["float32", "int64", "uint8", "bool"])
@pytest.mark.parametrize("index", [0, [0, 2], AsTensor(np.array([True, False, True]))], ids=str)
def test_values_of_other_types(dtype, index):
    def assign(framework, value):
        x = framework.zeros(3, 2, dtype=getattr(framework, dtype))
        x[realise(index, framework)] = realise(value, framework)
        return [x]

    tensors = [AsTensor(np.array(each)) for each in ([2.5], [1.5, 2.5], [[3]])]
    for value in (2.5, -1, 300, True, 1j, np.float64(2), None, "a", [1, 2], *tensors):
        print(repr(value))
        assert_same_outcome(assign, value)


def test_a_write_may_read_its_own_target():
    x = tp.tensor([2, 0, 1])
    x[x] = x
    assert x.tolist() == [0, 1, 2]
    mask = tp.tensor([True, False, True])
    mask[mask] = False
    assert not mask.any()


def test_a_refused_write_changes_nothing():
    x = tp.zeros(3)
    with pytest.raises(IndexError, match="index 3 is out of bounds"):
        x[[0, 3]] = 1.0
    assert not x.any()


def test_indices_that_pytorch_treats_unevenly():
    x = tp.zeros(2, 2, 2)
    assert x[..., np.eye(2, dtype=bool)].shape == (2, 2)
    assert x[np.True_].shape == (1, 2, 2, 2)
    x[tp.tensor([0, 1], dtype=tp.uint8)] = 1.0
    x[[0], 1] = tp.tensor(2)
    assert x.sum((1, 2)).tolist() == [4, 4]
    with pytest.raises(IndexError, match=r"whole numbers, but got 0\.5"):
        x[[1.0, 0.5]]
