"""Counts the CUDA calls in the second step of each GPU workload, on the stand-in runtime."""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

from tests.cuda_runtime import Gpu, Server, is_built
from tests.cuda_runtime.counts import by_short_name
from tests.cuda_runtime.runtime import NOT_BUILT
from tests.cuda_runtime.server import Failed
from tests.cuda_runtime.shapes import SHAPES
from tests.cuda_runtime.workloads import SMALL_GPU_RUNS, WORKLOADS, Report, run_on_small_gpu, run_workload

HEADINGS = (
    *("Workload", "Model", "Kernels", "In a decode step", "Host syncs", "cudaMalloc", "cudaFree"),
    *("Graph captures", "KiB to device", "KiB to host", "Peak GiB"),
)


def row(*cells: Any) -> str:
    return f"| {' | '.join(f'{cell:,}' if isinstance(cell, int) else cell for cell in cells)} |"


def figures(report: Report) -> list[Any]:
    step = report.steps[-1]
    calls = [step.host_syncs, step.allocations, step.frees, step.graph_captures]
    sizes = [step.bytes_to_device >> 10, step.bytes_to_host >> 10, f"{report.peak_bytes / 2**30:.1f}"]
    return [step.kernels.total(), round(step.kernels_per_decode_step) or "", *calls, *sizes]


def print_small_gpus() -> None:
    lines = [row("Run", "Model", "GPU, in GiB", "Peak GiB", "Retries"), "|---|---|--:|--:|--:|"]
    with Server() as server:
        for name, run in SMALL_GPU_RUNS.items():
            with tempfile.TemporaryDirectory() as folder:
                report = server.run(run_on_small_gpu, Path(folder), name, gpu=Gpu(run.gib, has_values=False))
            sizes = (f"{run.gib:g}", f"{report.peak_bytes / 2**30:.2f}")
            lines.append(row(name, run.model, *sizes, round(report.out_of_memory_retries)))
    print("\n".join(lines))


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--models", nargs="+", choices=list(SHAPES), default=["Qwen2.5-0.5B"])
    parser.add_argument("--gib", type=float, default=80, help="the GPU's memory")
    parser.add_argument("--kernels", type=int, default=0, help="also list this many of the commonest kernels")
    parser.add_argument(
        "--small-gpus", action="store_true", help="only the peaks of large models on small GPUs"
    )
    arguments = parser.parse_args(words)
    if not is_built():
        sys.exit(NOT_BUILT)
    if arguments.small_gpus:
        print_small_gpus()
        return

    lines, lists = [row(*HEADINGS), "|---|---|" + "--:|" * (len(HEADINGS) - 2)], []
    with Server() as server:
        for workload, model in ((one, model) for model in arguments.models for one in arguments.workloads):
            try:
                report = server.run(run_workload, workload, model, gpu=Gpu(arguments.gib, has_values=False))
            except Failed as failure:
                lists.append(f"\n{workload}, {model}: {failure}")
                continue
            lines.append(row(workload, model, *figures(report)))
            step = report.steps[-1]
            in_graphs = by_short_name(step.graph_kernels)
            if arguments.kernels:
                lists.append(f"\n{workload}, {model}: launches in a step, and in a decode step")
            for name, launches in by_short_name(step.kernels).most_common(arguments.kernels):
                lists.append(f"{launches:9,} {in_graphs[name] // max(step.graph_launches, 1):5}  {name}")
    print("\n".join(lines + lists))


if __name__ == "__main__":
    main()
