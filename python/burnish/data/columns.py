"""Renames a dataset's columns to the names that trainers read."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from burnish.data.cells import as_text
from burnish.data.rows import (
    Row,
    RowError,
    Rows,
    as_rows,
    cell,
    enumerate_rows,
    find_column,
    is_from_arrow,
    is_stream,
    locate_row_errors,
)
from burnish.data.storage import LazyList, Stream
from burnish.errors import BurnishError


def map_columns(dataset: Any, columns: Mapping[str, str], prompt_format: str | None = None) -> Rows:
    """Renames columns, as in `{"prompt": "question"}`, and may build each prompt from a template.

    `prompt_format` is filled from the row's columns by `str.format` and becomes a user's message. A plain
    `completion`, `chosen` or `rejected` then becomes the assistant's.
    """
    rows = as_rows(dataset)
    if not columns and prompt_format is None:
        return rows

    def mapped(index: int, row: Row) -> Row:
        with locate_row_errors(index):
            sources = {new: _source(row, old) for new, old in columns.items()}
            renamed = {name: value for name, value in row.items() if name not in sources.values()}
            renamed |= {new: row[old] for new, old in sources.items()}
            return (
                renamed
                if prompt_format is None
                else _as_chat(renamed, _filled(prompt_format, {**renamed, **row}))
            )

    return map_rows(rows, mapped, ("map_columns", columns, prompt_format))


def map_rows(rows: Rows, change: Callable[[int, Row], Row], settings: tuple[Any, ...] | None = None) -> Rows:
    """Applies `change` to each row, with its index, as the row is read.

    `settings` names the change and holds all that it depends on, which lets the rows' tokens be cached.
    """
    from_arrow = is_from_arrow(rows)
    if is_stream(rows):
        return Stream(
            lambda: (change(index, row) for index, row in enumerate_rows(rows)), from_arrow=from_arrow
        )
    return LazyList(
        range(len(rows)),
        lambda index: change(index, rows[index]),
        from_arrow=from_arrow,
        origin=None if settings is None else (*settings, rows),
    )


def _source(row: Row, name: str) -> str:
    column = find_column(row, name)
    if column is None:
        raise RowError(f"has no column `{name}`. Its columns are: {', '.join(row)}.")
    return column


class _Fields:
    """Wraps a row for `str.format_map`, so that an empty cell becomes an empty string."""

    def __init__(self, row: Row) -> None:
        self._row = row
        self.used: list[Any] = []

    def __getitem__(self, name: str) -> Any:
        value = self._row[_source(self._row, name)]
        # pandas leaves NaN in an empty cell.
        is_empty = value is None or (isinstance(value, float) and math.isnan(value))
        self.used.append("" if is_empty else value)
        return self.used[-1]


def _filled(template: str, row: Row) -> str:
    fields = _Fields(row)
    try:
        text = template.format_map(fields)
    except (ValueError, LookupError, AttributeError, TypeError) as error:
        raise BurnishError(
            f"prompt_format {template!r} cannot be filled in: {error}. "
            "Write a column as {name}, and a brace as {{ or }}."
        ) from None
    if not fields.used:
        raise BurnishError(f"prompt_format {template!r} names no column. Write one as {{name}}.")
    if all(value == "" for value in fields.used):
        raise RowError("is empty in every column that prompt_format uses. Fill it in or remove the row.")
    return text


def _as_chat(row: Row, prompt: str) -> Row:
    chat = {**row, "prompt": [{"role": "user", "content": prompt}]}
    for name in ("completion", "chosen", "rejected"):
        if isinstance(answer := as_text(cell(row, name)), str):
            chat[name] = [{"role": "assistant", "content": answer}]
    return chat
