"""Function transforms and tracing, built on the dispatcher's handlers as small as they can be."""

import itertools

import pytest
import torch
from oracle import assert_same

import tensorplay as tp
from tensorplay._handlers import Handler

levels = itertools.count(1)


def map_tensors(function, value):
    if isinstance(value, tuple):
        return tuple(map_tensors(function, item) for item in value)
    return function(value) if isinstance(value, tp.Tensor) else value


class Transform(Handler):
    def __init__(self):
        self.level = next(levels)


class Differentiating(Transform):
    """Gives its tensors a graph of their own."""

    def lift(self, inner):
        return self.wrap(inner, inner.shape, inner.dtype, inner.device, inner.stride())

    def lower(self, tensor):
        return tensor._payload if self.owns(tensor) else tensor

    def handle(self, op, args):
        return map_tensors(self.lift, op.redispatch(*map_tensors(self.lower, args)))


class Batching(Transform):
    """Hides dim 0 of its tensors, and runs each op once for every entry."""

    def lift(self, batch):
        self.count = len(batch)
        return self.wrap(batch, batch.shape[1:], batch.dtype, batch.device)

    def handle(self, op, args):
        def entry(index):
            return map_tensors(lambda x: x._payload[index] if self.owns(x) else x, args)

        results = [op.redispatch(*entry(index)) for index in range(self.count)]
        if isinstance(results[0], tuple):
            return tuple(self.lift(tp.stack(column)) for column in zip(*results, strict=True))
        return self.lift(tp.stack(results))


def grad(function):
    def gradient(x, *rest):
        level = Differentiating()
        leaf = level.lift(x).requires_grad_()
        (result,) = tp.autograd.grad(function(leaf, *rest), leaf, create_graph=True)
        return level.lower(result)

    return gradient


def vmap(function):
    return lambda batch: function(Batching().lift(batch))._payload


def normal(framework, *shape):
    framework.manual_seed(len(shape))
    return framework.randn(*shape, dtype=framework.float64)


def test_vmap_over_grad_gives_per_sample_gradients():
    def per_sample(fw, vmap, grad):
        weight = normal(fw, 4, 3).requires_grad_()

        def loss(weight, x):
            return ((weight @ x).tanh() * 2 + x[0]).pow(2).sum()

        gradients = vmap(lambda x: grad(loss)(weight, x))(normal(fw, 5, 3))
        return gradients, fw.autograd.grad(gradients.square().sum(), weight)

    assert_same(per_sample(tp, vmap, grad), per_sample(torch, torch.func.vmap, torch.func.grad))


def test_grad_nests_and_goes_over_vmap():
    def results(fw, vmap, grad):
        inner = grad(lambda x: (x.sin() * x).sum())
        over_vmap = grad(lambda x: vmap(lambda row: row.exp().sum())(x).square().sum())
        return grad(lambda x: inner(x).square().sum())(normal(fw, 3)), over_vmap(normal(fw, 2, 3))

    assert_same(results(tp, vmap, grad), results(torch, torch.func.vmap, torch.func.grad))


def test_a_write_through_a_view_inside_a_transform():
    def loss(x):
        y = x * 1
        y[1:].mul_(x[:2])
        return y.square().sum()

    assert_same(grad(loss)(normal(tp, 3)), torch.func.grad(loss)(normal(torch, 3)))


class Tracing(Handler):
    def __init__(self):
        self.steps = []

    def handle(self, op, args):
        self.steps.append((op, args, result := op.redispatch(*args)))
        return result

    def replay(self, old_input, new_input, old_outputs):
        # Autograd saves aliases, so a value is known by its memory and not by its object.
        def place(tensor):
            return tensor.data_ptr(), tensor.shape, tensor.stride()

        known = {place(old_input): new_input}

        def current(tensor):
            return known.get(place(tensor), tensor)

        for op, args, result in self.steps:
            fresh = op.redispatch(*map_tensors(current, args))
            olds, news = (
                (each if isinstance(each, tuple) else (each,)) for each in (result, fresh)
            )
            known.update(zip(map(place, olds), news, strict=True))
        return map_tensors(current, old_outputs)


def test_a_trace_holds_factories_writes_and_the_backward_pass():
    def step(x):
        y = tp.zeros(2, 3, dtype=x.dtype)
        y[0] += x.tanh()
        y = y.softmax(1)[0, 1]
        return y, *tp.autograd.grad(y, x)

    x, other = normal(tp, 3).requires_grad_(), normal(tp, 1, 3)[0]
    tracer = Tracing()
    with tracer.active():
        outputs = step(x)
    assert {op.name for op, _, _ in tracer.steps if op is not op.functional} == {"copy_"}
    assert_same(tracer.replay(x, other, outputs), step(other.clone().requires_grad_()))


def test_a_wrapper_has_no_values():
    with pytest.raises(RuntimeError, match="has no values"):
        vmap(lambda x: x.item())(tp.ones(2))
