"""Reads CSV and TSV files with Arrow. Every cell is read as text, so no type is guessed.

The delimiter and the header are detected, and the header may be below a title or comments.
"""

import csv
import io
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, takewhile
from pathlib import Path
from statistics import mode

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from burnish.data import files
from burnish.data.files import file_type, line_error, read_lines
from burnish.errors import BurnishError

_DELIMITERS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
# A file with one column is read with this delimiter, so that its cells may contain any of the others.
_NO_DELIMITER = "\x1f"
_SAMPLE_RECORDS = 100
_SAMPLE_COMMENTS = 10
_SEP_LINE = re.compile(r'\s*"?sep=([ -~\t])"?[,;\t ]*\n', re.IGNORECASE)
_IDENTIFIER = re.compile(r"#|#?[^\W\d]\w*")
_NAME = re.compile(r"[^\W\d][\w ()/%$.:?#&'\uff08\uff09\uff1f-]{0,60}")
_QUOTED = r'"[^"]*+(?:""[^"]*+)*"'


@dataclass(frozen=True)
class Header:
    columns: list[str]  # An unnamed column is "".
    line: int
    last_line: int
    delimiter: str
    padding: str  # This pattern matches the spaces after each delimiter, if the header has any.
    is_aligned: bool  # The header has a space before each delimiter.


@dataclass(frozen=True)
class _Record:
    """A candidate for the header: one line, or several if a quoted cell spans them."""

    line: int
    last_line: int
    cells: list[str]
    delimiter: str
    expected: int  # This many of its cells are names of expected columns.
    fits: bool  # Most rows below it have the same number of cells.
    is_spaced: bool  # A space follows a delimiter, as in a sentence.

    @property
    def names(self) -> list[str]:
        return list(filter(None, self.cells))

    def matches(self, pattern: re.Pattern[str]) -> bool:
        return all(map(pattern.fullmatch, self.names))


def read_records(text: str, delimiter: str, *, padded: bool) -> Iterator[tuple[int, int, list[str]]]:
    """Yields each record that is not blank, with its first and last line counted from 0."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * files.MAX_ROW_CHARACTERS))
    reader, line = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=padded), 0
    for cells in reader:
        if any(cells := [cell.strip() for cell in cells]):
            yield line, reader.line_num - 1, cells
        line = reader.line_num


def find_header(path: Path, start: str, expected: Collection[str]) -> Header:
    """Finds the header in `start`, the file's first block. `expected` has likely names in lower case."""
    usual = "\t" if file_type(path) == ".tsv" else ","
    delimiters = list(dict.fromkeys([usual, *_DELIMITERS]))
    if stated := _SEP_LINE.match(start):
        delimiters, start = [stated[1]], "\n" * stated[0].count("\n") + start[stated.end() :]
    found = [header for each in delimiters if (header := _header_under(start, each, usual, expected))]
    if not found:
        raise BurnishError(f"{path} is empty.")
    if len(found[0].names) > 1 and found[0].fits and found[0].matches(_IDENTIFIER):
        # Once a clean header is found, later rows are not candidates under any other delimiter.
        found = [header for header in found if header.line <= found[0].line]

    def score(header: _Record) -> tuple[int, bool, bool]:
        return header.expected, len(header.cells) > 1 and header.fits, len(header.cells) > 1

    header, *alternatives = sorted(found, key=score, reverse=True)
    for other in alternatives:
        if score(other) == score(header) and other.line == header.line and score(other)[1]:
            raise line_error(
                path,
                header.line + 1,
                f"the columns may be separated by {_DELIMITERS[header.delimiter]} or by "
                f"{_DELIMITERS[other.delimiter]}. Say which in a first line such as sep={other.delimiter}",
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
    is_aligned = 0 < len(header.names) - 1 <= text.count(f" {delimiter}")
    return Header([first, *others], header.line + 1, header.last_line + 1, delimiter, padding, is_aligned)


def _sample(start: str, delimiter: str) -> list[tuple[int, int, list[str]]]:
    """Returns the first records. Leading comments do not count towards the limit."""
    comments = len(list(takewhile(lambda line: line.startswith("#"), io.StringIO(start))))
    records = read_records(start, delimiter, padded=True)
    return list(islice(records, max(comments - _SAMPLE_COMMENTS, 0), comments + _SAMPLE_RECORDS))


def _lacks_names(start: str, header: _Record) -> bool:
    """Whether a one-cell header is above rows that all have the same, larger number of real cells."""
    widths = {len(cells) for line, _, cells in _sample(start, header.delimiter) if line > header.line}
    return len(widths) == 1 and widths != {1} and bool(re.search(r",(?! )|\t", start))


def _header_under(start: str, delimiter: str, usual: str, expected: Collection[str]) -> _Record | None:
    """Returns the header for this delimiter: the first record that is not a title or a comment."""
    sample = _sample(start, delimiter)
    widths = [len(cells) for *_, cells in sample]
    lines = start.split("\n", sample[-1][0] + 1 if sample else 0)
    records: list[_Record] = []  # These start at the best candidate so far.
    for index, (line, last_line, cells) in enumerate(sample):
        count = len({cell.lower().removeprefix("# ") for cell in cells}.intersection(expected))
        fits = len(cells) == mode(widths[index + 1 :] or widths[index:])
        records.append(
            _Record(line, last_line, cells, delimiter, count, fits, f"{delimiter} " in lines[line])
        )
        if len(records) > 1 and _ends_in_header(records, usual):
            del records[:-1]
    return records[0] if records else None


def _ends_in_header(records: list[_Record], usual: str) -> bool:
    """Whether the last record is the header, and those before it are a title or comments."""
    first, *between, last = records
    is_plain = first.matches(_IDENTIFIER)
    if first.fits and len(first.names) > 1:
        return not is_plain and _is_title_that_fits(records)
    if first.names[0].startswith("#"):
        return last.expected >= first.expected or not first.fits
    if last.names[0].startswith("# ") or not last.fits:
        return False
    has_rows = records[1].line == first.last_line + 1
    if all(len(last.names) > len(record.names) for record in (first, *between)):
        # A single word with rows directly below it names one column, perhaps next to an unnamed index.
        may_be_column = has_rows and not any(first.cells[:-1])
        # Text in a single column seldom contains the usual delimiter with no space after it.
        is_table = last.delimiter == usual and not (last.is_spaced or between or len(first.cells) > 1)
        is_title = not may_be_column or is_table or (not is_plain and last.matches(_IDENTIFIER))
        return last.expected > first.expected or (is_title and not first.expected and last.matches(_NAME))
    # A row may hold a word such as "text" by chance, so displacing a likely header needs more evidence.
    is_clear = (
        not first.fits or not has_rows or (not is_plain and not between and last.expected == len(last.names))
    )
    return last.expected > first.expected and last.matches(_NAME) and is_clear


def _is_title_that_fits(records: list[_Record]) -> bool:
    """Whether a first record that is as wide as the rows is still a title, with the last as the header."""
    first, *between, last = records
    is_comment, is_named = first.names[0].startswith("#"), last.expected > first.expected
    if is_comment and not between:
        if last.names[0].partition(" ")[0] == "#":
            return not first.expected or first.is_spaced
        if last.matches(_NAME) and (is_named or (first.is_spaced and not (last.is_spaced or first.expected))):
            return True
    if first.expected or not last.fits or not last.matches(_NAME):
        return False
    is_sentence = first.is_spaced and not last.is_spaced
    if not between and (last.expected == len(last.names) or (is_sentence and last.matches(_IDENTIFIER))):
        return True
    # A preamble of export details ends in a blank line, or has a value such as a date in place of a name.
    is_apart = last.line > records[-2].last_line + 1
    has_value = first.cells[-1][:1].isdigit() and last.expected > 1
    is_near = len(between) < _SAMPLE_COMMENTS
    return is_named and is_near and (is_apart or has_value or (is_sentence and not between))


class CsvFile:
    def __init__(self, path: Path, expected: Collection[str]) -> None:
        """`expected` has likely column names, which help to distinguish the header from a title above it."""
        self._path = path
        start = "".join(text for text, _ in islice(read_lines(path), 1))
        self._header = header = find_header(path, start, {name.lower() for name in expected})
        self.columns, self.delimiter = header.columns, header.delimiter
        delimiter, padding = f"\\x{ord(header.delimiter):02x}", header.padding
        end, closed = rf"(?= *[{delimiter}\n])", r'"[^"\n]*+(?:""[^"\n]*+)*"'
        # Many programs write TSV without quoting, and people type a space before a quoted cell.
        is_tab = header.delimiter == "\t"
        literal = r'"[^"\t\n]*+(?:""[^"\t\n]*+)*+" *+[^\t\n]+' if is_tab else "(?!)"
        spaced = "(?!)" if is_tab else rf"(?<=[{delimiter} ]) +({closed}){end}"
        plain = rf'[^"{delimiter}\n][^{delimiter}\n]*'
        # Arrow lets an unclosed quote swallow the rows after it, so it is only given whole records.
        cell = rf"(?>{padding})(?>{literal}|{spaced} *|{_QUOTED} *|{plain}|)"
        self._records = re.compile(rf"(?:(?>{cell}(?:{delimiter}{cell})*\n))*")
        # Arrow's regular expressions check much faster that a whole block is well formed and needs no change.
        self._all_records = (
            rf'^(?:(?:"(?:[^"]|"")*" *| *(?:[^" {delimiter}\n][^{delimiter}\n]*)?)[{delimiter}\n])*$'
        )
        before = " *" if header.is_aligned else ""
        self._cell_start = re.compile(
            rf'(?m)(?:^{padding}(?=")|{before}(?P<delimiter>{delimiter}){padding})'
            rf"(?:(?P<literal>{literal})|(?P<quoted>{spaced}|{_QUOTED}))?"
        )

    def batches(self) -> Iterator[pa.RecordBatch]:
        return (self.batch_of(*block) for block in self.blocks())

    def batch_of(self, text: str, line: int) -> pa.RecordBatch:
        """Parses a block's rows, except blank ones and the repeated headers of concatenated files."""
        columns = [cells.combine_chunks() for cells in self._parse(text, line).columns]
        batch = _without_rows(pa.record_batch(columns, self.columns), [""] * len(self.columns))
        return _without_rows(batch, self.columns) if len(self.columns) > 1 else batch

    def place(self, row: int, blocks: Iterable[tuple[str, int]] = ()) -> str:
        """Describes where a row of `blocks`, or else of the whole file, is, for an error message."""
        lines = (line for block in blocks or self.blocks() for line, _ in self._rows_of(*block))
        return f"{self._path}, line {next(islice(lines, row, None), '?')}"

    def blocks(self) -> Iterator[tuple[str, int]]:
        """Yields the text below the header in blocks of whole records, each with its first line number."""
        blocks = read_lines(self._path)
        text, line = next(blocks)
        first = (text.split("\n", self._header.last_line)[-1], line + self._header.last_line)
        rest, start = "", 0
        for text, line in chain([first], blocks):
            text, start = rest + text, start if rest else line
            text, rest = self._whole_records(text)
            if text:
                yield text, start
            if rest:
                start += text.count("\n")
            if len(rest) > files.MAX_ROW_CHARACTERS:
                break
        if rest:
            raise line_error(
                self._path,
                start,
                'a cell that starts with " must end with one, and any inside it must be doubled. '
                f"A row may have {files.MAX_ROW_CHARACTERS:,} characters.",
            )

    def _whole_records(self, text: str) -> tuple[str, str]:
        """Splits the text into its complete records, normalised for Arrow, and the remainder."""
        padding, is_aligned, has_quotes = self._header.padding, self._header.is_aligned, '"' in text
        if padding == " ?" and not is_aligned and not has_quotes:
            return text.replace(f"{self.delimiter} ", self.delimiter), ""
        if not (padding or is_aligned) and (
            not has_quotes or pc.match_substring_regex(text.encode(), self._all_records).as_py()
        ):
            return text, ""
        end = found.end() if (found := self._records.match(text)) else 0
        return self._cell_start.sub(_standard_cell, text[:end]), text[end:]

    def _parse(self, text: str, line: int) -> pa.Table:
        data, blank = text.encode(), f' \t"{self.delimiter}'
        try:
            return pyarrow.csv.read_csv(
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=len(data) + 1, column_names=self.columns
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self.delimiter,
                    newlines_in_values=True,
                    invalid_row_handler=lambda row: "error" if row.text.strip(blank) else "skip",
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(self.columns, pa.string()), check_utf8=False
                ),
            )
        except pa.ArrowInvalid as error:
            for number, cells in self._rows_of(text, line):
                if len(cells) != len(self.columns):
                    raise line_error(self._path, number, self._wrong_width_message(len(cells))) from None
            raise BurnishError(f"Cannot read {self._path}: {error}") from None

    def _wrong_width_message(self, cells: int) -> str:
        return (
            f"there are {cells} cells, but the header has {len(self.columns)} "
            f"(line {self._header.line}: {', '.join(self.columns):.200}). "
            f"Give each column a name, and put cells that hold a {self.delimiter!r} in double quotes."
        )

    def _rows_of(self, text: str, line: int) -> Iterator[tuple[int, list[str]]]:
        for first, _, cells in read_records(text, self.delimiter, padded=False):
            if cells != self.columns or len(cells) == 1:
                yield line + first, cells


def _standard_cell(match: re.Match[str]) -> str:
    delimiter, literal, quoted = (match[name] or "" for name in ("delimiter", "literal", "quoted"))
    return delimiter + ('"' + literal.replace('"', '""') + '"' if literal else quoted.lstrip(" "))


def _without_rows(batch: pa.RecordBatch, row: list[str]) -> pa.RecordBatch:
    is_equal = pa.scalar(True)
    for cells, text in zip(batch.columns, row, strict=True):
        is_equal = pc.and_(is_equal, pc.equal(pc.utf8_trim_whitespace(cells), text))
        if not is_equal.true_count:
            return batch
    return batch.filter(pc.invert(is_equal))
