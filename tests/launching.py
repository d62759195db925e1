"""Running a program under PyTorch and under `tensorplay run`."""

import os
import subprocess
import sys

PYTHON = [sys.executable]
TENSORPLAY_RUN = [sys.executable, "-m", "tensorplay", "run"]


def finish(*command, cwd=None, input=None, **variables):
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "TENSORPLAY_NUM_THREADS": "1", **variables}
    return subprocess.run(
        command, cwd=cwd, env=environment, input=input, capture_output=True, text=True, timeout=300
    )


def output_of(*command, **options):
    done = finish(*command, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout
