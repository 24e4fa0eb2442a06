"""Iterates over a dataset's rows, reads their cells, and reports problems with their row numbers."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from itertools import islice
from typing import Any, TypeAlias, TypeVar

from burnish.data.cache import GeneratorCache, Limit
from burnish.errors import BurnishError
from burnish.notices import notice

Row: TypeAlias = Mapping[str, Any]
# Rows are a sequence or, if they have no length, a stream that can be iterated repeatedly.
Rows: TypeAlias = Any
Item = TypeVar("Item")

# This is the epoch for which a stream is being read. `RowFetcher` sets it during a fetch, so it reaches the
# shuffle buffer and the user's dataset through any wrappers between them.
current_epoch = ContextVar("current_epoch", default=0)

# A generator that ends within this limit is treated as a list, and a longer one as a stream.
READ_AHEAD = Limit(rows=100_000, mebibytes=64)
# Without max_steps a generator cannot be a stream, so more of it is read before it is refused.
LONGEST_GENERATOR = Limit(rows=1_000_000, mebibytes=256)
MAX_EVAL_STREAM_ROWS = 100_000


class RowError(Exception):
    """A problem with a row. The message continues "Row 3 of the dataset", which `in_row` adds."""

    def in_row(self, index: int) -> BurnishError:
        return BurnishError(f"Row {index + 1} of the dataset {self}")


@contextmanager
def locate_row_errors(index: int) -> Iterator[None]:
    try:
        yield
    except RowError as error:
        raise error.in_row(index) from error.__cause__


def as_rows(dataset: Any) -> Rows:
    if isinstance(dataset, Mapping):
        raise BurnishError(
            f"The dataset is a mapping with the keys {', '.join(map(str, dataset))}, but rows are needed. "
            "Pass one split, as in dataset['train'], or a list of dicts."
        )
    if isinstance(dataset, str) or not isinstance(dataset, Iterable | Sized):
        raise BurnishError(
            f"The dataset is a {type(dataset).__name__}, but rows are needed. "
            "Pass a list of dicts, or what load_dataset returns."
        )
    if not isinstance(dataset, Iterator):
        return dataset
    cache = GeneratorCache(dataset)
    if (rows := cache.as_list(READ_AHEAD)) is not None:
        return rows
    notice(f"the generator has more than {READ_AHEAD}, so it is read as a stream")
    return cache


def training_rows(dataset: Any, max_steps: int) -> Rows:
    """Like `as_rows`, but a generator must end unless `max_steps` ends the run."""
    if max_steps > 0 or not isinstance(dataset, Iterator):
        return as_rows(dataset)
    if (rows := GeneratorCache(dataset).as_list(LONGEST_GENERATOR)) is None:
        raise BurnishError(
            f"train_dataset is a generator that has not ended after {LONGEST_GENERATOR}. "
            "If it is endless, set max_steps. Otherwise pass list(train_dataset)."
        )
    return rows


def evaluation_rows(dataset: Any) -> Rows:
    """Like `as_rows`, but a stream must end, because an evaluation reads all of it."""
    if isinstance(dataset, Iterator):
        rows, limit = GeneratorCache(dataset).as_list(READ_AHEAD), str(READ_AHEAD)
    else:
        rows, limit = as_rows(dataset), f"{MAX_EVAL_STREAM_ROWS:,} rows"
        if is_stream(rows) and any(islice(enumerate_rows(rows), MAX_EVAL_STREAM_ROWS, None)):
            rows = None
    if rows is None:
        raise BurnishError(
            f"eval_dataset has not ended after {limit}, and an evaluation reads all of it. Take its first "
            "rows, as with itertools.islice or a split such as test[:1000], or pass a dataset with a length."
        )
    return rows


def is_stream(rows: Rows) -> bool:
    return not isinstance(rows, Sized)


def is_from_arrow(rows: Rows) -> bool:
    """Whether `datasets` holds these rows, and so has filled their dicts with nulls."""
    return bool(getattr(rows, "from_arrow", hasattr(rows, "features")))


def enumerate_rows(rows: Rows) -> Iterator[tuple[int, Row]]:
    """Yields each row with its index. As in transformers, a stream's `set_epoch` is called first."""
    if is_stream(rows) and hasattr(rows, "set_epoch"):
        rows.set_epoch(current_epoch.get())
    length = None if is_stream(rows) else len(rows)
    # Some datasets have a length and yet repeat without end.
    source = islice(rows if hasattr(rows, "__iter__") else map(rows.__getitem__, range(len(rows))), length)
    yield from numbered(source)


def numbered(rows: Iterable[Any], start: int = 0) -> Iterator[tuple[int, Row]]:
    for index, row in enumerate(rows, start):
        if not isinstance(row, Mapping):
            raise BurnishError(
                f"Row {index + 1} of the dataset is a {type(row).__name__}, but must be a dict of columns."
            )
        yield index, row


def batches(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch


def find_column(columns: Iterable[str], name: str) -> str | None:
    """Returns the column called `name`, or else one that differs from it only in case and padding."""
    return _find_column(tuple(columns), name)


@lru_cache(maxsize=256)
def _find_column(columns: tuple[str, ...], name: str) -> str | None:
    matches = [column for column in columns if str(column).strip().lower() == name.lower()]
    return name if name in columns else next(iter(matches), None)


def cell(row: Row, name: str) -> Any:
    """Returns a row's value in a column, with arrays and tensors as lists, or None if there is none."""
    column = name if name in row else find_column(row, name)
    value: Any = None if column is None else row[column]
    return value.tolist() if hasattr(value, "tolist") else value


def filled_cell(row: Row, name: str) -> Any:
    """Like `cell`, but returns None for a cell that is empty in any way, including pandas' NaN."""
    value = cell(row, name)
    if isinstance(value, str):
        return value if value.strip() else None
    is_empty = value != value if isinstance(value, float) else isinstance(value, list | dict) and not value
    return None if is_empty else value


def required_cell(row: Row, name: str) -> Any:
    value = cell(row, name)
    if value is not None:
        return value
    if find_column(row, name):
        raise RowError(f"has an empty `{name}`. Fill it in or remove the row.")
    raise RowError(f"has no `{name}`. {column_advice(row)}")


def column_advice(row: Row) -> str:
    return (
        f"Its columns are: {', '.join(map(str, row))}. Rename one with --dataset_columns or "
        "burnish.data.map_columns, or fix the row."
    )


def token_ids(row: Row, name: str) -> list[int]:
    ids = required_cell(row, name)
    if not (isinstance(ids, list) and ids and all(type(token) is int and token >= 0 for token in ids)):
        raise RowError(f"needs a list of token ids in `{name}`, but has {ids!r:.60}.")
    return ids
