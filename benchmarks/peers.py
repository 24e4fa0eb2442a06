"""The environment in which PyTorch is fastest on a CPU, which is the one that peers get."""

import os
import subprocess
from pathlib import Path

from benchmarks.job import GIB

# glibc then keeps what is freed, which spares PyTorch page faults worth up to a quarter of a step.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(64 * GIB)}

# MKL keeps its best kernels for Intel processors, though on AMD's they are up to 2.5 times as fast.
_CLAIM_INTEL = "int mkl_serv_intel_cpu_true(void) { return 1; }"


def best_environment(scratch: Path) -> dict[str, str]:
    library = str(scratch / "claim_intel.so")
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", library], input=_CLAIM_INTEL, text=True, check=True
    )
    return KEEP_FREED_MEMORY | {"LD_PRELOAD": f"{library} {os.environ.get('LD_PRELOAD', '')}"}
