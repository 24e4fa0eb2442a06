"""Reads JSON, JSON Lines, CSV, TSV and text files, plain or gzipped, and keeps every value as it was typed.

The readers in `datasets` guess types, so `007` would become 7, `NA` nothing, and "2024-01-01" a timestamp.
"""

import csv
import gzip
import json
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, Any

from burnish.data.limits import MAX_ROW_CHARACTERS, TOO_LONG, parse_json
from burnish.data.rows import Row
from burnish.errors import BurnishError

# Bytes that are not UTF-8 are read as these code points. UTF-16 is valid but full of zeros.
NOT_TEXT = re.compile("[\0\udc80-\udcff]")
SEPARATORS = {";": "semicolons", "\t": "tabs", ",": "commas", "|": "bars"}
MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
SPACED = (
    "a space follows the separator here and in the header, so it may or may not be part of the text. "
    "Remove those spaces from the header to keep this one, or else from every line."
)


class _LineError(Exception):
    """A line's number, and what is wrong with it."""


def file_type(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def opened(path: Path, mode: str = "rb", **text: str) -> Iterator[IO[Any]]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, mode, **text) as stream:
            yield stream
    except (OSError, EOFError, zlib.error) as error:
        raise BurnishError(f"Cannot read {path}: {error}") from None


def read_file(path: Path) -> Iterator[Row]:
    try:
        with opened(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
            yield from READERS[file_type(path)](_lines(file))
    except _LineError as error:
        raise BurnishError("{}, line {}: {}".format(path, *error.args)) from None


def _lines(file: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            # A JSON list may have all of its rows on one line.
            if not line.startswith("["):
                raise _LineError(number, f"this line is {TOO_LONG}")
            line += file.readline()
        if NOT_TEXT.search(line):
            raise _LineError(
                number, "this is not UTF-8 text. Save the file as UTF-8 (in Excel, 'CSV UTF-8')."
            )
        yield line


def _read_text(lines: Iterator[str]) -> Iterator[Row]:
    return ({"text": line.removesuffix("\n")} for line in lines if line.strip())


def _read_json(lines: Iterator[str]) -> Iterator[Row]:
    """An object a line, or one document that is or holds a list of objects, whatever the suffix."""
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    for position, (number, line) in enumerate(filled):
        if position == 0 and (line.lstrip().startswith("[") or line.strip() == "{"):
            yield from _read_document(line + "".join(lines), number)
        else:
            yield _as_row(_parse(line.rstrip(), number), number)


def _read_document(text: str, number: int) -> Iterator[Row]:
    document = _parse(text, number)
    if isinstance(document, dict):
        lists = [value for value in document.values() if isinstance(value, list)]
        if len(lists) != 1:
            raise _LineError(number, "this object is not a list of rows. Write a list, or one object a line.")
        [document] = lists
    return (_as_row({"text": row} if isinstance(row, str) else row, number) for row in document)


def _parse(text: str, number: int) -> Any:
    try:
        return parse_json(text)
    except json.JSONDecodeError as error:
        raise _LineError(
            number + error.lineno - 1, f"this is not valid JSON ({error.msg}, column {error.colno})."
        ) from None
    except ValueError as error:
        raise _LineError(number, f"this JSON cannot be read: {error}.") from None


def _as_row(value: Any, number: int) -> Row:
    if not isinstance(value, dict):
        raise _LineError(number, f'each row must be an object such as {{"text": "..."}}, not {value!r:.40}.')
    return value


def _records(lines: Iterator[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The records that are not blank, each with the line on which it starts."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    first, header = next(((at, line) for at, line in enumerate(lines, 1) if line.strip()), (1, ""))
    _check_separator(header, first, delimiter)
    reader = csv.reader(chain([header], lines), delimiter=delimiter, strict=True)
    number = first
    try:
        for cells in reader:
            if f"{delimiter} " in header and number > first and any(cell[:1] == " " for cell in cells[1:]):
                raise _LineError(number, SPACED)
            if any(cell.strip() for cell in cells):
                yield number, cells
            number = first + reader.line_num
    except csv.Error as error:
        raise _LineError(
            number, f'{error}. A cell that starts with " must end with one, and any inside it are doubled.'
        ) from None


def _read_table(lines: Iterator[str], delimiter: str) -> Iterator[Row]:
    header: list[str] = []
    for number, cells in _records(lines, delimiter):
        if not header:
            header = _read_header(cells, number)
            continue
        unnamed = any(cell and not name for name, cell in zip(header[1:], cells[1:], strict=False))
        if len(cells) != len(header) or unnamed:
            raise _LineError(
                number,
                f"{len(cells)} cells do not fit the header ({', '.join(filter(None, header))}). Remove any "
                f"title above the header, and put cells that hold a {delimiter!r} in double quotes.",
            )
        yield {name: _read_cell(cell, number) for name, cell in zip(header, cells, strict=True) if name}


def _check_separator(header: str, number: int, delimiter: str) -> None:
    for other, name in SEPARATORS.items():
        if other in header and delimiter not in header:
            raise _LineError(
                number, f"the columns are separated by {name}. Use commas in a .csv, or tabs in a .tsv."
            )


def _read_header(cells: list[str], number: int) -> list[str]:
    header = [cell.strip() for cell in cells]
    for name in filter(None, header):
        if header.count(name) > 1:
            raise _LineError(number, f"two columns are called {name!r}. The first line must name each once.")
    return header


def _read_cell(cell: str, number: int) -> Any:
    if not MESSAGES.match(cell):
        return cell or None
    try:
        return parse_json(cell)
    except ValueError as error:
        raise _LineError(
            number, f"a cell's messages are not valid JSON ({error}). Write them with json.dumps."
        ) from None


READERS: dict[str, Callable[[Iterator[str]], Iterator[Row]]] = {
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".json": _read_json,
    ".csv": lambda lines: _read_table(lines, ","),
    ".tsv": lambda lines: _read_table(lines, "\t"),
    ".txt": _read_text,
}
