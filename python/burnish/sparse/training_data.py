"""Shuffles a run's examples across the whole dataset, and fingerprints those that have been read."""

import math
import random
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, count, groupby, islice
from typing import Any

from numpy.typing import NDArray

from burnish import _sparse
from burnish.configs.ctr import SHUFFLE_BUFFER_ROWS
from burnish.data.cache import RecordFile
from burnish.sparse.schema import Schema
from burnish.sparse.sources import ClickDataset

# A checkpoint's position in the data depends on these.
_CHUNK_ROWS = 256
_GOLDEN_SECTION = (math.sqrt(5) - 1) / 2

# This is a block of examples, its serialised bytes, and the offset of each example in those.
_Block = tuple[_sparse.Examples, bytes, NDArray[Any]]


@dataclass(frozen=True)
class Fingerprint:
    """A checksum of a dataset's first examples, which does not depend on the file's name or format."""

    rows: int = 0
    crc32: int = 0
    is_whole: bool = False  # The dataset ends after these rows.

    def extended(self, data: bytes, rows: int) -> "Fingerprint":
        return Fingerprint(self.rows + rows, zlib.crc32(data, self.crc32))


class TrainingData:
    """With a seed, writes each day's rows to a temporary file and reads them back in scattered chunks.

    The engine then shuffles a buffer of those chunks, so even sorted rows are evenly mixed.
    """

    def __init__(self, source: ClickDataset, schema: Schema, seed: int | None) -> None:
        self._source, self._schema, self._seed = source, schema, seed
        self.fingerprint = Fingerprint()  # This covers all the rows read so far.
        self._only_day: list[tuple[int, RecordFile]] = []
        self._first_epoch: Iterator[_sparse.Examples] | None = None
        # The first day is read now, on the main thread, where Ctrl-C can interrupt it.
        if seed is not None:
            blocks = self._shuffled()
            self._first_epoch = chain(list(islice(blocks, 1)), blocks)

    def reader(self) -> Callable[[], _sparse.Examples | None]:
        """Starts an epoch."""
        blocks, self._first_epoch = self._first_epoch or self._shuffled(), None
        return partial(next, (block for block, _, _ in self._read()) if self._seed is None else blocks, None)

    def matches(self, earlier: Fingerprint) -> bool:
        """Whether the dataset has the examples that an earlier run read."""
        if self.fingerprint == earlier:
            return True
        found = Fingerprint()
        for block in self._source.blocks(self._schema):
            data, offsets = block.serialize()
            rows = min(len(offsets) - 1, earlier.rows - found.rows)
            if earlier.is_whole and rows < len(offsets) - 1:
                return False
            found = found.extended(data[: offsets[rows]], rows)
            if found.rows == earlier.rows and not earlier.is_whole:
                break
        if is_same := (found.rows, found.crc32) == (earlier.rows, earlier.crc32):
            self._update_fingerprint(earlier)
        return is_same

    def _update_fingerprint(self, found: Fingerprint) -> None:
        self.fingerprint = max(self.fingerprint, found, key=lambda each: (each.is_whole, each.rows))

    def _read(self) -> Iterator[_Block]:
        found = Fingerprint()
        for block in self._source.blocks(self._schema):
            data, offsets = block.serialize()
            self._update_fingerprint(found := found.extended(data, len(offsets) - 1))
            yield block, data, offsets
        self._update_fingerprint(Fingerprint(found.rows, found.crc32, is_whole=True))

    def _shuffled(self) -> Iterator[_sparse.Examples]:
        slots, numerics = len(self._schema.widths), sum(self._schema.numeric.values())
        for day, chunks in self._only_day or self._days():
            for index in _strided_order(len(chunks), self._seed):
                block = _sparse.Examples.deserialize(chunks[index], slots, numerics)
                block.day = day
                yield block

    def _days(self) -> Iterator[tuple[int, RecordFile]]:
        for day, blocks in groupby(self._read(), lambda block: block[0].day):
            chunks = _in_chunks(blocks)
            if self._source.is_one_day:
                self._only_day = [(day, chunks)]
            yield day, chunks


def _in_chunks(blocks: Iterable[_Block]) -> RecordFile:
    """Stores the examples in chunks of a fixed number of rows, regardless of where the blocks end."""
    chunks, rest, rows = RecordFile(), b"", 0
    for _, data, offsets in blocks:
        start = 0
        for end in offsets[_CHUNK_ROWS - rows % _CHUNK_ROWS :: _CHUNK_ROWS].tolist():
            chunks.append(rest + data[start:end])
            rest, start = b"", end
        rest, rows = rest + data[start:], rows + len(offsets) - 1
    if rest:
        chunks.append(rest)
    return chunks


def _strided_order(size: int, seed: int | None) -> Iterable[int]:
    """Permutes `range(size)` so that any consecutive part of the result covers the range evenly."""
    if size * _CHUNK_ROWS <= SHUFFLE_BUFFER_ROWS:
        return range(size)
    stride = next(each for each in count(round(size * _GOLDEN_SECTION)) if math.gcd(each, size) == 1)
    start = int(random.Random(seed).random() * size)
    return ((start + step * stride) % size for step in range(size))
