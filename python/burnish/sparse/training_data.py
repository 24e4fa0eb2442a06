"""Shuffles a run's examples across the whole dataset, and fingerprints those that have been read."""

import math
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, count, groupby, islice

from burnish import _sparse
from burnish.configs.ctr import SHUFFLE_BUFFER_ROWS
from burnish.data.cache import RecordFile
from burnish.ranks.collectives import Ranks
from burnish.sparse.blocks import Block
from burnish.sparse.schema import Schema
from burnish.sparse.sources import ClickDataset

# A checkpoint's position in the data depends on these.
_CHUNK_ROWS = 256
_GOLDEN_SECTION = (math.sqrt(5) - 1) / 2


@dataclass(frozen=True)
class Fingerprint:
    """A checksum of a dataset's first examples, which does not depend on the file's name or format."""

    rows: int = 0
    crc32: int = 0
    is_whole: bool = False  # The dataset ends after these rows.

    def extended(self, block: Block, rows: int) -> "Fingerprint":
        return Fingerprint(self.rows + rows, _sparse.crc32_combine(self.crc32, *block.checksum(rows)))


class _Day:
    """This rank's shard of a day's rows, in a temporary file.

    A chunk covers a fixed number of the day's rows, regardless of the ranks and of where the blocks end.
    """

    def __init__(self, blocks: Iterable[Block], ranks: int) -> None:
        self._chunks, self._ranks, self._rows, rest = RecordFile(), ranks, 0, b""
        for block in blocks:
            (data, offsets), first, start = block.serialized, block.examples.first, 0
            if not self._rows:
                self._day, self._first = block.examples.day, first
            for rows in range(_CHUNK_ROWS - self._rows % _CHUNK_ROWS, block.rows + 1, _CHUNK_ROWS):
                end = offsets[len(range(first, rows, ranks))]
                self._chunks.append(rest + data[start:end])
                rest, start = b"", end
            rest += data[start:]
            self._rows += block.rows
        if self._rows % _CHUNK_ROWS:
            self._chunks.append(rest)

    def scattered(self, schema: Schema, seed: int | None) -> Iterator[_sparse.Examples]:
        for index in _strided_order(len(self._chunks), seed):
            chunk, start = (
                _sparse.Examples.deserialize(self._chunks[index], *schema.shape),
                index * _CHUNK_ROWS,
            )
            chunk.day, chunk.first = self._day, (self._first - start) % self._ranks
            chunk.all_examples = min(_CHUNK_ROWS, self._rows - start)
            yield chunk


class TrainingData:
    """With a seed, writes each day's rows to a temporary file and reads them back in scattered chunks.

    The engine then shuffles a buffer of those chunks, so even sorted rows are evenly mixed.
    """

    def __init__(self, source: ClickDataset, schema: Schema, seed: int | None, ranks: Ranks) -> None:
        self._source, self._schema, self._seed, self._ranks = source, schema, seed, ranks
        self.fingerprint = Fingerprint()  # This covers all the rows read so far.
        self._only_day: list[_Day] = []
        self._first_epoch: Iterator[_sparse.Examples] | None = None
        # The first day is read now, on the main thread, where Ctrl-C can interrupt it.
        if seed is not None:
            blocks = self._shuffled()
            self._first_epoch = chain(list(islice(blocks, 1)), blocks)

    def reader(self) -> Callable[[], _sparse.Examples | None]:
        """Starts an epoch."""
        blocks, self._first_epoch = self._first_epoch or self._shuffled(), None
        return partial(
            next, (block.examples for block in self._read()) if self._seed is None else blocks, None
        )

    def matches(self, earlier: Fingerprint) -> bool:
        """Whether the dataset has the examples that an earlier run read."""
        if self.fingerprint == earlier:
            return True
        found = Fingerprint()
        for block in self._source.blocks(self._schema, self._ranks):
            rows = min(block.rows, earlier.rows - found.rows)
            if earlier.is_whole and rows < block.rows:
                return False
            found = found.extended(block, rows)
            if found.rows == earlier.rows and not earlier.is_whole:
                break
        if is_same := (found.rows, found.crc32) == (earlier.rows, earlier.crc32):
            self._update_fingerprint(earlier)
        return is_same

    def _update_fingerprint(self, found: Fingerprint) -> None:
        self.fingerprint = max(self.fingerprint, found, key=lambda each: (each.is_whole, each.rows))

    def _read(self) -> Iterator[Block]:
        found = Fingerprint()
        for block in self._source.blocks(self._schema, self._ranks):
            self._update_fingerprint(found := found.extended(block, block.rows))
            yield block
        self._update_fingerprint(Fingerprint(found.rows, found.crc32, is_whole=True))

    def _shuffled(self) -> Iterator[_sparse.Examples]:
        for day in self._only_day or self._days():
            yield from day.scattered(self._schema, self._seed)

    def _days(self) -> Iterator[_Day]:
        for _, blocks in groupby(self._read(), lambda block: block.examples.day):
            day = _Day(blocks, self._ranks.launch.size)
            if self._source.is_one_day:
                self._only_day = [day]
            yield day


def _strided_order(size: int, seed: int | None) -> Iterable[int]:
    """Permutes `range(size)` so that any consecutive part of the result covers the range evenly."""
    if size * _CHUNK_ROWS <= SHUFFLE_BUFFER_ROWS:
        return range(size)
    stride = next(each for each in count(round(size * _GOLDEN_SECTION)) if math.gcd(each, size) == 1)
    start = int(random.Random(seed).random() * size)
    return ((start + step * stride) % size for step in range(size))
