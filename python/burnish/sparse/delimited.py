"""CSV and TSV with a header. Arrow reads them, and `csv` finds the line of a fault, which Arrow cannot."""

import csv
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.csv

from burnish.data.files import NOT_TEXT, SEPARATORS, opened
from burnish.errors import BurnishError
from burnish.sparse.files import MOST_LINE_BYTES

_BLOCK_BYTES = 1 << 20


class Delimited:
    def __init__(self, file: Path, delimiter: str) -> None:
        self._file, self._delimiter = file, delimiter
        self._header_line, cells = next(self._records(), (1, []))
        self.columns = [cell.strip() for cell in cells]
        self._header_lines = self._header_line + sum(cell.count("\n") for cell in cells)
        if not cells:
            raise BurnishError(f"{file} is empty.")
        for other, name in SEPARATORS.items():
            if len(cells) == 1 and other in cells[0]:
                raise self._fault(
                    self._header_line,
                    f"the columns are separated by {name}. Use commas in a .csv, or tabs in a .tsv",
                )

    def batches(self) -> Iterator[pa.RecordBatch]:
        """Every cell is text."""
        reading = pyarrow.csv.ReadOptions(
            use_threads=False,
            block_size=_BLOCK_BYTES,
            skip_rows=self._header_lines,
            column_names=self.columns,
        )
        parsing = pyarrow.csv.ParseOptions(
            delimiter=self._delimiter,
            newlines_in_values=True,
            invalid_row_handler=lambda row: "error" if row.text.strip() else "skip",
        )
        converting = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(self.columns, pa.string()))
        is_checked = False
        try:
            with pa.input_stream(
                self._file, compression="gzip" if self._file.suffix.lower() == ".gz" else None
            ) as stream:
                for batch in pyarrow.csv.open_csv(stream, reading, parsing, converting):
                    # Arrow lets a quote that is never closed swallow the rows after it.
                    if not is_checked and any(
                        b"\n" in bytes(column.buffers()[2] or b"") for column in batch.columns
                    ):
                        is_checked = self._check()
                    yield batch
        except (pa.ArrowInvalid, OSError) as error:
            self._check()
            if next(islice(self._records(), 1, None), None):
                raise BurnishError(
                    f"Cannot read {self._file}: {error}. A row may have {_BLOCK_BYTES:,} bytes."
                ) from None

    def place(self, row: int) -> str:
        return f"{self._file}, line {next(islice(self._records(), row + 1, None))[0]}"

    def _check(self) -> bool:
        deque(self._records(), maxlen=0)
        return True

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        """Those that Arrow gives, after the header, each with the line on which it starts."""
        csv.field_size_limit(MOST_LINE_BYTES)
        line, header = 1, 0
        with opened(self._file, "rt", encoding="utf-8-sig", errors="surrogateescape", newline="") as stream:
            lines = iter(lambda: stream.readline(MOST_LINE_BYTES + 1), "")
            reader = csv.reader(lines, delimiter=self._delimiter, strict=True)
            try:
                for cells in reader:
                    if NOT_TEXT.search("".join(cells)):
                        raise self._fault(line, "this is not UTF-8 text. Save the file as UTF-8")
                    if len(cells) == header > 0 or "".join(cells).strip() or (header and len(cells) > 1):
                        header = header or len(cells)
                        if len(cells) != header:
                            raise self._fault(
                                line, f"there are {len(cells)} cells, but the header has {header}"
                            )
                        yield line, cells
                    line = reader.line_num + 1
            except csv.Error as error:
                raise self._fault(line, f'{error}. A cell that starts with " must end with one') from None

    def _fault(self, line: int, what: str) -> BurnishError:
        return BurnishError(f"{self._file}, line {line}: {what}.")
