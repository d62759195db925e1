"""List the tensors and other values in a checkpoint. No code from the file runs."""

from __future__ import annotations

import argparse
import json
import math
from typing import Any

from tensorplay import Tensor
from tensorplay_serialization._checkpoints import inspect_checkpoint
from tensorplay_serialization._commands.contents import (
    kind,
    mapped,
    named_values,
    nbytes,
    printable,
)
from tensorplay_serialization._errors import brief

_WIDEST_COLUMN = 80


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help="a file, an index or a model's folder")
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")


def _for_json(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_for_json(item) for item in value]
    is_plain = value is None or isinstance(value, str | int)
    return (
        value if is_plain or (isinstance(value, float) and math.isfinite(value)) else brief(value)
    )


def run(args: argparse.Namespace) -> int:
    header = inspect_checkpoint(args.path)
    values = named_values(mapped(args.path, verify=False))
    tensors: dict[str, Any] = {
        name: {"dtype": kind(value), "shape": list(value.shape), "nbytes": nbytes(value)}
        for name, value in values.items()
        if isinstance(value, Tensor)
    }
    others = {name: value for name, value in values.items() if name not in tensors}
    metadata = header.get("metadata") or {}
    elements = sum(math.prod(item["shape"]) for item in tensors.values())
    total = sum(item["nbytes"] for item in tensors.values())
    if args.json:
        report = {
            "format": header["format"],
            "numel": elements,
            "nbytes": total,
            "tensors": tensors,
        }
        for key, items in (("values", others), ("metadata", metadata)):
            report[key] = {name: _for_json(value) for name, value in items.items()}
        print(json.dumps(report, indent=1))
        return 0

    print(f"{header['format']}: {len(tensors):,} tensors, {elements:,} elements, {total:,} bytes")
    rows = [("name", "dtype", "shape", "bytes")] + [
        (printable(name), item["dtype"], str(tuple(item["shape"])), f"{item['nbytes']:,}")
        for name, item in tensors.items()
    ]
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*rows, strict=True)]
    if tensors:
        print()
        for *cells, size in rows:
            print(*map(str.ljust, cells, widths), size.rjust(widths[-1]), sep="  ")
    for title, items in (("values", others), ("metadata", metadata)):
        if items:
            print(f"\n{title}:")
        for name, value in items.items():
            print(printable(f"  {name} = {brief(value)}"))
    return 0
