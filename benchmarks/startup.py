"""Times starting Python, importing a framework and adding two tensors."""

import subprocess
import sys
import time

RUNS = 10


def seconds(framework: str) -> float:
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-c", f"import {framework} as fw; fw.ones(2) + fw.ones(2)"], check=True
    )
    return time.perf_counter() - start


if __name__ == "__main__":
    pairs = [(seconds("tensorplay"), seconds("torch")) for _ in range(RUNS)]
    ours, theirs = map(min, zip(*pairs, strict=True))
    print(f"start-up: {ours * 1e3:.0f} ms against {theirs * 1e3:.0f} ms, {theirs / ours:.1f}x")
