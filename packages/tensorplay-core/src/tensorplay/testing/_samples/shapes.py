"""Views, copies and joins."""

import tensorplay as tp
from tensorplay.testing._table import ALL, COMPLEX, FULL, T, call, case

SOME = ("float32", "float64", "complex128", "int64", "bool")

case("reshape", call(T(2, 3, 4), (6, -1)), call(T(), (1, 1)), call(T(0, 3), (3, 0)), dtypes=SOME)
case("Tensor.view", call(T(2, 6), 3, 4), run=lambda fw, x, *size: x.contiguous().view(*size))
case(
    "Tensor.view",
    call(T(2, 6), tp.int16),
    run=lambda fw, x, to: x.contiguous().view(to),
    dtypes=FULL,
    order=0,
)
case("Tensor.view_as", call(T(6), T(2, 3, constant=True)))
case("Tensor.reshape_as", call(T(3, 2), T(2, 3, constant=True)))
case("Tensor.expand", call(T(3, 1), 2, -1, 4), call(T(), (2,)), dtypes=SOME)
case("Tensor.expand_as", call(T(3, 1), T(3, 4, constant=True)))
case("permute", call(T(2, 3, 4), (2, 0, -2)), dtypes=SOME)
case("transpose", call(T(2, 3, 4), 0, -1), call(T(), 0, -1))
case("t Tensor.T Tensor.mT Tensor.mH", call(T(2, 3)), dtypes=SOME)
case("unsqueeze", call(T(2, 3), 1), call(T(2, 3), -1), call(T(), 0))
case("squeeze", call(T(1, 3, 1)), call(T(1, 3, 1), 0), call(T(1, 3, 1), (1, 2)))
case("flatten", call(T(2, 3, 4)), call(T(2, 3, 4), 1), call(T()))
case("unflatten", call(T(2, 6), 1, (2, -1)))
case("select", call(T(2, 3, 4), 1, -1))
case("narrow", call(T(5, 3), 0, 1, 3), call(T(5, 3), -1, -2, 2))
case(
    "Tensor.slice",
    call(T(5, 7)),
    run=lambda fw, x: x.slice(1, 1, None, 2) if fw is tp else x[:, 1::2],
)
case("split Tensor.split", call(T(7, 2), 3), call(T(2, 5), [1, 0, 4], 1))
case("split_with_sizes", call(T(2, 5), [2, 3], -1))
case("chunk", call(T(7, 2), 3), call(T(0, 2), 2))
case("unbind", call(T(3, 2)), call(T(3, 2), -1))
case("diagonal", call(T(3, 4)), call(T(3, 2, 4), -1, 2, 0), call(T(2, 2), 5))
case(
    "as_strided",
    call(T(12), (2, 3), (1, 2)),
    call(T(12), (3, 3), (1, 1), 2),
    run=lambda fw, x, *layout: (x + 0).as_strided(*layout),
)
case("real", call(T(3)), dtypes=SOME)
case("imag view_as_real", call(T(2, 3)), dtypes=COMPLEX)
case(
    "view_as_complex",
    call(T(3, 2)),
    run=lambda fw, x: fw.view_as_complex(x.contiguous() + 0),
    dtypes=FULL,
)

case("detach", call(T(3)), order=0)
case(
    "clone Tensor.contiguous",
    call(T(2, 3)),
    call(T(2, 3, 2, 2), memory_format=tp.channels_last),
    dtypes=ALL,
)
case("Tensor.cpu", call(T(3)), data_dependent=True)
case("Tensor.type_as", call(T(3), T(1, dtype="float64")), dtypes=("float32", "int64"))
case(
    "Tensor.bool Tensor.byte Tensor.char Tensor.short Tensor.int Tensor.long",
    call(T(9, low=0)),
    order=0,
)
case("Tensor.half Tensor.bfloat16 Tensor.float Tensor.cfloat", call(T(9)), order=0)
case("Tensor.double Tensor.cdouble", call(T(9)))
case("Tensor.copy_", call(T(3, 4), T(4)), run=lambda fw, x, y: x.clone().copy_(y), dtypes=ALL)
case(
    "fill_", call(T(3, 4), 1), call(T(3), T()), run=lambda fw, x, y: x.clone().fill_(y), dtypes=ALL
)
case("zero_", call(T(3, 4)), run=lambda fw, x: x.clone().zero_())
case("Tensor.resize_", call(T(6)), run=lambda fw, x: x.clone().resize_(4, 2).view(-1)[:6], order=0)

case(
    "cat",
    call([T(2, 3), T(1, 3)]),
    call([T(2, 1), T(0), T(2, 4)], -1),
    call([T(2), T(3, dtype="int64")]),
    dtypes=SOME,
)
case("stack", call([T(2, 3), T(2, 3)], 1), call([T(), T()]), dtypes=SOME)
case("Tensor.repeat", call(T(2, 3), 2, 1, 2), call(T(2), 0), dtypes=SOME)
case("flip", call(T(2, 3, 4), (0, -1)), call(T(3), ()), dtypes=SOME)
case("tril triu", call(T(3, 4)), call(T(2, 4, 3), -1), dtypes=SOME)
