"""Divides the parsing of a dataset among the ranks.

Every rank reads the same raw blocks, and parses one in every `ranks`. An all-to-all then sends row i of the
dataset to rank i % ranks. The engine shuffles row numbers, and each rank trains on the rows of a global batch
that it holds, so the batches do not depend on the number of ranks.
"""

import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cached_property, partial
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa
from numpy.typing import NDArray

from burnish import _sparse
from burnish.errors import BurnishError
from burnish.ranks.collectives import Ranks
from burnish.sparse.schema import Schema

_OPERATION = "reading clicks"
_PREFETCHED_BLOCKS = 8
# The ranks compare this many evenly spaced characters of a block of text, and rows of a batch.
_COMPARED_CHARACTERS = 4096
_COMPARED_ROWS = 4


class RawBlock(NamedTuple):
    """Consecutive rows that have not been parsed. `parse` must be called before the next block is read."""

    content: str | pa.RecordBatch  # The ranks compare this, to check that they read the same data.
    parse: Callable[[], _sparse.Examples | None]
    day: int = 0


class Checksum(NamedTuple):
    """The CRC-32 of some serialised examples, and their size in bytes."""

    crc32: int
    size: int


class Block:
    """Consecutive rows of a dataset. With several ranks, `examples` has only this rank's shard of them."""

    def __init__(self, examples: _sparse.Examples, day: int) -> None:
        examples.day = day
        self.examples, self.rows = examples, examples.all_examples

    @cached_property
    def serialized(self) -> tuple[bytes, NDArray[Any]]:
        return self.examples.serialize()

    def checksum(self, rows: int) -> Checksum:
        """Covers the block's first `rows` rows, on whichever rank they are. Every rank must call it."""
        data, offsets = self.serialized
        return Checksum(zlib.crc32(data[: offsets[rows]]), int(offsets[rows]))


class _Shard(Block):
    def __init__(
        self, examples: _sparse.Examples, day: int, checksum: Checksum, whole: Block | None, ranks: Ranks
    ) -> None:
        """`checksum` covers the whole block, and only the rank that parsed it has `whole`."""
        super().__init__(examples, day)
        self._checksum, self._whole, self._ranks = checksum, whole, ranks

    def checksum(self, rows: int) -> Checksum:
        if rows == self.rows:
            return self._checksum
        found = self._ranks.all_gather(self._whole and self._whole.checksum(rows), _OPERATION)
        return Checksum(*next(filter(None, found)))


class _Round(NamedTuple):
    """One block for each rank, or fewer at the end of the data."""

    days: list[int]
    digest: int
    own: Block | None
    checksum: Checksum | None


def parse_blocks(
    blocks: Iterator[RawBlock], schema: Schema, ranks: Ranks, *, prefetch: bool
) -> Iterator[Block]:
    """Yields the blocks that have rows. Several ranks must iterate together, on their main threads."""
    if ranks.launch.size == 1:
        return filter(None, map(_parse, blocks))
    parse_round = partial(_parse_round, blocks, ranks)
    return _exchange(_repeat(parse_round, _PREFETCHED_BLOCKS if prefetch else 0), schema, ranks)


def _parse(raw: RawBlock) -> Block | None:
    examples = raw.parse()
    return Block(examples, raw.day) if examples and examples.all_examples else None


def _parse_round(blocks: Iterator[RawBlock], ranks: Ranks) -> _Round:
    days, digest, own = [], 0, None
    for rank, raw in enumerate(islice(blocks, ranks.launch.size)):
        days.append(raw.day)
        digest = zlib.crc32(f"{raw.day} {len(raw.content)} {_sample(raw.content)}".encode(), digest)
        if rank == ranks.launch.rank:
            own = _parse(raw)
    return _Round(days, digest, own, own.checksum(own.rows) if own else None)


def _sample(content: str | pa.RecordBatch) -> str:
    if isinstance(content, str):
        return content[:: len(content) // _COMPARED_CHARACTERS + 1]
    rows = range(0, len(content), len(content) // _COMPARED_ROWS + 1)
    # Arrow prints the cells, because not all of its values have a Python equivalent.
    return "".join(cells.slice(row, 1).to_string() for cells in content.columns for row in rows)


def _repeat(work: Callable[[], _Round], ahead: int) -> Generator[_Round, None, None]:
    """Calls `work` again and again. A background thread keeps `ahead` results ready."""
    while not ahead:
        yield work()
    pool = ThreadPoolExecutor(1)
    try:
        pending = deque(pool.submit(work) for _ in range(ahead))
        while True:
            pending.append(pool.submit(work))
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _exchange(rounds: Generator[_Round, None, None], schema: Schema, ranks: Ranks) -> Iterator[Block]:
    first_row = 0
    with closing(rounds):
        while True:
            days, digest, own, checksum = ranks.run_on_all(_OPERATION, partial(next, rounds))
            reports = ranks.all_gather([digest, own.rows if own else 0, checksum], _OPERATION)
            digests, sizes, checksums = zip(*reports, strict=True)
            if len(set(digests)) > 1:
                raise BurnishError(
                    "The ranks read different rows. Give every rank the whole dataset, and each will take "
                    "its own part."
                )
            if not days:
                return
            parsed = own.examples if own else _sparse.Examples.deserialize(b"", *schema.shape)
            for rank, shard in enumerate(parsed.exchange(sizes, first_row, ranks.world)):
                if sizes[rank]:
                    whole = own if rank == ranks.launch.rank else None
                    yield _Shard(shard, days[rank], Checksum(*checksums[rank]), whole, ranks)
            first_row += sum(sizes)
