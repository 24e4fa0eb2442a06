"""What a run's folder says of the run, beside its metrics."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from burnish.logs.files import write_results
from burnish.trainers.identity import VERSION, Identity


def record_run(folder: Path, identity: Identity, memory_plan: Mapping[str, int]) -> None:
    """Writes run.json, which `burnish report` reads: a checkpoint's, and the memory plan."""
    values = {"version": VERSION} | dataclasses.asdict(identity) | {"memory_plan": dict(memory_plan)}
    write_results(folder / "run.json", values)
