"""Temporary files that keep rows and tokens out of memory, and let a generator be read in every epoch."""

import contextlib
import itertools
import os
import pickle
import sys
import tempfile
import weakref
from array import array
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from burnish.errors import BurnishError

_PLAIN_TYPES = {str, bytes, int, float, bool, type(None), list, tuple, dict}


class RecordFile:
    """A list of byte strings in an unnamed file. Each record takes only eight bytes of memory."""

    def __init__(self) -> None:
        try:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        except OSError as error:
            raise _cannot_write(error) from error
        # This closes the raw file, because closing the buffered one would retry a write to a full disk.
        weakref.finalize(self, self._file.raw.close)
        self._offsets = array("q", [0])

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> bytes:
        index = range(len(self))[index]
        start, end = self._offsets[index : index + 2]
        self.flush()
        return os.pread(self._file.fileno(), end - start, start)

    def append(self, record: bytes) -> None:
        try:
            self._offsets.append(self._offsets[-1] + self._file.write(record))
        except OSError as error:
            raise _cannot_write(error) from error

    def flush(self) -> None:
        try:
            self._file.flush()
        except OSError as error:
            raise _cannot_write(error) from error


def _cannot_write(error: OSError) -> BurnishError:
    # `gettempdir` would raise again if it has found no usable folder.
    folder = tempfile.tempdir or os.environ.get("TMPDIR", "/tmp")
    return BurnishError(
        f"Cannot write the dataset's temporary file in {folder}: {error.strerror or error}. "
        "Free some space there, or set TMPDIR to a folder with more room."
    )


class Limit(NamedTuple):
    rows: int
    mebibytes: int

    def __str__(self) -> str:
        return f"{self.rows:,} rows or {self.mebibytes} MiB"


class GeneratorCache:
    """Replays a generator's rows, keeping those read so far in a temporary file."""

    def __init__(self, generator: Iterator[Any]) -> None:
        self._generator = generator
        self._file = RecordFile()
        # Rows that hold the user's own objects stay in memory, so that reward functions get the same objects.
        self._in_memory: dict[int, Any] = {}
        self._bytes = 0

    def __iter__(self) -> Iterator[Any]:
        for index in itertools.count():
            if index == len(self._file) and not self._read_next():
                return
            yield self.row(index)

    def row(self, index: int) -> Any:
        return self._in_memory[index] if index in self._in_memory else pickle.loads(self._file[index])

    def as_list(self, limit: Limit) -> Sequence[Any] | None:
        """Returns all the rows, or None if the generator does not end within the limit."""
        while self._read_next():
            if len(self._file) > limit.rows or self._bytes > limit.mebibytes << 20:
                return None
        return _CachedList(self, len(self._file))

    def _read_next(self) -> bool:
        for row in self._generator:
            cells = row.values() if isinstance(row, Mapping) else [row]
            record = b""
            if type(row) is dict and _PLAIN_TYPES.issuperset(map(type, cells)):
                with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):
                    record = pickle.dumps(row)
            if not record:
                self._in_memory[len(self._file)] = row
            self._bytes += len(record) or sum(getattr(cell, "nbytes", sys.getsizeof(cell)) for cell in cells)
            self._file.append(record)
            return True
        return False


class _CachedList(Sequence[Any]):
    def __init__(self, cache: GeneratorCache, length: int) -> None:
        self._cache, self._indices = cache, range(length)

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        found = self._indices[index]
        return list(map(self._cache.row, found)) if isinstance(found, range) else self._cache.row(found)
