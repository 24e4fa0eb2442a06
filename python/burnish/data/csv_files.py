"""Reads CSV and TSV files with Arrow, for every trainer. Each cell is text, so no type is guessed."""

import re
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from burnish.data import limits
from burnish.data.csv_header import find_header, read_records
from burnish.data.files import line_error, read_lines
from burnish.errors import BurnishError

_QUOTED = r'"[^"]*+(?:""[^"]*+)*"'


class CsvFile:
    def __init__(self, path: Path, expected: Collection[str]) -> None:
        """`expected` has the names of likely columns, which tell the header from a title above it."""
        self._path = path
        start = "".join(text for text, _ in islice(read_lines(path), 1))
        self._header = header = find_header(path, start, {name.lower() for name in expected})
        self.columns, self.delimiter = header.columns, header.delimiter
        delimiter, padding = f"\\x{ord(header.delimiter):02x}", header.padding
        end, closed = rf"(?= *[{delimiter}\n])", r'"[^"\n]*+(?:""[^"\n]*+)*"'
        # Other programs write tabs without quoting, and people type a space before a quoted cell.
        is_tab = header.delimiter == "\t"
        literal = r'"[^"\t\n]*+(?:""[^"\t\n]*+)*+" *+[^\t\n]+' if is_tab else "(?!)"
        spaced = "(?!)" if is_tab else rf"(?<=[{delimiter} ]) +({closed}){end}"
        plain = rf'[^"{delimiter}\n][^{delimiter}\n]*'
        # Arrow lets an unclosed quote swallow the rows after it, so it is only given whole records.
        cell = rf"(?>{padding})(?>{literal}|{spaced} *|{_QUOTED} *|{plain}|)"
        self._records = re.compile(rf"(?:(?>{cell}(?:{delimiter}{cell})*\n))*")
        # Arrow's own regular expressions tell much sooner that all of a block is such, and needs no change.
        self._all_records = (
            rf'^(?:(?:"(?:[^"]|"")*" *| *(?:[^" {delimiter}\n][^{delimiter}\n]*)?)[{delimiter}\n])*$'
        )
        before = " *" if header.is_aligned else ""
        self._cell_start = re.compile(
            rf'(?m)(?:^{padding}(?=")|{before}(?P<delimiter>{delimiter}){padding})'
            rf"(?:(?P<literal>{literal})|(?P<quoted>{spaced}|{_QUOTED}))?"
        )

    def batches(self) -> Iterator[pa.RecordBatch]:
        """The rows, without blank ones and without the copies of the header that joined files have."""
        for text, line in self._blocks():
            for batch in self._parse(text, line).to_batches():
                batch = _without_rows(batch, [""] * len(self.columns))
                if len(batch := _without_rows(batch, self.columns) if len(self.columns) > 1 else batch):
                    yield batch

    def place(self, row: int) -> str:
        """Where a row of `batches` is, for a message."""
        lines = (line for block in self._blocks() for line, _ in self._rows_of(*block))
        return f"{self._path}, line {next(islice(lines, row, None), '?')}"

    def _blocks(self) -> Iterator[tuple[str, int]]:
        """The text below the header in blocks of whole records, each with the number of its first line."""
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
            if len(rest) > limits.MAX_ROW_CHARACTERS:
                break
        if rest:
            raise line_error(
                self._path,
                start,
                'a cell that starts with " must end with one, and any inside it must be doubled. '
                f"A row may have {limits.MAX_ROW_CHARACTERS:,} characters.",
            )

    def _whole_records(self, text: str) -> tuple[str, str]:
        """Those that the text starts with, as Arrow reads them, and the rest."""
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
                    raise line_error(self._path, number, self._misfit(len(cells))) from None
            raise BurnishError(f"Cannot read {self._path}: {error}") from None

    def _misfit(self, cells: int) -> str:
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
