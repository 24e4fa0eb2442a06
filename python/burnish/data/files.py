"""Reads data files, plain or gzipped, as text, and limits the length of a row and the depth of its JSON."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import webencodings

from burnish.errors import BurnishError

MAX_ROW_CHARACTERS = 1 << 24
MAX_JSON_DEPTH = 100
TOO_LONG = f"longer than the limit of {MAX_ROW_CHARACTERS:,} characters. Split it into several rows."
TOO_DEEP = f"nested deeper than the limit of {MAX_JSON_DEPTH} levels"
BLOCK_BYTES = 1 << 20
_NOT_TEXT = (
    "this is not UTF-8 text, and the file does not say which encoding it has. "
    "Save it as UTF-8 (in Excel, 'CSV UTF-8')."
)


def parse_json(text: str) -> Any:
    """Parses JSON within the depth limit.

    It raises `json.JSONDecodeError` for bad syntax, else `ValueError`.
    """
    try:
        value = json.loads(text)
        check_depth(value, text, 0, len(text))
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    return value


def check_depth(value: Any, text: str, start: int, end: int) -> None:
    """Checks the nesting of a value whose JSON is `text[start:end]`. Few brackets mean no check is needed."""
    brackets = text.count("[", start, end) + text.count("{", start, end)
    if brackets > MAX_JSON_DEPTH and _depth(value) > MAX_JSON_DEPTH:
        raise ValueError(TOO_DEEP)


def _depth(value: Any) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + max(map(_depth, value), default=0) if isinstance(value, list) else 0


def file_type(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def line_error(path: Path, line: int, problem: str) -> BurnishError:
    return BurnishError(f"{path}, line {line}: {problem}")


def read_text(path: Path) -> Iterator[tuple[str, int]]:
    """Yields the file in pieces, each with the number of its first line. All line endings become newlines."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    decoder = io.IncrementalNewlineDecoder(webencodings.IncrementalDecoder("utf-8", "strict"), translate=True)
    line, data = 1, b"start"
    try:
        with opener(path, "rb") as file:
            while data:
                data = file.read(BLOCK_BYTES)
                text = decoder.decode(data, final=not data)
                if "\0" in text:
                    line += text.count("\n", 0, text.index("\0"))
                    raise line_error(path, line, f"{_NOT_TEXT} (The line has a NUL character.)")
                if text:
                    yield text, line
                line += text.count("\n")
    except UnicodeDecodeError as error:
        raise line_error(path, line + error.object.count(b"\n", 0, error.start), _NOT_TEXT) from None
    except (OSError, EOFError, zlib.error) as error:
        raise BurnishError(f"Cannot read {path}: {error}") from None


def read_lines(path: Path) -> Iterator[tuple[str, int]]:
    """Yields the file in blocks of whole lines, each with the number of its first line."""
    rest = ""
    for text, line in read_text(path):
        if len(rest) + (text.index("\n") if "\n" in text else len(text)) > MAX_ROW_CHARACTERS:
            raise line_error(path, line, f"this line is {TOO_LONG}")
        lines, newline, rest = (rest + text).rpartition("\n")
        if newline:
            yield _without_bom(lines + newline), line
    if rest:
        yield _without_bom(rest + "\n"), line + text.count("\n")


def _without_bom(lines: str) -> str:
    """Removes byte-order marks, which concatenated files have at the start of each part."""
    return lines.removeprefix("\ufeff").replace("\n\ufeff", "\n")
