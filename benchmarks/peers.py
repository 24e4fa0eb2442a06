"""The environment variables that make PyTorch fastest on a CPU. The peers run with them."""

import os
import subprocess
from pathlib import Path

from benchmarks.job import GIB

# With these, glibc keeps freed memory. That saves PyTorch page faults that take up to a quarter of a step.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(64 * GIB)}

# MKL uses its best kernels only on Intel processors, though they are up to 2.5 times as fast on AMD's too.
_CLAIM_INTEL = "int mkl_serv_intel_cpu_true(void) { return 1; }"


def best_environment(scratch: Path) -> dict[str, str]:
    library = str(scratch / "claim_intel.so")
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", library], input=_CLAIM_INTEL, text=True, check=True
    )
    return KEEP_FREED_MEMORY | {"LD_PRELOAD": f"{library} {os.environ.get('LD_PRELOAD', '')}"}
