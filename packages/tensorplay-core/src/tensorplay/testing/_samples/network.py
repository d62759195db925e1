"""Matrix products and the layers of networks."""

from tensorplay.testing._table import FULL, INEXACT, T, call, case, index, mask, positive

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

case(f"relu {F}relu {F}silu {F}gelu {F}leaky_relu {F}elu {F}softplus", call(T(3, 37)), call(T()))
case(F + "gelu", call(T(3, 37), approximate="tanh"))
for _name in ("silu", "leaky_relu"):
    case(
        f"Tensor.{_name}",
        call(T(9)),
        run=lambda fw, x, name=_name: getattr(
            x, name, lambda: getattr(fw.nn.functional, name)(x)
        )(),
    )
case(
    f"softmax log_softmax {F}softmax {F}log_softmax",
    call(T(3, 37), -1),
    call(T(4, 3, 5), 1),
    call(T(), 0),
    call(T(2, 0), 1),
)
case(
    F + "layer_norm",
    call(T(3, 37), (37,), T(37), T(37)),
    call(T(2, 3, 4), (3, 4)),
    call(T(4, 5), (5,), bias=T(5)),
    tolerance=4,
)
case("rms_norm", call(T(3, 37), (37,), T(37), 1e-5), tolerance=2)
case(F + "dropout", call(T(5, 9), 0.3), call(T(4), 1.0), call(T(4), training=False), seeded=True)
case(
    F + "embedding",
    call(index(2, 5, high=6), T(6, 3)),
    call(index(9, high=4), T(4, 3), padding_idx=1, scale_grad_by_freq=True),
    order=0,
)
case(F + "embedding", call(index(2, 5, high=6), T(6, 3)))
case(
    F + "scaled_dot_product_attention",
    call(T(2, 3, 5, 4), T(2, 3, 7, 4), T(2, 3, 7, 6)),
    call(T(1, 2, 6, 4), T(1, 2, 6, 4), T(1, 2, 6, 4), is_causal=True),
    call(T(2, 5, 4), T(2, 7, 4), T(2, 7, 4), mask(5, 7), scale=0.3),
    call(T(1, 2, 3, 4), T(1, 2, 5, 4), T(1, 2, 5, 4), T(3, 5)),
    call(T(1, 4, 3, 4), T(1, 2, 5, 4), T(1, 2, 5, 4), enable_gqa=True),
    tolerance=8,
)

case(
    f"{F}mse_loss {F}l1_loss",
    call(T(3, 4), T(3, 4)),
    call(T(5), T(5), reduction="none"),
    tolerance=2,
)
case(
    f"{F}cross_entropy {F}nll_loss",
    call(T(6, 5), index(6, high=5)),
    call(T(6, 5), index(6, high=5), T(5, low=0.5, constant=True), ignore_index=2),
    call(T(2, 5, 3), index(2, 3, high=5), reduction="none"),
    call(T(5), index(high=5), reduction="sum"),
    tolerance=2,
)
case(
    F + "cross_entropy",
    call(
        T(6, 5), index(6, high=5), T(5, low=0.5, constant=True), ignore_index=1, label_smoothing=0.2
    ),
    call(T(6, 5), positive(6, 5), label_smoothing=0.1),
    dtypes=FULL,
)
