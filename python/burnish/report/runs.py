"""Reads a run's options and metrics from its folder."""

import contextlib
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from burnish.errors import BurnishError
from burnish.logs.files import read_lines

_FINGERPRINT_DIGITS = 12
_RECORDS = ("run.json", "ctr.json")
# These are logged once, at the end.
_TOTALS = ("train_loss", "train_runtime", "train_samples_per_second", "train_steps_per_second", "total_flos")


@dataclass
class Curve:
    steps: list[int] = field(default_factory=list)
    values: list[float | None] = field(default_factory=list)  # None stands for a value that was not finite.


@dataclass(frozen=True)
class Run:
    """One run's data for the page. `seconds` is the training time, or None if the run has not ended."""

    options: dict[str, Any]
    memory_plan: dict[str, Any]
    curves: dict[str, Curve]
    step: int
    seconds: float | None

    @classmethod
    def read(cls, folder: Path) -> Self:
        metrics = folder / "metrics.jsonl"
        if not metrics.is_file():
            raise BurnishError(_not_a_run(folder))
        entries = [entry for entry in read_lines(metrics) if is_number(entry.get("step"))]
        if not entries and b"\n" in metrics.read_bytes().strip():
            raise BurnishError(f"{metrics} has no line that is a JSON object with a step, in UTF-8.")
        trained = [entry for entry in entries if "loss" in entry or "train_runtime" in entry]
        record = _read_record(folder)
        step = max((entry["step"] for entry in entries), default=0)
        seconds = rounded(trained[-1].get("train_runtime")) if trained else None
        return cls(_options(record), record.get("memory_plan") or {}, _curves(entries), step, seconds)


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def rounded(value: Any) -> float | None:
    """Rounds to six digits, which is more than the page shows and makes it much smaller."""
    return float(f"{value:.6g}") if is_number(value) else None


def _curves(entries: Iterable[Mapping[str, Any]]) -> dict[str, Curve]:
    curves: dict[str, Curve] = {}
    for entry in entries:
        for name, value in entry.items():
            if name not in ("step", *_TOTALS) and isinstance(value, int | float | None):
                curve = curves.setdefault(name, Curve())
                curve.steps.append(entry["step"])
                curve.values.append(rounded(value))
    return curves


def _read_record(folder: Path) -> dict[str, Any]:
    """Reads the run's record, or else the newest checkpoint's, which a live run may delete at any time."""
    saved = [path for name in _RECORDS for path in folder.glob(f"checkpoint-*/{name}")]
    saved.sort(key=lambda path: (len(str(path)), path))
    for path in (*(folder / name for name in _RECORDS), *reversed(saved)):
        with contextlib.suppress(FileNotFoundError):
            try:
                record = dict(json.loads(path.read_bytes()))
                record |= {name: dict(record.get(name) or {}) for name in ("options", "lora")}
                if path.name == "ctr.json":
                    record |= {"trainer": "ctr", "model_name": record["options"].get("model")}
                return record
            except (ValueError, TypeError, RecursionError) as error:
                raise BurnishError(f"{path} is not a run's record ({error}): fix or remove it.") from error
    return {}


def _options(record: Mapping[str, Any]) -> dict[str, Any]:
    if not record:
        return {}
    named = {"trainer": record.get("trainer"), "model": record.get("model_name")}
    if record.get("dataset"):
        named["dataset fingerprint"] = str(record["dataset"])[:_FINGERPRINT_DIGITS]
    lora = {f"lora_{name.removeprefix('lora_')}": value for name, value in record["lora"].items()}
    return named | lora | dict(record["options"])


def _not_a_run(folder: Path) -> str:
    if not folder.is_dir():
        return f"There is no folder {folder}: give a run's output_dir."
    inside = sorted(str(path.parent) for path in folder.glob("*/metrics.jsonl"))
    advice = (
        f"give one or more of the runs in it, such as {inside[0]}" if inside else "give a run's output_dir"
    )
    return f"{folder} has no metrics.jsonl: {advice}."
