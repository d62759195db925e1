"""Window functions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorplay as tp
from tensorplay._C import Tensor
from tensorplay._dtypes import arithmetic_dtype
from tensorplay._ops.creation import finish
from tensorplay._registry import op
from tensorplay._types import Device, DType, Layout

#: Gets each point's distance from the middle, and the distance between the two ends.
Curve = Callable[[Tensor, int], Tensor]

_HANN, _BLACKMAN = (0.5, 0.5), (0.42, 0.5, 0.08)
_NUTTALL = (0.3635819, 0.4891775, 0.1365995, 0.0106411)


def _sample(curve: Curve, length: int, sym: bool, dtype: DType, device: Device | None) -> Tensor:
    """A periodic window is a symmetric one that is one point longer, without its last point."""
    span = max(length - 1, 0) if sym or length == 1 else length
    points = tp.arange(length, dtype=arithmetic_dtype(dtype), device=device)
    return curve(points - span / 2, span).to(dtype)


def _cosines(weights: Sequence[float]) -> Curve:
    def curve(offsets: Tensor, span: int) -> Tensor:
        if not span:
            return tp.ones_like(offsets)
        angles, total = offsets * (2 * math.pi / span), tp.zeros_like(offsets)
        for harmonic, weight in reversed(list(enumerate(weights))):
            total = total + (angles * harmonic).cos() * weight
        return total

    return curve


def _triangle(offsets: Tensor, span: int) -> Tensor:
    return 1 - offsets.abs() * 2 / max(span, 1)


def _kaiser(beta: float) -> Curve:
    def curve(offsets: Tensor, span: int) -> Tensor:
        heights = (1 - (offsets * 2 / max(span, 1)).square()).clamp(min=0).sqrt() * abs(beta)
        peak = offsets.new_full((), abs(beta))
        # The scaled Bessel function does not overflow.
        return tp.special.i0e(heights) / tp.special.i0e(peak) * (heights - peak).exp()

    return curve


def _signal_window(
    curve: Curve,
    M: int,
    sym: bool,
    dtype: DType | None,
    layout: Layout | None,
    device: Device | None,
    requires_grad: bool,
) -> Tensor:
    dtype = dtype or tp.get_default_dtype()
    if M < 0 or dtype not in (tp.float32, tp.float64):
        raise ValueError(f"expected M >= 0 and float32 or float64, but got M={M} and {dtype}")
    if layout not in (None, tp.strided):
        raise ValueError(f"a window is a strided tensor, but got layout {layout}")
    return finish(_sample(curve, M, sym, dtype, device), layout, requires_grad, False)


def _declare_signal_window(name: str, curve: Curve, summary: str) -> None:
    def window(
        M: int,
        *,
        sym: bool = True,
        dtype: DType | None = None,
        layout: Layout | None = None,
        device: Device | None = None,
        requires_grad: bool = False,
    ) -> Tensor:
        return _signal_window(curve, M, sym, dtype, layout, device, requires_grad)

    window.__doc__ = f"{summary}. It is symmetric if ``sym``, and otherwise periodic."
    op(namespace="signal.windows", name=name)(window)


_declare_signal_window("bartlett", _triangle, "A triangle that falls to zero at both ends")
_declare_signal_window("blackman", _cosines(_BLACKMAN), "The Blackman window")
_declare_signal_window("hamming", _cosines((0.54, 0.46)), "The Hamming window")
_declare_signal_window("hann", _cosines(_HANN), "A raised cosine that falls to zero at both ends")
_declare_signal_window("nuttall", _cosines(_NUTTALL), "Nuttall's four-term Blackman-Harris window")
_declare_signal_window(
    "cosine", lambda offsets, span: (offsets * (math.pi / (span + 1))).cos(), "One arch of a cosine"
)


@op(namespace="signal.windows")
def exponential(
    M: int,
    *,
    center: float | None = None,
    tau: float = 1.0,
    sym: bool = True,
    dtype: DType | None = None,
    layout: Layout | None = None,
    device: Device | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """``exp(-abs(n - center) / tau)``. Only a window that is not ``sym`` takes a center."""
    if tau <= 0:
        raise ValueError(f"tau must be positive, but got {tau}")
    if sym and center is not None:
        raise ValueError(f"a symmetric window takes no center, but got {center}")

    def curve(offsets: Tensor, span: int) -> Tensor:
        return ((offsets if center is None else offsets + (span / 2 - center)).abs() / -tau).exp()

    return _signal_window(curve, M, sym, dtype, layout, device, requires_grad)


@op(namespace="signal.windows")
def gaussian(
    M: int,
    *,
    std: float = 1.0,
    sym: bool = True,
    dtype: DType | None = None,
    layout: Layout | None = None,
    device: Device | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """A bell curve with a peak of 1 and a standard deviation of ``std`` points."""
    if std <= 0:
        raise ValueError(f"std must be positive, but got {std}")
    curve = lambda offsets, span: ((offsets / std).square() * -0.5).exp()
    return _signal_window(curve, M, sym, dtype, layout, device, requires_grad)


@op(namespace="signal.windows")
def general_cosine(
    M: int,
    *,
    a: Any,
    sym: bool = True,
    dtype: DType | None = None,
    layout: Layout | None = None,
    device: Device | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """A sum of harmonics that all peak in the middle, with the weights ``a``."""
    if not hasattr(a, "__iter__"):
        raise TypeError(f"the coefficients must be a list or a tuple, but got {a!r}")
    if not (weights := [float(weight) for weight in a]):
        raise ValueError("the coefficients cannot be empty")
    return _signal_window(_cosines(weights), M, sym, dtype, layout, device, requires_grad)


@op(namespace="signal.windows")
def general_hamming(
    M: int,
    *,
    alpha: float = 0.54,
    sym: bool = True,
    dtype: DType | None = None,
    layout: Layout | None = None,
    device: Device | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """``general_cosine`` with the weights ``alpha`` and ``1 - alpha``."""
    return _signal_window(
        _cosines((alpha, 1 - alpha)), M, sym, dtype, layout, device, requires_grad
    )


@op(namespace="signal.windows")
def kaiser(
    M: int,
    *,
    beta: float = 12.0,
    sym: bool = True,
    dtype: DType | None = None,
    layout: Layout | None = None,
    device: Device | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """The Kaiser window, which narrows as ``beta`` grows."""
    if beta < 0:
        raise ValueError(f"beta must be non-negative, but got {beta}")
    return _signal_window(_kaiser(beta), M, sym, dtype, layout, device, requires_grad)


def _window(
    curve: Curve, length: int, periodic: bool, dtype: DType | None, device: Device | None
) -> Tensor:
    dtype = dtype or tp.get_default_dtype()
    if length < 0 or not dtype.is_floating_point:
        raise RuntimeError(
            f"expected window_length >= 0 and a floating point dtype, but got {length} and {dtype}"
        )
    return _sample(curve, length, not periodic, dtype, device)


def _declare_window(name: str, curve: Curve) -> None:
    def window(
        window_length: int,
        periodic: bool = True,
        *,
        dtype: DType | None = None,
        layout: Layout | None = None,
        device: Device | None = None,
        requires_grad: bool = False,
        pin_memory: bool = False,
    ) -> Tensor:
        made = _window(curve, window_length, periodic, dtype, device)
        return finish(made, layout, requires_grad, pin_memory)

    window.__doc__ = f"``signal.windows.{name}``, periodic by default."
    op(name=f"{name}_window")(window)


_declare_window("bartlett", _triangle)
_declare_window("blackman", _cosines(_BLACKMAN))
_declare_window("hann", _cosines(_HANN))


@op()
def hamming_window(
    window_length: int,
    periodic: bool = True,
    alpha: float = 0.54,
    beta: float = 0.46,
    *,
    dtype: DType | None = None,
    layout: Layout | None = None,
    device: Device | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """``alpha`` plus ``beta`` times one period of a cosine that peaks in the middle."""
    made = _window(_cosines((alpha, beta)), window_length, periodic, dtype, device)
    return finish(made, layout, requires_grad, pin_memory)


@op()
def kaiser_window(
    window_length: int,
    periodic: bool = True,
    beta: float = 12.0,
    *,
    dtype: DType | None = None,
    layout: Layout | None = None,
    device: Device | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """``signal.windows.kaiser``, periodic by default."""
    made = _window(_kaiser(beta), window_length, periodic, dtype, device)
    return finish(made, layout, requires_grad, pin_memory)
