"""Activation functions."""

from math import inf, nan
from typing import Any

from tensorplay.testing._table import REALS, T, call, case

X = T(3, 37, low=-7, high=7)
PLAIN = (call(X), call(T()), call(T(0, 2)))
EDGES = call(T(values=[nan, inf, 0.0, -0.0, 3.0, -3.0, 6.0, 100.0, -100.0]))


def functional(names: str) -> str:
    return " ".join(f"nn.functional.{name}" for name in names.split())


_WITH_IN_PLACE = functional(
    "relu relu6 leaky_relu elu celu selu silu mish hardtanh hardsigmoid hardswish"
)
_OTHERS = functional("softplus logsigmoid softsign tanhshrink hardshrink softshrink")
case(f"relu celu selu {_WITH_IN_PLACE} {_OTHERS} nn.functional.gelu", *PLAIN)
case(f"{_WITH_IN_PLACE} {_OTHERS}", EDGES, order=0)
case(_WITH_IN_PLACE, call(X, inplace=True), order=0)
case(functional("relu relu6 hardtanh"), call(X), dtypes=("int64", "int32"))
case(functional("gelu"), call(X, approximate="tanh"))
case(functional("leaky_relu elu celu hardshrink softshrink"), call(X, 1.5))
case(functional("leaky_relu elu celu"), call(T(37), -2.0))
case(functional("hardtanh softplus"), call(X, 1.5, 4.0))
case("threshold nn.functional.threshold", call(X, 1.5, 4.0), dtypes=REALS)
case("prelu", call(T(2, 3, 9), T(3)), call(T(5), T(1)), call(T(2, 4), T()), call(T(), T(1)))
case(functional("glu"), call(T(3, 38)), call(T(4, 3), 0), call(T(0, 2)))
case(
    "softmax log_softmax " + functional("softmax log_softmax softmin"),
    call(T(3, 37), -1),
    call(T(4, 3, 5), 1),
    call(T(), 0),
    call(T(2, 0), 1),
)


def _method(name: str, *calls: call) -> None:
    """PyTorch lacks these methods, so there the in-place function or the plain one stands in."""

    def run(framework: Any, x: Any, *args: Any) -> Any:
        if hasattr(x, name):
            return getattr(x, name)(*args)
        functions = framework.nn.functional
        return (
            functions.elu_(x.clone(), *args)
            if name == "elu"
            else getattr(functions, name)(x, *args)
        )

    case(f"Tensor.{name}", call(X), *calls, run=run)


_method("silu")
_method("mish")
_method("leaky_relu", call(X, 0.3))
_method("hardtanh", call(X, -2.0, 0.5))
_method("elu", call(X, 1.5, 2.0, 0.5))
