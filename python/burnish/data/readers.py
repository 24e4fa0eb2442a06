"""A file's rows, with every value as it was typed.

The readers in `datasets` guess types, so `007` would become 7, `NA` nothing, and "2024-01-01" a timestamp.
"""

from collections.abc import Callable, Iterator
from pathlib import Path

from burnish.data.cells import USUAL_COLUMNS, read_cell
from burnish.data.files import read_lines
from burnish.data.json_files import read_json
from burnish.data.rows import Row
from burnish.errors import BurnishError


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
