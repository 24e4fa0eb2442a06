"""Reads the rows of a JSON, CSV or text file one at a time, with every value as it was typed.

The readers in `datasets` guess types, so `007` would become 7, `NA` None, and "2024-01-01" a timestamp.
"""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from burnish.data import files
from burnish.data.cells import TEXT_COLUMNS, USUAL_COLUMNS, is_chat, parse_float, read_cell
from burnish.data.files import file_type, line_error, read_lines, read_text
from burnish.data.rows import Row
from burnish.errors import BurnishError

_DECODER = json.JSONDecoder(parse_float=parse_float)
_NOT_SPACE = re.compile(r"[^\s\ufeff]")  # Concatenated files have a byte-order mark in each part.
_LIST_NAMES = ("data", "rows", "records", "examples", "instances", "train")
# A value or an error this close to the end of the buffer may be a token that continues in the next piece.
_MARGIN = 32


class _TooLongError(BurnishError):
    pass


class _Scanner:
    """Reads JSON values from a file through a buffer that starts at the current position."""

    def __init__(self, path: Path) -> None:
        self._path, self._pieces = path, read_text(path)
        self._text, self._at, self._line = "", 0, 1
        self._start = 0  # The last value or punctuation that was read starts here.

    def peek(self) -> str:
        """Returns the next character that is not white space, or "" at the end."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._read_more():
                return ""
        self._start = self._at = found.start()
        return found[0]

    def skip(self, punctuation: str) -> None:
        if self.peek() != punctuation:
            raise self._invalid(f"Expecting {punctuation!r}", self._at)
        self._at += 1

    def items(self, brackets: str) -> Iterator[None]:
        """Yields before each item of a list or an object, so that the caller can read the item."""
        self.skip(brackets[0])
        while self.peek() != brackets[1]:
            yield
            if self.peek() != brackets[1]:
                self.skip(",")
        self.skip(brackets[1])

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                if end < len(self._text) - _MARGIN or not self._read_longer():
                    files.check_depth(value, self._text, self._at, end)
                    break
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or error.pos >= len(self._text) - _MARGIN
                if not (is_cut and self._read_longer()):
                    raise self._invalid(error.msg, error.pos) from None
            except BurnishError:
                raise
            except RecursionError:
                raise self.error(f"this JSON cannot be read: {files.TOO_DEEP}.") from None
            except ValueError as error:
                raise self.error(f"this JSON cannot be read: {error}.") from None
        self._check_length(end)
        self._at = end
        return value

    def spans_lines(self) -> bool:
        """Whether the value that was just read spans several lines."""
        return self._text.find("\n", self._start, self._at) >= 0

    def error(self, problem: str) -> BurnishError:
        return line_error(self._path, self._line + self._text.count("\n", 0, self._start), problem)

    def _invalid(self, reason: str, at: int) -> BurnishError:
        near = self._text[max(at - 20, 0) : at + 20]
        return self.error(f"this is not valid JSON ({reason}, near {near!r}).")

    def _check_length(self, end: int) -> None:
        if end - self._at > files.MAX_ROW_CHARACTERS:
            raise _TooLongError(*self.error(f"this row is {files.TOO_LONG}").args)

    def _read_longer(self) -> bool:
        """Doubles the buffered part of a long value, so that it is not parsed again for each piece."""
        self._check_length(len(self._text) - _MARGIN)
        wanted = min(2 * (len(self._text) - self._at), files.MAX_ROW_CHARACTERS)
        has_more = self._read_more()
        while len(self._text) <= wanted and self._read_more():
            pass
        return has_more

    def _read_more(self) -> bool:
        text, _ = next(self._pieces, ("", 0))
        if text:
            self._line += self._text.count("\n", 0, self._at)
            self._text, self._start, self._at = self._text[self._at :] + text, 0, 0
        return bool(text)


def read_json(path: Path) -> Iterator[Row]:
    """Reads JSON Lines, a JSON list, or one object that holds the list, whatever the file's suffix."""
    scanner = _Scanner(path)
    if scanner.peek() == "{":
        yield from _read_first_object(scanner, is_lines=file_type(path) != ".json")
    elif scanner.peek() == "[":
        yield from (_as_row(scanner.value(), scanner, listed=True) for _ in scanner.items("[]"))
    while scanner.peek():
        yield _as_row(scanner.value(), scanner, listed=False)


def _read_first_object(scanner: _Scanner, *, is_lines: bool) -> Iterator[Row]:
    try:
        first = scanner.value()
    except _TooLongError as error:
        yield from _read_long_object(scanner, error)
        return
    is_document = scanner.spans_lines() or len(first) == 1
    lists = [name for name, value in first.items() if _are_rows(name, value, alone=len(first) == 1)]
    is_row = any(name.lower() in USUAL_COLUMNS or is_chat(first[name]) for name in first.keys() - lists)
    if scanner.peek():
        yield first
    elif columns := _columns(first):
        yield from (dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True))
    elif is_row or not lists:
        yield first
    elif len(lists) > 1 and (is_document or not is_lines or lists[0].lower() in _LIST_NAMES):
        raise _several_lists(scanner, lists)
    elif is_document or lists[0].lower() in _LIST_NAMES or (not is_lines and len(first[lists[0]]) > 1):
        yield from (_as_row(row, scanner, listed=True) for row in first[lists[0]])
    else:
        yield first


def _columns(table: Row) -> dict[str, list[Any]]:
    """Returns the columns of an object such as {"text": ["a", "b"], "label": [0, 1]}, if it is a table."""
    lists = {name: value for name, value in table.items() if isinstance(value, list)}
    texts = [name for name in table if name.lower() in TEXT_COLUMNS]
    is_listed = all(name in lists and lists[name] and isinstance(lists[name][0], str) for name in texts)
    if not texts or not is_listed or any(map(is_chat, lists.values())):
        return {}
    is_table = len({len(value) for value in lists.values()}) == 1
    return lists if is_table else {}


def _read_long_object(scanner: _Scanner, too_long: BurnishError) -> Iterator[Row]:
    """Streams the rows of an object that is too long to be a row itself, and so must hold the list."""
    lists: list[str] = []
    lengths: dict[str, int] = {}
    is_text = False
    for _ in scanner.items("{}"):
        name = str(scanner.value())
        scanner.skip(":")
        if scanner.peek() != "[":
            scanner.value()
            if name.lower() in USUAL_COLUMNS:
                raise too_long
            continue
        for index, _ in enumerate(scanner.items("[]")):
            row, lengths[name] = scanner.value(), index + 1
            if index == 0 and _are_rows(name, [row], alone=False):
                lists.append(name)
                is_text = isinstance(row, str)
                if len(lists) > 1:
                    raise _several_lists(scanner, lists)
            if name in lists:
                yield _as_row(row, scanner, listed=True)
            elif name.lower() in USUAL_COLUMNS:
                raise too_long
    # A list that is as long as the list of texts is another column, which would be lost.
    if not lists or scanner.peek() or (is_text and [*lengths.values()].count(lengths[lists[0]]) > 1):
        raise too_long


def _are_rows(name: str, value: Any, *, alone: bool) -> bool:
    """Whether a value is a list of rows. `alone` says that it is the only value in its object."""
    if not isinstance(value, list) or not value or is_chat(value):
        return False
    if isinstance(value[0], str):
        return alone or name.lower() in ("data", "rows", "text", "texts")
    return isinstance(value[0], dict)


def _several_lists(scanner: _Scanner, names: list[str]) -> BurnishError:
    return scanner.error(
        f"this object has several lists of rows ({', '.join(names)}). Give each its own file."
    )


def _as_row(value: Any, scanner: _Scanner, *, listed: bool) -> Row:
    if listed and isinstance(value, str):
        return {"text": value}
    if not isinstance(value, dict):
        raise scanner.error(f'each row must be an object such as {{"text": "..."}}, not {value!r:.40}.')
    return value


def _read_text(path: Path) -> Iterator[Row]:
    return ({"text": line} for text, _ in read_lines(path) for line in text.split("\n") if line.strip())


def _read_csv(path: Path) -> Iterator[Row]:
    from burnish.data.csv_files import CsvFile

    file = CsvFile(path, USUAL_COLUMNS)
    names = file.columns
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise BurnishError(f"{path}: two columns are called {twice[0]!r}. The header must name each once.")
    # An unnamed first column is the index that pandas writes.
    unnamed = [index for index, name in enumerate(names) if index and not name]
    rows = (
        row
        for batch in file.batches()
        for row in zip(*(cells.to_pylist() for cells in batch.columns), strict=True)
    )
    for number, cells in enumerate(rows):
        if any(cells[index].strip() for index in unnamed):
            raise BurnishError(
                f"{file.place(number)}: a cell is in a column that has no name. Give the column one, "
                f"or put cells that hold a {file.delimiter!r} in double quotes."
            )
        try:
            row = {name: read_cell(name, cell) for name, cell in zip(names, cells, strict=True) if name}
        except ValueError as error:
            raise BurnishError(
                f"{file.place(number)}: a cell's list is not valid JSON or Python ({error}). "
                "Write it with json.dumps."
            ) from None
        yield row


READERS: dict[str, Callable[[Path], Iterator[Row]]] = {
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".csv": _read_csv,
    ".tsv": _read_csv,
    ".txt": _read_text,
}
FILE_TYPES = (*READERS, ".parquet")
