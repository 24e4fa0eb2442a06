"""Runs each job in a fresh process, so that no side inherits another's memory, threads or imports."""

import importlib
import importlib.util
import multiprocessing
import os
import shutil
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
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


def call_apart(runner: str, *arguments: Any, environment: dict[str, str]) -> Any:
    """Likewise in a new process, whose output all goes to standard error."""
    context = multiprocessing.get_context("spawn")
    # glibc reads its variables as a process starts, which is too early for an initializer.
    with (
        mock.patch.dict(os.environ, environment),
        ProcessPoolExecutor(1, context, initializer=os.dup2, initargs=(2, 1)) as pool,
    ):
        return pool.submit(call, runner, *arguments).result()


def run(job: Job) -> Outcome:
    if missing := [need for need in job.needs if not (importlib.util.find_spec(need) or shutil.which(need))]:
        return Outcome(job, reason=f"skipped: needs {' and '.join(missing)}")
    try:
        return Outcome(job, call_apart(job.runner, job, environment=job.environment))
    except Exception as error:  # A side that runs out of memory must not cost the others' figures.
        traceback.print_exception(error, file=sys.stderr)
        return Outcome(job, reason=f"failed: {type(error).__name__}", failed=True)
