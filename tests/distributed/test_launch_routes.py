"""Every way to start a job, and what happens when a rank fails."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import ranks
from launching import finish, output_of

import tensorplay as tp
from tensorplay.distributed.run import main

PROGRAM = str(Path(__file__).with_name("launched.py"))
EXAMPLE = str(Path(__file__).parents[2] / "examples" / "train_restartable.py")
LAUNCH = [sys.executable, "-m", "tensorplay", "launch"]
MPIEXEC = shutil.which("mpiexec", path=os.path.dirname(sys.executable)) or "mpiexec"
ALL_THREADS = {"OMP_NUM_THREADS": "", "TENSORPLAY_NUM_THREADS": ""}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))


def totals(size):
    return {f"rank {rank} of {size} has {size * (size + 1) // 2}" for rank in range(size)}


def share_of_threads(size):
    cores = min(len(os.sched_getaffinity(0)), tp._C.cpu_quota(""))
    return max(int(cores) // size, 1)


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def noted():
    return Path("pids").read_text().split() if Path("pids").exists() else []


def is_running(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"


def test_launch_as_torch():
    command = [*LAUNCH, "--nproc_per_node", "4", "--as-torch", PROGRAM, "describe", "--tee", "a b"]
    lines = set(output_of(*command, **ALL_THREADS).splitlines())
    rest = f"['--tee', 'a b'] {share_of_threads(4)} True"
    assert lines == totals(4) | {f"['{rank}', '{rank}', '4'] {rest}" for rank in range(4)}


def test_mpiexec():
    printed = output_of(MPIEXEC, "-n", "3", sys.executable, PROGRAM, "under_mpiexec", **ALL_THREADS)
    threads = {f"local rank {rank} has {share_of_threads(3)} threads" for rank in range(3)}
    assert set(printed.splitlines()) == totals(3) | threads


@pytest.mark.slow
def test_a_rank_that_exits_does_not_leave_its_peers_waiting():
    done = finish(MPIEXEC, "-n", "2", sys.executable, PROGRAM, "leave_early")
    assert done.returncode and "rank 1 has exited" in done.stderr


def test_ranks_of_one_machine_keep_no_port_and_notice_an_exit():
    printed = ranks.run_script([PROGRAM, "outlive_a_peer"], 2)
    assert printed[0].endswith("barrier(): Connection closed by peer: rank 1 has exited\n")


@pytest.mark.parametrize(("scheme", "start_method"), [("tcp", "spawn"), ("file", "fork")])
def test_spawn(scheme, start_method, tmp_path):
    place = f"localhost:{ranks.free_port()}" if scheme == "tcp" else tmp_path / "store"
    printed = output_of(sys.executable, PROGRAM, "spawn", f"{scheme}://{place}", start_method)
    assert set(printed.splitlines()) == totals(3)
    assert not (tmp_path / "store").exists()


def test_a_killed_rank_leads_to_a_restart_and_the_same_loss():
    command = [*LAUNCH, "--nproc-per-node=2", "--max-restarts=1", EXAMPLE, "--steps=40"]
    undisturbed = output_of(*command, "--checkpoint=a.pt").splitlines()
    done = finish(*command, "--checkpoint=b.pt", "--kill-at=25")
    assert done.returncode == 0, done.stderr
    assert re.search(
        r"Restart 1 of 1, because rank 1 \(pid \d+\) was ended by SIGKILL", done.stderr
    )
    assert done.stdout.splitlines() == [
        *undisturbed[:3],
        "2 ranks start at step 20",
        *undisturbed[3:],
    ]
    assert float(undisturbed[-1].split()[-1]) < 1  # the targets' variance is 3.5


def test_hangs_and_exceptions_are_reported_and_nothing_is_left():
    done = finish(*LAUNCH, "--nproc-per-node=2", "--max-restarts=2", PROGRAM, "fail_in_three_ways")
    assert done.returncode == 1
    assert re.search(
        r"(?s)in stuck_in_here.*Restart 1 of 2, because rank 0.*Timed out.*waiting for rank 1"
        r".*Restart 2 of 2, because rank 1.*timer expired: loading a batch"
        r".*launched.py failed. First, rank 1 \(pid \d+\) exited with status 1:\nTraceback"
        r".*KeyError: 'the real cause'\n$",
        done.stderr,
    ), done.stderr
    assert len(noted()) == 12
    eventually(lambda: not any(map(is_running, noted())))


@pytest.mark.parametrize(
    ("number", "where"),
    [
        (signal.SIGKILL, []),
        pytest.param(signal.SIGTERM, ["--hosts=localhost"], marks=pytest.mark.slow),
    ],
)
def test_nothing_outlives_the_launcher(number, where, tmp_path):
    variables = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen([*LAUNCH, *where, PROGRAM, "idle"], env=variables) as launcher:
        try:
            eventually(noted)
        finally:
            launcher.send_signal(number)
    assert launcher.returncode == (-9 if number == signal.SIGKILL else 143)
    eventually(lambda: not any(map(is_running, noted())))


@pytest.mark.slow
def test_agents_of_two_machines_restart_together():
    hosts = ["--hosts=localhost,localhost", f"--master-port={ranks.free_port()}"]
    done = finish(*LAUNCH, *hosts, "--max-restarts=1", EXAMPLE, "--steps=20", "--kill-at=15")
    assert done.returncode == 0, done.stderr
    assert "2 ranks start at step 10" in done.stdout and "step 20: loss" in done.stdout


@pytest.mark.parametrize("words", [["--", "-m"], ["a", "--", "$HOME; x"], ["--as-torch"], []])
def test_the_programs_arguments_arrive_as_typed(words, capfd):
    Path("show").write_text('#!/bin/sh\nfor word; do echo "$word"; done')
    os.chmod("show", 0o700)
    assert main(["--no-python", "./show", *words]) == 0
    assert capfd.readouterr().out.splitlines() == words


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--nproc-per-node=0", PROGRAM], "cannot be '0'"),
        (["absent.py"], "no file 'absent.py'"),
        (["--nnodes=1:4", PROGRAM], "must be fixed"),
        (["--nnodes=2", PROGRAM], "address of the first"),
        (["--hosts=a,-oProxyCommand=b", PROGRAM], "--hosts needs names"),
        (["--max-restarts=-1", PROGRAM], "restarts"),
        (["--rdzv-backend=etcd", PROGRAM], "'etcd' is not registered"),
    ],
)
def test_bad_options(arguments, complaint, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert complaint in capsys.readouterr().err


# Runs in namespaces of its own, so that it needs no privileges and leaves nothing on the machine.
TWO_NETWORKS = """
mount -t tmpfs none /run
for n in 1 2; do ip netns add 10.9.0.$n; done
ip link add wire1 netns 10.9.0.1 type veth peer name wire2 netns 10.9.0.2
for n in 1 2; do
    ip -n 10.9.0.$n addr add 10.9.0.$n/24 dev wire$n
    ip -n 10.9.0.$n link set wire$n up
    ip -n 10.9.0.$n link set lo up
done
for n in 1 2; do
    until ip -n 10.9.0.$n link show wire$n | grep -q 'state UP'; do sleep 0.1; done
done
exec "$@"
"""


@pytest.mark.slow
def test_across_two_network_namespaces():
    ssh = """sh -c 'exec ip netns exec "$0" sh -c "$1"'"""
    command = ["unshare", "--map-root-user", "--net", "--mount", "sh", "-ec", TWO_NETWORKS, "sh"]
    command += [*LAUNCH, "--hosts=10.9.0.1,10.9.0.2", "--ssh", ssh, "--nproc-per-node=2"]
    printed = output_of(*command, PROGRAM, "across_a_network", UCX_TLS="tcp,self")
    assert totals(4) <= set(printed.splitlines())
    received = [int(count) for count in re.findall(r"received (\d+)", printed)]
    assert len(received) == 4 and min(received) > 16 << 20
    done = finish(*command, "--max-restarts=1", EXAMPLE, "--kill-at=25", UCX_TLS="tcp,self")
    assert done.returncode == 0 and "start at step 20" in done.stdout, done.stderr
    whole = output_of(*LAUNCH, "--nproc-per-node=4", EXAMPLE, "--checkpoint=whole.pt")
    assert done.stdout.splitlines()[-1] == whole.splitlines()[-1]
