"""Time every op of the op table beside PyTorch, and list those where we are much slower.

    cliffs.py                          every op, as CPU time on one thread
    cliffs.py -k 'sort|topk' --all     names matching a regex, with every timing shown
    cliffs.py --common --threads 2     the ops that models commonly use, by the clock
    cliffs.py --dtype float64          in place of each row's first dtype

An op is timed at two sizes, contiguous and strided. A common op is timed on each of its samples,
and with its backward pass too. docs/slow-ops.md has the method. The exit status is 1 if an op
fails, or a common one is past its limit.
"""

import argparse
import functools
import gc
import itertools
import os
import re
import resource
import sys
import time
import warnings
from typing import NamedTuple

from scaling import Large, leaves, scaler, with_repeated_values

import tensorplay as tp
from tensorplay.testing import op_cases
from tensorplay.testing._table import T, call

ELEMENTS = 100_000  # in the largest tensor, at the smaller size
LONGEST = 0.004  # seconds; the smaller size is cut until PyTorch's call takes no more than this
COMMON_LIMIT, LIMIT = 1.5, 3
F = "nn.functional."

_FUNCTIONS = """
    add sub mul div neg abs pow square sqrt rsqrt reciprocal exp expm1 log log1p log2 sin cos tanh
    sigmoid erf floor round sign remainder floor_divide addcmul addcdiv lerp clamp maximum minimum
    where eq ne lt le gt ge isnan isinf isfinite nan_to_num logical_and logical_or logical_not
    bitwise_and bitwise_or bitwise_not sum mean var std var_mean amax amin max min argmax argmin any
    all norm linalg.vector_norm logsumexp cumsum sort argsort topk softmax log_softmax matmul mm bmm
    addmm baddbmm mv dot outer einsum reshape permute transpose flatten squeeze unsqueeze split
    chunk unbind narrow clone cat stack flip roll tril triu repeat_interleave tile index_select
    index_add index_put gather scatter scatter_add masked_fill masked_select nonzero zeros ones full
    arange zeros_like ones_like full_like rand randn randint randperm randn_like multinomial
    bernoulli conv1d conv2d conv3d conv_transpose1d conv_transpose2d lstm gru lstm_cell gru_cell
    rms_norm cosine_similarity pixel_shuffle Tensor.contiguous Tensor.copy_ Tensor.repeat
    Tensor.view Tensor.to Tensor.float Tensor.type_as Tensor.expand_as t select unflatten movedim
    detach empty empty_like cumprod take_along_dim searchsorted linspace meshgrid
    Tensor.expand Tensor.half Tensor.bfloat16 Tensor.long Tensor.uniform_ Tensor.normal_
"""
_LAYERS = """
    linear relu relu6 leaky_relu elu gelu silu mish softplus hardswish hardsigmoid hardtanh glu
    logsigmoid layer_norm batch_norm group_norm instance_norm normalize dropout dropout2d embedding
    embedding_bag one_hot pad interpolate grid_sample max_pool1d max_pool2d avg_pool1d avg_pool2d
    adaptive_avg_pool1d adaptive_avg_pool2d scaled_dot_product_attention cross_entropy nll_loss
    mse_loss l1_loss smooth_l1_loss binary_cross_entropy binary_cross_entropy_with_logits kl_div
"""
COMMON = {*_FUNCTIONS.split(), *(F + name for name in _LAYERS.split())}


def convolution(plane, transposed=False):
    def sample(count):
        signal = Large(max(1, round(count / 32 / plane[0] ** len(plane))), 32, *plane)
        return call(signal, Large(32, 32, *[3] * len(plane)), Large(32), 1 + transposed, 1)

    return sample


def recurrence(gates, layer):
    def sample(count):
        batch = max(1, count // 128 // (64 if layer else gates))
        shapes = [(128 * gates, 128)] * 2 + [(128 * gates,)] * 2
        weights = [Large(*shape, low=-0.1, high=0.1) for shape in shapes]
        state = Large(*[1] * layer, batch, 128)
        state = (state, state) if gates == 4 else state
        if not layer:
            return call(Large(batch, 128), state, *weights)
        return call(Large(64, batch, 128), state, weights, True, 1, 0.0, True, False, False)

    return sample


def bags(mode):
    def sample(count):
        words = Large(count // 64 // 8, 8, low=0, high=count // 64, dtype="int64")
        return call(words, Large(count // 64, 64), mode=mode)

    return sample


def image(count, side=28, channels=32):
    return Large(max(1, round(count / channels / side**2)), channels, side, side)


def resizing(mode, factor):
    return lambda count: call(image(count / max(factor, 1) ** 2), scale_factor=factor, mode=mode)


def warping(mode):
    def sample(count):
        pictures = image(count, 64, 3)
        grid = Large(pictures.shape[0], 64, 64, 2, low=-1, high=1)
        return call(pictures, grid, mode, align_corners=False)

    return sample


def transcripts(count):
    batch = max(1, count // 200 // 32)
    labels = Large(batch, 30, low=1, high=32, dtype="int64")
    return call(Large(200, batch, 32, high=0), labels, [200] * batch, [30] * batch)


# Where growing the table's samples would also grow a window, or leave the result tiny.
BY_HAND = {
    **{f"conv{n}d": [convolution([side] * n)] for n, side in [(1, 784), (2, 28), (3, 12)]},
    **{
        f"conv_transpose{n}d": [convolution([side] * n, True)]
        for n, side in [(1, 392), (2, 14), (3, 6)]
    },
    **{
        name + suffix: [recurrence(gates, not suffix)]
        for name, gates in {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}.items()
        for suffix in ("", "_cell")
    },
    F + "embedding_bag": [bags("sum"), bags("mean")],
    F + "interpolate": [
        resizing(mode, factor)
        for mode in ("nearest", "bilinear", "bicubic", "area")
        for factor in (2, 1.7, 0.5)
    ],
    F + "grid_sample": [warping("bilinear"), warping("nearest")],
    F + "ctc_loss": [transcripts],
    "ctc_loss": [transcripts],
}


class Timing(NamedTuple):
    name: str
    ratio: float
    seconds: float
    description: str


def strided(tensor):
    """The same values: every other one of a vector, channels last, or a transposed slice."""
    if tensor.ndim > 3:
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1)
    if tensor.ndim == 1:
        return tensor.new_zeros(len(tensor), 2)[:, 0].copy_(tensor)
    *batch, rows, columns = tensor.shape
    return tensor.new_zeros(*batch, columns, rows + 16)[..., :rows].mT.copy_(tensor)


def tensors_in(value):
    return [each for each in leaves(value) if hasattr(each, "requires_grad")]


def prepared(case, framework, sample, dtype, is_strided=False, backward=False):
    """The call with its arguments made. None if it has nothing to stride or to differentiate."""
    inputs, waiting = [], is_strided

    def prepare(tensor, description):
        nonlocal waiting
        if waiting and tensor.numel() > 1:
            tensor, waiting = strided(tensor), False
        if backward and not description.constant and tensor.is_floating_point():
            inputs.append(tensor.requires_grad_())
        return tensor

    args, kwargs = sample.build(framework, dtype, prepare)
    function = functools.partial(case.run, framework) if case.run else case.function(framework)
    function = function if callable(function) else function.__get__
    forward = functools.partial(function, *args, **kwargs)
    if waiting or not backward:
        return None if waiting else forward

    def outputs():
        return [each for each in tensors_in(forward()) if each.requires_grad]

    seeds = [framework.ones_like(each) for each in outputs()]
    if not seeds:
        return None
    return lambda: framework.autograd.grad(outputs(), inputs, seeds, allow_unused=True)


def best_time(step, threads):
    """The best of up to twenty calls. Never of one, which pays for its memory's first use."""
    clock = time.process_time if threads == 1 else time.perf_counter
    if threads > 1:
        time.sleep(0.01)  # the other framework's workers stop spinning
    times = []
    while len(times) < 2 or (len(times) < 20 and sum(times) < (0.05 if len(times) < 3 else 0.001)):
        start = clock()
        step()
        times.append(clock() - start)
    return max(min(times), 1e-7)


def describe(value):
    if isinstance(value, call):
        named = [f"{key}={describe(item)}" for key, item in value.kwargs.items()]
        return ", ".join([*map(describe, value.args), *named])
    if isinstance(value, T):
        return f"[{'x'.join(map(str, value.shape))}]"
    if isinstance(value, list | tuple):
        return f"({', '.join(map(describe, value))})"
    return getattr(value, "__name__", str(value))


class Survey:
    def __init__(self, peer, threads):
        self.peer, self.threads = peer, threads

    def scalers(self, case, dtype, repeat_values):
        def elements(sample):
            for framework in (self.peer, tp):  # PyTorch leaves some arguments unchecked
                args, kwargs = sample.build(framework, dtype)
                results = tensors_in(case(framework, *args, **kwargs))
            if results and not any(each.numel() for each in results):
                return 0
            return max((each.numel() for each in tensors_in([args, kwargs, results])), default=0)

        samples = map(with_repeated_values, case.calls) if repeat_values else case.calls
        return BY_HAND.get(case.name) or filter(None, (scaler(each, elements) for each in samples))

    def compare(self, case, sample, dtype, *variant):
        """Our time and PyTorch's, or None if PyTorch refuses the call."""
        try:
            theirs = prepared(case, self.peer, sample, dtype, *variant)
            their_time = theirs and best_time(theirs, self.threads)
        except (RuntimeError, IndexError, ValueError):
            return None
        if not theirs:
            return None
        ours = prepared(case, tp, sample, dtype, *variant)
        our_time = best_time(ours, self.threads)
        for _ in range(2):  # a loss may be noise, so it gets more turns
            if our_time > limit_of(case.name) * their_time and our_time < 0.03:
                their_time = min(their_time, best_time(theirs, self.threads))
                our_time = min(our_time, best_time(ours, self.threads))
        return our_time, their_time

    def timings(self, case, scale, dtype):
        count = ELEMENTS
        while (first := self.compare(case, scale(count), dtype)) and first[1] > LONGEST:
            if count < ELEMENTS / 20:
                break
            count //= 4
        if not first:
            return
        passes = (False, True) if case.name in COMMON and case.order else (False,)
        for sample in map(scale, (count, 10 * count) if max(first) < 0.1 else (count,)):
            for is_strided, backward in itertools.product((False, True), passes):
                if times := self.compare(case, sample, dtype, is_strided, backward):
                    words = describe(sample) + "; strided" * is_strided + "; backward" * backward
                    yield Timing(case.name, times[0] / times[1], times[0], words)


def limit_of(name):
    return COMMON_LIMIT if name in COMMON else LIMIT


def survey(options, peer):
    """The timings of each op that was picked, and the errors that our side raised."""
    runner, found, errors = Survey(peer, options.threads), {}, {}
    dtypes = {}  # each op is timed in one, the first that the table gives it
    for repeat_values, case in itertools.product((False, True), op_cases()):
        common = case.name in COMMON
        if not re.search(options.k, case.name) or (options.common and not common):
            continue
        dtype = dtypes.setdefault(case.name, options.dtype or case.dtypes[0])
        if dtype not in case.dtypes:
            continue
        timings = found.setdefault(case.name, [])
        if timings and (repeat_values or not common or case.name in BY_HAND):
            continue
        try:
            for scale in runner.scalers(case, dtype, repeat_values):
                for timing in runner.timings(case, scale, dtype):
                    timings.append(timing)
                    if options.all:
                        print(row(timing), flush=True)
                if timings and not common:
                    break
        except Exception as error:
            errors[case.name] = f"{type(error).__name__}: {error}"
    return found, errors


def row(timing):
    name, ratio, seconds, description = timing
    return f"| `{name}` | {ratio:.1f} | {seconds * 1e3:.3g} | {description} |"


def report(found, errors):
    """Prints Markdown, and says whether all is well."""
    worst = [max(timings, key=lambda each: each.ratio) for timings in found.values() if timings]
    worst.sort(key=lambda each: -each.ratio)
    slow = [each for each in worst if each.ratio > limit_of(each.name)]
    for common, title in (
        (True, f"Common ops past {COMMON_LIMIT}x"),
        (False, f"Others past {LIMIT}x"),
    ):
        print(f"\n{title}\n\n| Op | Our time over PyTorch's | ms | Worst case |\n|---|---|---|---|")
        print(*(row(each) for each in slow if (each.name in COMMON) == common), sep="\n")
    ratios = sorted(each.ratio for timings in found.values() for each in timings)
    if ratios:
        print(f"\n{len(ratios)} timings of {len(worst)} ops; median {ratios[len(ratios) // 2]:.2f}")
    unscaled = [name for name, timings in found.items() if not timings and name not in errors]
    print(f"\nCould not scale {len(unscaled)}: {', '.join(unscaled)}")
    for name, error in errors.items():
        print(f"FAILED {name}: {error}")
    return not errors and not any(each.name in COMMON for each in slow)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("-k", default="", help="only the ops whose names match this regex")
    parser.add_argument("--common", action="store_true", help="only the common ops")
    parser.add_argument("--all", action="store_true", help="print every timing")
    parser.add_argument("--dtype", help="only the rows that have this dtype, and in it")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()

    # These are read when a process starts. With them glibc keeps PyTorch's freed tensors.
    settings = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
    for library in ("TENSORPLAY", "OMP", "OPENBLAS", "MKL"):
        settings[f"{library}_NUM_THREADS"] = str(options.threads)
    if not settings.items() <= os.environ.items():
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | settings)

    import torch

    # A sample that grows too far must raise, before the system kills the process.
    resource.setrlimit(resource.RLIMIT_AS, (12 << 30, 12 << 30))
    # A full collection of both frameworks' objects would be charged to one call.
    gc.freeze()
    warnings.simplefilter("ignore")
    return 0 if report(*survey(options, torch)) else 1


if __name__ == "__main__":
    sys.exit(main())
