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
        plain = rf'[^"{delimiter}\n][^{delimiter}\n]*'
        # Arrow lets an unclosed quote swallow the rows after it, so it is only given whole records.
        cell = rf"(?>{padding})(?>{_QUOTED} *|{plain}|)"
        self._records = re.compile(rf"(?:(?>{cell}(?:{delimiter}{cell})*\n))*")
        # Arrow's own regular expressions tell much sooner that all of a block is such.
        self._all_records = rf'^(?:(?:"(?:[^"]|"")*" *|{plain}|)[{delimiter}\n])*$'
        self._padding = re.compile(rf'(?m)(?:^{padding}(?=")|({delimiter}){padding})({_QUOTED})?')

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
            end = self._end_of_records(text)
            text, rest = text[:end], text[end:]
            if text:
                yield self._unpadded(text), start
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

    def _end_of_records(self, text: str) -> int:
        if '"' not in text or (
            not self._header.padding and pc.match_substring_regex(text.encode(), self._all_records).as_py()
        ):
            return len(text)
        return found.end() if (found := self._records.match(text)) else 0

    def _unpadded(self, text: str) -> str:
        if self._header.padding == " ?" and '"' not in text:
            return text.replace(f"{self.delimiter} ", self.delimiter)
        return self._padding.sub(r"\1\2", text) if self._header.padding else text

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


def _without_rows(batch: pa.RecordBatch, row: list[str]) -> pa.RecordBatch:
    is_equal = pa.scalar(True)
    for cells, text in zip(batch.columns, row, strict=True):
        is_equal = pc.and_(is_equal, pc.equal(pc.utf8_trim_whitespace(cells), text))
        if not is_equal.true_count:
            return batch
    return batch.filter(pc.invert(is_equal))
