"""Samples a run's completions.jsonl for the page, keeping whole groups from evenly spaced steps."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, Generic, TypeVar

from burnish.data.rows import batches
from burnish.logs.files import read_lines
from burnish.report.runs import Run, is_number, rounded

MAX_STEPS = 64  # This applies to training and to evaluation separately.
MAX_CHARACTERS = 200_000  # This is per step. A step's first group is always kept.
_OWN_COLUMNS = ("step", "split", "prompt", "completion", "segments", "advantage")
Item = TypeVar("Item")


@dataclass(frozen=True)
class Completion:
    """`reward` is the weighted sum of the functions' rewards, which are in `details` with any extras."""

    segments: list[tuple[str, bool]]  # Each text says whether it was sampled, or inserted as a tool's result.
    reward: float | None
    advantage: float | None
    details: list[tuple[str, str]]


@dataclass(frozen=True)
class Group:
    prompt: str
    completions: list[Completion]


@dataclass(frozen=True)
class Rollout:
    step: int
    split: str
    groups: list[Group]
    logged_groups: int


@dataclass(frozen=True)
class Sample:
    rollouts: list[Rollout]
    logged_rollouts: int


class EvenSample(Generic[Item]):
    """Keeps at most `most` of any number of items: the first, the last, and evenly spaced ones between."""

    def __init__(self, most: int) -> None:
        self._most, self._stride = most, 1
        self._kept: list[Item] = []
        self._last: list[Item] = []
        self.count = 0

    def add(self, item: Item) -> None:
        if self.count % self._stride == 0 and len(self._kept) == self._most - 1:
            self._kept, self._stride = self._kept[::2], 2 * self._stride
        is_due = self.count % self._stride == 0
        self._kept += [item] if is_due else []
        self._last = [] if is_due else [item]
        self.count += 1

    def items(self) -> list[Item]:
        return self._kept + self._last


def read_sample(folder: Path, run: Run) -> Sample:
    rows = (row for row in read_lines(folder / "completions.jsonl") if is_number(row.get("step")))
    weights = _weights(run)
    splits: dict[str, EvenSample[Rollout]] = {}
    for (step, split), logged in groupby(rows, lambda row: (row["step"], str(row.get("split", "train")))):
        size = run.options.get("num_generations_eval") if split == "eval" else None
        groups = list(_grouped(list(logged), size or run.options.get("num_generations")))
        kept = [_group(each, weights) for each in _fitting(groups)]
        splits.setdefault(split, EvenSample(MAX_STEPS)).add(Rollout(step, split, kept, len(groups)))
    rollouts = [rollout for spaced in splits.values() for rollout in spaced.items()]
    return Sample(rollouts, sum(spaced.count for spaced in splits.values()))


def _weights(run: Run) -> dict[str, float]:
    logged = [name for name in run.curves if name.startswith("rewards/") and name.endswith("/mean")]
    names = run.options.get("reward_funcs") or [name[len("rewards/") : -len("/mean")] for name in logged]
    return dict(zip(names, run.options.get("reward_weights") or [1] * len(names), strict=False))


def _grouped(rows: Sequence[dict[str, Any]], size: int | None) -> Iterator[list[dict[str, Any]]]:
    """Splits rows into groups by prompt and by size, since consecutive groups may have the same prompt."""
    for _, alike in groupby(rows, lambda row: row.get("prompt")):
        yield from batches(alike, size or len(rows))


def _fitting(groups: Sequence[list[dict[str, Any]]]) -> Iterator[list[dict[str, Any]]]:
    characters = 0
    for place, rows in enumerate(groups):
        cells = [rows[0].get("prompt"), *(text for row in rows for text, _ in _segments(row))]
        cells += (value for row in rows for name, value in row.items() if name not in _OWN_COLUMNS)
        characters += sum(len(str(value)) for value in cells)
        if place and characters > MAX_CHARACTERS:
            return
        yield rows


def _group(rows: Sequence[Mapping[str, Any]], weights: Mapping[str, float]) -> Group:
    return Group(_text(rows[0].get("prompt")), [_completion(row, weights) for row in rows])


def _completion(row: Mapping[str, Any], weights: Mapping[str, float]) -> Completion:
    parts = [weight * row[name] for name, weight in weights.items() if is_number(row.get(name))]
    details = [(name, _text(value)) for name, value in row.items() if name not in _OWN_COLUMNS]
    reward = rounded(sum(parts)) if parts else None
    return Completion(_segments(row), reward, rounded(row.get("advantage")), details)


def _segments(row: Mapping[str, Any]) -> list[tuple[str, bool]]:
    try:
        segments = [(_text(each["text"]), bool(each["sampled"])) for each in row["segments"]]
    except (KeyError, TypeError):
        segments = []
    return segments or [(_text(row.get("completion")), True)]


def _text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
