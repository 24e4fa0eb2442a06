"""What the stand-in has counted. These are exact counts of calls, and say nothing about time."""

import re
from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Counts:
    kernels: Counter[str] = field(default_factory=Counter)  # By full name, with copies and cuBLAS's products.
    graph_kernels: Counter[str] = field(default_factory=Counter)  # Those of them that graphs launched.
    most_blocks: Counter[str] = field(default_factory=Counter)  # The largest grid of each Burnish kernel.
    graph_captures: int = 0
    graph_launches: int = 0
    host_syncs: int = 0  # Each cudaFree is one too.
    allocations: int = 0  # Calls of cudaMalloc, which torch's allocator makes when its cache has no room.
    allocated_bytes: int = 0
    failed_allocations: int = 0
    failed_allocations_in_capture: int = 0
    frees: int = 0  # Calls of cudaFree.
    pinned_allocations: int = 0
    bytes_to_device: int = 0
    bytes_to_host: int = 0
    peak_bytes: int = 0  # With 600 MiB for the CUDA context.
    rejected_calls: int = 0

    @classmethod
    def parse(cls, lines: str) -> "Counts":
        counts = cls()
        for table, key, value in (line.split("\t") for line in lines.splitlines()):
            if table == "totals":
                setattr(counts, key, getattr(counts, key) + int(value))
            else:
                getattr(counts, table)[key] += int(value)
        return counts

    @property
    def kernels_per_decode_step(self) -> float:
        """A decode step is one launch of a graph."""
        return self.graph_kernels.total() / max(self.graph_launches, 1)


def by_short_name(kernels: Counter[str]) -> Counter[str]:
    merged: Counter[str] = Counter()
    for name, launches in kernels.items():
        merged[_short_name(name)] += launches
    return merged


def _short_name(name: str) -> str:
    """Burnish's kernels are named by their argument's type, and elementwise ones by their operation."""
    if own := re.search(r"burnish::\w+::cuda::entry<burnish::\w+::cuda::(\w+)", name):
        return f"burnish {own[1]}"
    words = re.findall(r"(\w+)[<(]", name.replace("(anonymous namespace)", "")) or [name]
    operations = [word for word in words if not re.search("elementwise_kernel|gpu_kernel|operator", word)]
    return str((operations or words)[0])
