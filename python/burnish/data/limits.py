"""The largest row and the deepest JSON that are read. Both are far above any real one."""

import json
from typing import Any

MAX_ROW_CHARACTERS = 1 << 24
MAX_JSON_DEPTH = 100
TOO_LONG = f"longer than the limit of {MAX_ROW_CHARACTERS:,} characters. Split it into several rows."
TOO_DEEP = f"nested deeper than the limit of {MAX_JSON_DEPTH} levels"


def parse_json(text: str) -> Any:
    """Raises `ValueError`, which for bad syntax is a `json.JSONDecodeError`."""
    try:
        value = json.loads(text)
        check_depth(value, text, 0, len(text))
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    return value


def check_depth(value: Any, text: str, start: int, end: int) -> None:
    """`text[start:end]` is the value's JSON, which seldom has enough brackets to need a closer look."""
    brackets = text.count("[", start, end) + text.count("{", start, end)
    if brackets > MAX_JSON_DEPTH and _depth(value) > MAX_JSON_DEPTH:
        raise ValueError(TOO_DEEP)


def _depth(value: Any) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + max(map(_depth, value), default=0) if isinstance(value, list) else 0
