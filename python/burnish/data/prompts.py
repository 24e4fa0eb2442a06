"""Tokenises prompts for reinforcement learning, and keeps their columns for the reward functions."""

import hashlib
import json
import pickle
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from itertools import islice
from typing import Any, Protocol

from burnish.data.cache import RecordFile
from burnish.data.context import template_options, with_context
from burnish.data.encoder import RowEncoder
from burnish.data.images import shown, without_images
from burnish.data.messages import Content
from burnish.data.rows import Row, cell, enumerate_rows, is_stream
from burnish.data.storage import FIRST_ITEMS, Example, LazyList, RowFetcher, Stream, shuffled, token_sequence
from burnish.data.tokenized import read_ids
from burnish.data.tokens import TokenizerInput
from burnish.errors import BurnishError

# The fingerprint hashes the rows as JSON lists of this length. Stored checkpoints depend on it.
HASHED_ROWS = 256


def _plain(value: Any) -> Any:
    """Converts a value for hashing. An arbitrary object counts by its type, since its `repr` may vary."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, bytes | date | Decimal):
        return repr(value)
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__


def _summarize(rows: Iterable[tuple[str, list[str]]]) -> RecordFile:
    """Returns the rows' fingerprint as metadata, and all their column names as the only record."""
    digest, columns = hashlib.sha256(), {}
    for at, (text, names) in enumerate(rows):
        separator = ", " if at % HASHED_ROWS else ("][" if at else "[")
        digest.update((separator + text).encode())
        columns.update(dict.fromkeys(names))
    digest.update(b"]")
    summary = RecordFile()
    summary.append(pickle.dumps(list(columns)))
    summary.metadata["fingerprint"] = digest.hexdigest()
    return summary


@dataclass(frozen=True)
class Prompt:
    """A row as the model and the reward functions see it. `index` is its position in the user's dataset."""

    index: int
    row: Row
    content: Content
    ids: list[int]
    images: int = 0


class ColumnNeeds(Protocol):
    """The columns that the reward functions need. `burnish.rewards.Scorer` implements it."""

    def check_columns(self, columns: list[str]) -> None: ...
    def missing_columns(self, row: Row) -> list[str]: ...


class PromptDataset(RowEncoder):
    """The engine's dataset for RL. Rows are tokenised as they are fetched, so nothing is stored."""

    kind = "prompt"
    not_in_key = (*RowEncoder.not_in_key, "_scorer", "_source", "_fetched")

    def __init__(self, dataset: Any, tokenizer: Any, args: Any, scorer: ColumnNeeds, **options: Any) -> None:
        super().__init__(dataset, tokenizer, args, **options)
        rows, self._scorer = self.rows, scorer
        self._max_tokens: int = self.context_length or tokenizer.model_max_length
        # An empty row lacks every column that the functions need.
        self._reward_columns = scorer.missing_columns({})
        # This tells apart, in the cache key, functions that find their ground truth in verl's column.
        self._columns_beside_verl = scorer.missing_columns({"reward_model": {"ground_truth": "given"}})
        self._columns: dict[str, None] = {}
        self._fetched: dict[int, Prompt] = {}
        if is_stream(rows):
            stream = Stream(lambda: enumerate_rows(rows))
            self._source = RowFetcher(shuffled(stream, args.seed) if args.shuffle_dataset else stream)
        else:
            self._source = RowFetcher(LazyList(range(len(rows)), lambda index: (index, rows[index])))
        self._fingerprint = self._check_rows()

    def size(self) -> int | None:
        return self._source.size()

    def set_epoch(self, epoch: int) -> None:
        self._source.set_epoch(epoch)

    def fingerprint(self) -> str:
        """Returns a hash of the prompts' tokens and of every column, which is the same in every process."""
        return self._fingerprint

    def fetch(self, rows: list[int]) -> list[Example]:
        prompts = [self._prompt(row, ids) for row, ids in self._read(self._source.fetch(rows))]
        self._fetched = dict(zip(rows, prompts, strict=False))
        return [Example([token_sequence(prompt.ids, None, prompt.images)]) for prompt in prompts]

    def fetched(self, row: int) -> Prompt:
        """Returns a row of the latest `fetch`."""
        return self._fetched[row]

    @property
    def columns(self) -> list[str]:
        return list(self._columns)

    def _check_rows(self) -> str:
        """Reads the rows once, so that a bad one fails before training. Returns their fingerprint."""
        if is_stream(self.rows):
            summary = _summarize(self._as_json(islice(enumerate_rows(self.rows), FIRST_ITEMS)))
        else:
            summary = self.process(self._as_json, _summarize)
        self._columns = dict.fromkeys(pickle.loads(summary[0]))
        if not self._columns:
            raise BurnishError("The dataset has no rows.")
        self._scorer.check_columns(list(self._columns))
        self.warnings.report()
        return str(summary.metadata["fingerprint"])

    def _as_json(self, rows: Iterable[tuple[int, Row]]) -> Iterator[tuple[str, list[str]]]:
        """Yields the JSON of each row with its tokens, and the row's columns."""
        for item in self._read(rows):
            hashed = [*item, self.images_id] if self.images_id else item
            yield json.dumps(hashed, skipkeys=True, default=_plain), list(item[0])

    def _read(self, rows: Iterable[tuple[int, Row]]) -> Iterator[tuple[Row, list[int]]]:
        needed = None if self.args.max_prompt_length else self._max_tokens
        for row, [(ids, _)] in self.encode(rows, needed):
            self._columns.update(dict.fromkeys(row))
            for name in self._scorer.missing_columns(row):
                self.warnings.add(f"`{name}` is empty, though a reward function needs it.")
            yield row, self._truncate(ids)

    def _prompt(self, row: Row, ids: list[int]) -> Prompt:
        if _is_tokenised(row):
            return Prompt(self.warnings.row, row, self.tokenizer.decode(ids, skip_special_tokens=True), ids)
        content = self._content(without_images(row)[0] if self.images_id else row)
        return Prompt(self.warnings.row, row, shown(content), ids, self.images_id)

    def _content(self, row: Row) -> Content:
        return with_context(row, self.formatter.read(row, "prompt"), self._reward_columns)

    def format_row(self, row: Row) -> list[TokenizerInput]:
        if _is_tokenised(row):
            return [(read_ids(row, "input_ids", self.vocab_size), None)]
        content = self._content(row)
        options = (self.args.chat_template_kwargs or {}) | template_options(row, content)
        return [self.formatter.format_prompt(content, options)]

    def _truncate(self, ids: list[int]) -> list[int]:
        if not ids:
            raise self.error("has an empty `prompt`. Fill it in or remove the row.")
        limit = self.args.max_prompt_length
        if limit is not None and len(ids) > limit and self.cuts_images(ids[-limit:]):
            self.warnings.add(
                f"the prompt is kept whole, since max_prompt_length={limit} would cut its images."
            )
        elif limit is not None and len(ids) > limit:
            self.warnings.add(f"the prompt is cut to its last max_prompt_length={limit} tokens.")
            ids = ids[-limit:]
        if len(ids) >= self._max_tokens:
            raise self.error(
                f"has a prompt that fills the model's {self._max_tokens:,} positions, so there is no "
                "room to answer. Set max_prompt_length, or remove the row."
            )
        if len(ids) + (self.args.max_completion_length or 1) > self._max_tokens:
            self.warnings.add(
                f"the prompt leaves no room for a full answer in the model's {self._max_tokens} tokens. "
                "Lower max_prompt_length or max_completion_length.",
            )
        return ids


def _is_tokenised(row: Row) -> bool:
    return cell(row, "prompt") is None and cell(row, "input_ids") is not None
