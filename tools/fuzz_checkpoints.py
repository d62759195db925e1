"""Feed mutated checkpoints to each parser, looking for a crash, a hang or a runaway allocation.

A parser may load its input or refuse it; any other outcome is a finding. Case N of a target depends
only on --seed and N. The input being tried is kept on disk, so that it outlives a crash. Needs a
Unix system and NumPy.
"""

import argparse
import collections
import faulthandler
import io
import json
import pickle
import random
import resource
import shutil
import struct
import sys
import tarfile
import tempfile
import time
import traceback
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import tensorplay as tp
from tensorplay import serialization

HANG_SECONDS = 20
MEMORY_ALLOWANCE = 1 << 30
# RuntimeError is how a tensor refuses a shape, and how a load refuses a device.
REFUSALS = (ValueError, RuntimeError, pickle.UnpicklingError, FileNotFoundError, KeyError)
EDGES = (0, 1, 127, 255, 2**15, 2**31 - 1, 2**32 - 1, 2**40, 2**62, 2**63, 2**64 - 1)

Wrap = Callable[[bytes], bytes]


def flat() -> dict[str, Any]:
    return {"a": tp.arange(6.0).view(2, 3), "b": tp.ones(2).bfloat16(), "c": tp.zeros(0).long()}


def tree() -> dict[Any, Any]:
    x = tp.arange(4.0).view(2, 2)
    kinds = [tp.nn.Parameter(x), x.t(), x, x.to_sparse(), x.to_sparse_csr(), tp.ones(1) * 1j]
    return {"state": collections.OrderedDict(flat()), 1: (kinds, None, 1.5, "text")}


def arrays() -> dict[str, Any]:
    matrix = np.arange(6.0).reshape(2, 3)
    return {"a": matrix, "b": matrix.T, "c": matrix.astype(">u2"), "d": np.array(["ab"])}


def saved(obj: Any, name: str, **options: Any) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        tp.save(obj, Path(folder, name), **options)
        return Path(folder, name).read_bytes()


def written(write: Callable[..., Any], *args: Any, **kwargs: Any) -> bytes:
    write(stream := io.BytesIO(), *args, **kwargs)
    return stream.getvalue()


def pickle_in_zip(protocol: int) -> tuple[bytes, Wrap]:
    """A pickle, and a way to pack a mutant of it so that the checksum does not turn it away."""
    extras = [arrays(), np.float32(1), {1}, b"x", tp.Size([1]), argparse.Namespace(a=[1])]
    data = saved([tree(), extras], "a.pt", pickle_protocol=protocol)
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}

    def wrap(mutant: bytes) -> bytes:
        with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
            for name, content in (records | {"archive/data.pkl": mutant}).items():
                archive.writestr(zipfile.ZipInfo(name), content)
        return stream.getvalue()

    return records["archive/data.pkl"], wrap


def old_tar() -> bytes:
    def dumps(*values: Any) -> bytes:
        return b"".join(pickle.dumps(value, 2) for value in values)

    storage = b"\x80\x02(K\x01X\x03\0\0\0cpuctorch\nFloatStorage\nt."
    members = {
        "storages": dumps(1) + storage + struct.pack("<q4f", 4, *range(4)) + dumps([(2, 1, 1, 3)]),
        "tensors": dumps(1, (3, 2, None)) + struct.pack("<4q", 1, 2, 1, 1),
        "pickle": b"\x80\x02X\x01\0\0\x003Q.",
    }
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as archive:
        for name, content in members.items():
            (info := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return stream.getvalue()[:3584]


def converted_shard(folder: Path) -> bytes:
    """A MEGA file with compressed tensors."""
    (model := folder / "model").mkdir(exist_ok=True)
    (model / "config.json").write_text("{}")
    tp.save(flat() | {"zeros": tp.zeros(999)}, model / "model.safetensors")
    result = serialization.convert_to_mega(model, compression="zstd", alignment=8)
    return Path(result.shard_paths[0]).read_bytes()


def mega_files(folder: Path) -> list[Any]:
    """One as we write it, and others whose header checksum will not turn mutants away."""
    files = [saved(tree(), "a.mega", alignment=8, checksum=kind) for kind in ("crc32", "none")]
    files.append(converted_shard(folder))
    return [files[0], *(data.replace(b".header_crc32", b".passed__over") for data in files)]


def index(folder: Path) -> bytes:
    tp.save(flat(), folder / "shard.safetensors")
    weight_map = dict.fromkeys(flat(), "shard.safetensors")
    return json.dumps({"metadata": {"total_size": 28}, "weight_map": weight_map}).encode()


#: For each parser, sound inputs to start from, given the folder that the mutants will lie in.
TARGETS: dict[str, Callable[[Path], list[bytes | tuple[bytes, Wrap]]]] = {
    "pickle": lambda _: [pickle_in_zip(2), pickle_in_zip(5)],
    "zip": lambda _: [saved(tree(), "a.pt"), saved(flat(), "a.pt", checksum="none")],
    "legacy": lambda _: [saved(tree(), "a.pt", _use_new_zipfile_serialization=False)],
    "tar": lambda _: [old_tar()],
    "paddle": lambda _: [pickle.dumps(arrays(), protocol) for protocol in (2, 4)],
    "npy": lambda _: [written(np.save, array) for array in arrays().values()],
    "npz": lambda _: [written(write, **arrays()) for write in (np.savez, np.savez_compressed)],
    "mega": mega_files,
    "safetensors": lambda _: [saved(flat(), "a.safetensors", metadata={"a": "b"})],
    "index": lambda folder: [index(folder)],
}


def mutated(data: bytes, rng: random.Random) -> bytes:
    mutant = bytearray(data)
    for _ in range(rng.choice((1, 1, 1, 2, 4))):
        at, other = (rng.randrange(len(mutant) + 1) for _ in range(2))
        size = rng.choice((1, 1, 2, 4, 8))
        piece = mutant[other : other + rng.choice((size, 8 * size))]
        match rng.randrange(7):
            case 0:
                mutant[at : at + 1] = bytes(b ^ 1 << rng.randrange(8) for b in mutant[at : at + 1])
            case 1:
                mutant[at : at + size] = rng.randbytes(size)
            case 2:
                mutant[at : at + size] = rng.choice(EDGES).to_bytes(8, "little")[:size]
            case 3:
                mutant[at : at + len(piece)] = piece
            case 4:
                mutant[at:at] = piece * rng.choice((1, 1, 300))
            case 5:
                del mutant[at : at + size]
            case 6:
                mutant[at:] = mutant[other:] if rng.random() < 0.5 else b""
    return bytes(mutant)


def peak_memory() -> int:
    usage = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return usage if sys.platform == "darwin" else usage * 1024


def attempt(path: Path, number: int) -> str:
    try:
        if number % 4 == 3:
            serialization.inspect_checkpoint(path, verify_checksums=True)
        else:
            tp.load(path, map_location="cpu", mmap=number % 4 == 2, unknown="placeholder")
    except REFUSALS as error:
        is_index = path.name.endswith(".json")
        if isinstance(error, RecursionError) or (isinstance(error, KeyError) and not is_index):
            raise
        return "refused"
    return "loaded"


def fuzz(target: str, seconds: float, seed: int, folder: Path) -> collections.Counter[str]:
    path = folder / ("current.index.json" if target == "index" else f"current.{target}")
    seeds = [item if type(item) is tuple else (item, bytes) for item in TARGETS[target](folder)]
    for data, wrap in seeds:
        path.write_bytes(wrap(data))
        tp.load(path, unknown="placeholder")
    counts: collections.Counter[str] = collections.Counter()
    places = set()
    deadline, memory = time.monotonic() + seconds, peak_memory()
    while time.monotonic() < deadline:
        number = counts.total()
        rng = random.Random(f"{seed} {target} {number}")
        data, wrap = rng.choice(seeds)
        path.write_bytes(wrap(mutated(data, rng)))
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        try:
            outcome = attempt(path, number)
            if (growth := peak_memory() - memory) > MEMORY_ALLOWANCE:
                memory += growth
                raise MemoryError(f"the process grew by {growth} bytes")
        except Exception as error:
            outcome, frame = "findings", traceback.extract_tb(error.__traceback__)[-1]
            if (frame.filename, frame.lineno) not in places:
                places.add((frame.filename, frame.lineno))
                kept = shutil.copy(path, folder / f"{number}-{path.name}")
                print(f"{kept}:\n{traceback.format_exc(-3)}", file=sys.stderr)
        counts[outcome] += 1
    faulthandler.cancel_dump_traceback_later()
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"default: {' '.join(TARGETS)}")
    parser.add_argument("--seconds", type=float, default=600, help="each; default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    args = parser.parse_args()
    if unknown := set(args.targets) - set(TARGETS):
        parser.error(f"there is no target {min(unknown)!r}; choose from {', '.join(TARGETS)}")
    if not args.seconds > 0:
        parser.error(f"--seconds must be positive, but got {args.seconds}")
    faulthandler.enable()
    warnings.simplefilter("ignore")
    folder, findings = Path(tempfile.mkdtemp(prefix="fuzz-")), 0
    print(f"inputs are in {folder}", flush=True)
    for target in args.targets or TARGETS:
        counts = fuzz(target, args.seconds, args.seed, folder)
        findings += counts["findings"]
        outcomes = ", ".join(f"{counts[key]} {key}" for key in ("loaded", "refused", "findings"))
        print(f"{target:12}{outcomes}", flush=True)
    if not findings:
        shutil.rmtree(folder)
    return int(findings > 0)


if __name__ == "__main__":
    sys.exit(main())
