"""Runs workloads in Burnish and in other libraries (peers), and prints a table. Logs go to standard error.

A side is one library with one set of options. Seconds are the median step time after a warm-up step. Ratios
are relative to a workload's first row, so a peer's ratio is how many times more time or memory it takes than
Burnish. Memory is the peak resident size on a CPU, and PyTorch's peak allocation on a GPU. The GEMM share is
the FLOPs of the weight GEMMs that a step needs, per second, divided by the machine's GEMM rate.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks import peers, processes, report, workloads
from benchmarks.job import Job


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def json_object(text: str) -> dict[str, Any]:
    return dict(json.loads(text))


def questions_in(file: str) -> tuple[str, ...]:
    try:
        lines = Path(file).read_text(encoding="utf-8-sig").splitlines()
        return tuple(json.loads(line)["question"] for line in lines if line.strip())
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise argparse.ArgumentTypeError(f"{file} must be JSON lines with a question: {error!r}") from None


def parse(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add, names = parser.add_argument, ", ".join(workloads.WORKLOADS)
    add("workloads", nargs="*", metavar="workload", help=f"any of {names} (default: all)")
    add("--device", choices=("cpu", "cuda"), default="cpu", help="float32 on a CPU, bfloat16 on a GPU")
    add("--bf16", action="store_true", help="bfloat16 on a CPU too, for the training workloads and head")
    add(
        "--questions", type=questions_in, metavar="FILE", help="for grpo-natural: JSON lines, such as GSM8K's"
    )
    add("--steps", type=positive, help="timed steps (default: 3, but 9 for products, 1 for scale and long)")
    add("--json", type=Path, metavar="FILE", help="also write every figure here, after each side")
    add("--only", choices=("ours", "peers"), help="skip the other sides")
    add("--side", action="append", metavar="TEXT", help="run only the sides with this in their names")
    add("--toy", action="store_true", help="a tiny random model, to check that everything runs")
    add("--micro-batch", type=positive, metavar="ROWS", help="rows in each micro-batch of a peer")
    for whose in ("our", "peer"):
        add(f"--{whose}-options", type=json_object, default={}, metavar="JSON", help=f"more {whose} options")
    arguments = parser.parse_args(words)
    if unknown := [name for name in arguments.workloads if name not in workloads.WORKLOADS]:
        parser.error(f"there is no workload {unknown[0]!r}: choose from {names}")
    needed = len(workloads.CPU.natural.lengths)
    if arguments.questions is not None and len(arguments.questions) < needed:
        parser.error(f"--questions needs at least {needed} questions")
    if arguments.questions and (arguments.toy or arguments.device == "cuda"):
        parser.error("--questions needs a real model, but --toy and --device cuda use random weights")
    return arguments


def plan(workload: str, arguments: argparse.Namespace, scratch: Path, best: dict[str, str]) -> list[Job]:
    on_gpu = arguments.device == "cuda"
    scale = workloads.TOY if arguments.toy else workloads.GPU if on_gpu else workloads.CPU
    if arguments.questions:
        chosen = arguments.questions[: len(scale.natural.lengths)]
        scale = replace(scale, natural=replace(scale.natural, questions=chosen))
    return [
        replace(
            job,
            size=replace(job.size, micro_batch=arguments.micro_batch or job.size.micro_batch),
            options=job.options | (arguments.peer_options if job.is_peer else arguments.our_options),
            environment=(best if job.is_peer else {}) | job.environment,
            steps=arguments.steps or job.steps,
            device=arguments.device,
            bf16=on_gpu or arguments.bf16,
            scratch=scratch,
        )
        for job in workloads.WORKLOADS[workload](scale, on_gpu)
        if arguments.only in (None, "peers" if job.is_peer else "ours")
        and any(text in job.side for text in arguments.side or [""])
    ]


def main(words: Sequence[str] | None = None) -> int:
    arguments = parse(words)
    side = 256 if arguments.toy else 8192 if arguments.device == "cuda" else 2048
    rows: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory() as scratch:
        best = peers.best_environment(Path(scratch)) if arguments.device == "cpu" else {}
        machine = processes.call_in_subprocess(
            "meters.describe_machine", arguments.device, side, arguments.bf16, environment=best
        )
        for workload in arguments.workloads or workloads.WORKLOADS:
            outcomes, earlier = [], rows
            for job in plan(workload, arguments, Path(scratch), best):
                outcomes.append(processes.run(job))
                rows = earlier + report.records(workload, outcomes, machine["gemm_rate"])
                if arguments.json:
                    arguments.json.write_text(json.dumps({"machine": machine, "rows": rows}, indent=2))
            if outcomes:
                print(report.table(rows[-len(outcomes) :]), file=sys.stderr)
    rate = f"GEMM at {machine['gemm_rate'] / 1e9:,.0f} GFLOP/s"
    print(f"{machine['name']}, threads: {machine['threads']}, {rate}\n")
    print(report.table(rows))
    return int(any(row["failed"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
