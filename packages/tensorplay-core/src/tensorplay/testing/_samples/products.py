"""Products of vectors and tensors, and grids."""

import numpy as np

import tensorplay as tp
from tensorplay.testing._table import FULL, T, call, case

SOME = (*FULL, "complex128", "int64")
ONCE = ("float32",)

case("dot vdot", call(T(5), T(5)), call(T(0), T(0)), dtypes=SOME)
case("mv", call(T(3, 4), T(4)), dtypes=SOME)
case("outer", call(T(3), T(4)), dtypes=SOME)
case("inner", call(T(2, 4), T(3, 2, 4)), call(T(), T(3)), dtypes=SOME)
case("kron", call(T(2, 3), T(2, 1, 2)), call(T(), T(2)), dtypes=SOME)
case("addmv", call(T(3), T(3, 4), T(4), beta=2, alpha=3), dtypes=SOME)
case(
    "addr", call(T(4), T(3), T(4), beta=2, alpha=3), call(T(3, 4), T(3), T(4), beta=0), dtypes=SOME
)
case("addbmm", call(T(3, 2), T(2, 3, 4), T(2, 4, 2), alpha=2), dtypes=SOME)
case(
    "Tensor.addbmm_",
    call(T(3, 2), T(2, 3, 4), T(2, 4, 2), beta=2),
    run=lambda fw, x, *batches, beta: x.clone().addbmm_(*batches, beta=beta),
    dtypes=SOME,
)
case("chain_matmul", call(T(2, 3), T(3, 4), T(4, 2)), call(T(2, 3)), dtypes=FULL)
case(
    "tensordot",
    call(T(2, 3, 4), T(3, 4, 2)),
    call(T(2, 3, 4), T(4, 5, 1), ([-1, 0], [0, 2])),
    call(T(2), T(3), 0),
    dtypes=SOME,
)
case("nn.functional.bilinear", call(T(2, 5, 3), T(2, 5, 4), T(6, 3, 4), T(6)), dtypes=FULL)
case(
    "einsum",
    call("ij,jk", T(2, 3), T(3, 4)),
    call("bhqd,bhkd->bqhk", T(2, 3, 4, 5), T(2, 1, 2, 5)),
    call("...ii->i...", T(2, 3, 3)),
    call("i,j,ij->", T(3), T(4), T(3, 4)),
    call("a...,...b->ba", T(2, 3, 1), T(4, 2)),
    call("ab,bc,cd,de,ef,fg,gh->ha", *[T(2, 2, low=-1, high=1)] * 7),
    call(T(2, 3), [0, 1], T(2), [..., 0], [1, ...]),
    call("ij,jk->ik", T(2, 0), T(0, 3)),
    dtypes=SOME,
    tolerance=4,
)

case("meshgrid", call(T(2), T(), T(3), indexing="ij"), call([T(2), T(3), T(4)], indexing="xy"))
case("cartesian_prod", call(T(2), T(3), T(2)), call(T(2)))
case("combinations", call(T(5), 3), call(T(3), 3, True), call(T(2), 3), call(T(2), 0))
case("vander", call(T(4)), call(T(3), 5, True), call(T(2), 0), dtypes=SOME, order=0)
case(
    "linspace logspace",
    call(-1, 2.5, 8),
    call(2, 0, 1),
    call(0, 1j, 3),
    call(0, 7, 4, dtype=tp.int32),
    dtypes=ONCE,
)
case("range", call(1, 4), call(1, 0, -0.25), dtypes=ONCE)
case("scalar_tensor", call(3), call(2.5, dtype=tp.int8), dtypes=ONCE)
case(
    "empty_permuted",
    call((2, 3, 4), (1, 2, 0)),
    run=lambda fw, *args: fw.empty_permuted(*args).stride(),
    dtypes=ONCE,
)
case(
    "asarray",
    call([[1, 2.5]]),
    call(np.arange(3), copy=True),
    call(T(2), dtype=tp.int8),
    dtypes=ONCE,
)
case("from_file", call(__file__, False, 5, dtype=tp.uint8), dtypes=ONCE)
case("frombuffer", call(bytearray(range(9)), dtype=tp.int16, offset=2, count=3), dtypes=ONCE)
case("Tensor.new", call(T(1), [[1, 2]]), call(T(1)), call(T(1), T(2)), call(T(1), 0, 2), order=0)
