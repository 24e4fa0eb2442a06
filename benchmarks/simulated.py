"""Simulates a step of Llama 3 70B on many GPUs, for docs/parallelism.md. Nothing here is measured."""

import json

from burnish import _engine

LAYERS, LAYER_WEIGHTS, HEAD_WEIGHTS, WIDTH = 80, 855_638_016, 128_256 * 8192, 8192
ROWS, ROW_TOKENS = 1024, 4096
PIPELINE = 16
FLOPS, BYTES_A_SECOND = 500e12, 50e9
SCHEDULES = ("1f1b", "interleaved", "zero_bubble", "zbv", "dualpipev")
WEIGHTS = LAYERS * LAYER_WEIGHTS + 2 * HEAD_WEIGHTS


def step_seconds(schedule: str, replicas: int) -> tuple[float, float]:
    """Returns the step time, and the fraction of it in which a GPU is idle."""
    rows = ROWS // replicas
    micro_batches = max(rows, 2 * PIPELINE) if schedule == "dualpipev" else rows
    tokens = ROW_TOKENS * rows / micro_batches
    layer = LAYER_WEIGHTS + ROW_TOKENS * WIDTH  # with causal attention
    forward = 2 * tokens * (LAYERS * layer + HEAD_WEIGHTS) / PIPELINE / FLOPS
    options = {
        "pipeline_parallel_degree": PIPELINE,
        "pipeline_schedule": schedule,
        "micro_batches": micro_batches,
        "layers": LAYERS,
        "head_cost": HEAD_WEIGHTS / layer,
        "forward_cost": forward,
        "input_gradient_cost": 2 * forward,
        "weight_gradient_cost": forward,
        "transfer_cost": 4 * tokens * WIDTH / BYTES_A_SECOND,
    }
    step = json.loads(_engine.describe_schedule(json.dumps(options)))
    seconds = step["step_time"] + (2 + 4) * WEIGHTS / PIPELINE * (1 - 1 / replicas) / BYTES_A_SECOND
    return seconds, 1 - (1 - step["idle_share"]) * step["step_time"] / seconds


def table() -> str:
    lines = [["GPUs", "Micro-batches", "Training state per GPU", *(f"`{name}`" for name in SCHEDULES)]]
    lines.append(["---"] * len(lines[0]))
    for replicas in (1, 4, 16, 32, 64):
        gpus = PIPELINE * replicas
        steps = (step_seconds(schedule, replicas) for schedule in SCHEDULES)
        sizes = [f"{gpus:,}", f"{ROWS // replicas:,}", f"{18 * WEIGHTS / gpus / 1e9:.1f} GB"]
        lines.append([*sizes, *(f"{seconds:.1f} s, {idle:.0%}" for seconds, idle in steps)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


if __name__ == "__main__":
    print(table())
