"""Runs each job in a fresh process, so that no side inherits another's memory, threads or imports."""

import importlib
import importlib.util
import multiprocessing
import os
import shutil
import socket
import sys
import traceback
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

from benchmarks.job import Job, Measurement


@dataclass(frozen=True)
class Outcome:
    """A job's measurement, or else why it has none."""

    job: Job
    measurement: Measurement | None = None
    reason: str = ""
    failed: bool = False


def call(runner: str, *arguments: Any) -> Any:
    """Calls `module.function` of this package, in this process."""
    module, function = runner.split(".")
    return getattr(importlib.import_module(f"benchmarks.{module}"), function)(*arguments)


def call_in_subprocess(runner: str, *arguments: Any, environment: dict[str, str]) -> Any:
    """Runs `call` in a new process, whose output all goes to standard error."""
    with ExitStack() as pools:
        return _start(pools, runner, arguments, environment).result()


def measure_on_ranks(job: Job) -> Measurement:
    """Returns rank 0's times, and the largest peak memory of any rank."""
    call_in_subprocess("models.locate", job, environment={})  # so that the ranks do not all write the model
    with socket.create_server(("127.0.0.1", 0)) as probe:
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    shared = (
        job.environment
        | place
        | {"WORLD_SIZE": str(job.ranks), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    )
    with ExitStack() as pools:
        started = [
            _start(pools, job.runner, (job,), shared | {"RANK": str(rank)}) for rank in range(job.ranks)
        ]
        measured: list[Measurement] = [each.result() for each in started]
    return replace(measured[0], peak_bytes=max(each.peak_bytes for each in measured))


def _start(
    pools: ExitStack, runner: str, arguments: tuple[Any, ...], environment: dict[str, str]
) -> Future[Any]:
    context = multiprocessing.get_context("spawn")
    # glibc reads its variables as a process starts, which is too early for an initializer.
    with mock.patch.dict(os.environ, environment):
        pool = pools.enter_context(ProcessPoolExecutor(1, context, initializer=os.dup2, initargs=(2, 1)))
        return pool.submit(call, runner, *arguments)


def run(job: Job) -> Outcome:
    if missing := [need for need in job.needs if not (importlib.util.find_spec(need) or shutil.which(need))]:
        return Outcome(job, reason=f"skipped: needs {' and '.join(missing)}")
    try:
        return Outcome(
            job,
            measure_on_ranks(job)
            if job.ranks
            else call_in_subprocess(job.runner, job, environment=job.environment),
        )
    except Exception as error:  # A side that runs out of memory must not stop the other sides.
        traceback.print_exception(error, file=sys.stderr)
        return Outcome(job, reason=f"failed: {type(error).__name__}", failed=True)
