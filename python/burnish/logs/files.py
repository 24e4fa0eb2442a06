"""Writes JSON, JSON Lines and text files so that a failure never leaves half of one."""

import contextlib
import json
import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

from burnish.errors import BurnishError


@contextlib.contextmanager
def explain_write_errors(path: Path) -> Iterator[None]:
    """Turns a disk error into a `BurnishError` that names the file."""
    try:
        yield
    except Exception as error:
        # The tokenizers library reports a disk error as a plain Exception.
        if not isinstance(error, OSError) and "os error" not in str(error):
            raise
        raise BurnishError(
            f"{path} cannot be written ({getattr(error, 'strerror', None) or error}). The earlier "
            "checkpoints are intact: make room on the disk, and resume."
        ) from error


def append_lines(path: Path, entries: Iterable[Mapping[str, Any]]) -> None:
    """Appends JSON Lines, either all or none. The file is closed at once, so a live run can be read."""
    size = size_of(path)
    with explain_write_errors(path):
        try:
            with path.open("a", encoding="utf-8") as file:
                file.write(_as_lines(entries))
        except OSError:
            truncate_file(path, size)
            raise


def replace_lines(path: Path, entries: Iterable[Mapping[str, Any]]) -> None:
    replace_text(path, _as_lines(entries))


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """Yields the JSON objects in a file, if it exists. It skips a half-written line from a killed run."""
    if path.is_file():
        with path.open("rb") as file:
            for line in file:
                with contextlib.suppress(ValueError, TypeError, RecursionError):
                    yield dict(json.loads(line))


def size_of(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def truncate_file(path: Path, size: int) -> None:
    if size_of(path) > size:
        os.truncate(path, size)


def write_results(path: Path, metrics: Mapping[str, Any], *, keep_others: bool = False) -> None:
    earlier = json.loads(path.read_bytes()) if keep_others and path.exists() else {}
    replace_text(path, _as_json({**earlier, **metrics}, indent=2) + "\n")


def replace_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text)


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[TextIO]:
    """Yields a temporary file that replaces `path` only if the block succeeds."""
    partial = path.with_name(f".{path.name}.partial")
    with explain_write_errors(path):
        try:
            with partial.open("w", encoding="utf-8") as file:
                yield file
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def _as_lines(entries: Iterable[Mapping[str, Any]]) -> str:
    return "".join(_as_json(entry) + "\n" for entry in entries)


def _as_json(entry: Mapping[str, Any], indent: int | None = None) -> str:
    """Serialises an entry. NaN and infinity become null, and objects that JSON lacks become text."""
    return json.dumps({name: _finite(value) for name, value in entry.items()}, indent=indent, default=str)


def _finite(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def make_writable(folder: Path) -> None:
    """Creates the folder, and checks that a file can be written in it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise BurnishError(
            f"{folder} cannot be written ({error.strerror}): choose another folder."
        ) from error


def prepare_output(name: str | Path) -> Path:
    """Creates the folder of a command's output file, and checks before any work that it is writable."""
    path = Path(name).expanduser()
    if path.is_dir():
        raise _write_error(path, "it is a folder")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise _write_error(path, error.strerror) from error
    return path


def protect_other_file(path: Path, kind: str, is_kind: Callable[[Path], object]) -> None:
    """Raises if a command's output would replace anything but its own kind of output, such as its input."""
    with contextlib.suppress(BurnishError, OSError, ValueError):
        if not size_of(path) or is_kind(path):
            return
    raise _write_error(path, f"it exists, and is not {kind}")


def write_output(path: Path, text: str) -> None:
    """Writes a command's output file. A failure leaves any earlier file unchanged."""
    try:
        replace_text(path, text)
    except BurnishError as error:  # That message's advice applies only to training runs.
        raise _write_error(path, getattr(error.__cause__, "strerror", None)) from error


def _write_error(path: Path, reason: str | None) -> BurnishError:
    return BurnishError(f"{path} cannot be written ({reason}): name another file.")
