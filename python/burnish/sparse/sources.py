"""Click datasets of every kind, as streams of the engine's examples."""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Literal, Protocol

import pyarrow as pa
import pyarrow.parquet

from burnish import _sparse
from burnish.configs.ctr import CTRConfig
from burnish.data.files import file_type
from burnish.errors import BurnishError
from burnish.sparse.columns import read_columns
from burnish.sparse.delimited import Delimited
from burnish.sparse.files import day_of, list_files
from burnish.sparse.generated import generated_clicks
from burnish.sparse.schema import Schema, Survey
from burnish.sparse.text import find_format, is_criteo, read_text, survey_text

Purpose = Literal["train", "evaluate", "predict"]
GENERATED = "generated"
_GENERATED_EXAMPLES = {"train": 400_000, "evaluate": 40_000, "predict": 1_000}
_BATCH_ROWS = 16384


class Columnar(Protocol):
    """One file, or some rows in memory."""

    columns: list[str]

    def batches(self) -> Iterable[pa.RecordBatch]: ...
    def place(self, row: int) -> str: ...


class Parquet:
    def __init__(self, file: Path) -> None:
        self._file = file
        try:
            self.columns = pyarrow.parquet.read_schema(file).names
        except (pa.ArrowException, OSError) as error:
            raise BurnishError(f"Cannot read {file}: {error}") from None

    def batches(self) -> Iterator[pa.RecordBatch]:
        try:
            with pyarrow.parquet.ParquetFile(self._file, buffer_size=1 << 20, pre_buffer=False) as file:
                yield from file.iter_batches(_BATCH_ROWS, use_threads=False)
        except (pa.ArrowException, OSError) as error:
            raise BurnishError(f"Cannot read {self._file}: {error}") from None

    def place(self, row: int) -> str:
        return f"{self._file}, row {row + 1}"


class InMemory:
    """Of `datasets`, what `pyarrow.table` takes, a list of dicts, or a function that gives Arrow batches."""

    def __init__(self, rows: Any) -> None:
        self.batches: Callable[[], Iterable[pa.RecordBatch]] = rows
        if isinstance(rows, dict) and hasattr(rows, "with_format"):
            raise BurnishError(f"The dataset has the splits {', '.join(map(str, rows))}. Give one of them.")
        try:
            if hasattr(rows, "with_format"):
                tables = partial(rows.with_format("arrow").iter, _BATCH_ROWS)
                self.batches = lambda: (
                    batch for table in tables() for batch in table.combine_chunks().to_batches()
                )
            elif not callable(rows):
                table = (
                    pa.Table.from_struct_array(pa.array(rows)) if isinstance(rows, list) else pa.table(rows)
                )
                self.batches = partial(table.to_batches, _BATCH_ROWS)
            self.columns = next(iter(self.batches())).schema.names
        except (pa.ArrowException, TypeError, OverflowError, StopIteration) as error:
            raise BurnishError(
                f"The dataset is not a table of rows: {str(error) or 'it is empty'}."
            ) from None

    def place(self, row: int) -> str:
        return f"The dataset, row {row + 1}"


class Source:
    """A dataset. `text_format` is that of a saved model's training data, if it was text with no header."""

    def __init__(
        self, data: Any, purpose: Purpose, config: CTRConfig, text_format: str | None = None
    ) -> None:
        self._purpose, self._config = purpose, config
        self._path, self._files = Path(), list[Path]()
        self._rows: InMemory | None = None
        self.format: str | None = None
        if is_generated(data):
            seed = list(_GENERATED_EXAMPLES).index(purpose)
            self._rows = InMemory(partial(generated_clicks, _GENERATED_EXAMPLES[purpose], seed))
        elif isinstance(data, str | os.PathLike):
            self._path = Path(data).expanduser()
            self._files = list_files(self._path, config.done_file)
            self.format = config.dataset_format or _find_format(self._files[0], text_format)
        else:
            self._rows = InMemory(data)

    @property
    def text_format(self) -> str | None:
        return None if self.format in (None, "csv", "tsv", "parquet") else self.format

    def survey(self) -> Survey:
        if self.text_format:
            return survey_text(self._files, self.text_format, self._config.column_names)
        return self._survey(*next(self._parts()))

    def check(self, schema: Schema) -> None:
        """Raises now, not after training, if the dataset does not start as the model needs."""
        next(self.blocks(schema), None)

    def reader(self, schema: Schema) -> Callable[[], Callable[[], _sparse.Examples | None]]:
        return lambda: partial(next, self.blocks(schema), None)

    def blocks(self, schema: Schema) -> Iterator[_sparse.Examples]:
        for file, blocks in self._by_file(schema):
            day = day_of(file, self._path) if file and self._purpose == "train" else 0
            for block in blocks:
                block.day = day
                yield block

    def _by_file(self, schema: Schema) -> Iterator[tuple[Path | None, Iterator[_sparse.Examples]]]:
        labelled = self._purpose != "predict"
        needed, why = schema.needed(labelled=labelled), "which the model needs"
        if not (form := self.text_format):
            for file, part in self._parts():
                self._survey(file, part).require(needed, why)
                yield file, read_columns(part.batches(), part.place, schema, labelled=labelled)
            return
        columns = []
        if form in ("criteo", "slot_counts"):
            survey = self.survey()
            if form == "slot_counts":
                needed = [*schema.needed(labelled=True), *(self._config.ignored_columns or ())]
                why += ". Slots go by position, so a line to predict keeps its label's, with any value"
            survey.require(needed, why)
            columns = survey.columns
        strict = self._purpose == "train" and not self._config.category_columns
        known = columns or self._config.ignored_columns or []
        for file in self._files:
            yield file, read_text(file, form, known, schema, labelled=labelled, refuses_others=strict)

    def _parts(self) -> Iterator[tuple[Path | None, Columnar]]:
        if self._rows:
            yield None, self._rows
        for file in self._files:
            delimiter = "," if self.format == "csv" else "\t"
            yield file, Parquet(file) if self.format == "parquet" else Delimited(file, delimiter)

    @staticmethod
    def _survey(file: Path | None, part: Columnar) -> Survey:
        """Leaves out a column with no name, or one that pandas names for its index."""
        name = str(file or "The dataset")
        columns = [column for column in part.columns if column and not column.startswith("__index_level_")]
        if twice := [column for column in columns if columns.count(column) > 1]:
            raise BurnishError(f"{name} has two columns called {twice[0]!r}.")
        return Survey(name, columns)


def is_generated(data: Any) -> bool:
    return isinstance(data, str) and data == GENERATED and not Path(data).exists()


def _find_format(file: Path, text_format: str | None) -> str:
    suffix = file_type(file)
    if suffix in (".csv", ".parquet"):
        return suffix[1:]
    if suffix == ".tsv":
        return "criteo" if is_criteo(file) else "tsv"
    if found := text_format or find_format(file):
        return found
    raise BurnishError(
        f"{file} is not named .csv, .tsv or .parquet, and does not start as Criteo's TSV or Paddle's slot "
        "text do. Set dataset_format."
    )
