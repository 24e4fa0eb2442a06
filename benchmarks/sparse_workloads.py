"""The sizes of the sparse tables' workloads, and the sides that run them."""

from dataclasses import replace

from benchmarks.job import Job, Size
from benchmarks.peers import KEEP_FREED_MEMORY

ROW_BYTES = 104  # DeepFM's: a header, a first-order weight and 16 more, and two sums of squares


def table_jobs(is_toy: bool, on_gpu: bool) -> list[Job]:
    size = Size("table", (32 if is_toy else 65536 if on_gpu else 8192,))
    shape = {"rows": 26_000 if is_toy else 10_000_000, "width": 64 if on_gpu else 16}
    ours = {"Burnish": {}, "Burnish, a batch at a time": {"prefetches": False}}
    theirs = {
        "int32": ("int32", {}),
        "int64": ("int64", {}),
        "int32, 256-bit vectors": ("int32", {"FBGEMM_ENABLE_INSTRUCTIONS": "AVX512_256"}),
    }
    jobs = [Job(side, "sparse.ours", size, shape | more, KEEP_FREED_MEMORY) for side, more in ours.items()]
    peer = Job("FBGEMM", "sparse.fbgemm", size, needs=("fbgemm_gpu",), is_peer=True)
    jobs += [
        replace(peer, side=f"FBGEMM, {side}", options=shape | {"index": index}, environment=environment)
        for side, (index, environment) in theirs.items()
    ]
    return [replace(job, steps=7, warm_up_steps=3) for job in jobs]


def tier_jobs(is_toy: bool) -> list[Job]:
    size, rows = Size("deepfm", (32 if is_toy else 4096,)), 26_000 if is_toy else 26 * 1_923_077
    shape = {"rows": rows, "batches": 16 if is_toy else 96, "pass_steps": 16}
    sides = {"in RAM": {}, "a tenth in RAM": {"host_memory": rows * ROW_BYTES // 10}}
    # During the warm-up, the hot rows move into RAM and RocksDB finishes compacting the initial rows.
    return [
        Job(side, "sparse_tiers.deepfm", size, shape | more, steps=5, warm_up_steps=7)
        for side, more in sides.items()
    ]


def ctr_jobs(is_toy: bool, on_gpu: bool) -> list[Job]:
    # The model's name is only for `processes.measure_on_ranks`, which prepares a language model.
    size = Size("toy", (32 if is_toy else 4096,))
    shape = {"rows": 26_000 if is_toy else 10_000_000, "batches": 1 if is_toy else 96}
    sides = {"two ranks": 2, "one rank": 1}
    jobs = [
        Job(f"Burnish, {side}", "sparse_ctr.deepfm", size, shape, ranks=ranks)
        for side, ranks in sides.items()
    ]
    return [] if on_gpu else jobs
