"""Reductions, sorting and scans."""

import tensorplay as tp
from tensorplay.testing._table import ALL, FULL, INEXACT, INTEGERS, NUMBERS, REALS, T, call, case

ONE_DIM = (call(T(3, 37), 1), call(T(4, 3, 5), 0), call(T(4, 3, 5), -2, True), call(T(), 0))
ANY_DIMS = (call(T(3, 37)), call(T()), *ONE_DIM, call(T(4, 3, 5), (0, 2)))
SCANS = (call(T(3, 37), 1), call(T(4, 3, 5), 0), call(T(), 0), call(T(0, 2), 0))

case("sum", *ANY_DIMS, call(T(0, 3), 0), dtypes=ALL, tolerance=2)
case("sum mean", call(T(3, 4), 1, dtype=tp.float64), dtypes=REALS)
case("mean", *ANY_DIMS, dtypes=INEXACT)
case("amax amin", *ANY_DIMS, dtypes=REALS)
case("argmax argmin max min", call(T(3, 37)), *ONE_DIM, dtypes=REALS)
case("max min", call(T(3, 4), T(4)))
case("any all", *ANY_DIMS, call(T(0, 3), 0), dtypes=("bool", "int64", "float32"))
case(
    "var std",
    call(T(3, 37)),
    call(T(4, 3, 5), (0, 2), keepdim=True),
    call(T(4, 3), 1, False),
    call(T(9), correction=2),
    dtypes=INEXACT,
)
case("Tensor.sum_to_size", call(T(2, 3, 4), (3, 1)), call(T(2, 3), 3), call(T(2), 2))

case(
    "sort argsort",
    call(T(3, 37), stable=True),
    call(T(5, 3), dim=0, descending=True, stable=True),
    call(T()),
    dtypes=(*FULL, *INTEGERS),
)
case("topk", call(T(3, 37), 4), call(T(5, 3), 2, 0, False), dtypes=FULL)
case("cumsum", *SCANS, dtypes=NUMBERS, tolerance=4)
