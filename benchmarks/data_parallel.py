"""Time data-parallel training on one-thread ranks, in TensorPlay and in PyTorch on Gloo.

For each model it prints the throughput of all the ranks against that of one rank without the
wrapper, each with the same batch; and PyTorch's data-parallel step against ours. The limit is the
throughput of ranks that only wait for each other after each step. These take turns in runs of four
steps, and the two frameworks launch by launch; a figure is the median step. Both keep gradients as
bucket views, and PyTorch runs with a tuned malloc.
"""

import argparse
import importlib
import json
import os
import socket
import statistics
import subprocess
import sys
import time

import networks
from race import KEEP_MEMORY
from workloads import functional, labels, normal, seeded, training


def gpt(fw):
    model = networks.gpt(fw, 512, 128, 4, 4)
    return model, labels(fw, 512, 12, 128), labels(fw, 511, 12 * 128), fw.optim.AdamW


def resnet18(fw):
    return networks.resnet18(fw), normal(fw, 16, 3, 96, 96), labels(fw, 1000, 16), fw.optim.SGD


MODELS = {"gpt": gpt, "resnet18": resnet18}


def trainer(fw, name, averages):
    model, x, y, kind = MODELS[name](fw)
    model = seeded(fw, model)
    if averages:
        model = fw.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    loss_of = lambda: functional(fw).cross_entropy(model(x).flatten(0, -2), y)
    return training(kind(model.parameters(), lr=1e-4), loss_of)


def measure(fw, name, steps):
    """The seconds of each step of each kind, and the loss after the warm-up."""
    dist, kinds = fw.distributed, {"averaged": trainer(fw, name, True)}
    if fw.__name__ == "tensorplay":
        plain = trainer(fw, name, False)
        kinds["alone"] = lambda: dist.get_rank() or plain()
        kinds["apart"] = lambda: (plain(), dist.barrier())
    loss = [kinds["averaged"]().item() for _ in range(3)][-1]
    times = {kind: [] for kind in kinds}
    for _ in range(0, steps, 4):
        for kind, step in kinds.items():
            dist.barrier()
            step()  # an idle rank wakes late, and with cold caches
            for _ in range(4):
                start = time.perf_counter()
                step()
                times[kind].append(time.perf_counter() - start)
    return times | {"loss": loss}


def serve(options):
    fw = importlib.import_module(options.serve)
    dist = importlib.import_module(f"{options.serve}.distributed")
    fw.set_num_threads(1)
    dist.init_process_group("gloo")
    print(json.dumps({name: measure(fw, name, options.steps) for name in options.models}))
    dist.barrier()
    dist.destroy_process_group()


def launch(framework, ranks):
    """What the first rank measured."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(ranks)}
    shared |= {"OMP_NUM_THREADS": "1"} | (KEEP_MEMORY if framework == "torch" else {})
    command = [sys.executable, *sys.argv, "--serve", framework]
    processes = [
        subprocess.Popen(
            command, env=os.environ | shared | {"RANK": str(rank)}, stdout=subprocess.PIPE
        )
        for rank in range(ranks)
    ]
    try:
        while None in (codes := [each.poll() for each in processes]) and not any(codes):
            time.sleep(0.2)
    finally:
        for each in processes:
            each.kill()
    if any(codes):
        sys.exit(f"{framework} failed on {ranks} ranks")
    return json.loads(processes[0].stdout.read().splitlines()[-1])


def median(runs, kind):
    return statistics.median(seconds for run in runs for seconds in run[kind])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=12, help="of each kind, in each launch")
    parser.add_argument("--turns", type=int, default=3, help="launches of each framework")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(options)
    if options.ranks < 2:
        parser.error(f"--ranks must be at least 2, but got {options.ranks}")
    ranks = options.ranks
    turns = [[launch(fw, ranks) for fw in ("tensorplay", "torch")] for _ in range(options.turns)]
    titles = "1 rank", "apart", f"{ranks} ranks", "PyTorch", "limit", "throughput", "speed-up"
    print(" " * 10 + "".join(f"{title:>11}" for title in titles))
    for name in options.models:
        ours, theirs = ([turn[side][name] for turn in turns] for side in (0, 1))
        losses = ours[0]["loss"], theirs[0]["loss"]
        if max(losses) - min(losses) > 1e-2 * max(losses):
            sys.exit(f"{name}: the losses differ: {losses}")
        times = [median(ours, kind) for kind in ("alone", "apart", "averaged")]
        times.append(median(theirs, "averaged"))
        alone, apart, averaged, peer = times
        ratios = ranks * alone / apart, ranks * alone / averaged, peer / averaged
        cells = [*(f"{1000 * each:8.1f} ms" for each in times), *(f"{x:10.2f}x" for x in ratios)]
        print(f"{name:10}{''.join(cells)}")


if __name__ == "__main__":
    main()
