"""Temporary files that keep rows and tokens out of memory, and let a generator be read in every epoch."""

import contextlib
import itertools
import json
import os
import pickle
import struct
import sys
import tempfile
import weakref
import zlib
from array import array
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

from burnish.errors import BurnishError

_PLAIN_TYPES = {str, bytes, int, float, bool, type(None), list, tuple, dict}
# A saved file has the records, their offsets, the metadata, the sizes of those three, and a CRC-32 of it all.
_SIZES, _CHECKSUM = struct.Struct("<3q"), struct.Struct("<I")
_BLOCK_BYTES = 1 << 20


class RecordFile:
    """A list of byte strings in a file, by default an unnamed one. A record takes eight bytes of memory.

    `metadata` holds JSON values that are saved with the records.
    """

    def __init__(self, saved: Path | None = None) -> None:
        try:
            self._file: Any = saved.open("rb") if saved else tempfile.TemporaryFile()  # noqa: SIM115
        except OSError as error:
            raise _cannot_write(error) from error
        # This closes the raw file, because closing the buffered one would retry a write to a full disk.
        weakref.finalize(self, self._file.raw.close)
        self._offsets = array("q", [0])
        self.metadata: dict[str, Any] = {}
        self.is_reopened = saved is not None

    @classmethod
    def open(cls, path: Path) -> Self:
        """Opens what `save` wrote, to read it. Raises `ValueError` or `OSError` if it is damaged."""
        records = cls(path)
        file, checksum = records._file, 0
        end = file.seek(-_SIZES.size - _CHECKSUM.size, os.SEEK_END) + _SIZES.size
        start, offsets, metadata = _SIZES.unpack(file.read(_SIZES.size))
        for block in records._blocks(end):
            checksum = zlib.crc32(block, checksum)
        if file.read() != _CHECKSUM.pack(checksum):
            raise ValueError(f"{path} is damaged")
        file.seek(start)
        records._offsets, records.metadata = array("q", file.read(offsets)), json.loads(file.read(metadata))
        return records

    def save(self, file: IO[bytes]) -> None:
        self.flush()
        offsets, metadata, checksum = self._offsets.tobytes(), json.dumps(self.metadata).encode(), 0
        sizes = _SIZES.pack(self.size, len(offsets), len(metadata))
        for block in itertools.chain(self._blocks(self.size), [offsets, metadata, sizes]):
            checksum = zlib.crc32(block, checksum)
            file.write(block)
        file.write(_CHECKSUM.pack(checksum))

    @property
    def size(self) -> int:
        """The bytes of all the records."""
        return self._offsets[-1]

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

    def _blocks(self, end: int) -> Iterator[bytes]:
        starts = range(0, end, _BLOCK_BYTES)
        return (os.pread(self._file.fileno(), min(_BLOCK_BYTES, end - start), start) for start in starts)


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
        return CachedList(self, len(self._file))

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


class CachedList(Sequence[Any]):
    def __init__(self, cache: GeneratorCache, length: int) -> None:
        self._cache, self._indices = cache, range(length)

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        found = self._indices[index]
        return list(map(self._cache.row, found)) if isinstance(found, range) else self._cache.row(found)
