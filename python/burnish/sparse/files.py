"""The files of a click dataset, in the order in which they are read."""

import gzip
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from burnish.errors import BurnishError
from burnish.notices import notice

MOST_LINE_BYTES = 1 << 24


def list_files(path: Path, done_file: str | None) -> list[Path]:
    """A folder's come by name, and so by day and hour. Hidden and empty ones are left out."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise BurnishError(f"There is no file or folder {path}.")
    files = [
        file
        for file in sorted(path.glob("**/*"))
        if not any(part.startswith((".", "_")) for part in file.relative_to(path).parts)
        and (file.is_file() and file.name != done_file and file.stat().st_size)
    ]
    if done_file and (
        unfinished := {file.parent for file in files if not (file.parent / done_file).exists()}
    ):
        notice(f"folders with no {done_file} are left out: {', '.join(map(str, sorted(unfinished)))}")
        files = [file for file in files if file.parent not in unfinished]
    if not files:
        raise BurnishError(f"{path} has no files of data.")
    return files


def day_of(file: Path, dataset: Path) -> int:
    """YYYYMMDD, if the dataset's folder or one inside it is so named, or else 0."""
    folders = [dataset.name, *file.relative_to(dataset).parts][:-1]
    return next((int(name) for name in folders if re.fullmatch(r"(19|20)[0-9]{6}", name)), 0)


def suffix_of(file: Path) -> str:
    return Path(file.name.lower().removesuffix(".gz")).suffix


@contextmanager
def opened(file: Path, mode: str = "rb", **text: str) -> Iterator[IO[Any]]:
    opener: Any = gzip.open if file.suffix.lower() == ".gz" else open
    try:
        with opener(file, mode, **text) as stream:
            yield stream
    except (OSError, EOFError, zlib.error) as error:
        raise BurnishError(f"Cannot read {file}: {error}") from None
