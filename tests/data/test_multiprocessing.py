"""Tensors between processes, and ``spawn``."""

import gc
import glob
import multiprocessing
import os
import pickle
import subprocess
import sys
import threading

import data_subjects as subjects
import pytest
from data_subjects import eventually, is_running, resources

import tensorplay as tp
import tensorplay.multiprocessing as mp

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(params=sorted(mp.get_all_sharing_strategies()))
def strategy(request):
    mp.set_sharing_strategy(request.param)
    yield request.param
    mp.set_sharing_strategy("file_descriptor")


def names(pid):
    return glob.glob(f"/dev/shm/tensorplay_{pid}_*")


def through_a_pipe(value):
    reader, writer = mp.Pipe(duplex=False)
    with reader, writer:
        writer.send(value)
        return reader.recv()


def run(program):
    command, folder = [sys.executable, "-c", program], os.path.dirname(__file__)
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)


def test_the_standard_names_are_there():
    assert all(
        getattr(mp, name) == getattr(multiprocessing, name) for name in multiprocessing.__all__
    )
    with pytest.raises(AssertionError, match="carrier_pigeon"):
        mp.set_sharing_strategy("carrier_pigeon")


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_queues_and_pipes_share(method, strategy):
    context = mp.get_context(method)
    inbox, (reader, writer) = context.Queue(), context.Pipe()
    child = context.Process(target=subjects.double_and_return, args=(inbox, writer))
    child.start()
    whole, parameter = tp.arange(6).view(2, 3), tp.nn.Parameter(tp.ones(2))
    inbox.put({"view": whole.T[1:], "parameter": parameter, "empty": tp.empty(0, 3)})
    back, fresh = reader.recv()
    inbox.put(None)
    child.join()
    assert (whole.tolist(), parameter.tolist()) == ([[0, 2, 4], [3, 8, 10]], [2, 2])
    assert back["view"].untyped_storage() is whole.untyped_storage()
    assert (type(back["parameter"]), back["parameter"].requires_grad) == (tp.nn.Parameter, True)
    assert (back["empty"].shape, fresh.tolist(), fresh.is_shared()) == ((0, 3), [0, 1, 2], True)
    assert (child.exitcode, mp.get_sharing_strategy()) == (0, strategy)


def test_shared_tensors_leave_nothing(strategy):
    through_a_pipe(tp.ones(1))  # starts the standard library's server of descriptors
    gc.collect()
    descriptors, mappings = resources()
    kept = [through_a_pipe(tp.full((5,), number)) for number in range(20)]
    assert [int(each[0]) for each in kept] == list(range(20))
    if strategy == "file_system":
        assert resources()[0] <= descriptors
        assert len(names(os.getpid())) == 20
    del kept
    assert eventually(lambda: resources()[0] <= descriptors)
    assert (resources()[1], names(os.getpid())) == (mappings, [])


def test_a_sender_that_has_ended(strategy):
    context = mp.get_context("fork")
    queue = context.Queue()
    child = context.Process(target=subjects.put_and_leave, args=(queue,))
    child.start()
    child.join()
    if strategy == "file_system":
        assert queue.get().tolist() == [0, 1, 2, 3]
        assert not names(child.pid)
    else:
        with pytest.raises(OSError, match="process that has ended"):
            queue.get()


@pytest.mark.parametrize("ending", ["", "s.kill_self()"])
def test_names_go_however_the_process_ends(ending):
    result = run(f"""
import glob, os, data_subjects as s, tensorplay as tp
tp.multiprocessing.set_sharing_strategy("file_system")
kept = tp.ones(3).share_memory_()
tp.multiprocessing.start_processes(s.add_one_to_all, ([kept],), start_method="forkserver")
print(os.getpid(), len(glob.glob(f"/dev/shm/tensorplay_{{os.getpid()}}_*")), flush=True)
{ending}
""")
    pid, count = result.stdout.split()
    assert count == "1"
    assert eventually(lambda: not names(pid))
    assert ending or not result.stderr


def test_sharing_loses_no_write_of_another_thread():
    tensors = [tp.zeros(300_000) for _ in range(10)]
    thread = threading.Thread(target=lambda: [each.share_memory_() for each in tensors])
    thread.start()
    for _ in range(20):
        subjects.add_one_to_all(0, tensors)
    thread.join()
    assert all(each.is_shared() and (each == 20).all() for each in tensors)


def test_a_loaders_batch_can_be_sent_on():
    (rows, _), _ = tp.utils.data.DataLoader(subjects.Rows(4), 2, num_workers=1)
    through_a_pipe(rows).add_(1)
    assert rows[:, -1].tolist() == [1, 2]


def test_history_cannot_be_sent():
    with pytest.raises(RuntimeError, match="non-leaf"):
        through_a_pipe(tp.ones(1, requires_grad=True) * 2)


def test_a_pool():
    with mp.get_context("fork").Pool(1) as pool:
        assert tp.stack(pool.map(tp.neg, tp.eye(2))).tolist() == [[-1, 0], [0, -1]]


def test_a_shared_module_is_trained_by_all():
    model = tp.nn.Linear(2, 2)
    model.register_buffer("steps", tp.zeros(1))
    model(tp.ones(2)).sum().backward()
    assert model.share_memory() is model
    assert all(each.is_shared() for each in [*model.state_dict().values(), model.bias.grad])
    assert mp.spawn(subjects.fill_parameters, (model,), nprocs=2) is None
    assert model.weight.tolist() == [[1, 1], [2, 2]]


def test_more_tensors_than_a_fork_server_passes():
    tensors = [tp.zeros(1) for _ in range(300)]
    mp.start_processes(subjects.add_one_to_all, (tensors,), start_method="forkserver")
    assert tp.cat(tensors).tolist() == [1] * 300


def test_one_exception_ends_the_group():
    message = "long" * 100_000
    group = mp.start_processes(subjects.raise_in_one, (message,), 3, False, start_method="fork")
    with pytest.raises(mp.ProcessRaisedException, match="Process 1 terminated") as caught:
        while not group.join(grace_period=0.05):
            pass
    assert f"ValueError: {message}" in str(caught.value)
    assert (caught.value.error_index, caught.value.error_pid) == (1, group.pids()[1])
    assert not any(map(is_running, group.pids()))


@pytest.mark.parametrize(
    ("function", "code", "name", "words"),
    [
        (subjects.kill_self, -9, "SIGKILL", "signal SIGKILL"),
        (lambda index: sys.exit(4), 4, None, "exit code 4"),
    ],
)
def test_exits_and_signals(function, code, name, words):
    with pytest.raises(mp.ProcessExitedException) as caught:
        mp.start_processes(function, start_method="fork")
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.exit_code, error.signal_name) == (code, name)
    assert str(error) == f"process 0 terminated with {words}"


def test_join_can_time_out():
    go = mp.Event()
    group = mp.start_processes(lambda index: go.wait(), join=False, start_method="fork")
    assert not group.join(0.01)
    go.set()
    assert group.join()


def test_spawned_processes_die_with_their_parent():
    result = run("""
import data_subjects as s, tensorplay.multiprocessing as mp
print(*mp.spawn(s.hang, join=False).pids(), flush=True)
s.kill_self()
""")
    assert eventually(lambda: not is_running(int(result.stdout)))


def test_a_shared_tensor_stays_shared_under_the_standard_module():
    result = run("""
import multiprocessing, data_subjects as s
tensor = s.tp.zeros(2).share_memory_()
child = multiprocessing.get_context("spawn").Process(target=s.add_one_to_all, args=(0, [tensor]))
child.start(), child.join()
print(tensor.tolist())
""")
    assert result.stdout == "[1.0, 1.0]\n"


def test_a_loader_without_workers_imports_nothing_heavy():
    result = run("""
import sys, data_subjects as s
list(s.data.DataLoader(s.Rows(), 2, shuffle=True))
print({"numpy", "multiprocessing"} & set(sys.modules))
""")
    assert result.stdout == "set()\n"
