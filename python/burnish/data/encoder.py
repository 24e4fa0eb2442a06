"""What the dataset builders of all trainers share: tokenising rows in batches, and reporting on them."""

from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import datetime
from functools import partial
from typing import Any

from burnish.data.images import ImageFormatter, ImageStore, keeps
from burnish.data.rows import Row, RowError, Rows, as_rows, cell, is_from_arrow, is_stream
from burnish.data.storage import Tokens
from burnish.data.tokens import Text, TokenizerInput, encode
from burnish.data.unsupported import has_transform, refuse_columns
from burnish.errors import BurnishError
from burnish.notices import notice

BATCH_ROWS = 256
# A tokenizer uses a few hundred bytes of memory per character, so a batch has about this many characters.
BATCH_CHARACTERS = 1 << 18
# An endless stream might never give a row that is kept.
MAX_CONSECUTIVE_DROPS = 10_000


class RowEncoder:
    """Tokenises a dataset's rows. A subclass says what text each row has, in `format_row`.

    `context_length` and `vocab_size` are the model's. `now` is the time for templates that write the date.
    """

    kind: str  # This selects the unsupported columns: sft, dpo, reward or prompt.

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
        self.rows, self.tokenizer, self.args = as_rows(dataset), tokenizer, args
        self.context_length, self.vocab_size = context_length, vocab_size
        self.warnings = RowWarnings(self.rows)
        self.formatter = ImageFormatter(
            None if self.kind == "reward" else images,
            tokenizer,
            self.warnings.add,
            now,
            from_arrow=is_from_arrow(self.rows),
        )
        # These describe the row that `encode` last yielded.
        self.images_id, self._image_tokens = 0, list[int]()

    def format_row(self, row: Row) -> list[TokenizerInput]:
        raise NotImplementedError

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

    def report(self) -> None:
        if self._total is None:
            return
        for what, count in self._counts.items():
            notice(f"{count:,} of {self._total:,} rows (the first is row {self._first[what] + 1}): {what}")
