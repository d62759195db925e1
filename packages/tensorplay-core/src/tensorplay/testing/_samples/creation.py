"""Factories and random samplers."""

import numpy as np

import tensorplay as tp
from tensorplay.testing._table import ALL, FULL, INEXACT, REALS, T, call, case, positive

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

RANDOM = {"seeded": True, "order": 0}
case("rand randn", call(3), call(5, 9), call(40, dtype=tp.float64), dtypes=ONCE, **RANDOM)
case(
    "rand_like randn_like Tensor.uniform_ Tensor.normal_",
    call(T(3)),
    call(T(5, 9)),
    dtypes=INEXACT,
    **RANDOM,
)
case("Tensor.exponential_", call(T(40), 2.0), **RANDOM)
case("Tensor.bernoulli_", call(T(40), 0.3), dtypes=REALS, **RANDOM)
case("bernoulli", call(T(40, low=0, high=1)), dtypes=FULL, **RANDOM)
case("Tensor.random_", call(T(40)), call(T(40), 7), call(T(40), 2, 90), dtypes=REALS, **RANDOM)
case("randint", call(9, (40,)), call(-5, 2**40, (3, 4)), dtypes=ONCE, **RANDOM)
case("randperm", call(40), call(0), dtypes=ONCE, **RANDOM)
case(
    "multinomial",
    call(positive(9), 1),
    call(positive(3, 9), 4),
    call(positive(2, 5), 20, True),
    dtypes=FULL,
    **RANDOM,
)
