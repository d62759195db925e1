"""Random samplers, and the layers that add noise."""

import tensorplay as tp
from tensorplay.testing._table import FULL, INEXACT, REALS, T, call, case, positive

F = "nn.functional."
ONCE = ("float32",)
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
case("Tensor.uniform_", call(T(9), to=3), call(T(9), **{"from": -5, "to": -3}), **RANDOM)
case("Tensor.random_", call(T(9), to=3), call(T(9), **{"from": -5, "to": 9}), **RANDOM)
case(
    "randint_like", call(T(4, 5), 7), call(T(9), 2, 90), call(T(3), high=4), dtypes=REALS, **RANDOM
)
case("Tensor.cauchy_ Tensor.log_normal_", call(T(40)), call(T(3), 0.5, 0.25), **RANDOM)
case("Tensor.geometric_", call(T(40), 0.2), dtypes=REALS, **RANDOM)
case(
    "normal",
    call(T(5, 9), positive(9)),
    call(T(3)),
    call(T(20), 2.0),
    call(1.0, positive(2, 3)),
    call(1.0, 2.0, (4, 5)),
    dtypes=FULL,
    **RANDOM,
)
case("poisson", call(T(40, low=0, high=30)), call(positive()), dtypes=FULL, **RANDOM)
case(
    "binomial",
    call(T(values=[[0], [7], [300]]), T(3, 20, low=0, high=1)),
    run=lambda fw, count, prob: fw.binomial(count.expand(3, 20), prob),
    dtypes=FULL,
    **RANDOM,
)
case("_standard_gamma _sample_dirichlet", call(positive(4, 9)), dtypes=FULL, tolerance=50, **RANDOM)
# PyTorch approximates these two to about three digits.
case("_standard_gamma_grad", call(positive(30), positive(30)), dtypes=ONCE, order=0, tolerance=300)
case(
    "_dirichlet_grad",
    call(T(30, low=0.05, high=0.95), positive(30), T(30, low=5, high=9)),
    dtypes=ONCE,
    order=0,
    tolerance=1000,
)

case(F + "dropout", call(T(5, 9), 0.3), call(T(4), 1.0), call(T(4), training=False), seeded=True)
case(F + "dropout1d", call(T(3, 5, 2), 0.3), call(T(9, 2)), seeded=True)
case(F + "dropout2d", call(T(3, 5, 2, 2), 0.3), call(T(3, 4, 2)), seeded=True)
case(F + "dropout3d", call(T(3, 5, 1, 2, 2), 0.3), call(T(9, 1, 2, 2)), seeded=True)
case(
    f"{F}alpha_dropout {F}feature_alpha_dropout alpha_dropout feature_alpha_dropout "
    "dropout feature_dropout native_dropout",
    *(call(T(3, 5, 2), p, train) for p, train in [(0.3, True), (1.0, True), (0.3, False)]),
    seeded=True,
    tolerance=2,
)
for _name in ("dropout_", "feature_dropout_", "alpha_dropout_", "feature_alpha_dropout_"):
    case(
        _name,
        call(T(3, 5, 2)),
        run=lambda fw, x, name=_name: getattr(fw, name)(x.clone(), 0.3, True),
        seeded=True,
        tolerance=2,
    )
_RRELU = (call(T(5, 9)), call(T(5, 9), 0.1, 0.9, True))
case(f"rrelu {F}rrelu", *_RRELU, dtypes=FULL, seeded=True)
case(
    "rrelu_",
    *_RRELU,
    run=lambda fw, x, *rest: fw.rrelu_(x.clone(), *rest),
    dtypes=FULL,
    seeded=True,
)
case(F + "gumbel_softmax", call(T(3, 5)), call(T(3, 5), 0.5, dim=0), dtypes=FULL, seeded=True)
case(F + "gumbel_softmax", call(T(3, 5), hard=True), dtypes=FULL, **RANDOM)
