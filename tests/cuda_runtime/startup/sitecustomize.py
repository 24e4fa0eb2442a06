"""Gives a new Python process a stand-in GPU. `python -m tests.cuda_runtime` puts this folder on its path."""

import json
import os
import sys
import threading
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[3]))
from tests.cuda_runtime.runtime import Gpu, configure

gpu = Gpu(**json.loads(os.environ["CUDA_STAND_IN"]))
configure(gpu, devices=1)
if gpu.has_values:
    from tests.cuda_runtime.values import computing

    # It stays entered until the process ends, and so must stay referenced.
    values = computing()
    values.__enter__()
del sys.path[0]


def finish_queued_work() -> None:
    """Closing a process group polls NCCL's events, but the stand-in's streams run only when waited for."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.synchronize()


# These handlers run before those of `atexit`, one of which closes the process groups.
threading._register_atexit(finish_queued_work)
