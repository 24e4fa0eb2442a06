"""What the dataset builders of all trainers share: tokenising rows in batches, and reporting on them."""

from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from datetime import datetime
from functools import partial
from typing import Any, TypeAlias

from burnish.data.cache import RecordFile
from burnish.data.cache_keys import cache_key, content_hash, is_plain_arrow, tokenizer_hash
from burnish.data.disk_cache import cache_folder, cached
from burnish.data.images import ImageFormatter, ImageStore, keeps
from burnish.data.rows import (
    Item,
    Row,
    RowError,
    Rows,
    as_rows,
    cell,
    enumerate_rows,
    is_from_arrow,
    is_stream,
    numbered,
)
from burnish.data.storage import DiskList, Stream, Tokens, compressed_record_of, write_records
from burnish.data.tokens import Text, TokenizerInput, encode
from burnish.data.unsupported import has_transform, refuse_columns
from burnish.data.workers import available_cores, in_workers
from burnish.errors import BurnishError
from burnish.logs.progress import Task, counted, print_status, task
from burnish.notices import notice
from burnish.ranks import current_launch

BATCH_ROWS = 256
# A tokenizer uses a few hundred bytes of memory per character, so a batch has about this many characters.
BATCH_CHARACTERS = 1 << 18
# An endless stream might never give a row that is kept.
MAX_CONSECUTIVE_DROPS = 10_000
# A smaller dataset is tokenised in this process, and is not cached.
LARGE_ROWS = 2000
# This many rows are tokenised before the workers start, to size their batches and to compile the template.
SAMPLE_ROWS = 16
# These are the options that an encoder may read. They are all part of the cache key.
ENCODER_OPTIONS = frozenset(
    [
        "assistant_only_loss",
        "chat_template_kwargs",
        "completion_only_loss",
        "dataset_text_field",
        "group_by_length",
        "kind",
        "length_column_name",
        "max_completion_length",
        "max_length",
        "max_prompt_length",
        "remove_unused_columns",
        "train_sampling_strategy",
        "truncation_mode",
    ]
)

# This turns rows, each with its index, into any number of items. It gives the same for any batching.
Convert: TypeAlias = Callable[[Iterable[tuple[int, Row]]], Iterable[Item]]
# For each kind of problem, this has the number of rows and the index of the first.
WarningCounts: TypeAlias = dict[str, tuple[int, int]]


class EncoderOptions:
    """A view of a config that refuses to read an option which the cache key does not cover."""

    def __init__(self, args: Any) -> None:
        self._args = args

    def __getattr__(self, name: str) -> Any:
        if name in ENCODER_OPTIONS:
            return getattr(self._args, name)
        if name.startswith("_"):
            raise AttributeError(name)
        raise LookupError(f"{name} must be listed in ENCODER_OPTIONS before an encoder can read it")

    def values(self) -> dict[str, Any]:
        return {name: getattr(self._args, name, None) for name in sorted(ENCODER_OPTIONS)}


class RowEncoder:
    """Tokenises a dataset's rows. A subclass says what text each row has, in `format_row`.

    `context_length` and `vocab_size` are the model's. `now` is the time for templates that write the date.
    Every attribute is part of the cache key, unless `not_in_key` names it.
    """

    kind: str  # This selects the unsupported columns: sft, dpo, reward or prompt.
    not_in_key: tuple[str, ...] = (
        *("rows", "tokenizer", "args", "_now"),  # `_cache_key` hashes these in their own ways.
        *("warnings", "formatter", "images_id", "_image_tokens", "_characters"),
    )

    def __init__(
        self,
        dataset: Any,
        tokenizer: Any,
        args: Any,
        *,
        context_length: int | None = None,
        vocab_size: int | None = None,
        now: datetime | None = None,
        images: ImageStore | None = None,
    ) -> None:
        self.rows, self.tokenizer, self.args = as_rows(dataset), tokenizer, EncoderOptions(args)
        self._now = now or datetime.now()
        self.context_length, self.vocab_size = context_length, vocab_size
        self.warnings = RowWarnings(self.rows)
        self.formatter = ImageFormatter(
            None if self.kind == "reward" else images,
            tokenizer,
            self.warnings.add,
            self._now,
            from_arrow=is_from_arrow(self.rows),
        )
        # These describe the row that `encode` last yielded.
        self.images_id, self._image_tokens = 0, list[int]()
        self._characters = 0

    def format_row(self, row: Row) -> list[TokenizerInput]:
        raise NotImplementedError

    def call_user_code(self) -> None:
        """Called before a large dataset is tokenised, to store the results of any function of the user's.

        Such a function can be neither hashed nor run in workers, which would each have a copy of its state.
        """

    def materialize(self, convert: Convert[Any]) -> Rows:
        """Returns the items of all the rows, as a `DiskList` or, for a stream, as a `Stream`."""
        if is_stream(self.rows):
            return Stream(lambda: convert(enumerate_rows(self.rows)))
        records = self.process(lambda rows: map(compressed_record_of, convert(rows)), write_records)
        self.warnings.report()
        return DiskList(records)

    def process(self, convert: Convert[Item], collect: Callable[[Iterable[Item]], RecordFile]) -> RecordFile:
        """Converts all the rows and collects their items in order. `warnings` then covers them all.

        A large dataset of plain values is converted on all cores, or read from the cache.
        """
        count, rows_hash, key = len(self.rows), None, None
        if count >= LARGE_ROWS:
            with task("Hashing the dataset"):
                rows_hash = content_hash(self.rows)
        if rows_hash:
            self.call_user_code()
            key = self._cache_key(rows_hash) if cache_folder() else None

        def build() -> RecordFile:
            with task("Tokenising", count) as progress:
                if rows_hash:
                    # With a key, the other ranks wait for this one, and leave it their cores.
                    cores = available_cores() // (1 if key else current_launch().local_size)
                    with closing(self._convert_in_workers(convert, progress, cores)) as items:
                        records = collect(items)
                else:
                    records = collect(convert(counted(enumerate_rows(self.rows), progress)))
            records.metadata["warnings"] = self.warnings.counts()
            return records

        records = cached(key, build, keeps=lambda: self._is_self_contained)
        if records.is_reopened:
            print_status(f"The {count:,} rows are already tokenised, in {cache_folder()}")
            self.warnings.merge(records.metadata["warnings"])
        return records

    def encode(
        self, rows: Iterable[tuple[int, Row]], limit: int | None
    ) -> Iterator[tuple[Row, list[Tokens]]]:
        """Yields each row with the tokens of each of its inputs. Tokens after `limit` may be missing."""
        source = iter(rows)
        while batch := self._format_batch(source):
            encoded = iter(
                encode([each for _, _, inputs, _ in batch for each in inputs], self.tokenizer, limit)
            )
            for index, row, inputs, images in batch:
                self.warnings.row, (self.images_id, self._image_tokens) = index, images
                yield row, [next(encoded) for _ in inputs]

    def error(self, problem: str) -> BurnishError:
        """Returns an error about the row that `encode` last yielded."""
        return RowError(problem).in_row(self.warnings.row)

    def cuts_images(self, *sequences: list[int]) -> bool:
        """Whether cutting the row to these sequences has removed any token of its images."""
        return not all(keeps(ids, self._image_tokens) for ids in sequences)

    def check_fits(self, length: int) -> None:
        if (limit := self.context_length) is not None and length > limit:
            raise self.error(
                f"is longer than the model's {limit:,} positions. Set max_length to {limit} or less."
            )

    def check_length_column(self, row: Row, *lengths: int) -> None:
        """Rows are grouped by their number of tokens, so a column that transformers would use must agree."""
        args, column = self.args, self.args.length_column_name
        groups = args.group_by_length or args.train_sampling_strategy == "group_by_length"
        # TRL removes a column that happens to be called `length` before it would be read.
        is_read = groups and (column != "length" or not args.remove_unused_columns)
        if is_read and (given := cell(row, column)) is not None and given not in lengths:
            raise self.error(
                f"has {given!r:.20} in `{column}`, but Burnish groups rows by their number of tokens, here "
                f"{lengths[0]}. Leave out length_column_name, or remove the column."
            )

    @property
    def _is_self_contained(self) -> bool:
        """False once a row has had images or its own template, which the cache key does not cover."""
        return not (self.formatter.has_seen_images or self.formatter.has_other_template)

    def _cache_key(self, rows_hash: str) -> str | None:
        if (tokenizer := tokenizer_hash(self.tokenizer, self._now)) is None:
            return None
        settings = {name: value for name, value in vars(self).items() if name not in self.not_in_key}
        kind = (type(self).__qualname__, self.kind, self.formatter.image_settings)
        return cache_key(kind, rows_hash, tokenizer, self.args.values(), settings)

    def _convert_in_workers(
        self, convert: Convert[Item], progress: Task, cores: int
    ) -> Generator[Item, None, None]:
        def convert_in_worker(indices: range) -> tuple[list[Item], WarningCounts] | None:
            self.warnings.clear()
            items = list(convert(self._rows_in(indices))) if self._is_self_contained else []
            # Only the main process can add to the image store.
            return (items, self.warnings.counts()) if self._is_self_contained else None

        everything = range(len(self.rows))
        yield from convert(self._rows_in(everything[:SAMPLE_ROWS]))
        size = min(max(SAMPLE_ROWS * BATCH_CHARACTERS // (self._characters or 1), 1), BATCH_ROWS)
        ranges = [everything[start : start + size] for start in everything[SAMPLE_ROWS::size]]
        with closing(
            in_workers(convert_in_worker, ranges, cores if self._is_self_contained else 1)
        ) as results:
            for indices, result in zip(ranges, results, strict=True):
                if result is None:
                    yield from convert(self._rows_in(indices))
                else:
                    yield from result[0]
                    self.warnings.merge(result[1])
                progress.done = indices.stop

    def _rows_in(self, indices: range) -> Iterator[tuple[int, Row]]:
        if not is_plain_arrow(self.rows):
            return numbered(map(self.rows.__getitem__, indices), indices.start)
        columns = self.rows[indices.start : indices.stop]  # This is much quicker than a row at a time.
        rows = ({name: cells[at] for name, cells in columns.items()} for at in range(len(indices)))
        return numbered(rows, indices.start)

    def _format_batch(
        self, rows: Iterator[tuple[int, Row]]
    ) -> list[tuple[int, Row, list[TokenizerInput], tuple[int, list[int]]]]:
        batch, size, formatter = [], 0, self.formatter
        # A stream's images, and those of a transform, cannot be read again.
        is_fixed = not is_stream(self.rows) and not has_transform(self.rows)
        for index, row in rows:
            self.warnings.row = index
            try:
                text_row = formatter.begin_row(row, partial(_row_at, self.rows, index) if is_fixed else None)
                refuse_columns(text_row, self.kind)
                inputs = self.format_row(text_row)
                if formatter.has_unused_images:
                    raise RowError(
                        "has images beside its token ids. Give its text, for the processor to place them."
                    )
            except RowError as error:
                raise error.in_row(index) from error.__cause__
            batch.append((index, row, inputs, (formatter.images_id, formatter.image_tokens)))
            size += sum(len(each.text if isinstance(each, Text) else each[0]) for each in inputs)
            if len(batch) == BATCH_ROWS or size >= BATCH_CHARACTERS:
                break
        self._characters += size
        return batch


def _row_at(rows: Any, index: int) -> Any:
    return rows[index]


class RowWarnings:
    """Counts the rows that were truncated, dropped or look wrong, and reports each kind of problem once.

    `row` is the index of the row being read. A stream may never end, so there each kind is reported at its
    first row.
    """

    def __init__(self, rows: Rows) -> None:
        self.row = 0
        self._total = None if is_stream(rows) else len(rows)
        self._counts: Counter[str] = Counter()
        self._first: dict[str, int] = {}
        self._last: dict[str, int] = {}
        self._dropped = range(0)  # This is the latest run of consecutive dropped rows.

    def add(self, what: str) -> None:
        if what not in self._first and self._total is None:
            notice(f"Row {self.row + 1} of the stream, and any like it: {what}")
        self._counts[what] += self._last.get(what) != self.row
        self._first.setdefault(what, self.row)
        self._last[what] = self.row

    def drop(self, why: str) -> None:
        self.add(f"dropped, {why}.")
        self._dropped = range(
            self._dropped.start if self.row == self._dropped.stop else self.row, self.row + 1
        )
        if self._total is None and len(self._dropped) >= MAX_CONSECUTIVE_DROPS:
            raise BurnishError(
                f"{MAX_CONSECUTIVE_DROPS:,} consecutive rows of the stream were dropped, {why}. "
                "Raise max_length, or filter such rows out."
            )

    def counts(self) -> WarningCounts:
        return {what: (count, self._first[what]) for what, count in self._counts.items()}

    def merge(self, later: WarningCounts) -> None:
        for what, (count, first) in later.items():
            self._counts[what] += count
            self._first.setdefault(what, first)

    def clear(self) -> None:
        self._counts, self._first, self._last = Counter(), {}, {}

    def report(self) -> None:
        if self._total is None:
            return
        for what, (count, first) in sorted(self.counts().items(), key=lambda item: item[1][1]):
            notice(f"{count:,} of {self._total:,} rows (the first is row {first + 1}): {what}")
