"""The tables' benchmarks at toy size: every side runs, on as many keys. No time is judged."""

import importlib.util
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from clicks import needs_disk

sys.path.insert(0, str(Path(__file__).parents[2]))

from benchmarks import processes, workloads


@pytest.mark.parametrize("workload", ["sparse", pytest.param("sparse-tiers", marks=needs_disk)])
def test_each_side_looks_up_as_many_keys(workload, tmp_path):
    jobs = [
        job
        for job in workloads.WORKLOADS[workload](workloads.TOY, False)
        if all(map(importlib.util.find_spec, job.needs))
    ]
    measured = [processes.call(job.runner, replace(job, steps=1, scratch=tmp_path)) for job in jobs]
    assert {(side.tokens, len(side.step_seconds)) for side in measured} == {(32 * 26, 1)}
    assert all("26,000 rows" in side.note for side in measured if workload == "sparse-tiers")
