"""Runs a function over ranges of rows in forked processes, since chat templates are rendered in Python."""

import ctypes
import gc
import io
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

Result = TypeVar("Result")

MAX_WORKERS = 32
# A worker with fewer ranges than this would not repay its start.
MIN_RANGES = 3
_PR_SET_PDEATHSIG = 1


def available_cores() -> int:
    """Returns 1 where a process cannot safely fork, and the tokenizer's own threads must do."""
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    return len(os.sched_getaffinity(0)) if can_fork else 1


def in_workers(
    function: Callable[[range], Result | None], ranges: Sequence[range], cores: int
) -> Generator[Result | None, None, None]:
    """Yields a result for each range, in order, or None for one that the caller must do itself.

    A range that raised gives None, so that the caller meets the error with its cause and traceback.
    """
    import torch
    from torch.utils.data import DataLoader

    def attempt(rows: range) -> Result | None:
        try:
            return function(rows)
        except Exception:
            return None

    done, workers = 0, min(cores, MAX_WORKERS, len(ranges) // MIN_RANGES)
    if workers > 1:
        parent = os.getpid()
        loader = DataLoader(
            ranges,  # type: ignore[arg-type, var-annotated]
            batch_size=None,
            collate_fn=attempt,  # type: ignore[arg-type]
            num_workers=workers,
            multiprocessing_context="fork",
            worker_init_fn=lambda _: _start_worker(parent),
            generator=torch.Generator(),  # Otherwise it would draw from the script's generator.
        )
        try:
            results = iter(loader)
        except OSError:  # Some containers have no shared memory for its queues, or allow no more processes.
            pass
        else:
            for result in results:
                done += 1
                yield result
    yield from (None for _ in ranges[done:])


def die_with(parent: int) -> None:
    """Has Linux kill this child process when its parent ends, even by SIGKILL."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # It has ended already.
        os._exit(1)


def _start_worker(parent: int) -> None:
    die_with(parent)  # A worker would otherwise wait for ever to hand over its result.
    gc.freeze()  # A collection would write to, and so copy, every page of the parent's objects.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    sys.stdout = sys.stderr = io.StringIO()  # One of the parent's threads may have held their locks.
