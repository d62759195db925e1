"""Indexing, gathering and scattering."""

from tensorplay.testing._table import ALL, FULL, T, call, case, index, mask

DISTINCT = T(values=[[2, 0, 1], [0, 1, 3]], dtype="int64")

case(
    "index_select", call(T(4, 3), 0, index(6, high=4)), call(T(4, 3), -1, index(high=3)), dtypes=ALL
)
case("index_add", call(T(4, 3), 0, index(6, high=4), T(6, 3)), dtypes=ALL, tolerance=2)
case("gather", call(T(4, 3), 0, index(5, 2, high=4)), call(T(), 0, index(high=1)), dtypes=ALL)
case("scatter", call(T(2, 4), 1, DISTINCT, T(2, 3)), call(T(2, 4), 1, DISTINCT, 1), dtypes=ALL)
case("scatter_add", call(T(4, 3), 0, index(5, 2, high=4), T(5, 2)), dtypes=ALL, tolerance=2)
case("masked_fill", call(T(4, 3), mask(3), 1), call(T(4, 3), mask(4, 3), T()), dtypes=ALL)
case(
    "nonzero",
    call(mask(4, 3)),
    call(T(5, low=0, high=2), as_tuple=True),
    dtypes=("int64",),
    data_dependent=True,
)

SOME = (*FULL, "complex128", "int64", "bool")
ROWS = T(values=[3, 0], dtype="int64")
ZEROS = T(values=[[0.0, 2.0], [3.0, 0.0], [0.0, 1.5], [2.0, 2.5]])
TARGETS = T(values=[[0, 0], [1, 0], [0, 1], [1, 2]], dtype="int64")

case("index_add index_copy", call(T(), 0, index(1, high=1), T()), dtypes=SOME)
case("scatter scatter_add", call(T(), 0, index(high=1), T()), dtypes=SOME)
case("scatter", call(T(4, 3), 0, index(5, 2, high=4), 2, reduce="multiply"), order=0)
case("index_copy", call(T(2, 4), 1, ROWS, T(2, 2)), dtypes=ALL)
case("index_fill", call(T(4, 3), 0, index(6, low=-4, high=4), 1), call(T(4, 2), 0, ROWS, T()))
case(
    "index_put",
    call(T(4, 3), [ROWS], T(3)),
    call(T(4, 3), [index(6, high=4), index(2, 1, high=3)], T(6), True),
    dtypes=SOME,
)
case("take", call(T(4, 3), index(2, 5, low=-12, high=12)), call(T(), index(high=1)), dtypes=SOME)
case("put", call(T(2, 3), ROWS, T(1, 2)), call(T(2, 3), index(9, low=-6, high=6), T(9), True))
case("take_along_dim", call(T(4, 3), index(1, 5, high=3), 1), call(T(4, 3), index(5, high=12)))
case("unravel_index", call(index(2, 3, high=30), (2, 3, 4)), dtypes=("int64",))
for reduce in ("sum", "prod", "mean", "amax", "amin"):
    for include_self in (True, False):
        arguments = T(4, 3), 0, index(5, 2, high=4), T(5, 2), reduce
        case("scatter_reduce", call(*arguments, include_self=include_self), dtypes=(*FULL, "int64"))
        if reduce != "sum":
            arguments = T(3, 4), 1, index(5, high=4), T(3, 5), reduce
            case("index_reduce", call(*arguments, include_self=include_self), dtypes=FULL)
case("scatter_reduce", call(T(3, 2), 0, TARGETS, ZEROS, "prod"), dtypes=FULL)
case(
    "Tensor.masked_fill_",
    call(T(4, 3), mask(3), 1),
    call(T(4, 3), mask(4, 1), T()),
    run=lambda fw, x, *args: x.clone().masked_fill_(*args),
    dtypes=ALL,
)
case("masked_scatter", call(T(4, 3), mask(3), T(2, 7)), call(T(), mask(), T(1)), dtypes=SOME)
case("masked_select", call(T(4, 1), mask(3)), call(T(), mask()), dtypes=SOME, data_dependent=True)
case("argwhere", call(mask(4, 3)), dtypes=("int64",), data_dependent=True)
case("nonzero_static", call(mask(4, 3), size=2), call(mask(3), size=5), dtypes=("int64",))
