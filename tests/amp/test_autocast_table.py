"""Every row of the op table under CPU autocast gives the dtypes that PyTorch gives."""

import itertools

import pytest
import torch
from oracle import assert_same, dtype_name, flatten, is_tensor

import tensorplay as tp
from tensorplay.testing import op_cases

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
# PyTorch's LSTM under autocast depends on the processor: it may raise, or take another path.
CASES = [case for case in op_cases() if "float32" in case.dtypes and case.name != "lstm"]
# PyTorch rounds these to bfloat16 in a last step. We keep the digits that were computed.
KEEPS_FLOAT32 = {"linalg.pinv", "nn.functional.mse_loss", "nn.functional.l1_loss"}


def result_dtypes(case, framework, call, dtype, mixed):
    """With ``mixed``, only the first tensor is bfloat16, as an activation among weights is."""
    count = itertools.count()

    def prepare(tensor, description):
        return tensor.float() if mixed and not description.dtype and next(count) else tensor

    args, kwargs = call.build(framework, dtype, prepare)
    with framework.autocast("cpu"):
        result = case(framework, *args, **kwargs)
    return [dtype_name(each) for each in flatten(result) if is_tensor(each)]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_result_dtypes_match_pytorch(case):
    inputs = [("float32", False), ("bfloat16", False), ("bfloat16", True)]
    for (dtype, mixed), (number, call) in itertools.product(inputs, enumerate(case.calls)):
        if any(0 in getattr(arg, "shape", ()) for arg in call.args):
            continue  # with nothing to compute, PyTorch takes dtypes that it otherwise refuses
        try:
            expected = result_dtypes(case, torch, call, dtype, mixed)
        except (RuntimeError, TypeError, ValueError, AssertionError):
            continue  # PyTorch refuses these dtypes, so there is nothing to agree with
        got = result_dtypes(case, tp, call, dtype, mixed)
        if case.name in KEEPS_FLOAT32:
            expected = ["float32"]
        assert got == expected, f"{dtype=}, {mixed=}, sample {number}"


def is_untouched(case, framework, call):
    """Whether autocast leaves the results for float32 inputs exactly as they are without it."""
    results = []
    for enabled in (False, True):
        args, kwargs = call.build(framework, "float32")
        with framework.autocast("cpu", enabled=enabled):
            found = flatten(case(framework, *args, **kwargs))
        results.append([each for each in found if is_tensor(each)])
    try:
        assert_same(results[1], results[0], case.tolerance)
    except AssertionError:
        return False
    return True


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_no_precision_is_lost_where_pytorch_keeps_it(case):
    for number, call in enumerate(case.calls):
        assert is_untouched(case, tp, call) or not is_untouched(case, torch, call), number
