"""Indexing, gathering and scattering."""

from tensorplay.testing._table import ALL, T, call, case, index, mask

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
