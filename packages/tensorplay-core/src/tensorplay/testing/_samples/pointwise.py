"""Arithmetic, elementary functions, comparisons and bitwise ops."""

from math import inf, nan

from tensorplay.testing._table import (
    ALL,
    COMPLEX,
    FLOATS,
    FULL,
    INEXACT,
    INTEGERS,
    NUMBERS,
    REALS,
    T,
    call,
    case,
    mask,
    positive,
)

UNARY = (call(T(3, 37)), call(T()), call(T(0, 2)))
POSITIVE = (call(positive(3, 37)), call(positive()))
BINARY = (call(T(3, 37), T(3, 37)), call(T(2, 1, 4), T(3, 1)), call(T(3), T()), call(T(0, 2), T(2)))
WITH_NUMBER = (*BINARY, call(T(5), 2), call(T(5), 1.5))
DIVISIONS = (
    call(T(3, 37), positive(3, 37)),
    call(T(2, 1), positive(3)),
    call(T(5), 2),
    call(T(5), 0.7),
)
SPECIAL = T(values=[nan, inf, -inf, 0.0, -0.0, 1.5])
SPECIAL_COLUMN = T(values=[[value] for value in SPECIAL.values])

case("add mul", *WITH_NUMBER, call(T(4), T(4, dtype="int32")), call(2, T(3)), dtypes=ALL)
case("add sub", *WITH_NUMBER, call(T(4), T(4), alpha=3), dtypes=NUMBERS)
case("true_divide div", *DIVISIONS, dtypes=NUMBERS)
case("floor_divide", *DIVISIONS, dtypes=("float32", "float64", *INTEGERS), order=0)
case("remainder fmod", *DIVISIONS, dtypes=("float32", "float64", *INTEGERS))
case(
    "div Tensor.div_",
    *(call(T(9), positive(9), rounding_mode=mode) for mode in ("floor", "trunc")),
    dtypes=("float32", "int64"),
)
case("div", call(T(40, 1, high=40), positive(40), rounding_mode="trunc"), order=0)
case(
    "pow",
    call(positive(7), positive(7)),
    call(2, positive(3)),
    *(call(positive(9), power) for power in (0, 1, 2, 3, 0.5, -1.0)),
    dtypes=NUMBERS,
    tolerance=4,
)
case("neg positive square abs", *UNARY, dtypes=NUMBERS)
case("sign floor ceil trunc round signbit deg2rad rad2deg", *UNARY, dtypes=REALS)
case("round", call(T(37), decimals=2), call(T(37, high=900), decimals=-2), dtypes=FULL)
case("frac frexp", *UNARY)
case("ceil trunc round frac frexp signbit angle", call(SPECIAL), order=0)
case("copysign", *WITH_NUMBER, dtypes=REALS)
case("copysign", call(T(6), SPECIAL), order=0)
case("nextafter", *BINARY)
case("ldexp", *BINARY, call(T(9), T(9, dtype="int32")), order=0, dtypes=NUMBERS, tolerance=2)
case("ldexp", *BINARY, dtypes=FULL)
case("nan_to_num", call(SPECIAL), call(SPECIAL, 1, 2, neginf=-3), order=0, dtypes=INEXACT)
case("nan_to_num", *UNARY, dtypes=(*REALS, "bool"))
case("rsub", *WITH_NUMBER, call(T(4), T(4), alpha=3), dtypes=NUMBERS)
case("float_power", call(positive(7), T(7)), call(2, T(3)), call(positive(3), 1.5), dtypes=NUMBERS)
case("Tensor.float_power_", call(positive(7), T(7)), dtypes=("float64",), order=0)
case("gcd lcm", call(T(37, low=-12, high=12), T(37, low=-12, high=12)), dtypes=INTEGERS)
case(
    "result_type",
    call(T(2), 1.5),
    call(T(), T(2, dtype="int32")),
    call(1j, T(2)),
    dtypes=("float32", "float64", "int32"),
)

case("complex", *BINARY, dtypes=FULL)
case("polar", call(positive(3, 1), T(4)), call(positive(), T()), dtypes=FULL)
case("angle isreal resolve_conj resolve_neg is_conj is_neg", *UNARY, dtypes=ALL)
case("sgn conj conj_physical", *UNARY, dtypes=ALL)
case("addcmul addcdiv", call(T(3, 4), T(4), positive(3, 1), value=2), dtypes=INEXACT, tolerance=2)
case("lerp", call(T(3, 4), T(4), 0.3), call(T(5), T(5), T(5)), dtypes=INEXACT, tolerance=2)

case("sqrt rsqrt reciprocal log log1p log2 log10", *POSITIVE, dtypes=NUMBERS)
case("exp exp2 expm1 sigmoid sin cos tan sinh cosh tanh asinh sinc", *UNARY, dtypes=ALL)
case("atan", *UNARY, dtypes=REALS)
case("asin acos atanh", call(T(37, low=-0.9, high=0.9)))
case("acosh", call(T(37, low=1.1, high=9)), dtypes=REALS)
case("asin acos atan acosh atanh", *UNARY, dtypes=COMPLEX)
case("atan2", *BINARY, dtypes=REALS)
case("hypot logaddexp2", *BINARY)
case("logaddexp", *BINARY, dtypes=INEXACT)
case("sqrt log exp sin cos tanh sigmoid floor abs", call(SPECIAL), order=0)
case("atan2 hypot logaddexp logaddexp2 fmax fmin heaviside", call(SPECIAL_COLUMN, SPECIAL), order=0)

case("eq ne", *WITH_NUMBER, dtypes=ALL)
case("lt le gt ge", *WITH_NUMBER, dtypes=REALS)
case("isnan isinf isfinite", call(SPECIAL), dtypes=INEXACT)
case("isposinf isneginf", call(SPECIAL), call(T(3)))
case("isclose", *BINARY, call(T(9), T(9), atol=2.0), dtypes=NUMBERS)
case("allclose equal", *BINARY[:1], call(T(values=[1, 2]), T(values=[1, 2])), data_dependent=True)
case("where", call(mask(3, 4), T(4), T(3, 1)), call(mask(5), T(5), 2), dtypes=ALL)
case("Tensor.where", call(T(4), mask(3, 4), T(3, 1)))
case("maximum minimum fmax fmin", *BINARY, dtypes=REALS)
case("heaviside", *BINARY, dtypes=REALS, order=0)
case("clamp_min clamp_max", *WITH_NUMBER, dtypes=REALS)
case(
    "clamp",
    call(T(9), 1, 2),
    call(T(9), max=1),
    call(T(9), min=0.5),
    call(T(9), T(9), T(9)),
    dtypes=REALS,
)

case("bitwise_not", *UNARY, dtypes=(*INTEGERS, "bool"))
case("bitwise_and bitwise_or bitwise_xor", *BINARY, call(T(5), 3), dtypes=(*INTEGERS, "bool"))
case("bitwise_left_shift bitwise_right_shift", call(T(9, high=99), positive(9)), dtypes=INTEGERS)
case("logical_not", *UNARY, dtypes=ALL)
case("logical_and logical_or logical_xor", *BINARY, dtypes=(*FLOATS, *INTEGERS, "bool"))
