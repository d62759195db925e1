"""Special functions and quantisation."""

import importlib
from math import inf, nan
from typing import Any

from tensorplay.testing._table import FULL, REALS, T, call, case, positive

UNARY = (call(T(3, 37)), call(T()), call(T(0, 2)))
POSITIVE = (call(positive(3, 37)), call(positive()))
PROBABILITIES = call(T(37, low=0.02, high=0.98))
EDGES = T(values=[nan, inf, -inf, 0.0, -0.0, 1.0, -0.5, 2.0])
EDGE_COLUMN = T(values=[[value] for value in EDGES.values])
WIDE = (*FULL, "int64")


def in_special(names: str) -> str:
    return " ".join(f"special.{name}" for name in names.split())


case("erf erfc i0 " + in_special("ndtr i0e i1 i1e"), *UNARY, dtypes=REALS)
case(in_special("erfcx log_ndtr"), *UNARY, call(T(values=[-20.0, 20.0])), dtypes=WIDE, order=0)
case(in_special("erfcx log_ndtr"), call(T(9, low=-2)), dtypes=FULL)
case("erfinv logit", PROBABILITIES)
case("special.ndtri", PROBABILITIES, dtypes=FULL)
case("logit", call(T(37, low=-0.5, high=1.5), 0.125))
case("lgamma digamma special.entr", *POSITIVE, dtypes=REALS)
case("lgamma digamma", call(T(values=[-0.3, -4.6, 25.0])), dtypes=FULL)
case(
    "erf erfc erfinv logit lgamma digamma " + in_special("entr erfcx ndtr ndtri log_ndtr"),
    call(EDGES),
    dtypes=FULL,
    order=0,
)
# PyTorch's trigamma has about nine digits.
case("polygamma", *(call(n, positive(9)) for n in (0, 1, 2, 5)), dtypes=WIDE, tolerance=10)
case(
    "Tensor.polygamma", *(call(T(values=[-1.4, 0.7]), n) for n in (1, 2)), dtypes=FULL, tolerance=10
)
case("mvlgamma", call(T(9, low=2, high=9), 3), call(positive(), 1), dtypes=WIDE)
case(
    "xlogy special.xlog1py",
    call(T(3, 1), positive(4)),
    call(2, positive(3)),
    call(T(3), 1.5),
    dtypes=REALS,
)
case("xlogy special.xlog1py", call(EDGE_COLUMN, EDGES), order=0)
case("igamma igammac", call(T(3, 1, low=0.3, constant=True), positive(4)))
case(
    "special.zeta",
    call(T(3, 1, low=2, high=6, constant=True), positive(4)),
    call(2.5, positive(3)),
    dtypes=WIDE,
)

case(in_special("bessel_j0 bessel_j1 bessel_y0 bessel_y1"), *POSITIVE, dtypes=WIDE, order=0)
case(
    in_special("modified_bessel_i0 modified_bessel_i1 spherical_bessel_j0"),
    *UNARY,
    dtypes=WIDE,
    order=0,
)
for _order in "01":
    case(
        in_special(f"modified_bessel_k{_order} scaled_modified_bessel_k{_order}"),
        *POSITIVE,
        dtypes=WIDE,
        order=0,
    )

case("special.airy_ai", *UNARY, dtypes=("float32", "int64"), order=0)  # PyTorch has 7 digits

_CHEBYSHEV = [
    f"{shift}chebyshev_polynomial_{kind}" for shift in ("", "shifted_") for kind in "tuvw"
]
case(
    in_special(" ".join(_CHEBYSHEV) + " hermite_polynomial_h hermite_polynomial_he"),
    call(T(9, 1), T(9, low=-2, high=7)),
    call(T(9), 3),
    dtypes=WIDE,
    order=0,
    tolerance=10,
)
case(
    in_special(" ".join(_CHEBYSHEV) + " laguerre_polynomial_l legendre_polynomial_p"),
    call(T(values=[[0.0], [0.3], [0.8], [1.0]]), T(values=[-1, 0, 1, 2, 5.5, 40, 41])),
    dtypes=FULL,
    order=0,
    tolerance=10,
)

_SCALES = T(values=[0.5, 0.01, 0.13], dtype="float32")
_ZEROS = T(values=[0, 3, -2], dtype="int32")
_LEVELS = T(2, 3, low=-128, high=128, dtype="int8")
# The straight-through gradient is not the function's own; tests/ops/test_pointwise.py has it.
case(
    "fake_quantize_per_tensor_affine",
    call(T(37), 0.25, 2, -4, 7),
    call(T(37), T(values=[0.1], dtype="float32"), T(values=[1], dtype="int32"), 0, 9),
    dtypes=("float32", "bfloat16", "float16"),
    order=0,
)
case("fake_quantize_per_channel_affine", call(T(2, 3, 9), _SCALES, _ZEROS, 1, -8, 7), order=0)
case("dequantize", call(T(4)), dtypes=REALS, order=0)


def _on_levels(framework: Any, x: Any, bias: Any) -> Any:
    """Quantised layers, on numbers so round that no framework can round them otherwise."""
    layers = importlib.import_module(f"{framework.__name__}.ao.nn.quantized")
    image = framework.quantize_per_tensor(x, 0.25, 20, framework.quint8)
    weight = framework.quantize_per_tensor(x.transpose(0, 1)[..., :2], 0.5, 0, framework.qint8)
    image = layers.functional.conv2d(image, weight, bias, padding=1, scale=0.125, zero_point=128)
    image = layers.QFunctional().add(image, image)
    return framework.nn.functional.max_pool2d(image, 2).dequantize()


case(
    "quantize_per_tensor",
    call(T(3, 3, 2, 4, low=-1, high=1), T(values=[1.0, -2.0, 0.5])),
    dtypes=("float32",),
    run=_on_levels,
    order=0,
    data_dependent=True,
)


def _on_own_levels(framework: Any, x: Any) -> Any:
    """A dynamically quantised layer, on zeros and ones, which any number of levels can hold."""
    layer = importlib.import_module(f"{framework.__name__}.ao.nn.quantized.dynamic").Linear(5, 2)
    weight = framework.arange(10.0).view(2, 5) - 4
    layer.set_weight_bias(framework.quantize_per_tensor(weight, 0.5, 0, framework.qint8), None)
    rows = framework.nn.functional.pad(x.round(), (0, 1), value=1.0)
    return layer.to(x.device)(rows)


case(
    "quantize_per_tensor",
    call(T(3, 4, low=0, high=1)),
    dtypes=("float32",),
    run=_on_own_levels,
    order=0,
    data_dependent=True,
)


def _by_formula(name: str, sample: call) -> None:
    """PyTorch lacks these methods, so there the defining formula stands in."""

    def run(framework: Any, x: Any, scale: Any, zero_point: Any, *axis: int) -> Any:
        if hasattr(x, name):
            return getattr(x, name)(scale, zero_point, *axis)
        if name.startswith("de"):
            return (x.float() - zero_point) * scale
        return ((x / scale).round() + zero_point).clamp(-128, 127).to(framework.int8)

    case(f"Tensor.{name}", sample, dtypes=FULL, run=run, order=0)


_by_formula("quantize_per_tensor", call(T(37), 0.02, 5))
_by_formula("quantize_per_channel", call(T(9, 3), _SCALES, _ZEROS, 1))
_by_formula("dequantize_per_tensor", call(_LEVELS, 0.02, 5))
_by_formula("dequantize_per_channel", call(_LEVELS, _SCALES, _ZEROS, -1))
