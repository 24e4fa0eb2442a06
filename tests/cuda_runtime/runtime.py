"""Configures the stand-in's library and reads its counts, in a process that has preloaded it."""

import ctypes
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tests.cuda_runtime.counts import Counts

ROOT = Path(__file__).parents[2]
LIBRARY = ROOT / "build/tests/cuda_runtime/libcuda_stand_in.so"
OPERATORS = LIBRARY.with_name("libcuda_only_operators.so")
NOT_BUILT = "The stand-in CUDA runtime is not built. `make test` builds it for a torch with CUDA 13."

Callback = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_bool)


@dataclass(frozen=True)
class Gpu:
    """Without values, nothing is computed and device memory uses no host memory, so any model runs."""

    gib: float = 80
    capability: int = 90
    has_values: bool = True
    # These streams ignore their waits for events, as if the code had left the waits out.
    ignores_waits_of: Literal["default stream", "other streams"] | None = None


def is_built() -> bool:
    return LIBRARY.exists() and OPERATORS.exists()


@functools.cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(LIBRARY))
    loaded.stand_in_settings.restype = ctypes.POINTER(ctypes.c_int64 * 6)
    loaded.stand_in_take_counts.restype = ctypes.c_char_p
    loaded.stand_in_enqueue.argtypes = [ctypes.c_void_p, Callback, ctypes.c_int64]
    return loaded


def configure(gpu: Gpu, devices: int) -> None:
    """The values are in the order of `Settings` in state.h."""
    ignored = [gpu.ignores_waits_of == streams for streams in ("default stream", "other streams")]
    values = [int(gpu.gib * 2**30), gpu.capability, devices, gpu.has_values, *ignored]
    library().stand_in_settings().contents[:] = values


def take_counts() -> Counts:
    """The counts since the last call. It raises if any call was rejected, since torch recovers from some."""
    counts = Counts.parse(library().stand_in_take_counts().decode())
    if counts.rejected_calls:
        raise RuntimeError(f"The stand-in rejected {counts.rejected_calls} calls. Its reasons are on stderr.")
    return counts
