"""Holds rows and tokenised examples, in a temporary file or as a stream, until the engine fetches them."""

import hashlib
import marshal
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, Generic, NamedTuple, TypeAlias

import numpy as np

from burnish.data.cache import RecordFile
from burnish.data.rows import Item, Rows, current_epoch, is_stream
from burnish.errors import BurnishError

# These are token ids and their loss mask, in which 1 means that the token is trained on.
Tokens: TypeAlias = tuple[list[int], list[int] | None]
MaskedTokens: TypeAlias = tuple[list[int], list[int]]
# The fields of an `Example` as plain tuples, whose serialised form a dataset's fingerprint depends on.
# Only a row with images has their id.
StoredExample: TypeAlias = tuple[list[Tokens], float] | tuple[list[Tokens], float, int]
# This is a serialised value, and its compressed form if that is what is stored.
Record: TypeAlias = tuple[bytes, bytes | None]

SHUFFLE_BUFFER = 1000
# A stream's fingerprint covers this many of its first items.
FIRST_ITEMS = 100
# Later versions may serialise equal values differently, depending on which objects Python shares.
MARSHAL_VERSION = 2


class TokenSequence(NamedTuple):
    input_ids: list[int]
    # 1 marks a token that is trained on. Prompts and a reward model's sequences have no mask.
    loss_mask: list[int] | None = None

    @property
    def images(self) -> int:
        return 0


class ImageSequence(NamedTuple):
    input_ids: list[int]
    loss_mask: list[int] | None
    images: int  # This is their id in an `ImageStore`.


def token_sequence(
    ids: list[int], loss_mask: list[int] | None, images: int = 0
) -> TokenSequence | ImageSequence:
    return ImageSequence(ids, loss_mask, images) if images else TokenSequence(ids, loss_mask)


class Example(NamedTuple):
    """A row as the engine gets it.

    For SFT it has one sequence, or several packed ones. For DPO and reward models it has the chosen sequence
    and then the rejected one. For RL it has the prompt.
    """

    sequences: list[TokenSequence | ImageSequence]
    margin: float = 0.0  # This is a reward model's margin, or KTO's label.


class DiskList(Generic[Item]):
    """A read-only list of plain values in a file. It takes the values, or the file of `write_records`."""

    def __init__(self, items: Iterable[Item] | RecordFile) -> None:
        self.file = items if isinstance(items, RecordFile) else write_records(map(record_of, items))
        self.fingerprint: str = self.file.metadata["fingerprint"]
        self._is_compressed = self.file.metadata["compressed"]

    def __len__(self) -> int:
        return len(self.file)

    def __getitem__(self, index: int) -> Item:
        record = self.file[index]
        item: Item = marshal.loads(zlib.decompress(record) if self._is_compressed else record)
        return item


def record_of(item: Any) -> Record:
    return marshal.dumps(item, MARSHAL_VERSION), None


def compressed_record_of(item: Any) -> Record:
    """Tokens and their loss masks take ten bytes each when serialised, and about two when compressed."""
    serialized, _ = record_of(item)
    return serialized, zlib.compress(serialized, 1)


def write_records(records: Iterable[Record]) -> RecordFile:
    file, digest, compressed = RecordFile(), hashlib.sha256(), None
    for serialized, compressed in records:
        digest.update(serialized)
        file.append(compressed or serialized)
    file.flush()
    file.metadata = {"fingerprint": digest.hexdigest(), "compressed": compressed is not None}
    return file


class LazyList(Generic[Item]):
    """A list whose items are computed when they are read, as `read(key)` for each key.

    `origin` holds everything that determines the items. A list without one is never cached.
    """

    def __init__(
        self,
        keys: Sequence[int],
        read: Callable[[int], Item],
        *,
        from_arrow: bool = False,
        origin: tuple[Any, ...] | None = None,
    ) -> None:
        self.from_arrow, self.origin = from_arrow, origin
        self._keys = keys
        self._read = read

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, index: int) -> Item:
        return self._read(self._keys[index])

    def __iter__(self) -> Iterator[Item]:
        return map(self._read, self._keys)


class Stream(Generic[Item]):
    """An iterable of unknown length. `start` is called again for each pass."""

    def __init__(self, start: Callable[[], Iterable[Item]], *, from_arrow: bool = False) -> None:
        self.from_arrow = from_arrow
        self._start = start

    def __iter__(self) -> Iterator[Item]:
        return iter(self._start())


def stored_example(sequences: list[Tokens], images: int) -> StoredExample:
    return (sequences, 0.0, images) if images else (sequences, 0.0)


def shuffled(items: Rows, seed: int) -> Rows:
    """Shuffles a list as `datasets` does for this seed, or a stream through a buffer in each epoch."""
    if is_stream(items):
        return Stream(lambda: _buffered_shuffle(items, np.random.default_rng([seed, current_epoch.get()])))
    order = np.random.default_rng(seed).permutation(len(items))
    return LazyList(range(len(items)), lambda index: items[int(order[index])])


def _buffered_shuffle(items: Iterable[Item], random: np.random.Generator) -> Iterator[Item]:
    source = iter(items)
    buffer = list(islice(source, SHUFFLE_BUFFER))
    for item in source:
        slot = random.integers(len(buffer))
        yield buffer[slot]
        buffer[slot] = item
    yield from (buffer[slot] for slot in random.permutation(len(buffer)))


class RowFetcher:
    """Fetches items by their index from a list or a stream."""

    def __init__(self, items: Rows) -> None:
        self._items = items
        self._iterator: Iterator[Any] | None = None
        self._position = 0
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """The engine calls this before the first fetch of each epoch, and when it resumes."""
        if epoch != self._epoch:
            self._epoch, self._iterator = epoch, None

    def size(self) -> int | None:
        return None if is_stream(self._items) else len(self._items)

    def fetch(self, rows: list[int]) -> list[Any]:
        if not rows or not is_stream(self._items):
            return [self._items[row] for row in rows]
        token = current_epoch.set(self._epoch)
        try:
            return self._read_stream(rows)
        finally:
            current_epoch.reset(token)

    def _read_stream(self, rows: list[int]) -> list[Any]:
        if self._iterator is None or rows[0] < self._position:
            self._iterator, self._position = iter(self._items), 0
        # A resumed run begins in the middle of the stream.
        skipped = rows[0] - self._position
        self._position = rows[0] + len(rows)
        return list(islice(self._iterator, skipped, skipped + len(rows)))


class Examples(RowFetcher):
    """The engine's `Dataset` over a `DiskList` or a `Stream`, shuffled if there is a seed."""

    def __init__(self, examples: Rows, seed: int | None = None) -> None:
        known = DiskList(islice(examples, FIRST_ITEMS)) if is_stream(examples) else examples
        if not len(known):
            raise BurnishError(
                "The dataset has no rows. If all were dropped for their length, raise max_length."
            )
        self._fingerprint: str = known.fingerprint
        super().__init__(examples if seed is None else shuffled(examples, seed))

    def fetch(self, rows: list[int]) -> list[Example]:
        stored: list[StoredExample] = super().fetch(rows)
        return [
            Example([token_sequence(*each, *images) for each in sequences], margin)
            for sequences, margin, *images in stored
        ]

    def fingerprint(self) -> str:
        """Returns a hash of the tokens and their loss masks, which is the same in every process."""
        return self._fingerprint
