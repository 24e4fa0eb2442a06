"""Tokenising workers end with the process that started them."""

import os
import signal
import subprocess
import sys

import pytest

SCRIPT = """
import time
from burnish.data.workers import in_workers

# A result is larger than a pipe's buffer, so a worker blocks until it is read.
for _ in in_workers(lambda rows: b"x" * 2**20, [range(1)] * 100, 2):
    print("started", flush=True)
    time.sleep(600)
"""


def test_no_worker_outlives_a_killed_process():
    with subprocess.Popen(
        [sys.executable, "-c", SCRIPT], stdout=subprocess.PIPE, start_new_session=True
    ) as process:
        assert process.stdout.readline() == b"started\n"
        process.kill()
        try:
            process.communicate(timeout=20)  # The pipe closes when the last worker has ended.
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            pytest.fail("A worker is still running.")
