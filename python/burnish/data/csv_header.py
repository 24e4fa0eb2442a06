"""Finds a CSV file's delimiter and its header, which may stand below a title or comments."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice, takewhile
from pathlib import Path
from statistics import mode

from burnish.data import limits
from burnish.data.files import file_type, line_error
from burnish.errors import BurnishError

_DELIMITERS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
# A file of one column is read with this, so that its cells may hold any of those.
_NO_DELIMITER = "\x1f"
_SAMPLE_RECORDS = 100
_SAMPLE_COMMENTS = 10
_SEP_LINE = re.compile(r'\s*"?sep=([ -~\t])"?[,;\t ]*\n', re.IGNORECASE)
_IDENTIFIER = re.compile(r"#|#?[^\W\d]\w*")
_NAME = re.compile(r"[^\W\d][\w ()/%$.:-]{0,60}")


@dataclass(frozen=True)
class Header:
    columns: list[str]  # An unnamed column is "".
    line: int
    last_line: int
    delimiter: str
    padding: str  # A pattern for the spaces that follow each delimiter, if the header has them.


@dataclass(frozen=True)
class _Record:
    """A line, or several within quotes, that may be the header."""

    line: int
    last_line: int
    cells: list[str]
    delimiter: str
    expected: int  # How many of its cells are the names of expected columns.
    fits: bool  # Whether most rows below it have as many cells.

    @property
    def names(self) -> list[str]:
        return list(filter(None, self.cells))

    def matches(self, pattern: re.Pattern[str]) -> bool:
        return all(map(pattern.fullmatch, self.names))


def read_records(text: str, delimiter: str, *, padded: bool) -> Iterator[tuple[int, int, list[str]]]:
    """The records that are not blank, each with its first and last line, counted from 0."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * limits.MAX_ROW_CHARACTERS))
    reader, line = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=padded), 0
    for cells in reader:
        if any(cells := [cell.strip() for cell in cells]):
            yield line, reader.line_num - 1, cells
        line = reader.line_num


def find_header(path: Path, start: str, expected: Collection[str]) -> Header:
    """`start` is the start of the file. `expected` has names, in lower case, that the header may have."""
    usual = "\t" if file_type(path) == ".tsv" else ","
    delimiters = list(dict.fromkeys([usual, *_DELIMITERS]))
    if stated := _SEP_LINE.match(start):
        delimiters, start = [stated[1]], "\n" * stated[0].count("\n") + start[stated.end() :]
    found = [header for each in delimiters if (header := _header_under(start, each, expected))]
    if not found:
        raise BurnishError(f"{path} is empty.")

    def merit(header: _Record) -> tuple[int, bool, bool]:
        return header.expected, len(header.cells) > 1 and header.fits, len(header.cells) > 1

    header, *rivals = sorted(found, key=merit, reverse=True)
    for rival in rivals:
        if merit(rival) == merit(header) and rival.line == header.line and merit(rival)[1]:
            raise line_error(
                path,
                header.line + 1,
                f"the columns may be separated by {_DELIMITERS[header.delimiter]} or by "
                f"{_DELIMITERS[rival.delimiter]}. Say which in a first line such as sep={rival.delimiter}",
            )
    first, *others = header.cells
    # numpy.savetxt writes the header as a comment.
    if first.startswith("# ") and first[2:].lower() in expected:
        first = first[2:]
    text = "\n".join(start.split("\n", header.last_line + 1)[header.line : header.last_line + 1])
    delimiter = header.delimiter
    if not others and not _lacks_names(start, header):
        delimiter = _NO_DELIMITER
    padding = ""
    if 0 < len(header.names) - 1 <= text.count(f"{delimiter} "):
        padding = " *" if f"{delimiter}  " in text else " ?"
    return Header([first, *others], header.line + 1, header.last_line + 1, delimiter, padding)


def _sample(start: str, delimiter: str) -> list[tuple[int, int, list[str]]]:
    """The first records. Comments above them, however many, do not count."""
    comments = len(list(takewhile(lambda line: line.startswith("#"), io.StringIO(start))))
    records = read_records(start, delimiter, padded=True)
    return list(islice(records, max(comments - _SAMPLE_COMMENTS, 0), comments + _SAMPLE_RECORDS))


def _lacks_names(start: str, header: _Record) -> bool:
    """Whether all rows have the same number of cells, more than one, and not from the commas of sentences."""
    widths = {len(cells) for line, _, cells in _sample(start, header.delimiter) if line > header.line}
    return len(widths) == 1 and widths != {1} and bool(re.search(r",(?! )|\t", start))


def _header_under(start: str, delimiter: str, expected: Collection[str]) -> _Record | None:
    """The first record, unless that is a title or a comment above a later one."""
    sample = _sample(start, delimiter)
    widths = [len(cells) for *_, cells in sample]
    records: list[_Record] = []  # From the header on.
    for index, (line, last_line, cells) in enumerate(sample):
        count = len({cell.lower().removeprefix("# ") for cell in cells}.intersection(expected))
        fits = len(cells) == mode(widths[index + 1 :] or widths[index:])
        records.append(_Record(line, last_line, cells, delimiter, count, fits))
        if len(records) > 1 and _ends_in_header(records):
            del records[:-1]
    return records[0] if records else None


def _ends_in_header(records: list[_Record]) -> bool:
    """Whether the last record is the header, and those before it are a title or comments."""
    first, *between, last = records
    is_plain = first.matches(_IDENTIFIER)
    if first.names[0].startswith("#") and not (is_plain and first.fits and len(first.names) > 1):
        return last.expected >= first.expected or not first.fits
    if (
        last.names[0].startswith("# ")
        or not last.fits
        or (first.expected and first.fits and len(first.names) > 1)
    ):
        return False
    has_rows = records[1].line == first.last_line + 1
    if all(len(last.names) > len(record.names) for record in (first, *between)):
        # One word with rows right below it names a single column, perhaps beside an unnamed index.
        may_be_column = has_rows and not any(first.cells[:-1])
        is_title = not first.expected and not (may_be_column and (is_plain or not last.matches(_IDENTIFIER)))
        return last.expected > first.expected or (is_title and last.matches(_NAME))
    # A row may hold a word such as "text" by chance, so it takes more to displace a likely header.
    is_likely = first.matches(_NAME) and first.fits and has_rows
    is_clear = not is_likely or last.expected > 1 or (last.expected == len(last.names) and not between)
    return last.expected > first.expected and last.matches(_NAME) and is_clear
