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

WITH_ZEROS = T(values=[[2.0, 0, 3, 0.5], [0, 1.5, 0, 2], [1, 2, 3, 4]])
case("prod", call(T(3, 4)), call(T()), call(T(0, 3), 0), *ONE_DIM[1:], dtypes=NUMBERS, tolerance=4)
case("prod cumprod", call(WITH_ZEROS, 0), call(WITH_ZEROS, 1), call(T(5), 0, dtype=tp.float64))
case("cumprod", call(T(3, 7), 1), *SCANS[1:], dtypes=NUMBERS, tolerance=4)
case("logcumsumexp", *SCANS, call(T(9, low=-900, high=900), 0), dtypes=(*FULL, "bfloat16"))
case("logcumsumexp", *SCANS, dtypes=("complex128",))
case("cummax cummin", *SCANS, dtypes=(*REALS, "bool"))
case("logsumexp", *ANY_DIMS[2:], call(T(0, 3), 0), dtypes=ALL)

ORDERS = (2, 1, 0, 3, 0.5, -1.5, float("inf"), -float("inf"))
case(
    "linalg.vector_norm norm Tensor.norm",
    call(T(3, 37)),
    call(T()),
    call(T(0, 3), 2, 0),
    call(T(37, 9), 1, 0),
    *[call(T(4, 3, 5), order, (0, 2), order > 1) for order in ORDERS],
    dtypes=INEXACT,
    tolerance=2,
)
case("linalg.vector_norm norm", call(T(3, 4), 2, 1, dtype=tp.float64))
case("dist", call(T(3, 4), T(4)), call(T(3, 1), T(4), 3), dtypes=INEXACT)
case("renorm", call(T(4, 3, 2), 2, 0, 4.0), call(T(3, 5), 1, -1, 4.5), dtypes=INEXACT)
case(
    "nn.functional.normalize",
    call(T(3, 5)),
    call(T(3, 5), 1, 0),
    call(T(2, 3), eps=9),
    dtypes=INEXACT,
)
