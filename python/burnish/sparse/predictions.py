"""Writes predictions to a CSV or Parquet file as they come, beside the id columns of their rows."""

import csv
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from burnish.errors import BurnishError
from burnish.logs.files import atomic_write
from burnish.notices import notice
from burnish.sparse.parquet import parquet_writer

# A spreadsheet would run a cell that starts with one of these, unless it is a number.
_FORMULA = r"^\s*[-+=@]|^[\t\r]"
_NUMBER = r"^\s*[-+]?\d+(\.\d*)?([eE][-+]?\d+)?\s*$"


class PredictionWriter:
    """`add_ids` gets the dataset's rows from the thread that reads them, before they are predicted."""

    def __init__(self, write: Callable[[pa.Table], None], id_columns: Sequence[str]) -> None:
        self._write, self._has_ids = write, bool(id_columns)
        self._ids: deque[pa.RecordBatch] = deque()
        self._rows = 0

    def add_ids(self, ids: pa.RecordBatch) -> None:
        self._ids.append(ids)

    def add(self, probabilities: torch.Tensor) -> None:
        while len(probabilities):
            ids = self._take_ids(len(probabilities)) if self._has_ids else None
            count = len(probabilities) if ids is None else len(ids)
            columns = {} if ids is None else dict(zip(ids.schema.names, ids.columns, strict=True))
            numbers = np.arange(self._rows, self._rows + count) + 1
            self._write(pa.table({"row": numbers, **columns, "prediction": probabilities[:count].numpy()}))
            self._rows, probabilities = self._rows + count, probabilities[count:]

    def _take_ids(self, most: int) -> pa.RecordBatch:
        ids = self._ids.popleft()
        if len(ids) > most:
            self._ids.appendleft(ids.slice(most))
        return ids.slice(0, most)


@contextmanager
def prediction_writer(path: Path, id_columns: Sequence[str]) -> Iterator[PredictionWriter]:
    """The file replaces `path` only if the block succeeds."""
    with (parquet_writer if path.suffix == ".parquet" else _csv_writer)(
        path, ["row", *id_columns, "prediction"]
    ) as write:
        yield PredictionWriter(write, id_columns)


@contextmanager
def _csv_writer(path: Path, names: Sequence[str]) -> Iterator[Callable[[pa.Table], None]]:
    escaped = 0

    def as_text(cells: pa.Array, name: str) -> list[str | None]:
        nonlocal escaped
        try:
            text = cells.cast(pa.string())
        except pa.ArrowException:
            raise BurnishError(
                f"CSV cannot hold the id column {name!r}, of type {cells.type}. Write Parquet."
            ) from None
        is_formula = pc.and_not(
            pc.match_substring_regex(text, _FORMULA), pc.match_substring_regex(text, _NUMBER)
        )
        escaped += is_formula.true_count
        return list(pc.if_else(is_formula, pc.binary_join_element_wise("'", text, ""), text).to_pylist())

    def write(table: pa.Table) -> None:
        ids = [as_text(table[name].combine_chunks(), name) for name in names[1:-1]]
        predictions = (f"{value:.7g}" for value in table["prediction"].to_pylist())
        writer.writerows(zip(table["row"].to_pylist(), *ids, predictions, strict=True))

    with atomic_write(path) as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(as_text(pa.array(names), ""))
        yield write
    if escaped:
        notice(
            f"{escaped:,} ids in {path} got a ' in front, so that a spreadsheet does not run them as "
            "formulas. For the exact ids, set predictions_format to parquet"
        )
