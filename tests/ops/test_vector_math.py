"""The error bounds and special values that csrc/cpu/simd states, on each instruction set.

The set is chosen at import, so each is measured by running this file as a program.
"""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from scipy import special

import tensorplay as tp

# In ulp. What is built on these is within 5.
BOUNDS = {
    **{"sqrt": 0.501, "exp": 1.1, "exp2": 1.2, "log": 1, "log2": 2, "tanh": 2.6, "sigmoid": 2.5},
    **{"erf": 1.3, "sin": 2.5, "cos": 2.5},
}
REFERENCES = {
    **{
        name: getattr(np, name)
        for name in [
            "sqrt",
            "exp",
            "exp2",
            "expm1",
            "log",
            "log2",
            "log10",
            "log1p",
            "sin",
            "cos",
            "tan",
            "sinh",
            "cosh",
            "tanh",
        ]
    },
    **{
        f"a{name}": getattr(np, f"arc{name}")
        for name in ["sin", "cos", "tan", "sinh", "cosh", "tanh"]
    },
    **{"erf": special.erf, "erfc": special.erfc, "erfinv": special.erfinv},
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    **{"atan2": np.arctan2, "hypot": np.hypot, "pow": np.power},
}
BINARY = ("atan2", "hypot", "pow")
IN_FLOAT64 = [
    "sqrt",
    "rsqrt",
    "exp",
    "exp2",
    "expm1",
    "log",
    "log2",
    "log1p",
    "sin",
    "cos",
    "tan",
    "tanh",
    "sigmoid",
]
CASES = [(name, "float32") for name in REFERENCES] + [(name, "float64") for name in IN_FLOAT64]
# Where long double is only double, the reference has an error of its own.
SLACK = {"float32": 0, "float64": 2 * (np.finfo(np.longdouble).nmant <= 52)}


def ordinary_values(dtype, random, count=4000):
    """Every magnitude, the ranges that programs use, and the places where methods change."""
    signs = random.choice([-1, 1], count)
    patterns = np.frombuffer(random.bytes(count * np.dtype(dtype).itemsize), dtype)
    parts = [
        patterns[np.isfinite(patterns)],
        *(random.uniform(-limit, limit, count) for limit in (1, 4, 12, 110, 750, 2e5)),
        signs * 2 ** random.uniform(-60, 0, count),
        signs * (1 + signs[::-1] * 2 ** random.uniform(-50, -1, count)),
        np.arange(count) * np.pi / 2,
    ]
    return np.concatenate([part.astype(dtype) for part in parts])


def special_values(dtype):
    limits = np.finfo(dtype)
    sizes = [0, limits.smallest_subnormal, limits.tiny, 0.5, 1, 2, 3, limits.max, np.inf, np.nan]
    return np.array([sign * size for size in sizes for sign in (1, -1)], dtype)


def errors(name, dtype, operands):
    """In ulp. A wrong NaN, infinity or sign of zero counts as infinite."""
    got = getattr(tp, name)(*(tp.tensor(each) for each in operands)).numpy()
    wide = np.float64 if dtype == "float32" else np.longdouble
    exact = REFERENCES[name](*(each.astype(wide) for each in operands))
    rounded = exact.astype(dtype)
    error = abs(got - exact) / np.spacing(np.minimum(abs(rounded), np.finfo(dtype).max * 0.75))
    same = (got == rounded) & (np.signbit(got) == np.signbit(rounded))
    same |= np.isnan(got) & np.isnan(rounded)
    is_special = ~np.isfinite(got) | ~np.isfinite(rounded) | (exact == 0)
    return np.where(is_special, np.where(same, 0, np.inf), error)


def measure():
    worst = {"isa": tp._C.active_isa()}
    for name, dtype in CASES:
        random, edges = np.random.default_rng(0), special_values(dtype)
        x = ordinary_values(dtype, random)
        inputs = {"ordinary": [x], "special": [edges]}
        if name in BINARY:
            pairs = [each.ravel() for each in np.meshgrid(edges, edges)]
            inputs = {"ordinary": [x, random.permutation(x)], "special": pairs}
        for kind, operands in inputs.items():
            found = errors(name, dtype, operands)
            at = found.argmax()
            worst[f"{name} {dtype} {kind}"] = float(found[at]), [float(o[at]) for o in operands]
    return worst


@pytest.fixture(scope="module", params=tp._C.available_isas())
def worst(request):
    environment = {**os.environ, "TENSORPLAY_ISA": request.param}
    measured = json.loads(subprocess.check_output([sys.executable, __file__], env=environment))
    assert measured["isa"] == request.param
    return measured


@pytest.mark.parametrize("kind", ["ordinary", "special"])
def test_errors_are_within_the_stated_bounds(worst, kind):
    beyond = {
        (name, dtype): worst[f"{name} {dtype} {kind}"]
        for name, dtype in CASES
        if not worst[f"{name} {dtype} {kind}"][0] <= BOUNDS.get(name, 5) + SLACK[dtype]
    }
    assert not beyond


def test_the_normal_distribution_behind_gelu_is_within_its_absolute_bound():
    x = np.linspace(-9, 9, 20000, dtype=np.float32)
    error = abs(tp.tensor(x).gelu().numpy() - x * special.ndtr(x.astype(np.float64)))
    assert (error <= abs(x) * (1.2e-7 + 2.0**-24)).all()


if __name__ == "__main__":
    with np.errstate(all="ignore"):
        print(json.dumps(measure()))
