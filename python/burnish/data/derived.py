"""A further pass over tokenised items, such as packing, with progress and the cache."""

from collections.abc import Callable, Iterable
from typing import Any

from burnish.data.cache import RecordFile
from burnish.data.cache_keys import cache_key
from burnish.data.disk_cache import cached
from burnish.data.encoder import LARGE_ROWS
from burnish.data.rows import Rows, is_stream
from burnish.data.storage import DiskList, Stream, compressed_record_of, shuffled, write_records
from burnish.logs.progress import counted, task


def derive(
    title: str,
    items: Rows,
    seed: int | None,
    compute: Callable[..., Iterable[Any]],
    *settings: Any,
    counts: dict[str, int] | None = None,
) -> Rows:
    """Returns what `compute(items, *settings)` yields, given the items shuffled if there is a seed.

    `compute` must depend on nothing else. What it adds to `counts` is restored when the cache is read.
    """
    ordered = items if seed is None else shuffled(items, seed)
    if is_stream(items):
        return Stream(lambda: compute(ordered, *settings))

    def build() -> RecordFile:
        with task(title, len(items), "sequences") as progress:
            records = write_records(map(compressed_record_of, compute(counted(ordered, progress), *settings)))
        records.metadata["counts"] = counts
        return records

    records = cached(cache_key(title, items, seed, settings) if len(items) >= LARGE_ROWS else None, build)
    if counts is not None:
        counts.update(records.metadata["counts"])
    return DiskList(records)
