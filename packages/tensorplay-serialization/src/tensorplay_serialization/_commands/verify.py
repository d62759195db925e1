"""Check each checkpoint's checksums, and that it loads. The status is 1 if any fails."""

from __future__ import annotations

import argparse
import os

from tqdm import tqdm

from tensorplay_serialization._checkpoints import inspect_checkpoint
from tensorplay_serialization._commands.contents import FAILURES, mapped, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="path", help="a file, index or model's folder")
    parser.add_argument("--strict", action="store_true", help="also fail a file without checksums")


def _verdict(path: str, strict: bool) -> tuple[bool, str]:
    try:
        is_covered = inspect_checkpoint(path, verify_checksums=True)["checksums_verified"]
        mapped(path, verify=False)
    except FAILURES as error:
        return False, str(error).removeprefix(f"{path}: ")
    if is_covered:
        return True, "every checksum matches"
    return not strict, "it loads, but some or all of its data have no checksum"


def run(args: argparse.Namespace) -> int:
    for path in args.paths:
        os.stat(path)  # A mistyped name is not a damaged file.
    failed = False
    for path in tqdm(args.paths, "verifying", unit="file", leave=False, disable=None):
        passed, reason = _verdict(path, args.strict)
        failed |= not passed
        tqdm.write(printable(f"{path}: {'ok' if passed else 'FAILED'}: {reason}"))
    return int(failed)
