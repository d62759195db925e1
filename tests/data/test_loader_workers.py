"""Worker processes: delivery, failure, and what they leave behind."""

import gc
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import threading

import data_subjects as subjects
import numpy as np
import pytest
from data_subjects import WIDE, Rows, eventually, is_running, resources

import tensorplay as tp
from tensorplay.utils.data import DataLoader, IterableDataset, TensorDataset, get_worker_info

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

METHODS = ["fork", "spawn", "forkserver"]


def labels_of(batches):
    """The labels, having checked that each row is full of its own."""
    labels = []
    for rows, numbers in batches:
        assert (rows == numbers[:, None]).all()
        labels += numbers.tolist()
    return labels


def pids_of(iterator):
    return [process.pid for process in iterator._workers]


@pytest.mark.parametrize("method", METHODS)
def test_each_start_method_with_locks_and_tensors_in_the_dataset(method):
    calls, table = multiprocessing.get_context(method).Value("i"), tp.rand(6, WIDE)
    loader = DataLoader(
        subjects.Counted(calls, table),
        2,
        num_workers=2,
        multiprocessing_context=method,
        persistent_workers=True,
    )
    first = pids_of(iter(loader))
    batches = list(loader)
    assert tp.equal(tp.cat(batches), table)
    assert all(batch.is_shared() for batch in batches)
    assert calls.value >= 12
    assert pids_of(iter(loader)) == first
    del loader
    assert not any(map(is_running, first))


def test_memory_is_reused_but_never_under_a_live_view():
    kept, addresses = [], set()
    for rows, numbers in DataLoader(Rows(120), 2, num_workers=2):
        addresses.add(rows.data_ptr())
        if numbers[0] % 40 == 0:
            kept += [(rows[1:, 5:], numbers[1:]), (tp.from_numpy(rows.numpy()), numbers)]
    assert labels_of(kept) == [1, 0, 1, 41, 40, 41, 81, 80, 81]
    assert len(addresses) < 20


def test_a_batch_that_a_forked_child_has_is_not_overwritten():
    context, iterator = (
        multiprocessing.get_context("fork"),
        iter(DataLoader(Rows(30), num_workers=1)),
    )
    held, finished = [next(iterator)], context.Event()
    child = context.Process(target=lambda: (finished.wait(), labels_of(held)))
    child.start()
    held.clear()
    assert labels_of(iterator) == list(range(1, 30))
    finished.set()
    child.join()
    assert child.exitcode == 0


def test_kept_batches_hold_no_descriptors_and_few_mappings():
    gc.collect()
    before = resources()
    batches = list(DataLoader(Rows(700, 9000), num_workers=1))
    descriptors, mappings = resources()
    assert descriptors == before[0]
    assert mappings - before[1] < 600
    assert labels_of(batches) == list(range(700))
    del batches
    assert resources() == before


def test_batches_of_changing_size_do_not_pile_up_memory():
    before = subjects.shared_mappings()
    iterator = iter(DataLoader(range(200), None, num_workers=1, collate_fn=_growing))
    for index in range(199):
        assert next(iterator)[-1] == index
    assert subjects.shared_mappings(pids_of(iterator)[0]) - before < 25
    assert subjects.shared_mappings() - before < 25


def _growing(index):
    return tp.full((int(9000 * 1.02**index),), index, dtype=tp.int32)


def test_any_kind_of_batch_arrives():
    table = tp.arange(100.0 * WIDE).view(100, WIDE)

    def make(index):
        marked = tp.ones(WIDE, dtype=tp.bfloat16)
        marked.note = "kept"
        return {
            "many": [table[row] for row in range(80)],
            "views": (marked, marked[1:]),
            "array": np.arange(300_000),
            "parameter": tp.nn.Parameter(tp.ones(2, 3).T),
            "others": [tp.empty(0, 2), tp.empty(3, device="meta"), tp.eye(2).to_sparse()],
        }

    for batch in DataLoader(range(3), None, num_workers=1, collate_fn=make):
        assert tp.equal(tp.stack(batch["many"]), table[:80])
        assert {row.untyped_storage().nbytes() for row in batch["many"]} == {4 * WIDE}
        whole, view = batch["views"]
        assert (whole.note, view.data_ptr() - whole.data_ptr()) == ("kept", 2)
        assert batch["array"][-1] == 299_999
        parameter = batch["parameter"]
        assert (type(parameter), parameter.stride()) == (tp.nn.Parameter, (1, 3))
        empty, meta, sparse = batch["others"]
        assert (empty.shape, meta.is_meta, sparse.to_dense().trace()) == ((0, 2), True, 2)


@pytest.mark.parametrize("convert", [tp.Tensor.numpy, lambda image: image])
def test_large_strided_samples(convert):
    images = tp.rand(4, 2, 40, 40, 3).permute(0, 1, 4, 2, 3)
    (batch,) = DataLoader([convert(image) for image in images], 4, num_workers=1)
    assert tp.equal(batch, images)
    assert batch.is_contiguous()


def test_batches_of_more_tensors_than_there_are_descriptors():
    def limit(number):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resources()[0] + 200,) * 2)

    loader = DataLoader(
        Rows(2400, 8200), 1200, num_workers=1, collate_fn=list, worker_init_fn=limit
    )
    samples = [(row[-1].item(), index) for batch in loader for row, index in batch]
    assert samples == [(index, index) for index in range(2400)]


def test_long_lists_of_indices_do_not_deadlock():
    loader = DataLoader(TensorDataset(tp.arange(600_000)), 200_000, num_workers=1)
    assert tp.equal(tp.cat([batch for (batch,) in loader]), tp.arange(600_000))


def test_prefetch_runs_ahead_and_no_further():
    calls = multiprocessing.Value("i")
    iterator = iter(
        DataLoader(subjects.Counted(calls, range(99)), num_workers=2, prefetch_factor=3)
    )
    assert eventually(lambda: calls.value == 6)
    next(iterator)
    assert eventually(lambda: calls.value == 7)
    del iterator
    assert calls.value == 7


def test_out_of_order_goes_round_a_slow_worker():
    go = multiprocessing.Event()
    dataset = Rows(at=0, trouble=go.wait)
    iterator = iter(DataLoader(dataset, num_workers=2, in_order=False))
    assert labels_of(next(iterator) for _ in range(10)) == [1, *range(3, 12)]
    go.set()
    assert labels_of(iterator) == [0, 2]


class TwoArguments(Exception):
    def __init__(self, first, second):
        super().__init__(first)


@pytest.mark.parametrize(
    ("error", "raised"),
    [
        (ValueError("bad row"), ValueError),
        (KeyError("bad row"), KeyError),
        (TwoArguments("bad row", 2), RuntimeError),
        (type("Nameless", (OSError,), {})("bad row"), OSError),
    ],
)
def test_an_exception_arrives_in_its_place_and_the_pass_goes_on(error, raised):
    def fail():
        raise error

    iterator = iter(DataLoader(Rows(6, at=1, trouble=fail), num_workers=2))
    assert labels_of([next(iterator)]) == [0]
    heading = f"Caught {type(error).__name__} in DataLoader worker process 1.\nOriginal Traceback"
    with pytest.raises(raised, match=f"(?s){heading}.*in fail.*bad row"):
        next(iterator)
    assert labels_of(iterator) == [2, 3, 4, 5]


class CannotStart(IterableDataset):
    def __iter__(self):
        raise OSError("no such stream")


@pytest.mark.parametrize(
    ("options", "raised", "message"),
    [
        ({"worker_init_fn": lambda number: 1 / 0}, ZeroDivisionError, "worker process 0"),
        ({"dataset": CannotStart()}, OSError, "no such stream"),
        ({"prefetch_factor": 0}, AssertionError, "must be positive"),
        ({"collate_fn": lambda _: [tp.ones(WIDE), threading.Lock()]}, TypeError, "cannot pickle"),
        ({"collate_fn": lambda _: tp.ones(1).requires_grad_() * 2}, RuntimeError, "non-leaf"),
        ({"collate_fn": lambda _: TwoArguments(1, 2)}, TypeError, "second"),
        ({"collate_fn": lambda _: sys.exit(0)}, RuntimeError, "unexpectedly.*exit code 0"),
        (
            {"dataset": subjects.FailsToLoad(), "multiprocessing_context": "spawn"},
            ImportError,
            "no such class",
        ),
        (
            {"dataset": subjects.DiesOnLoad(), "multiprocessing_context": "spawn"},
            RuntimeError,
            "unexpectedly.*exit code 3",
        ),
    ],
)
def test_other_failures_are_errors_and_not_hangs(options, raised, message):
    with pytest.raises(raised, match=message):
        list(DataLoader(**{"dataset": Rows(), "num_workers": 1} | options))


@pytest.mark.parametrize("method", METHODS)
def test_a_killed_worker_is_an_error_that_leaves_nothing(method):
    def run():
        dataset = Rows(at=5, trouble=subjects.kill_self)
        iterator = iter(DataLoader(dataset, num_workers=2, multiprocessing_context=method))
        for _ in range(2):  # it must not look like the end of the data the second time
            with pytest.raises(RuntimeError, match=r"exited unexpectedly: worker 1.*SIGKILL"):
                list(iterator)
        assert not any(map(is_running, pids_of(iterator)))
        del iterator
        gc.collect()
        return resources()

    assert run() == run()  # the first also starts the standard library's own servers


def test_a_death_is_noticed_though_the_worker_left_a_child():
    release, hold = os.pipe()

    def fork_and_die():
        if os.fork() == 0:
            os.close(hold)
            os.read(release, 1)
        os._exit(1)

    with pytest.raises(RuntimeError, match="exit code 1"):
        list(DataLoader(Rows(at=0, trouble=fork_and_die), num_workers=1))
    os.close(hold)
    os.close(release)


def test_persistent_workers_are_replaced_after_a_death():
    loader = DataLoader(Rows(), num_workers=2, persistent_workers=True)
    os.kill(pids_of(iter(loader))[0], 9)
    with pytest.raises(RuntimeError, match="SIGKILL"):
        list(loader)
    assert labels_of(loader) == list(range(12))


def test_a_persistent_loader_works_after_an_interrupt():
    first = multiprocessing.Semaphore(1)

    def interrupt_once():
        if first.acquire(block=False):
            os.kill(os.getpid(), signal.SIGINT)
            os.kill(parent, signal.SIGUSR1)

    parent, previous = os.getpid(), signal.signal(signal.SIGUSR1, signal.default_int_handler)
    loader = DataLoader(Rows(at=7, trouble=interrupt_once), num_workers=1, persistent_workers=True)
    try:
        with pytest.raises(KeyboardInterrupt):
            list(loader)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert labels_of(loader) == list(range(12))


def test_after_a_timeout_the_batch_can_still_come():
    go = multiprocessing.Event()
    iterator = iter(DataLoader(Rows(2, at=0, trouble=go.wait), num_workers=1, timeout=0.1))
    with pytest.raises(RuntimeError, match=r"timed out after 0\.1 seconds"):
        next(iterator)
    go.set()
    iterator._pool._timeout = 0
    assert labels_of(iterator) == [0, 1]


def test_a_stuck_worker_is_ended_with_its_iterator(monkeypatch):
    monkeypatch.setattr("tensorplay.utils.data._utils._pool._EXIT_SECONDS", 0.1)
    stuck = multiprocessing.Event()
    iterator = iter(
        DataLoader(Rows(at=0, trouble=lambda: subjects.hang(stuck.set())), num_workers=1)
    )
    stuck.wait()
    (pid,) = pids_of(iterator)
    del iterator
    assert not is_running(pid)


def test_finished_and_abandoned_passes_leave_nothing():
    gc.collect()
    before = resources(), multiprocessing.active_children()
    loader = DataLoader(Rows(), 2, num_workers=2)
    assert labels_of(loader) == list(range(12))
    assert labels_of([next(iter(loader))]) == [0, 1]
    assert (resources(), multiprocessing.active_children()) == before
    assert get_worker_info() is None


def test_workers_outlive_the_thread_that_started_them():
    made = []
    thread = threading.Thread(target=lambda: made.append(iter(DataLoader(Rows(), num_workers=1))))
    thread.start()
    thread.join()
    assert labels_of(made[0]) == list(range(12))


@pytest.mark.parametrize("method", METHODS)
def test_busy_workers_die_with_their_parent(method):
    program = f"""
import data_subjects as s
dataset = s.Rows(at=2, trouble=s.hang)
batches = iter(s.data.DataLoader(dataset, num_workers=2, multiprocessing_context={method!r}))
next(batches), next(batches)
print(*[process.pid for process in batches._workers], flush=True)
s.kill_self()
"""
    folder = os.path.dirname(__file__)
    with subprocess.Popen([sys.executable, "-c", program], cwd=folder, stdout=-1) as parent:
        pids = parent.stdout.readline().decode().split()
    assert len(pids) == 2
    assert eventually(lambda: not any(map(is_running, pids)))
