"""The largest row and the deepest JSON that are read. Both are far above any real one."""

import json
from typing import Any

MAX_ROW_CHARACTERS = 1 << 24
MAX_JSON_DEPTH = 100
TOO_LONG = f"longer than the limit of {MAX_ROW_CHARACTERS:,} characters. Split it into several rows."


def parse_json(text: str) -> Any:
    """Raises `ValueError`, which for bad syntax is a `json.JSONDecodeError`."""
    try:
        value = json.loads(text)
        if text.count("[") + text.count("{") <= MAX_JSON_DEPTH or _depth(value) <= MAX_JSON_DEPTH:
            return value
    except RecursionError:
        pass
    raise ValueError(f"nested deeper than the limit of {MAX_JSON_DEPTH} levels")


def _depth(value: Any) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + max(map(_depth, value), default=0) if isinstance(value, list) else 0
