"""Measures time, memory and the machine's GEMM rate."""

import ctypes
import gc
import mmap
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.job import Job


def now(device: str) -> float:
    """Synchronises the device, and returns the time."""
    torch.get_device_module(device).synchronize()
    return time.perf_counter()


def time_call(call: Callable[[], object], device: str) -> float:
    started = now(device)
    call()
    return now(device) - started


def time_steps(step: Callable[[], object], job: Job) -> list[float]:
    return [time_call(step, job.device) for _ in range(job.all_steps)][job.warm_up_steps :]


def peak_resident_bytes(process: int | str = "self") -> int:
    """0 for a process that has ended and not yet been waited for."""
    found = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process}/status").read_text())
    return int(found[1]) * 1024 if found else 0


def peak_bytes(device: str) -> int:
    return peak_resident_bytes() if device == "cpu" else torch.cuda.max_memory_allocated()


def reset_peak(device: str) -> int:
    """Resets the peak to the bytes in use now, and returns them."""
    gc.collect()
    if device == "cpu":
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    else:
        torch.cuda.reset_peak_memory_stats()
    return peak_bytes(device)


@contextmanager
def sampling_anonymous_memory() -> Iterator[list[int]]:
    """Samples the resident bytes that no file backs, every 20 ms. The kernel's own peak includes the pages
    of libraries, which it drops when a workload fills the page cache."""

    def sample() -> int:
        _, resident, shared, *_ = Path("/proc/self/statm").read_text().split()
        return (int(resident) - int(shared)) * mmap.PAGESIZE

    def watch() -> None:
        while not ended.wait(0.02):
            samples.append(sample())

    reset_peak("cpu")
    samples, ended = [sample()], threading.Event()
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield samples
    finally:
        ended.set()


def gemm_rate(device: str, side: int, bf16: bool) -> float:
    """FLOP/s of the fastest of PyTorch's libraries on square matrices."""
    matrix = torch.randn(side, side, device=device)
    operands = [matrix, matrix.to_mkldnn()] if device == "cpu" and not bf16 else [matrix.bfloat16()]
    products = [partial(torch.nn.functional.linear, operand, operand) for operand in operands]
    return 2 * side**3 / min(time_call(product, device) for product in products for _ in range(10))


def describe_machine(device: str, gemm_side: int, bf16: bool) -> dict[str, Any]:
    name = torch.cpu.get_capabilities()["cpu_name"] if device == "cpu" else torch.cuda.get_device_name()
    return {"name": name, "threads": torch.get_num_threads(), "gemm_rate": gemm_rate(device, gemm_side, bf16)}
