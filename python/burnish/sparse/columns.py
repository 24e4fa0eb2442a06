"""Converts Arrow columns to the engine's examples."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from burnish import _sparse
from burnish.errors import BurnishError
from burnish.sparse.schema import BIAS_SLOT, Schema

_NO_OFFSETS = np.zeros(0, np.int64)
_NO_NUMBER = pa.array(["null", "\\n", "na", "n/a", "#n/a", "<na>", "nan", "none"])
_MAY_BE_THOUSANDS = r"^[-+]?[1-9]\d{0,2},\d{3}$"


class _CellError(Exception):
    """Its arguments are a row's index within its batch and the problem with that row."""


def read_columns(
    batch: pa.RecordBatch, place: Callable[[int], str], schema: Schema, *, labelled: bool, decimal_comma: bool
) -> _sparse.Examples | None:
    """Converts a batch, unless it has no rows.

    `place` locates a row for errors. With `decimal_comma`, 1,234 means 1.234.
    """
    try:
        return _convert(batch, schema, labelled, decimal_comma)
    except _CellError as error:
        raise BurnishError(f"{place(error.args[0])}: {error.args[1]}.") from None


def _convert(
    batch: pa.RecordBatch, schema: Schema, labelled: bool, decimal_comma: bool
) -> _sparse.Examples | None:
    numbers = np.zeros((len(batch), len(schema.numeric)), np.float32)
    expected = "a finite number, such as 1234.5. If the column is a category, name it in category_columns"
    for index, name in enumerate(schema.numeric):
        values = _floats(batch[name], name, expected, decimal_comma)
        _refuse(np.abs(values) > np.finfo(np.float32).max, batch[name], name, expected)
        numbers[:, index] = np.nan_to_num(values)
    labels = np.zeros(len(batch))
    if labelled:
        labels = _floats(_booleans_as_digits(batch[schema.label]), "the label", "0 or 1", decimal_comma)
        is_bad = (labels != 0) & (labels != 1)
        if is_bad.any():
            # Blank rows are dropped: pandas keeps a spreadsheet's empty row, and a database writes it as
            # NULLs.
            _refuse(is_bad & ~_is_blank(batch), batch[schema.label], "the label", "0 or 1")
            batch, labels, numbers = batch.filter(~is_bad), labels[~is_bad], numbers[~is_bad]
    if not len(batch):
        return None
    return _sparse.Examples(labels, numbers, [_bags(batch, name, schema) for name in schema.widths])


def trimmed(cells: pa.Array, null_values: Sequence[str] = ()) -> pa.Array:
    """Strips the spaces around each cell, and makes a cell null if it is empty or one of `null_values`."""
    text = pc.ascii_trim_whitespace(cells.cast(pa.large_string()))
    is_empty = pc.equal(text, "")
    # Looking up each cell is slow, so it is skipped if the column lacks the last letter of every null value.
    letters = bytes(text.buffers()[2] or b"") if null_values else b""
    if any(value[-1].encode() in letters for value in null_values):
        is_empty = pc.or_(is_empty, pc.is_in(text, pa.array(null_values, text.type)))
    return pc.if_else(is_empty, None, text) if is_empty.true_count else text


def without_missing(text: pa.Array) -> pa.Array:
    return pc.if_else(pc.is_in(pc.ascii_lower(text), _NO_NUMBER.cast(text.type)), None, text)


def _booleans_as_digits(cells: pa.Array) -> pa.Array:
    if not is_text(cells):
        return cells
    lower = pc.ascii_lower(text := trimmed(cells))
    return pc.if_else(pc.equal(lower, "true"), "1", pc.if_else(pc.equal(lower, "false"), "0", text))


def is_text(cells: pa.Array) -> bool:
    return bool(
        cells.type in (pa.string(), pa.large_string(), pa.string_view()) or pa.types.is_dictionary(cells.type)
    )


def _is_blank(batch: pa.RecordBatch) -> NDArray[np.bool_]:
    columns = (without_missing(trimmed(cells)) if is_text(cells) else cells for cells in batch.columns)
    empty = [cells.is_null(nan_is_null=True) for cells in columns]
    return np.asarray(np.all(empty, axis=0))


def _floats(cells: pa.Array, name: str, expected: str, decimal_comma: bool) -> NDArray[np.float64]:
    """Converts cells to floats, with NaN for a missing value."""

    def convert(some: pa.Array) -> NDArray[np.float64] | None:
        try:
            return np.asarray(some.cast(pa.float64(), safe=False))
        except pa.ArrowException:
            return None

    plain = trimmed(cells) if is_text(cells) else cells
    if (values := convert(plain)) is None and is_text(cells):
        plain = pc.replace_substring(without_missing(plain), "\N{MINUS SIGN}", "-")
        values = convert(plain := _with_decimal_points(plain, decimal_comma))
    if values is None:
        row = next(row for row in range(len(cells)) if convert(plain[row : row + 1]) is None)
        raise _wrong_cell(row, cells, name, expected)
    return values


def _with_decimal_points(text: pa.Array, decimal_comma: bool) -> pa.Array:
    """Rewrites 12,5 as 12.5, unless the comma may separate thousands or more cells have a point."""
    with_comma, has_point = text.filter(pc.match_substring(text, ",")), pc.match_substring(text, ".")
    is_clear = decimal_comma or pc.match_substring_regex(with_comma, _MAY_BE_THOUSANDS).false_count
    if not is_clear or has_point.true_count >= len(with_comma):
        return text
    # Among decimal commas, a point may separate thousands, so such a cell is made invalid.
    return pc.if_else(has_point, "?", pc.replace_substring(text, ",", "."))


def _refuse(is_bad: NDArray[np.bool_], cells: pa.Array, name: str, expected: str) -> None:
    if is_bad.any():
        raise _wrong_cell(int(is_bad.argmax()), cells, name, expected)


def _wrong_cell(row: int, cells: pa.Array, name: str, expected: str) -> _CellError:
    return _CellError(row, f"{name} is {cells[row].as_py()!r:.40}, but must be {expected}")


def _bags(batch: pa.RecordBatch, name: str, schema: Schema) -> tuple[NDArray[Any], NDArray[Any]]:
    """Returns a slot's keys, and the offset at which each row's keys start.

    An empty cell or item has none.
    """
    if name == BIAS_SLOT:
        return np.ones(len(batch), np.int64), _NO_OFFSETS
    try:
        cells, items = category_items(batch[name], name, schema)
    except pa.ArrowException as error:
        raise _CellError(0, f"the column {name!r} cannot be a category ({error})") from None
    is_list = hasattr(cells.type, "value_field")
    if not is_list and not items.null_count:
        return category_keys(items), _NO_OFFSETS
    lengths = (
        np.asarray(pc.list_value_length(cells).fill_null(0)) if is_list else np.ones(len(cells), np.int64)
    )
    present = np.concatenate([[0], np.cumsum(np.asarray(items.is_valid()))])
    return category_keys(items.drop_null()), present[np.concatenate([[0], np.cumsum(lengths)])]


def category_items(cells: pa.Array, name: str, schema: Schema) -> tuple[pa.Array, pa.Array]:
    """Returns the cells with any lists split, and all their items as integers or text, null if missing."""
    if name in schema.lists and is_text(cells):
        cells = pc.split_pattern(trimmed(cells), schema.list_separator)
    items = cells.flatten() if hasattr(cells.type, "value_field") else cells
    if pa.types.is_floating(items.type):
        items = _floats_as_text(items)
    return cells, items if pa.types.is_integer(items.type) else trimmed(items, schema.null_values)


def _floats_as_text(items: pa.Array) -> pa.Array:
    """Writes whole floats as integers, since pandas stores ids as floats when one is missing."""
    wide = items.cast(pa.float64())
    is_whole = pc.and_(pc.equal(wide, pc.floor(wide)), pc.less(pc.abs(wide), 2.0**63))
    text = pc.if_else(is_whole, trimmed(wide.cast(pa.int64(), safe=False)), trimmed(items))
    return pc.if_else(pc.is_nan(wide), None, text)


def category_keys(items: pa.Array) -> NDArray[Any]:
    if pa.types.is_integer(items.type) or not len(items):
        return np.asarray(items).astype(np.int64, copy=False)
    _, offsets, text = items.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(items) + 1, 8 * items.offset)
    return _sparse.category_keys(np.frombuffer(text, np.uint8), bounds)
