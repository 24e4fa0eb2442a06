"""Packs sequences into rows of at most `capacity` tokens."""

from collections.abc import Iterable, Iterator
from itertools import chain

from burnish.data.rows import batches
from burnish.data.storage import Example, Tokens
from burnish.data.tokens import trainable
from burnish.errors import BurnishError

# TRL packs this many rows at a time, and the rows that share a bin depend on it.
PACKING_ROWS = 1000

Marked = tuple[list[int], list[int]]


def packed(
    sequences: Iterable[Marked], capacity: int, strategy: str, context_length: int | None
) -> Iterator[Example]:
    for batch in batches(sequences, PACKING_ROWS):
        bins = _wrapped(batch, capacity) if strategy == "wrapped" else _best_fit(batch, capacity)
        if context_length and any(len(ids) > context_length for contents in bins for ids, _ in contents):
            raise BurnishError(
                f"Packing makes sequences longer than the model's {context_length:,} positions. "
                f"Set max_length to {context_length} or less."
            )
        yield from ((contents, 0.0) for contents in bins)


def _split(ids: list[int], marks: list[int], capacity: int) -> list[Tokens]:
    starts = range(0, len(ids), capacity)
    return [trainable(ids[start : start + capacity], marks[start : start + capacity]) for start in starts]


def _wrapped(batch: list[Marked], capacity: int) -> list[list[Tokens]]:
    ids, marks = (list(chain.from_iterable(column)) for column in zip(*batch, strict=True))
    return [[part] for part in _split(ids, marks, capacity)]


def _best_fit(batch: list[Marked], capacity: int) -> list[list[Tokens]]:
    from burnish._engine import best_fit_bins

    parts = [part for ids, marks in batch for part in _split(ids, marks, capacity)]
    bins = best_fit_bins([len(ids) for ids, _ in parts], capacity)
    return [[parts[index] for index in indices] for indices in bins]
