"""Factories and random samplers."""

import numpy as np

import tensorplay as tp
from tensorplay.testing._table import ALL, T, call, case

ONCE = ("float32",)

case("zeros ones", call(2, 3), call((), dtype=tp.int8), dtypes=ONCE)
case("full", call((2, 3), 1.5), call((2,), 7), call((), True), dtypes=ONCE)
case("eye", call(3), call(2, 4, dtype=tp.int32), dtypes=ONCE)
case(
    "arange",
    call(5),
    call(1, 2, 0.3),
    call(5, -4, -2),
    call(2, 2),
    call(3, dtype=tp.float64),
    dtypes=ONCE,
)
case(
    "tensor as_tensor",
    call([[1, 2.5]]),
    call([True, 2]),
    call(1j),
    call(np.arange(3)),
    call([]),
    dtypes=ONCE,
)
case("from_numpy", call(np.arange(6.0).reshape(2, 3).T), dtypes=ONCE)
case("zeros_like ones_like", call(T(2, 3)), call(T(2), dtype=tp.int32), dtypes=ALL)
case("full_like", call(T(2, 3), 1), dtypes=ALL)
case("Tensor.new_zeros Tensor.new_ones", call(T(1), (2, 3)), dtypes=ALL)
case("Tensor.new_full", call(T(1), (2, 3), 1), dtypes=ALL)
case("Tensor.new_tensor", call(T(1), [1, 0]), dtypes=ALL)
case("empty", call(2, 3), run=lambda fw, *size: fw.empty(*size).zero_(), dtypes=ONCE)
case("empty_like", call(T(2, 3)), run=lambda fw, x: fw.empty_like(x).zero_())
case("Tensor.new_empty", call(T(1), (2, 3)), run=lambda fw, x, size: x.new_empty(size).zero_())
case(
    "empty_strided",
    call((2, 3), (1, 4)),
    run=lambda fw, *args: fw.empty_strided(*args).stride(),
    dtypes=ONCE,
)
case(
    "Tensor.new_empty_strided",
    call(T(1), (2, 3), (1, 4)),
    run=lambda fw, x, *args: x.new_empty_strided(*args).stride(),
)
