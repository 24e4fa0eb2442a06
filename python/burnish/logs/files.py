"""The JSON files of a run."""

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal


def write_lines(path: Path, entries: Iterable[Mapping[str, Any]], mode: Literal["a", "w"] = "a") -> None:
    """Writes an object a line. The file is closed at once, so that a live run can be read."""
    with path.open(mode, encoding="utf-8") as file:
        file.writelines(_as_json(entry) + "\n" for entry in entries)


def write_results(path: Path, metrics: Mapping[str, Any], *, keep_others: bool = False) -> None:
    earlier = json.loads(path.read_bytes()) if keep_others and path.exists() else {}
    path.write_text(_as_json({**earlier, **metrics}, indent=2) + "\n", encoding="utf-8")


def _as_json(entry: Mapping[str, Any], indent: int | None = None) -> str:
    """Numbers that JSON lacks become null, and objects that it lacks become text."""
    return json.dumps({name: _finite(value) for name, value in entry.items()}, indent=indent, default=str)


def _finite(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value
