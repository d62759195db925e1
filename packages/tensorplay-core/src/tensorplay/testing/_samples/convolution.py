"""Convolutions, patches, and normalisation by channel."""

from typing import Any

from tensorplay.testing._table import FLOATS, FULL, INEXACT, T, call, case, positive

F = "nn.functional."
CONVOLVED = {"dtypes": (*FULL, "bfloat16", "complex128", "int64"), "tolerance": 8}


def small(*shape: int) -> T:
    return T(*shape, low=-1.5, high=2)


case(
    "conv1d",
    call(small(2, 3, 11), small(4, 3, 3), small(4), 2, 1),
    call(small(4, 9), small(6, 2, 4), padding="same", groups=2),
    call(small(2, 3, 12), small(3, 1, 3), small(3), dilation=2, groups=3),
    call(small(0, 2, 5), small(3, 2, 2), padding="valid"),
    **CONVOLVED,
)
case(
    "conv2d",
    call(small(2, 3, 6, 5), small(4, 3, 3, 2), small(4), (2, 1), (1, 2)),
    call(small(2, 4, 4, 5), small(3, 4, 1, 1), small(3)),
    call(small(9, 5, 6), small(9, 1, 3, 3), None, 2, 1, groups=9),
    call(small(1, 4, 5, 5), small(2, 2, 2, 3), padding="same", dilation=(1, 2), groups=2),
    **CONVOLVED,
)
case(
    "conv3d", call(small(2, 2, 4, 3, 5), small(3, 2, 2, 3, 2), small(3), (2, 1, 2), 1), **CONVOLVED
)
case(
    "conv_transpose1d",
    call(small(2, 4, 5), small(4, 3, 3), small(6), 3, 1, 2, 2),
    call(small(2, 4), small(2, 3, 2), output_padding=1, dilation=2),
    **CONVOLVED,
)
case(
    "conv_transpose2d",
    call(small(2, 3, 4, 3), small(3, 2, 3, 2), small(2), (2, 3), (1, 0), (1, 2)),
    call(small(1, 3, 3, 4), small(3, 1, 4, 4), None, 2, 1, groups=3),
    **CONVOLVED,
)
case("conv_transpose3d", call(small(1, 2, 3, 2, 3), small(2, 3, 2, 3, 2), None, 2, 1), **CONVOLVED)
case(
    "convolution",
    call(small(2, 2, 5), small(3, 2, 2), small(3), (2,), (1,), (1,), False, (0,), 1),
    call(small(2, 2, 3, 3), small(2, 3, 2, 2), None, (2, 2), (0, 1), (1, 1), True, (1, 0), 2),
    tolerance=8,
)
case("conv_tbc", call(small(6, 2, 3), small(3, 3, 4), small(4), 1), dtypes=FULL, tolerance=8)
case(
    F + "unfold",
    call(T(2, 3, 5, 6), (2, 3), (2, 1), (1, 2), (1, 2)),
    call(T(2, 4, 4), 3),
    dtypes=INEXACT,
)
case(
    F + "fold",
    call(T(2, 12, 20), (5, 6), (2, 3), (2, 1), (1, 2), (1, 2)),
    call(T(9, 4), 4, 3),
    dtypes=INEXACT,
    tolerance=4,
)


def running(channels: int) -> tuple[T, T]:
    return T(channels, constant=True), T(channels, low=0.5, high=2, constant=True)


def updating(name: str, first: int) -> Any:
    """Also returns the running statistics, which are the arguments from ``first``."""

    def run(framework: Any, *args: Any, **kwargs: Any) -> Any:
        module = framework.nn.functional if name.startswith(F) else framework
        result = getattr(module, name.removeprefix(F))(*args, **kwargs)
        if any(getattr(each, "requires_grad", False) for each in args):
            return result  # they vary with the input, but have no gradient
        return result, [each for each in args[first : first + 2] if each is not None]

    return run


NORMALISED = {"dtypes": FLOATS, "tolerance": 4}
case(
    F + "batch_norm",
    call(T(3, 4, 5, 7), *running(4), T(4), T(4), True, 0.3),
    call(T(6, 11), None, None, T(11), training=True),
    call(T(2, 3, 4), *running(3), T(3), T(3), eps=0.1),
    call(T(0, 3, 4), *running(3), training=True),
    run=updating(F + "batch_norm", 1),
    **NORMALISED,
)
case(
    F + "instance_norm",
    call(T(3, 4, 9), *running(4), T(4), T(4), True, 0.3),
    call(T(2, 3, 2, 3), *running(3), None, T(3), False),
    call(T(2, 3, 5)),
    run=updating(F + "instance_norm", 1),
    **NORMALISED,
)
case(
    "batch_norm instance_norm",
    call(T(3, 2, 5), T(2), T(2), *running(2), True, 0.2, 1e-3, False),
    **NORMALISED,
)
case(
    "native_batch_norm",
    call(T(3, 2, 5), T(2), T(2), *running(2), True, 0.2, 1e-3),
    call(T(3, 2), None, None, *running(2), False, 0.2, 1e-3),
    order=0,
    **NORMALISED,
)
case(
    "batch_norm_update_stats",
    call(T(4, 3, 2), *running(3), 0.4),
    run=updating("batch_norm_update_stats", 1),
    order=0,
    **NORMALISED,
)
case(
    f"group_norm {F}group_norm",
    call(T(2, 6, 3, 4), 2, T(6), T(6)),
    call(T(3, 10), 2, positive(10), eps=0.1),
    **NORMALISED,
)
case("native_group_norm", call(T(2, 4, 3), T(4), T(4), 2, 4, 3, 2, 1e-3), **NORMALISED)
case("layer_norm", call(T(3, 2, 5), (2, 5), T(2, 5), None, 1e-3), **NORMALISED)
case("native_layer_norm", call(T(3, 5), (5,), T(5), None, 1e-3), order=0, **NORMALISED)
case(
    F + "local_response_norm",
    call(T(2, 5, 3), 3, 0.5),
    call(T(2, 3, 2, 2), 8, 0.3, 0.5, 2.0),
    dtypes=FULL,
)
