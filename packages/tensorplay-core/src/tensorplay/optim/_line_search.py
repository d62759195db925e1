"""A line search for the strong Wolfe conditions (Nocedal and Wright, algorithms 3.5 and 3.6)."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from tensorplay import Tensor

_DECREASE = 1e-4
_CURVATURE = 0.9
_SMALLEST_MOVE = 1e-9


class Point(NamedTuple):
    """The objective at a distance `t` along the line."""

    t: float
    loss: float
    slope: float
    grad: Tensor


def _cubic_minimum(a: Point, b: Point, lower: float, upper: float) -> float:
    """Where the cubic through two points is least within the bounds, or else their middle."""
    try:
        bend = a.slope + b.slope - 3 * (a.loss - b.loss) / (a.t - b.t)
        root = math.copysign(math.sqrt(bend * bend - a.slope * b.slope), b.t - a.t)
        t = b.t - (b.t - a.t) * (b.slope + root - bend) / (b.slope - a.slope + 2 * root)
    except (ValueError, ZeroDivisionError):
        t = math.nan
    return (lower + upper) / 2 if math.isnan(t) else min(max(t, lower), upper)


def strong_wolfe(
    evaluate: Callable[[float], Point], start: Point, t: float, reach: float, retries: int
) -> Point:
    """A point where the loss has fallen and the slope has flattened enough, or the best found.

    It tries `t` and at most `retries` more. No parameter moves further than `reach` per unit.
    """

    def too_high(point: Point) -> bool:
        return not point.loss <= start.loss + _DECREASE * point.t * start.slope

    def flat(point: Point) -> bool:
        return abs(point.slope) <= -_CURVATURE * start.slope

    # Stride outwards until two points enclose a minimum.
    behind, point, tries = start, evaluate(t), 0
    while tries < retries:
        if too_high(point) or (tries > 1 and point.loss >= behind.loss):
            break
        if flat(point):
            return point
        if point.slope >= 0:
            break
        t = _cubic_minimum(behind, point, point.t + 0.01 * (point.t - behind.t), 10 * point.t)
        behind, point, tries = point, evaluate(t), tries + 1
    else:
        behind = start

    # Narrow them down.
    best, other = (point, behind) if point.loss < behind.loss else (behind, point)
    crept = False
    for _ in range(tries, retries):
        lower, upper = sorted((best.t, other.t))
        if (upper - lower) * reach < _SMALLEST_MOVE:
            break
        t, margin = _cubic_minimum(best, other, lower, upper), 0.1 * (upper - lower)
        # A guess beside an end gains little, so two in a row are not allowed.
        inside = min(max(t, lower + margin), upper - margin)
        crept = inside != t and lower < t < upper and not crept
        point = evaluate(t if crept else inside)
        if too_high(point) or point.loss >= best.loss:
            best, other = (point, best) if point.loss < best.loss else (best, point)
        elif flat(point):
            return point
        else:
            best, other = point, best if point.slope * (other.t - best.t) >= 0 else other
    return best
