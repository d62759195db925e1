"""Times `DataLoader` beside PyTorch's: the best of five passes, with the workers' start.

python benchmarks/loading.py
"""

import importlib
import json
import subprocess
import sys
import time


def cases(fw):
    import numpy as np

    data = fw.utils.data

    class Samples(data.Dataset):
        def __init__(self, rows, count):
            self.rows, self.count = rows, count

        def __len__(self):
            return self.count

        def __getitem__(self, index):
            return self.rows[index % len(self.rows)], index

    return {
        "32 x 64 floats": (Samples(fw.rand(512, 64), 9600), 32),
        "32 x 64 floats, from arrays": (Samples(np.ones((512, 64), "f4"), 9600), 32),
        "64 x 784 floats, TensorDataset": (
            data.TensorDataset(fw.rand(12800, 784), fw.arange(12800)),
            64,
        ),
        "32 x 3 x 224 x 224 floats": (Samples(fw.rand(64, 3, 224, 224), 960), 32),
    }


def measure(fw):
    seconds = {}
    for name, (dataset, batch_size) in cases(fw).items():
        for workers in (0, 2):
            loader = fw.utils.data.DataLoader(dataset, batch_size, True, num_workers=workers)
            passes = []
            for _ in range(5):
                start = time.perf_counter()
                for inputs, _ in loader:
                    inputs.sum()  # so that every page is touched
                passes.append(time.perf_counter() - start)
            seconds[f"{name}, {workers} workers"] = min(passes)
    return seconds


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(measure(importlib.import_module(sys.argv[1]))))
    else:
        # Each in its own process, as what is loaded changes the cost of a fork.
        ours, theirs = (
            json.loads(subprocess.check_output([sys.executable, __file__, name]))
            for name in ("tensorplay", "torch")
        )
        for case, mine in ours.items():
            peer = theirs[case]
            print(f"{case:45}{mine * 1e3:8.1f} ms{peer * 1e3:8.1f} ms{peer / mine:7.1f}x")
