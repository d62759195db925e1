"""The older ways to name a loss's reduction, which libraries import from this path."""

from __future__ import annotations

import warnings

from tensorplay._ops._loss_reduction import REDUCTIONS, _checked


def get_enum(reduction: str) -> int:
    return REDUCTIONS.index(_checked(reduction))


def legacy_get_string(
    size_average: bool | None, reduce: bool | None, emit_warning: bool = True
) -> str:
    reduction = "mean" if size_average is None or size_average else "sum"
    reduction = reduction if reduce is None or reduce else "none"
    if emit_warning:
        advice = f"size_average and reduce are deprecated; use reduction='{reduction}'"
        warnings.warn(advice, stacklevel=3)
    return reduction


def legacy_get_enum(
    size_average: bool | None, reduce: bool | None, emit_warning: bool = True
) -> int:
    return get_enum(legacy_get_string(size_average, reduce, emit_warning))
