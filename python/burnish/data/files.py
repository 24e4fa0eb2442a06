"""Opens data files, plain or gzipped, as text."""

import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import webencodings

from burnish.data import limits
from burnish.errors import BurnishError

BLOCK_BYTES = 1 << 20
_NOT_TEXT = (
    "this is not UTF-8 text, and the file does not say which encoding it has. "
    "Save it as UTF-8 (in Excel, 'CSV UTF-8')."
)


def file_type(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def line_error(path: Path, line: int, problem: str) -> BurnishError:
    return BurnishError(f"{path}, line {line}: {problem}")


def read_text(path: Path) -> Iterator[tuple[str, int]]:
    """The file in pieces, each with the number of the line on which it starts. All line ends become `\\n`."""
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
    """The file in blocks of whole lines, each with the number of its first."""
    rest = ""
    for text, line in read_text(path):
        if len(rest) + (text.index("\n") if "\n" in text else len(text)) > limits.MAX_ROW_CHARACTERS:
            raise line_error(path, line, f"this line is {limits.TOO_LONG}")
        lines, newline, rest = (rest + text).rpartition("\n")
        if newline:
            yield _without_marks(lines + newline), line
    if rest:
        yield _without_marks(rest + "\n"), line + text.count("\n")


def _without_marks(lines: str) -> str:
    """Files that were joined with `cat` each bring their byte-order mark."""
    return lines.removeprefix("\ufeff").replace("\n\ufeff", "\n")
