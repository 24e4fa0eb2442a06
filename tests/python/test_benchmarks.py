"""The benchmarks at toy size: every side runs, and does the same work. No time is judged."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import launches
import pytest
import torch
from benchmarks import head, models, processes, report, simulated, workloads
from benchmarks.job import Measurement

from burnish import _engine

ROOT = Path(__file__).parents[2]


def toy_jobs(workload, scratch):
    jobs = workloads.WORKLOADS[workload](workloads.TOY, False)
    return [replace(job, steps=1, scratch=scratch) for job in jobs]


@pytest.mark.parametrize(
    ("workload", "tokens", "generated"),
    [
        ("grpo", [8 * (16 + 6)] * 5, [8 * 6] * 5),
        ("distillation", [2 * (16 + 6)] * 2, [None] * 2),
        ("sft", [20 + 32 + 27 + 16] * 3, [None] * 3),
        ("grpo-lora", [8 * (16 + 6)] * 2, [8 * 6] * 2),
        ("sft-lora", [20 + 32 + 27 + 16] * 3, [None] * 3),
        ("dpo", [4 * (12 + 6)] * 2, [None] * 2),
        ("scale", [8 * (16 + 6), 80 * (16 + 6)], [8 * 6, 80 * 6]),
        ("long", [2 * (16 + 8), 2 * (16 + 16), 2 * (16 + 32)], [2 * 8, 2 * 16, 2 * 32]),
    ],
)
def test_each_side_trains_on_the_stated_tokens(workload, tokens, generated, tmp_path):
    measured = [processes.call(job.runner, job) for job in toy_jobs(workload, tmp_path)]
    assert [side.tokens for side in measured] == tokens
    assert [side.generated_tokens for side in measured] == generated
    assert all(len(side.step_seconds) == 1 for side in measured)


def test_both_sides_of_the_natural_workload_stop_early(tmp_path):
    for job in toy_jobs("grpo-natural", tmp_path):
        measured = processes.call(job.runner, job)
        assert 8 < measured.generated_tokens < 8 * 24 * 3 / 4
        assert measured.tokens == 8 * 16 + measured.generated_tokens


def test_each_side_of_the_agent_workload_has_the_stated_turns(tmp_path):
    measured = [processes.call(job.runner, job) for job in toy_jobs("agent", tmp_path)]
    assert [side.note for side in measured] == [f"{10 * 3 + 6 * 24} tokens in the completions"] * 3
    assert len({side.tokens for side in measured}) == 1


def test_generation_reaches_full_length(tmp_path):
    job = toy_jobs("generate", tmp_path)[0]
    assert processes.call(job.runner, job).generated_tokens == 4 * 6


def test_each_library_does_the_products_of_every_layer(tmp_path):
    flops = [processes.call(job.runner, job).flops for job in toy_jobs("products-32", tmp_path)]
    assert flops == [2 * 32 * 2 * 64 * (128 + 64 + 3 * 96)] * 3


def test_the_fused_head_computes_what_its_peers_do(tmp_path):
    hidden, weight, targets = head.make_inputs(toy_jobs("head", tmp_path)[0])
    by_weight = torch.zeros_like(weight)
    loss, by_hidden = _engine.head_cross_entropy(hidden, weight, targets, by_weight, chunk_tokens=40)
    expected = head.cross_entropy(hidden.requires_grad_(), weight.requires_grad_(), targets)
    expected.backward()
    torch.testing.assert_close(
        (loss, by_hidden, by_weight), (expected, hidden.grad, weight.grad), rtol=1e-4, atol=1e-7
    )


def test_the_report_gives_ratios_and_flags_unequal_work(tmp_path):
    ours, _, peer = toy_jobs("sft", tmp_path)
    outcomes = [
        processes.Outcome(ours, Measurement([1, 2, 9], peak_bytes=100, tokens=50, flops=8)),
        processes.Outcome(peer, Measurement([6], peak_bytes=400, tokens=49, flops=8)),
        processes.run(replace(peer, needs=("no-such-program",))),
    ]
    first, second, third = report.records("sft", outcomes, gemm_rate=16)
    assert (first["tokens_per_second"], first["gemm_share"], first["note"]) == (25, 0.25, "")
    assert (second["time_ratio"], second["memory_ratio"]) == (3, 4)
    assert "UNEQUAL WORK" in second["note"]
    assert "skipped: needs no-such-program" in report.table([third])


def test_the_command_prints_a_table_and_writes_json(tmp_path):
    path = tmp_path / "figures.json"
    command = [
        sys.executable,
        "-m",
        "benchmarks",
        "head",
        "--toy",
        "--only",
        "ours",
        "--steps",
        "2",
        "--json",
        path,
    ]
    printed = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout
    (row,) = json.loads(path.read_text())["rows"]
    assert (row["tokens"], len(row["step_seconds"])) == (96, 2)
    assert printed.splitlines()[-1].startswith("| head     | Burnish |")


@pytest.mark.parametrize(
    "workload, side",
    [("ranks", "FSDP2"), ("pipeline", "PyTorch, ZBVZeroBubble"), ("pipeline", "Burnish, zbv")],
)
def test_sides_on_two_ranks_do_the_stated_work(workload, side, tmp_path):
    (job,) = (job for job in toy_jobs(workload, tmp_path) if job.side == side)
    models.locate(job)
    with launches.Launch(2) as pair:
        assert [measured.tokens for measured in pair.run(processes.call, job.runner, job)] == [8 * 16] * 2


def test_the_manuals_simulated_table_is_current():
    assert simulated.table() in (ROOT / "docs/parallelism.md").read_text()
