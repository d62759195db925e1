"""Datasets and functions that child processes import. It stays clear of torch, which is slow."""

import os
import signal
import time

import tensorplay as tp
from tensorplay.utils import data

WIDE = 20_000  # floats in a row that is large enough for shared memory


class Rows(data.Dataset):
    """Row ``i`` is full of ``i``. ``trouble`` is called on reaching row ``at``."""

    def __init__(self, count=12, width=WIDE, at=None, trouble=None):
        self.count, self.width, self.at, self.trouble = count, width, at, trouble

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if index == self.at:
            self.trouble()
        return tp.full((self.width,), float(index)), index


class Counted(data.Dataset):
    def __init__(self, calls, table):
        self.calls, self.table = calls, table

    def __len__(self):
        return len(self.table)

    def __getitem__(self, index):
        with self.calls.get_lock():
            self.calls.value += 1
        return self.table[index]


class FailsToLoad(Rows):
    def __setstate__(self, state):
        raise ImportError("no such class here")


class DiesOnLoad(Rows):
    def __reduce__(self):
        return os._exit, (3,), bytes(2_000_000)


def kill_self(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def hang(*_):
    time.sleep(600)


def raise_in_one(index, message):
    if index == 1:
        raise ValueError(message)
    hang()


def fill_parameters(index, model):
    with tp.no_grad():
        model.weight[index] = index + 1


def add_one_to_all(index, tensors):
    for tensor in tensors:
        tensor += 1


def double_and_return(inbox, outbox):
    received = inbox.get()
    with tp.no_grad():
        received["view"] *= 2
        received["parameter"] *= 2
    outbox.send((received, tp.arange(3)))
    inbox.get()


def put_and_leave(queue):
    queue.put(tp.arange(4))


def is_running(pid):
    try:
        with open(f"/proc/{pid}/stat") as file:
            return file.read().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def shared_mappings(pid="self"):
    with open(f"/proc/{pid}/maps") as file:
        return sum("memfd:tensorplay" in line or "/shm/tensorplay" in line for line in file)


def resources():
    """This process's open descriptors and shared mappings."""
    return len(os.listdir("/proc/self/fd")), shared_mappings()
