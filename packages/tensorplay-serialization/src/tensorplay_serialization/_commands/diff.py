"""Compare two checkpoints, name by name. The status is 0 if they agree and 1 if they differ."""

from __future__ import annotations

import argparse
import math
from typing import Any

import tensorplay as tp
from tensorplay import Tensor
from tensorplay_serialization._commands import contents
from tensorplay_serialization._commands.contents import kind, printable
from tensorplay_serialization._errors import brief


def tolerance(text: str) -> float:
    if not 0 <= (value := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a finite number from 0 up, but got {text}")
    return value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("first")
    parser.add_argument("second")
    parser.add_argument("--atol", type=tolerance, default=0, help="absolute tolerance; default: 0")
    parser.add_argument("--rtol", type=tolerance, default=0, help="relative to second; default: 0")
    parser.add_argument("--ignore-dtype", action="store_true", help="compare only the values")


def _described(value: Any) -> str:
    return f"{kind(value)} {tuple(value.shape)}" if isinstance(value, Tensor) else brief(value)


def _value_difference(first: Tensor, second: Tensor, args: argparse.Namespace) -> str | None:
    count, largest = 0, 0.0
    wide = tp.complex128 if first.is_complex() or second.is_complex() else tp.float64
    are_integers = not any(t.is_floating_point() or t.is_complex() for t in (first, second))
    dense = (contents.blocks(tensor.detach().to_dense()) for tensor in (first, second))
    for a, b in zip(*dense, strict=True):
        x, y = a.to(wide), b.to(wide)
        differs = ~tp.isclose(x, y, args.rtol, args.atol, equal_nan=True)
        if are_integers and not (args.rtol or args.atol):  # float64 rounds large ones
            differs |= a.long() != b.long()
        if found := int(differs.sum()):
            gap = float((x - y)[differs].abs().max())
            count, largest = count + found, gap if math.isnan(gap) else max(largest, gap)
    if not count:
        return None
    return f"{count:,} of {first.numel():,} elements differ, by up to {largest:.3g}"


def _difference(first: Any, second: Any, args: argparse.Namespace) -> str | None:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        is_alike = kind(first) == kind(second) or args.ignore_dtype
        if is_alike and (first.shape, first.is_meta) == (second.shape, second.is_meta):
            return None if first.is_meta else _value_difference(first, second, args)
    elif not isinstance(first, Tensor) and not isinstance(second, Tensor):
        a, b = (item.tolist() if hasattr(item, "tolist") else item for item in (first, second))
        if a == b or (a != a and b != b):
            return None
    return f"{_described(first)} against {_described(second)}"


def run(args: argparse.Namespace) -> int:
    paths = args.first, args.second
    first, second = (contents.named_values(contents.mapped(path, verify=True)) for path in paths)
    sizes = {name: contents.nbytes(item) for name, item in first.items() if tp.is_tensor(item)}
    names, count = first | second, 0
    with contents.progress("comparing", sum(sizes.values())) as bar:
        for name in names:
            if name in first and name in second:
                difference = _difference(first[name], second[name], args)
            else:
                difference = f"only in {paths[name in second]}"
            if difference:
                count += 1
                bar.write(printable(f"{name}: {difference}"))
            bar.update(sizes.get(name, 0))
    print(f"{count:,} of {len(names):,} values differ")
    return int(count > 0)
