"""The JSON files of a run."""

import contextlib
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

from burnish.errors import BurnishError


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure of the disk into one message."""
    try:
        yield
    except Exception as error:
        # The tokenizers library reports one as a plain Exception.
        if not isinstance(error, OSError) and "os error" not in str(error):
            raise
        raise BurnishError(
            f"{path} cannot be written ({getattr(error, 'strerror', None) or error}). "
            "The earlier checkpoints are whole: make room on the disk, and resume."
        ) from error


def append_lines(path: Path, entries: Iterable[Mapping[str, Any]]) -> None:
    """Adds an object a line, all or none. The file is closed at once, so that a live run can be read."""
    size = size_of(path)
    with writing(path):
        try:
            with path.open("a", encoding="utf-8") as file:
                file.write(_as_lines(entries))
        except OSError:
            cut_to(path, size)
            raise


def replace_lines(path: Path, entries: Iterable[Mapping[str, Any]]) -> None:
    replace_text(path, _as_lines(entries))


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """The lines that are objects, if there is such a file. A kill may have left half of one."""
    if path.is_file():
        with path.open("rb") as file:
            for line in file:
                with contextlib.suppress(ValueError, TypeError, RecursionError):
                    yield dict(json.loads(line))


def size_of(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def cut_to(path: Path, size: int) -> None:
    if size_of(path) > size:
        os.truncate(path, size)


def write_results(path: Path, metrics: Mapping[str, Any], *, keep_others: bool = False) -> None:
    earlier = json.loads(path.read_bytes()) if keep_others and path.exists() else {}
    replace_text(path, _as_json({**earlier, **metrics}, indent=2) + "\n")


def replace_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    """A failure leaves the file as it was."""
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        try:
            with partial.open("w", encoding="utf-8") as file:
                yield file
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def _as_lines(entries: Iterable[Mapping[str, Any]]) -> str:
    return "".join(_as_json(entry) + "\n" for entry in entries)


def _as_json(entry: Mapping[str, Any], indent: int | None = None) -> str:
    """Numbers that JSON lacks become null, and objects that it lacks become text."""
    return json.dumps({name: _finite(value) for name, value in entry.items()}, indent=indent, default=str)


def _finite(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value
