"""A dataset's rows: walking them, reading their cells, and saying which one is at fault."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from functools import lru_cache
from itertools import islice
from typing import Any, TypeAlias, TypeVar

from burnish.errors import BurnishError
from burnish.notices import notice

Row: TypeAlias = Mapping[str, Any]
# A sequence of rows or, if it has no length, a stream of them that can be iterated again and again.
Rows: TypeAlias = Any
Item = TypeVar("Item")


class RowError(Exception):
    """What is wrong with a row, worded to follow "row 3 of the dataset". `blame` adds the number."""

    def in_row(self, index: int) -> BurnishError:
        return BurnishError(f"Row {index + 1} of the dataset {self}")


@contextmanager
def blame(index: int) -> Iterator[None]:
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
    # A generator would be empty from the second epoch on.
    return list(dataset) if isinstance(dataset, Iterator) else dataset


def is_stream(rows: Rows) -> bool:
    return not isinstance(rows, Sized)


def numbered(rows: Rows) -> Iterator[tuple[int, Row]]:
    source = rows if isinstance(rows, Iterable) else map(rows.__getitem__, range(len(rows)))
    for index, row in enumerate(source):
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
    """The column called `name`, or else one that differs from it only in letter case and padding."""
    return _find_column(tuple(columns), name)


@lru_cache(maxsize=256)
def _find_column(columns: tuple[str, ...], name: str) -> str | None:
    matches = [column for column in columns if str(column).strip().lower() == name.lower()]
    return name if name in columns else next(iter(matches), None)


def cell(row: Row, name: str) -> Any:
    """A row's value in a column, with arrays and tensors as lists. None if it has none."""
    column = name if name in row else find_column(row, name)
    value: Any = None if column is None else row[column]
    return value.tolist() if hasattr(value, "tolist") else value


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
        "burnish.data.map_columns, or mend the row. In a table, no title may stand above the header."
    )


def token_ids(row: Row, name: str) -> list[int]:
    ids = required_cell(row, name)
    if not (isinstance(ids, list) and ids and all(type(token) is int and token >= 0 for token in ids)):
        raise RowError(f"needs a list of token ids in `{name}`, but has {ids!r:.60}.")
    return ids


class Tally:
    """Counts the rows that were cut, dropped or are otherwise doubtful, and says so.

    `row` is the index of the one being read. A stream has no end to wait for, so there each kind is
    announced at its first row.
    """

    def __init__(self, rows: Rows) -> None:
        self.row = 0
        self._total = None if is_stream(rows) else len(rows)
        self._counts: Counter[str] = Counter()
        self._first: dict[str, int] = {}
        self._last: dict[str, int] = {}

    def add(self, what: str) -> None:
        if what not in self._first and self._total is None:
            notice(f"Row {self.row + 1} of the stream, and any like it: {what}")
        self._counts[what] += self._last.get(what) != self.row
        self._first.setdefault(what, self.row)
        self._last[what] = self.row

    def announce(self) -> None:
        if self._total is None:
            return
        for what, count in self._counts.items():
            notice(f"{count:,} of {self._total:,} rows (the first is row {self._first[what] + 1}): {what}")
