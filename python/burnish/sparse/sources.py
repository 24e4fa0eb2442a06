"""Reads click datasets in every supported format as streams of the engine's examples."""

import dataclasses
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import pyarrow as pa
import pyarrow.parquet

from burnish import _sparse
from burnish.configs.ctr import CTRConfig
from burnish.data import folders
from burnish.data.csv_files import CsvFile
from burnish.data.files import file_type
from burnish.data.rows import find_column
from burnish.errors import BurnishError
from burnish.logs.progress import Task, task
from burnish.notices import notice
from burnish.ranks.collectives import Ranks, single_process
from burnish.sparse.blocks import Block, RawBlock, parse_blocks
from burnish.sparse.column_types import ColumnTypes
from burnish.sparse.columns import read_columns
from burnish.sparse.generated import generated_clicks
from burnish.sparse.schema import USUAL_LABELS, DataSummary, Schema, is_only_id, named_columns
from burnish.sparse.text import criteo_cells, find_format, is_criteo, read_text, summarize_text

Purpose = Literal["train", "evaluate", "predict"]
GENERATED = "generated"
_GENERATED_EXAMPLES = {"train": 400_000, "evaluate": 40_000, "predict": 1_000}
_BATCH_ROWS = 16384
# One rank decodes a Parquet row group of up to this size. Every rank decodes a larger one, in batches.
_MAX_UNSPLIT_ROWS = 8 * _BATCH_ROWS
_SPLITS = {"train": ["train"], "evaluate": ["test", "validation"], "predict": ["test"]}


class RawBatch(NamedTuple):
    """Consecutive rows of a table, which `read` decodes. `place` locates one of them for an error message."""

    content: str | pa.RecordBatch  # As in `RawBlock`.
    read: Callable[[], pa.RecordBatch]
    place: Callable[[int], str]


class Columnar(Protocol):
    """One file, or some rows in memory."""

    columns: list[str]

    def raw_batches(self) -> Iterator[RawBatch]: ...


class Csv(CsvFile):
    def raw_batches(self) -> Iterator[RawBatch]:
        for block in self.blocks():
            yield RawBatch(block[0], partial(self.batch_of, *block), partial(self.place, blocks=[block]))


class Parquet:
    def __init__(self, file: Path) -> None:
        self._file = file
        with self._reading():
            self.columns = pyarrow.parquet.read_schema(file).names

    def raw_batches(self) -> Iterator[RawBatch]:
        with (
            self._reading(),
            pyarrow.parquet.ParquetFile(self._file, buffer_size=1 << 20, pre_buffer=False) as file,
        ):
            first, groups, rows = 0, [], 0
            for index in range(file.num_row_groups):
                groups.append(index)
                rows += (group := file.metadata.row_group(index)).num_rows
                if rows < _BATCH_ROWS and index < file.num_row_groups - 1:
                    continue
                if rows > _MAX_UNSPLIT_ROWS:
                    batches = file.iter_batches(_BATCH_ROWS, groups, use_threads=False)
                    yield from _decoded(batches, self._file, first)
                elif rows:
                    content = f"{rows} {_describe(group)}"
                    yield RawBatch(
                        content, partial(self._read, file, groups), partial(_place, self._file, first)
                    )
                first, groups, rows = first + rows, [], 0

    def _read(self, file: pyarrow.parquet.ParquetFile, groups: list[int]) -> pa.RecordBatch:
        with self._reading():
            table = file.read_row_groups(groups, use_threads=False)
            columns = [
                cells.cast(_without_dictionary(cells.type)).combine_chunks() for cells in table.columns
            ]
            return pa.record_batch(columns, table.column_names)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError) as error:
            raise BurnishError(f"Cannot read {self._file}: {error}") from None


class InMemory:
    """Rows from `datasets`, a list of dicts, what `pyarrow.table` takes, or a function of batches."""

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

    def raw_batches(self) -> Iterator[RawBatch]:
        return _decoded(self.batches(), "The dataset", 0)


def _without_dictionary(kind: pa.DataType) -> pa.DataType:
    """Each row group has its own dictionary, and together they may have too many values for their indices."""
    if pa.types.is_list(kind):
        return pa.list_(_without_dictionary(kind.value_type))
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def _describe(group: pyarrow.parquet.RowGroupMetaData) -> str:
    """Identifies a row group without decoding it, by its columns' sizes and ranges."""
    columns = [group.column(index) for index in range(group.num_columns)]
    ranges = [(each.statistics.min_raw, each.statistics.max_raw) for each in columns if each.is_stats_set]
    return str([[each.total_compressed_size for each in columns], ranges])


def _decoded(batches: Iterable[pa.RecordBatch], name: Path | str, first: int) -> Iterator[RawBatch]:
    for batch in batches:
        yield RawBatch(batch, partial(batch.slice, 0), partial(_place, name, first))
        first += len(batch)


def _place(name: Path | str, first: int, row: int) -> str:
    return f"{name}, row {first + row + 1}"


class ClickDataset:
    """A click dataset. `text_format` is the headerless format that a saved model was trained on, if any."""

    def __init__(
        self, data: Any, purpose: Purpose, config: CTRConfig, text_format: str | None = None
    ) -> None:
        self._purpose, self._config = purpose, config
        self._path, self._files = Path(), list[Path]()
        self._rows: InMemory | None = None
        self._column_types: ColumnTypes | None = None
        self._ids: tuple[Sequence[str], Callable[[pa.RecordBatch], None]] | None = None
        self._progress: Task | None = None
        self.format: str | None = None
        self._is_stream = callable(data) or (hasattr(data, "with_format") and not isinstance(data, Sized))
        self._is_generated = is_generated(data)
        if is_generated(data):
            seed = list(_GENERATED_EXAMPLES).index(purpose)
            self._rows = InMemory(partial(generated_clicks, _GENERATED_EXAMPLES[purpose], seed))
        elif isinstance(data, str | os.PathLike):
            self._path = Path(data).expanduser()
            self._files = list_files(self._path, config.done_file, _SPLITS[purpose])
            self.format = config.dataset_format or _find_format(self._files[0], text_format)
        else:
            self._rows = InMemory(data)

    @property
    def text_format(self) -> str | None:
        return None if self.format in (None, "csv", "tsv", "parquet") else self.format

    @property
    def can_be_shuffled_whole(self) -> bool:
        """False for synthetic clicks, which are already random, and for a stream that may never end."""
        return not self._is_generated and not self.is_endless

    @property
    def is_endless(self) -> bool:
        """Whether it is a stream that only `max_steps` may end."""
        return self._is_stream and self._config.max_steps > 0

    @property
    def is_one_day(self) -> bool:
        return len({day_of(file, self._path) for file in self._files}) <= 1

    def summarize(self, spellings: Sequence[str] = (), decimals: list[str] | None = None) -> DataSummary:
        """Inspects the start of the dataset. A column takes its letter case from `spellings` or the options.

        `decimals` are the numeric columns, if a checkpoint has already fixed them.
        """
        if self.text_format:
            return summarize_text(self._files, self.text_format, self._config.column_names)
        named = named_columns(self._config)
        spellings = [*named, *spellings]
        file, part = next(self._parts(spellings))
        summary = _summarize_columns(file, _match_case(part.columns, spellings))
        if decimals is not None:
            self._column_types = None
            return dataclasses.replace(summary, decimals=decimals)
        roles = set(named).difference(self._config.slot_widths or ())
        roles.update(name for name in summary.columns if is_only_id(name, self._config))
        unnamed = (
            [] if self._config.category_columns else [name for name in summary.columns if name not in roles]
        )
        spellings += summary.columns
        self._column_types = ColumnTypes(
            (batch for _, part in self._parts(spellings) for batch in _batches(part, spellings)),
            unnamed,
            decimal_comma=_has_decimal_comma(part),
        )
        return dataclasses.replace(summary, decimals=self._column_types.decimals)

    def check(self, schema: Schema) -> None:
        """Reads the first block, so that a dataset that does not fit the model fails before training."""
        next(self.blocks(schema, single_process()), None)

    def cells(self, names: list[str], schema: Schema) -> Iterator[pa.RecordBatch]:
        """Yields some of the model's columns as they are stored. Slot text has none."""
        if self.text_format:
            yield from (batch for file in self._files for batch in criteo_cells(file, names))
            return
        spellings = schema.needed(labelled=True)
        for _, part in self._parts(spellings):
            yield from (batch.select(names) for batch in _batches(part, spellings))

    def check_ids(self, names: Sequence[str], schema: Schema) -> None:
        if names and self.text_format:
            raise BurnishError(
                f"id_columns needs CSV, TSV, Parquet or rows in memory, but {self._path} is "
                f"{self.text_format} text. Match its predictions by their row numbers."
            )
        for file, part in self._parts(schema.needed(labelled=True)) if names else ():
            _summarize_columns(file, _match_case(part.columns, names)).require(
                list(names), "which id_columns names"
            )

    def send_ids(self, names: Sequence[str], take: Callable[[pa.RecordBatch], None]) -> None:
        """From now on, `take` gets these columns of each batch that is read, so they match the examples."""
        self._ids = names, take

    def reader(self, schema: Schema, ranks: Ranks) -> Callable[[], Callable[[], _sparse.Examples | None]]:
        return lambda: partial(next, (block.examples for block in self.blocks(schema, ranks)), None)

    def blocks(self, schema: Schema, ranks: Ranks) -> Iterator[Block]:
        for block in parse_blocks(self._raw_blocks(schema), schema, ranks, prefetch=self._config.prefetch):
            if self._progress:
                self._progress.done += block.rows
            yield block

    @contextmanager
    def showing_progress(self, title: str) -> Iterator[None]:
        """Counts the rows that are read meanwhile."""
        with task(title) as self._progress:
            try:
                yield
            finally:
                self._progress = None

    def _raw_blocks(self, schema: Schema) -> Iterator[RawBlock]:
        for file, blocks in self._by_file(schema):
            day = day_of(file, self._path) if file and self._purpose == "train" else 0
            yield from (block._replace(day=day) for block in blocks)

    def _read_columns(self, part: Columnar, schema: Schema) -> Iterator[RawBlock]:
        names, labelled = _renaming(part, schema.needed(labelled=True)), self._purpose != "predict"

        def parse(raw: RawBatch) -> _sparse.Examples | None:
            batch = _renamed(raw.read(), names)
            if self._column_types:
                self._column_types.check(batch, schema.widths, raw.place)
            return read_columns(
                batch, raw.place, schema, labelled=labelled, decimal_comma=_has_decimal_comma(part)
            )

        for raw in part.raw_batches():
            if self._ids:
                (ids, take), raw = self._ids, raw._replace(read=cache(raw.read))
                if len(batch := _renamed(raw.read(), _renaming(part, ids)).select(ids)):
                    take(batch)
            yield RawBlock(raw.content, partial(parse, raw))

    def _by_file(self, schema: Schema) -> Iterator[tuple[Path | None, Iterator[RawBlock]]]:
        labelled = self._purpose != "predict"
        needed, why = schema.needed(labelled=labelled), "which the model needs"
        if not (form := self.text_format):
            spellings = schema.needed(labelled=True)
            for file, part in self._parts(spellings):
                _summarize_columns(file, _match_case(part.columns, spellings)).require(needed, why)
                yield file, self._read_columns(part, schema)
            return
        columns = []
        if form in ("criteo", "slot_counts"):
            summary = self.summarize()
            if form == "slot_counts":
                needed = [*schema.needed(labelled=True), *(self._config.ignored_columns or ())]
                why += (
                    ". Slots are matched by position, so a line to predict still needs a label, with any "
                    "value"
                )
            summary.require(needed, why)
            columns = summary.columns
        strict = self._purpose == "train" and not self._config.category_columns
        known = columns or self._config.ignored_columns or []
        for file in self._files:
            yield file, read_text(file, form, known, schema, labelled=labelled, refuses_others=strict)

    def _parts(self, expected: Sequence[str]) -> Iterator[tuple[Path | None, Columnar]]:
        if self._rows:
            yield None, self._rows
        if not self._config.label_column:
            expected = [*expected, *USUAL_LABELS]
        for file in self._files:
            yield file, Parquet(file) if self.format == "parquet" else Csv(file, expected)


def _has_decimal_comma(part: Columnar) -> bool:
    return isinstance(part, CsvFile) and part.delimiter == ";"


def _summarize_columns(file: Path | None, columns: list[str]) -> DataSummary:
    """Lists the columns, except one with no name or one that pandas wrote for its index."""
    name = str(file or "The dataset")
    columns = [column for column in columns if column and not column.startswith("__index_level_")]
    if twice := [column for column in columns if columns.count(column) > 1]:
        raise BurnishError(f"{name} has two columns called {twice[0]!r}.")
    return DataSummary(name, columns)


def _match_case(columns: list[str], spellings: Sequence[str]) -> list[str]:
    """Respells each column that differs from one of `spellings` only in letter case or padding."""
    renamed = {find_column(columns, name): name for name in reversed(spellings) if name not in columns}
    return [column if column in spellings else renamed.get(column, column) for column in columns]


def _renaming(part: Columnar, spellings: Sequence[str]) -> dict[str, str]:
    pairs = zip(part.columns, _match_case(part.columns, spellings), strict=True)
    return {column: name for column, name in pairs if column != name}


def _renamed(batch: pa.RecordBatch, names: dict[str, str]) -> pa.RecordBatch:
    return batch.rename_columns([names.get(name, name) for name in batch.schema.names]) if names else batch


def _batches(part: Columnar, spellings: Sequence[str]) -> Iterator[pa.RecordBatch]:
    names = _renaming(part, spellings)
    return (_renamed(raw.read(), names) for raw in part.raw_batches())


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


def list_files(path: Path, done_file: str | None, wanted: Sequence[str]) -> list[Path]:
    """Lists a dataset's files by name, and so by day and hour, without hidden and empty ones.

    If the folder has several splits, it lists the first of `wanted` that exists.
    """
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise BurnishError(f"There is no file or folder {path}.")
    found = [file for file in _files_in(path) if file.name != done_file and file.stat().st_size]
    files = folders.without_notes(path, [file for file in found if not folders.is_document(file)])
    folders.warn_unread_files(found, {"": files})
    if done_file and (
        unfinished := {file.parent for file in files if not (file.parent / done_file).exists()}
    ):
        notice(f"folders with no {done_file} are left out: {', '.join(map(str, sorted(unfinished)))}")
        files = [file for file in files if file.parent not in unfinished]
    if configs := folders.read_configs(path):
        files = _of_split(folders.splits_of_config(path, configs, None), wanted, path, files)
    elif any(names not in ([], ["train"]) for names in folders.split_names(path, files).values()):
        files = _of_split(folders.splits_by_name(path, files), wanted, path, files)
    if not files:
        raise BurnishError(f"{path} has no data files.")
    return files


def _of_split(splits: folders.Splits, wanted: Sequence[str], folder: Path, files: list[Path]) -> list[Path]:
    split = next((split for split in wanted if split in splits), None)
    if split is None and (len(splits) > 1 or "train" in wanted):
        raise BurnishError(
            f"{folder} has the splits {', '.join(splits)}, but {' or '.join(wanted)} is needed. Name a file."
        )
    chosen = {file.resolve() for file in splits[split or next(iter(splits))]}
    return [file for file in files if file.resolve() in chosen]


def _files_in(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yields the files recursively. It follows links, except those that form a loop."""
    above = (*above, folder.resolve())
    for path in sorted(folder.glob("[!._]*")):
        if path.is_file():
            yield path
        elif path.is_dir() and path.resolve() not in above:
            yield from _files_in(path, above)


def day_of(file: Path, dataset: Path) -> int:
    """Returns YYYYMMDD if the dataset's folder, or one inside it, has such a name, and otherwise 0."""
    folders = [dataset.name, *file.relative_to(dataset).parts][:-1]
    return next((int(name) for name in folders if re.fullmatch(r"(19|20)[0-9]{6}", name)), 0)
