"""Losses, distances, embeddings and attention."""

from typing import Any

from tensorplay.testing._table import FULL, T, call, case, index, mask, positive

F = "nn.functional."


def chance(*shape: int) -> T:
    return T(*shape, low=0.05, high=0.95)


def integers(values: Any) -> T:
    return T(values=values, dtype="int64")


SIGNS = T(values=[1, -1, -1, 1], constant=True)
WEIGHTS = T(4, low=0.5, constant=True)

case(
    f"{F}mse_loss {F}l1_loss {F}smooth_l1_loss {F}huber_loss",
    call(T(3, 4), T(3, 4)),
    call(T(5), T(5), reduction="none"),
    call(T(2, 3), T(3), reduction="sum"),
    tolerance=2,
)
case(f"{F}mse_loss {F}l1_loss {F}huber_loss", call(T(4), T(4), weight=WEIGHTS), tolerance=2)
case(F + "smooth_l1_loss", call(T(9), T(9), beta=2.5), call(T(9), T(9), beta=0.0), tolerance=2)
case(F + "huber_loss", call(T(9), T(9), "none", 2.5), tolerance=2)
case(
    F + "binary_cross_entropy",
    call(chance(3, 4), chance(3, 4)),
    call(chance(3, 4), chance(3, 4), WEIGHTS, reduction="none"),
    tolerance=2,
)
case(
    F + "binary_cross_entropy_with_logits",
    call(T(3, 4), chance(3, 4)),
    call(T(3, 4), chance(3, 4), WEIGHTS, reduction="none", pos_weight=WEIGHTS),
    tolerance=4,
)
case(
    "binary_cross_entropy_with_logits",
    call(T(4), chance(4), None, WEIGHTS, 2),
    call(T(4), chance(4)),
    tolerance=4,
)
case(
    F + "multilabel_soft_margin_loss",
    call(T(3, 4), chance(3, 4)),
    call(T(3, 4), chance(3, 4), WEIGHTS, reduction="none"),
    tolerance=2,
)
case(f"{F}soft_margin_loss {F}hinge_embedding_loss", call(T(3, 4), SIGNS), tolerance=2)
case("hinge_embedding_loss", call(T(4), SIGNS, 2.0, 1), call(T(4), SIGNS))
case(
    F + "kl_div",
    call(T(3, 4), chance(3, 4), reduction="batchmean"),
    call(T(3, 4), T(4, high=0), reduction="none", log_target=True),
    tolerance=2,
)
case("kl_div", call(T(4), chance(4), 2), call(T(4), chance(4)), tolerance=2)
case(
    F + "poisson_nll_loss",
    call(T(3, 4), positive(3, 4)),
    call(positive(9), positive(9), False, True, reduction="none"),
    tolerance=4,
)
case("poisson_nll_loss", call(T(4), positive(4), True, True, 1e-8, 2), tolerance=4)
case(
    F + "gaussian_nll_loss",
    *(call(T(3, 4), T(3, 4), var) for var in (positive(3, 4), positive(3), positive(1, 4), 0.7)),
    call(T(4), T(4), positive(4), True, reduction="none"),
    tolerance=4,
)
case(f"{F}margin_ranking_loss margin_ranking_loss", call(T(4), T(4), SIGNS, 0.5), tolerance=2)
case(
    f"{F}cosine_embedding_loss cosine_embedding_loss",
    call(T(4, 3), T(4, 3), SIGNS, -0.5),
    call(T(3), T(3), integers(1)),
    tolerance=2,
)
case(
    f"{F}triplet_margin_loss triplet_margin_loss",
    call(T(4, 3), T(4, 3), T(4, 3)),
    call(T(4, 3), T(4, 3), T(1, 3), 2.0, 3.0, swap=True),
    tolerance=4,
)
case(
    F + "triplet_margin_with_distance_loss",
    call(T(4, 3), T(4, 3), T(4, 3), swap=True),
    call(T(4, 3), T(4, 3), T(4, 3), distance_function=lambda a, b: (a * b).sum(1), margin=3.0),
    tolerance=4,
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
case(
    F + "multi_margin_loss",
    call(T(6, 4), index(6, high=4)),
    call(T(6, 4), index(6, high=4), 2, 0.5, WEIGHTS, reduction="none"),
    call(T(4), index(high=4), reduction="none"),
    dtypes=FULL,
)
case(
    F + "multilabel_margin_loss",
    call(T(4, 4), integers([[3, 0, -1, 1], [-1, 2, 0, 0], [1, 1, 2, -1], [0, 1, 2, 3]])),
    call(T(3), integers([2, -1, 0]), reduction="none"),
    dtypes=FULL,
)
case(
    F + "linear_cross_entropy",
    call(T(6, 3), T(4, 3), index(6, high=4), linear_bias=T(4), weight=WEIGHTS, ignore_index=1),
    call(T(6, 3), T(4, 2, 3), index(6, 2, high=4), reduction="none", label_smoothing=0.1),
    call(T(3), T(4, 3), chance(4)),
    dtypes=FULL,
    tolerance=2,
)
_LABELS = integers([[1, 2, 2], [3, 1, 0], [0, 0, 0]])
case(
    F + "ctc_loss",
    call(T(7, 3, 4), _LABELS, [7, 5, 6], [3, 2, 0]),
    call(T(7, 2, 4), integers([0, 0, 1, 2]), integers([7, 4]), integers([3, 1]), 3, "none"),
    call(T(3, 3, 4), _LABELS, (3, 3, 3), (3, 2, 0), reduction="sum", zero_infinity=True),
    call(T(30, 4), index(11, low=1, high=4), integers(30), integers(11), reduction="none"),
    run=lambda fw, x, *args, **kw: fw.nn.functional.ctc_loss(x.log_softmax(-1), *args, **kw),
    dtypes=FULL,
    order=1,
)
case("ctc_loss", call(T(7, 3, 4, high=0), _LABELS, [7, 5, 6], [3, 2, 0]), dtypes=FULL, order=0)

case(
    "cosine_similarity",
    call(T(3, 4), T(3, 4)),
    call(T(2, 3, 4), T(1, 4), 1),
    call(T(3, 4), T(4), 0),
    call(T(), T(), 0),
    tolerance=2,
)
case("pairwise_distance", call(T(3, 4), T(4)), call(T(3, 4), T(3, 4), 3.0, 0.1, True), tolerance=2)
_ORDERS = (0.0, 0.5, 1.0, 2.0, 3.0, float("inf"))
case(
    "cdist",
    *(call(T(2, 1, 3, 5), T(2, 4, 5), p) for p in _ORDERS),
    call(T(2, 3), T(140, 3), 1.0),
    call(T(2, 3, 5), T(30, 5)),
    call(T(3, 0), T(2, 0)),
    dtypes=FULL,
    order=1,
    tolerance=4,
)
case("cdist", call(T(3, 5), T(4, 5), compute_mode="use_mm_for_euclid_dist"), dtypes=FULL)
case(
    "pdist",
    *(call(T(5, 3), p) for p in _ORDERS),
    call(T(1, 3)),
    call(T(133, 2)),
    dtypes=FULL,
    order=1,
    tolerance=2,
)

case(F + "embedding", call(index(2, 5, high=6), T(6, 3)))
case(
    F + "embedding",
    call(index(9, high=4), T(4, 3), padding_idx=1, scale_grad_by_freq=True),
    call(index(2, 3, high=4), T(4, 3), max_norm=2.0, norm_type=1.0),
    order=0,
)
case("embedding", call(T(6, 3), index(2, 5, high=6)))
case("embedding_renorm_", call(T(6, 3), index(4, high=6), 2.0, 2.0), order=0)
_OFFSETS = integers([0, 3, 3, 7])
case(
    F + "embedding_bag",
    *(call(index(9, high=6), T(6, 3), _OFFSETS, mode=mode) for mode in ("sum", "mean", "max")),
    call(index(3, 4, high=6), T(6, 3), mode="sum", per_sample_weights=T(3, 4)),
    call(index(7, high=6), T(6, 3), _OFFSETS, include_last_offset=True),
    call(index(0, high=1), T(2, 3), index(0, high=1)),
    *(call(index(4, 2, high=3), T(3, 2), mode=mode, padding_idx=-1) for mode in ("mean", "max")),
    tolerance=2,
)
case(
    "embedding_bag",
    call(T(6, 3), index(9, high=6), _OFFSETS, False, 1),
    run=lambda fw, *args: fw.embedding_bag(*args)[:3],
    tolerance=2,
)

case(
    F + "scaled_dot_product_attention",
    call(T(2, 3, 5, 4), T(2, 3, 7, 4), T(2, 3, 7, 6)),
    call(T(1, 2, 6, 4), T(1, 2, 6, 4), T(1, 2, 6, 4), is_causal=True),
    call(T(2, 5, 4), T(2, 7, 4), T(2, 7, 4), mask(5, 7), scale=0.3),
    call(T(1, 2, 3, 4), T(1, 2, 5, 4), T(1, 2, 5, 4), T(3, 5)),
    call(T(1, 4, 3, 4), T(1, 2, 5, 4), T(1, 2, 5, 4), enable_gqa=True),
    tolerance=8,
)
case(F + "one_hot", call(index(2, 3, high=4), 5), call(index(0, high=1), 2), dtypes=("int64",))
case(F + "one_hot", call(index(5, high=4)), dtypes=("int64",), data_dependent=True)
