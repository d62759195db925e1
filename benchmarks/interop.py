"""Times serialize and deserialize on 256 MiB beside safetensors' own modules.

Each framework named on the command line (by default, all that are installed) runs in a fresh
process. Extra memory is the rise in the peak resident size during one call, which needs Linux.
"""

import ctypes
import importlib
import importlib.util
import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import tensorplay_interop as interop

MODULES = {
    "numpy": "numpy",
    "torch": "torch",
    "tensorflow": "tensorflow",
    "paddle": "paddle",
    "flax": "jax",
    "tensorplay": "tensorplay",
}
TENSORS, SHAPE, RUNS = 16, (2048, 2048), 3
PAYLOAD = TENSORS * SHAPE[0] * SHAPE[1] * 4


def resident(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) * 1024


def measure(call: Callable[[], object]) -> tuple[float, float]:
    """Seconds, and extra memory in payloads."""
    ctypes.CDLL(None).malloc_trim(0)  # or freed memory that is still resident would hide some
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = resident("VmRSS"), time.perf_counter()
    result = call()
    if "jax" in sys.modules:
        sys.modules["jax"].block_until_ready(result)
    return time.perf_counter() - start, (resident("VmHWM") - before) / PAYLOAD


def compare(title: str, ours: Callable[[], object], theirs: Callable[[], object]) -> None:
    runs = np.array([(measure(ours), measure(theirs)) for _ in range(RUNS)])
    our_time, their_time = runs[..., 0].min(axis=0) * 1e3
    our_memory, their_memory = runs[..., 1].max(axis=0)
    print(
        f"{title:24}{our_time:5.0f} ms against {their_time:5.0f} ms, {their_time / our_time:4.1f}x;"
        f"  extra memory {our_memory:.2f} against {their_memory:.2f} payloads"
    )


def race(name: str) -> None:
    if name == "tensorplay":  # safetensors has no module for it but the one for PyTorch
        importlib.import_module(name).alias_torch()
    theirs = importlib.import_module(f"safetensors.{'torch' if name == 'tensorplay' else name}")
    ours, random = getattr(interop.serialization, name), np.random.default_rng(0)
    arrays = {f"layer{index}": random.random(SHAPE, np.float32) for index in range(TENSORS)}
    tensors = interop.convert(arrays, name, copy=True)
    data = ours.serialize(tensors)
    # Some of safetensors' modules overwrite the dict that they are given.
    compare(f"{name} serialize", lambda: ours.serialize(tensors), lambda: theirs.save({**tensors}))
    compare(f"{name} deserialize", lambda: ours.deserialize(data), lambda: theirs.load(data))


if __name__ == "__main__":
    names = sys.argv[1:] or [n for n, module in MODULES.items() if importlib.util.find_spec(module)]
    if len(names) == 1:
        race(names[0])
    else:
        for name in names:
            subprocess.run([sys.executable, __file__, name], check=True)
