"""Comparing our results with PyTorch's, or with each other."""

import numpy as np

TOLERANCES = {
    **{"float64": 1e-9, "complex128": 1e-9, "float32": 1e-5, "complex64": 1e-5},
    **{"float16": 2e-3, "bfloat16": 1.6e-2},
}


def dtype_name(tensor):
    return str(tensor.dtype).rpartition(".")[2]


def is_tensor(value):
    return hasattr(value, "requires_grad")


def flatten(value):
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in flatten(item)]
    return [value]


def to_array(tensor):
    tensor = tensor.detach().cpu()
    if "sparse" in str(tensor.layout):
        tensor = tensor.to_dense()
    if tensor.is_floating_point():
        tensor = tensor.double()
    return tensor.numpy(force=True)


def assert_same(got, want, tolerance=1):
    """Equal structure, shapes and dtypes, and values equal to the dtype's precision."""
    got, want = flatten(got), flatten(want)
    assert len(got) == len(want)
    for ours, theirs in zip(got, want, strict=True):
        if not is_tensor(theirs):
            assert (
                ours == theirs
                or str(ours).partition(".")[2] == str(theirs).partition("torch.")[2] != ""
            )
            continue
        assert (tuple(ours.shape), dtype_name(ours)) == (tuple(theirs.shape), dtype_name(theirs))
        limit = TOLERANCES.get(dtype_name(theirs))
        if limit is None:
            np.testing.assert_array_equal(to_array(ours), to_array(theirs))
        else:
            limit *= tolerance
            np.testing.assert_allclose(to_array(ours), to_array(theirs), rtol=limit, atol=limit)
