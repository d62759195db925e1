"""Orthogonal polynomials. As in PyTorch, they have no derivatives."""

from __future__ import annotations

from tensorplay._C import Op, Tensor
from tensorplay._families import INT_TO_FLOAT, pointwise
from tensorplay._ops._elementwise import as_inexact
from tensorplay._registry import op
from tensorplay._types import Operand

_floating = pointwise(INT_TO_FLOAT)
_DEGREE = "``n`` is rounded toward zero, and a negative degree gives 0."


@op(_floating, differentiable=0)
def _chebyshev(x: Operand, n: Operand, slope: float, intercept: float) -> Tensor:
    """The kinds share a recurrence, and differ in degree 1: ``slope * x + intercept``."""


@op(_floating, differentiable=0)
def _hermite(x: Operand, n: Operand, scale: float) -> Tensor:
    """The polynomial of degree 1 is ``scale * x``."""


def _declare(name: str, summary: str, primitive: Op[Tensor], *constants: float) -> None:
    def polynomial(x: Operand, n: Operand) -> Tensor:
        if not name.startswith("shifted"):
            return primitive(x, n, *constants)
        dtype, (point, degree) = as_inexact(x, n)
        return primitive(2 * point - 1, degree, *constants).to(dtype)

    polynomial.__doc__ = f"{summary} of degree ``n`` at ``x``.\n\n    {_DEGREE}\n    "
    op(namespace="special", name=name)(polynomial)


for _letter, _kind, _line in (
    ("t", "first", (1, 0)),
    ("u", "second", (2, 0)),
    ("v", "third", (2, -1)),
    ("w", "fourth", (2, 1)),
):
    _name, _summary = f"chebyshev_polynomial_{_letter}", f"The {_kind}-kind Chebyshev polynomial"
    _declare(_name, _summary, _chebyshev, *_line)
    _declare(f"shifted_{_name}", f"{_summary} on [0, 1],", _chebyshev, *_line)
_declare("hermite_polynomial_h", "The physicists' Hermite polynomial", _hermite, 2)
_declare("hermite_polynomial_he", "The probabilists' Hermite polynomial", _hermite, 1)


@op(_floating, namespace="special", differentiable=0)
def laguerre_polynomial_l(x: Operand, n: Operand) -> Tensor:
    """The Laguerre polynomial of degree ``n`` at ``x``."""


@op(_floating, namespace="special", differentiable=0)
def legendre_polynomial_p(x: Operand, n: Operand) -> Tensor:
    """The Legendre polynomial of degree ``n`` at ``x``."""
