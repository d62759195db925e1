"""Matrix products and the layers of networks."""

from tensorplay.testing._table import INEXACT, T, call, case

PRODUCTS = {"dtypes": (*INEXACT, "int64"), "tolerance": 8}
F = "nn.functional."

case(
    "matmul",
    *(
        call(T(*a), T(*b))
        for a, b in [((5,), (5,)), ((3, 5), (5,)), ((5,), (2, 5, 3)), ((2, 3, 5), (5, 4))]
    ),
    call(T(2, 1, 3, 5), T(3, 5, 2)),
    call(T(3, 0), T(0, 2)),
    **PRODUCTS,
)
case("mm", call(T(7, 9), T(9, 19)), **PRODUCTS)
case("bmm", call(T(2, 3, 5), T(2, 5, 4)), **PRODUCTS)
case(
    "addmm",
    call(T(4), T(3, 5), T(5, 4)),
    call(T(3, 4), T(3, 5), T(5, 4), beta=2, alpha=3),
    **PRODUCTS,
)
case("baddbmm", call(T(2, 3, 4), T(2, 3, 5), T(2, 5, 4), beta=0), **PRODUCTS)
case(
    F + "linear",
    call(T(2, 3, 5), T(4, 5), T(4)),
    call(T(5), T(4, 5)),
    call(T(3, 5), T(5)),
    **PRODUCTS,
)

case(
    F + "layer_norm",
    call(T(3, 37), (37,), T(37), T(37)),
    call(T(2, 3, 4), (3, 4)),
    call(T(4, 5), (5,), bias=T(5)),
    tolerance=4,
)
case("rms_norm", call(T(3, 37), (37,), T(37), 1e-5), tolerance=2)
case("rms_norm", call(T(3, 5), (5,), T(5), 0.5), dtypes=("complex64",))
