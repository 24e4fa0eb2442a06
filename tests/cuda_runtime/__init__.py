"""A stand-in CUDA runtime, under which torch's real CUDA host code and the engine run with no GPU.

with Server() as server:
    counts = server.run(function, gpu=Gpu(gib=24, has_values=False))  # It may return `take_counts()`.
"""

from tests.cuda_runtime.counts import Counts
from tests.cuda_runtime.runtime import NOT_BUILT, Gpu, is_built, take_counts
from tests.cuda_runtime.server import Server

__all__ = ["NOT_BUILT", "Counts", "Gpu", "Server", "is_built", "take_counts"]
