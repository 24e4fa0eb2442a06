"""A trainer's tokenised datasets, which follow what the script assigns to it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass
from typing import Any, Protocol

from burnish import _engine
from burnish.data.rows import Rows, evaluation_rows, training_rows


class Prepare(Protocol):
    def __call__(self, dataset: Any, *, evaluation: bool) -> _engine.Dataset: ...


@dataclass
class _Entry:
    dataset: Any
    rows: Rows  # A generator can be read only once, so this is kept for tokenising it again.
    version: object = None
    prepared: _engine.Dataset | None = None


class PreparedDatasets:
    """Tokenises a dataset when it is first asked for, and again if it or the `settings` have changed."""

    def __init__(self, prepare: Prepare) -> None:
        self._prepare = prepare
        self._entries: dict[str | None, _Entry] = {}  # The training set is under None.

    def training(self, dataset: Any, settings: object, max_steps: int) -> _engine.Dataset:
        return self._get(None, dataset, settings, lambda given: training_rows(given, max_steps))

    def evaluation(self, datasets: Any, settings: object) -> dict[str, _engine.Dataset]:
        """By name, which is empty for a dataset that is not in a mapping."""
        named = datasets if isinstance(datasets, Mapping) else {} if datasets is None else {"": datasets}
        return {name: self._get(name, dataset, settings, evaluation_rows) for name, dataset in named.items()}

    def _get(
        self, name: str | None, dataset: Any, settings: object, read: Callable[[Any], Rows]
    ) -> _engine.Dataset:
        entry = self._entries.get(name)
        if entry is None or entry.dataset is not dataset:
            given = next(
                (other.rows for other in self._entries.values() if other.dataset is dataset), dataset
            )
            entry = self._entries[name] = _Entry(dataset, read(given))
        version = (dataset_version(dataset), _cells_of(dataset), settings)
        if entry.prepared is None or entry.version != version:
            entry.prepared, entry.version = self._prepare(entry.rows, evaluation=name is not None), version
        return entry.prepared


def dataset_version(dataset: Any) -> object:
    """Changes when a dataset is replaced, gains or loses rows, or is given a transform in place."""
    length = len(dataset) if isinstance(dataset, Sized) else None
    return id(dataset), length, getattr(dataset, "_fingerprint", None)


def _cells_of(dataset: Any) -> int | None:
    """Changes when a list's rows, or their cells, are replaced in place."""
    if not isinstance(dataset, list):
        return None
    cells = (row.values() if isinstance(row, dict) else [row] for row in dataset)
    return hash(tuple(hash(cell) if isinstance(cell, str) else id(cell) for row in cells for cell in row))
