"""Objects to save, and an exact description of what was loaded."""

import collections

import tensorplay as tp


def described(value):
    if isinstance(value, tp.Tensor):
        data = value.detach().to_dense().contiguous().reshape(-1).view(tp.uint8).tolist()
        return type(value), value.dtype, value.shape, value.layout, value.requires_grad, data
    if isinstance(value, dict):
        return type(value), [(described(key), described(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [described(item) for item in value]
    return type(value), repr(value)


def weights():
    return collections.OrderedDict(
        weight=tp.arange(6.0).view(2, 3), steps=tp.tensor(7), phase=tp.tensor([1 + 2j])
    )


def training_state():
    """The files in stored/ hold this and ``weights()``, so neither may change."""
    return {
        "model": weights(),
        "state": {0: {"mean": tp.nn.Parameter(tp.ones(2)), "empty": tp.zeros(0, 2)}},
        "sparse": tp.eye(2).to_sparse(),
        "betas": (0.9, None, "é"),
    }
