"""Detects and reads Criteo's TSV and Paddle's slot text. The engine parses the lines."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pyarrow as pa

from burnish import _sparse
from burnish.data.files import read_lines
from burnish.errors import BurnishError
from burnish.sparse.blocks import RawBlock
from burnish.sparse.schema import DataSummary, Schema

_INSPECTED_BYTES = 16 << 20
_MAX_SLOT_NUMBER = 65535
_CRITEO_NUMERIC = [f"I{number}" for number in range(1, 14)]
CRITEO_COLUMNS = ["label", *_CRITEO_NUMERIC, *(f"C{number}" for number in range(1, 27))]


def _first_lines(files: list[Path], least_bytes: int = 1) -> Iterator[str]:
    for block, _ in (block for file in files for block in read_lines(file)):
        yield from (line for line in block.split("\n") if line.strip())
        if (least_bytes := least_bytes - len(block)) <= 0:
            return


def is_criteo(file: Path) -> bool:
    """Whether the file is in Criteo's format, with or without its labels."""
    line = next(_first_lines([file]), "")
    cells = line.split("\t")
    return len(CRITEO_COLUMNS) - len(cells) in (0, 1) and _is_number(cells[0] or "0") and ":" not in line


def find_format(file: Path) -> str | None:
    """Detects the format from the first line, or returns None if it is in none of these formats."""
    if is_criteo(file):
        return "criteo"
    words = next(_first_lines([file]), "").split()
    if words and words[0].isdecimal():
        return "slot_counts"
    if not words or ":" not in words[0]:
        return None
    pairs = [word.partition(":")[::2] for word in words if ":" in word]
    # A slot is a name or a small number, and a value is a number.
    left, right = (all(map(_could_be_slot, side)) for side in zip(*pairs, strict=True))
    left_numbers, right_numbers = (all(map(_is_number, side)) for side in zip(*pairs, strict=True))
    if (left and right_numbers) == (right and left_numbers):
        raise BurnishError(
            f"{file} may hold slot:key or key:slot pairs, and its first line does not tell. "
            "Set dataset_format to slot_key or key_slot."
        )
    return "slot_key" if left and right_numbers else "key_slot"


def _is_number(word: str) -> bool:
    try:
        float(word)
    except ValueError:
        return False
    return True


def _could_be_slot(word: str) -> bool:
    return not _is_number(word) or (word.isdecimal() and float(word) <= _MAX_SLOT_NUMBER)


def summarize_text(files: list[Path], form: str, column_names: list[str] | None) -> DataSummary:
    name = str(files[0])
    if form == "criteo":
        return DataSummary(name, CRITEO_COLUMNS, numeric=_CRITEO_NUMERIC)
    values: dict[str, int] = {}
    if form == "slot_counts":
        counts = _counts(next(_first_lines(files), "").split())
        values = dict(zip(column_names or map(str, range(len(counts))), counts, strict=False))
        values |= {column: 1 for column in column_names or () if column not in values}
    else:
        side = 0 if form == "slot_key" else 2
        for line in _first_lines(files, _INSPECTED_BYTES):
            for slot, count in Counter(
                word.partition(":")[side] for word in line.split() if ":" in word
            ).items():
                values.setdefault(slot, count)
    if not values:
        raise BurnishError(f"{name} does not start with a line of {form} text.")
    # Named slots are sorted, so that their order does not depend on the order of the lines.
    columns = list(values) if form == "slot_counts" else sorted(values, key=lambda slot: (len(slot), slot))
    return DataSummary(name, columns, values, label=next(iter(values)))


def _counts(words: list[str]) -> list[int]:
    """Returns the number of values of each slot on a line. The engine's parser reports a bad line."""
    counts, at = [], 0
    while at < len(words):
        counts.append(int(words[at]) if words[at].isdecimal() and len(words[at]) < 10 else len(words))
        at += 1 + counts[-1]
    return counts


def criteo_cells(file: Path, names: list[str]) -> Iterator[pa.RecordBatch]:
    """Yields some columns as text. They are counted from a line's end, since it may have no label."""
    places = [CRITEO_COLUMNS.index(name) - len(CRITEO_COLUMNS) for name in names]
    for block, _ in read_lines(file):
        lines = [cells for line in block.split("\n") if len(cells := line.split("\t")) >= -min(places)]
        yield pa.record_batch([pa.array([cells[at] for cells in lines], pa.string()) for at in places], names)


def read_text(
    file: Path, form: str, columns: list[str], schema: Schema, *, labelled: bool, refuses_others: bool
) -> Iterator[RawBlock]:
    numeric = list(schema.numeric.items())
    parser = _sparse.TextParser(
        form, columns, schema.label, list(schema.widths), numeric, labelled, refuses_others
    )
    for block, line in read_lines(file):
        yield RawBlock(block, partial(parser.parse, block, str(file), line))
