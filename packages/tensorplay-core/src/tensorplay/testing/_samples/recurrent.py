"""Recurrent cells and layers."""

from typing import Any

from tensorplay.testing._table import FULL, T, call, case

BATCH_SIZES = T(values=[3, 2, 2], dtype="int64")


def _weights(gates: int, features: int, bias: bool = True) -> list[T]:
    shapes = [(2 * gates, features), (2 * gates, 2)] + [(2 * gates,)] * 2 * bias
    return [T(*shape, low=-1, high=1) for shape in shapes]


def _state(gates: int, *shape: int) -> Any:
    return (T(*shape), T(*shape)) if gates == 4 else T(*shape)


for name, gates in {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}.items():
    case(
        f"{name}_cell",
        call(T(3, 4), _state(gates, 3, 2), *_weights(gates, 4)),
        call(T(1, 3), _state(gates, 1, 2), *_weights(gates, 3, bias=False)),
        dtypes=(*FULL, "bfloat16"),
        tolerance=8,
    )
    two_layers = _weights(gates, 1, bias=False) + _weights(gates, 2, bias=False)
    two_ways = _weights(gates, 1) + _weights(gates, 1)
    case(
        name,
        call(T(2, 3, 1), _state(gates, 2, 2, 2), two_layers, False, 2, 0.0, True, False, True),
        call(T(7, 1), BATCH_SIZES, _state(gates, 2, 3, 2), two_ways, True, 1, 0.0, True, True),
        dtypes=FULL,
        data_dependent=True,
        tolerance=8,
    )
