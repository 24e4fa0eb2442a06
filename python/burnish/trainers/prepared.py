"""A trainer's rows in the form that TRL gives to scripts and to a `data_collator`."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

import torch
from transformers import DataCollatorForLanguageModeling

from burnish import _engine
from burnish.data.images import ImageStore
from burnish.data.rows import Row, Rows, cell, enumerate_rows, is_stream
from burnish.data.storage import Example, RowFetcher, TokenSequence, shuffled
from burnish.data.unpaired import is_prepared
from burnish.errors import BurnishError
from burnish.trainers.callbacks import TrainerAPI
from burnish.trainers.collators import FORMATS, IMAGES_ID, PER_TOKEN_COLUMNS, DefaultCollator
from burnish.trainers.datasets import dataset_version

_ROWS_AT_ONCE = 1000
_FINGERPRINTED_ROWS = 100


class UntokenizedRows(RowFetcher):
    """The engine's `Dataset` over rows that only a user's `data_collator` can read."""

    def __init__(self, rows: Rows) -> None:
        super().__init__(rows)
        self.rows = rows
        self.latest: list[Row] = []

    def fetch(self, rows: list[int]) -> list[Example]:
        """The examples have only the lengths that group_by_length needs."""
        self.latest = super().fetch(rows)
        return [Example([TokenSequence([0] * len(row.get("input_ids", ())))]) for row in self.latest]

    def fingerprint(self) -> str:
        """Cells may be anything and may be random, so this covers the size and the first rows' texts."""
        first = zip(range(_FINGERPRINTED_ROWS), enumerate_rows(self.rows), strict=False)
        is_fixed = (getattr(self.rows, "format", None) or {}).get("type") != "custom"
        cells = [_texts_and_numbers(row) for _, (_, row) in first] if is_fixed else []
        return hashlib.sha256(repr((self.size(), cells)).encode()).hexdigest()


def _texts_and_numbers(value: Any) -> Any:
    if isinstance(value, Mapping | list | tuple):
        return list(map(_texts_and_numbers, value.values() if isinstance(value, Mapping) else value))
    return value if isinstance(value, str | int | float) else None


class PreparedRows:
    """Wraps a tokenised dataset, and gives the rows of its latest fetch with TRL's columns.

    They keep the columns of the `given` rows, unless any row was dropped or packed, or they are a stream.
    """

    def __init__(self, args: Any, tokenized: _engine.Dataset, given: Any, *, evaluation: bool) -> None:
        self._args, self._tokenized = args, tokenized
        self.size, self.set_epoch = tokenized.size, tokenized.set_epoch
        packing = getattr(args, "eval_packing", None) if evaluation else None
        packing = getattr(args, "packing", False) if packing is None else packing
        self.is_packed = packing and not _skips_preparation(args)
        self._shows_lengths = self.is_packed and args.packing_strategy != "wrapped"
        is_shuffled = getattr(args, "shuffle_dataset", False) and not _skips_preparation(args)
        is_whole = isinstance(given, Sized) and hasattr(given, "__getitem__") and len(given) == self.size()
        is_unpaired = is_whole and args.kind == "kto" and cell(given[0], "chosen") is not None
        self._given = given if is_whole and not (self.is_packed or is_shuffled or is_unpaired) else None
        # KTO's training rows are shuffled as they are tokenised. This has each one's place before that.
        has_moved = args.kind == "kto" and not evaluation and self._given and not is_prepared(given[0])
        self.places = shuffled(range(len(given)), args.seed) if has_moved else None
        self.keeps_columns = self._given is not None or isinstance(tokenized, UntokenizedRows)
        self._latest: dict[int, Any] = {}

    def fetch(self, rows: list[int]) -> Sequence[Example]:
        examples = self._tokenized.fetch(rows)
        kept = self._tokenized.latest if isinstance(self._tokenized, UntokenizedRows) else examples
        self._latest = dict(zip(rows, kept, strict=False))
        return examples

    def latest(self, rows: Sequence[int]) -> list[Row]:
        return [self._row(index, self._latest[index]) for index in rows]

    def read(self, rows: list[int]) -> list[Row]:
        return self.latest(rows[: len(self.fetch(rows))])

    def batches(self, size: int) -> Iterator[list[Row]]:
        for first in count(0, size):
            end = min(first + size, self.size() or first + size)
            if rows := self.read(list(range(first, end))):
                yield rows
            if len(rows) < size:
                return

    def __iter__(self) -> Iterator[Row]:
        return (row for rows in self.batches(_ROWS_AT_ONCE) for row in rows)

    def _row(self, index: int, example: Any) -> Row:
        if isinstance(self._tokenized, UntokenizedRows):
            return example  # type: ignore[no-any-return]
        has_images = any(sequence.images for sequence in example.sequences)
        if has_images and len(example.sequences) > 1:
            raise BurnishError(
                "Only SFTTrainer makes padded batches of rows with images, and only without packing. "
                "compute_loss, compute_metrics and predict need such batches."
            )
        given = (
            {}
            if self._given is None or has_images
            else self._given[index if self.places is None else self.places[index]]
        )
        row = FORMATS[self._args.kind].to_row(example, given)
        if len(example.sequences) == 1 and not self._shows_lengths:
            row.pop("seq_lengths", None)
        if self._args.kind == "kto" and self._args.loss_type != "kto":
            del row["KL_completion_ids"]
        return {name: value for name, value in given.items() if name not in PER_TOKEN_COLUMNS} | row


def _skips_preparation(args: Any) -> bool:
    return bool((getattr(args, "dataset_kwargs", None) or {}).get("skip_prepare_dataset"))


def _has_images(rows: Rows) -> bool:
    return any(
        row.keys() & {"image", "images"} for _, (_, row) in zip([0], enumerate_rows(rows), strict=False)
    )


def has_own_collator(trainer: TrainerAPI) -> bool:
    return not isinstance(trainer.data_collator, DefaultCollator)


def is_for_collator(trainer: TrainerAPI, rows: Rows) -> bool:
    """Whether the rows go to the user's `data_collator` as they are."""
    is_sft = trainer.args.kind == "sft" and has_own_collator(trainer)
    return is_sft and (_skips_preparation(trainer.args) or _has_images(rows))


def collate(trainer: TrainerAPI, rows: Sequence[Row], device: torch.device | None = None) -> Any:
    """Calls `data_collator` on the columns that it should see."""
    args, collator = trainer.args, trainer.data_collator
    if has_own_collator(trainer) and any(IMAGES_ID in row for row in rows):
        raise BurnishError("data_collator would not get the images. Put them in a column named `images`.")
    if args.remove_unused_columns and args.kind in FORMATS:
        columns = FORMATS[args.kind].columns
        if has_own_collator(trainer) and rows[0].keys() & {"image", "images"}:
            columns = ("messages", "prompt", "completion", "image", "images")
        if not rows[0].keys() & set(columns):
            raise BurnishError(
                f"remove_unused_columns would leave data_collator none of the columns {', '.join(rows[0])}. "
                "Set it to False."
            )
        rows = [{name: row[name] for name in columns if name in row} for row in rows]
    if isinstance(collator, DataCollatorForLanguageModeling):  # It makes its own labels, and cannot pad ours.
        rows = [{name: value for name, value in row.items() if name != "labels"} for row in rows]
    batch = collator(rows)
    if device is None:
        return batch
    if not isinstance(batch, Mapping):
        raise BurnishError(f"data_collator must return a dict of tensors, not a {type(batch).__name__}.")
    return {name: value.to(device) if torch.is_tensor(value) else value for name, value in batch.items()}


class DatasetViews:
    """As in TRL, `trainer.train_dataset` and `eval_dataset` show the rows of `datasets` with their tokens.

    That copy is made when it is first read. Until a script changes it, it stands for the given rows.
    """

    def __init__(self) -> None:
        self._origins: WeakKeyDictionary[Any, tuple[Any, object, object]] = WeakKeyDictionary()
        self._has_shown = False

    def is_derived(self, dataset: Any) -> bool:
        """Whether a script may have made these rows from shown ones, which formatting_func has seen."""
        return self._has_shown and "input_ids" in (getattr(dataset, "column_names", None) or ())

    def given(self, dataset: Any) -> Any:
        if isinstance(dataset, Mapping):
            pairs = {name: self.given(each) for name, each in dataset.items()}
            return dataset if all(pairs[name] is dataset[name] for name in pairs) else pairs
        given, version, _ = self._origin(dataset)
        return given if version == dataset_version(dataset) else dataset

    def shown(
        self,
        args: Any,
        dataset: Any,
        tokenize: Callable[[], Any],
        images: ImageStore | None,
        *,
        evaluation: bool,
    ) -> Any:
        given = self.given(dataset)
        if (
            not _is_from_datasets(given)
            or args.kind not in FORMATS
            or _skips_preparation(args)
            or _has_images(given)
        ):
            return given
        if (tokenized := tokenize()) is self._origin(dataset)[2]:
            return dataset
        if images and images.is_used:  # They may be inside the messages.
            return given
        datasets, rows = sys.modules["datasets"], PreparedRows(args, tokenized, given, evaluation=evaluation)
        if is_stream(given):
            shown = datasets.IterableDataset(
                datasets.iterable_dataset.ExamplesIterable(lambda: enumerate(rows), {})
            )
        else:
            shown = _as_dataset(datasets, rows, given, FORMATS[args.kind].columns)
        self._origins[shown], self._has_shown = (given, dataset_version(shown), tokenized), True
        return shown

    def _origin(self, dataset: Any) -> tuple[Any, object, object]:
        return (self._origins.get(dataset) if _is_from_datasets(dataset) else None) or (dataset, None, None)


def _is_from_datasets(rows: Any) -> bool:
    datasets = sys.modules.get("datasets")
    return datasets is not None and isinstance(rows, datasets.Dataset | datasets.IterableDataset)


def _as_dataset(datasets: Any, rows: PreparedRows, given: Any, columns: Sequence[str]) -> Any:
    parts = (
        datasets.Dataset.from_dict({name: [row.get(name) for row in part] for name in columns})
        for part in rows.batches(_ROWS_AT_ONCE)
    )
    tokens = datasets.concatenate_datasets(list(parts))
    empty = [name for name in columns if tokens.data[name].null_count == len(tokens)]
    tokens = tokens.remove_columns(empty)
    if not rows.keeps_columns:
        return tokens
    others = given.with_format(None).remove_columns(
        list({*columns, *PER_TOKEN_COLUMNS} & {*given.column_names})
    )
    if not others.column_names:
        return tokens
    if rows.places is not None:
        others = others.select(list(rows.places), keep_in_memory=True).flatten_indices(keep_in_memory=True)
    return datasets.concatenate_datasets([others, tokens], axis=1)


class _Indexed(torch.utils.data.Dataset[Row]):
    def __init__(self, size: int, read: Callable[[list[int]], list[Row]]) -> None:
        self._size, self.__getitems__ = size, read

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> Row:
        return self.__getitems__([index])[0]


class _Streamed(torch.utils.data.IterableDataset[Row]):
    def __init__(self, rows: Iterable[Row]) -> None:
        self._rows = rows

    def __iter__(self) -> Iterator[Row]:
        return iter(self._rows)


def data_loader(trainer: TrainerAPI, rows: Any, *, evaluation: bool) -> torch.utils.data.DataLoader[Row]:
    """A loader of one rank's batches, for a script to look at. `rows` are prepared, or are prompts."""
    args = trainer.args
    size = args.per_device_eval_batch_size if evaluation else args.per_device_train_batch_size
    length = rows.size() if isinstance(rows, PreparedRows) else len(rows) if isinstance(rows, Sized) else None
    options = {"collate_fn": lambda batch: collate(trainer, batch)}
    if length is None:
        return torch.utils.data.DataLoader(_Streamed(rows), size, **options)  # type: ignore[arg-type]
    is_online = hasattr(args, "num_generations")
    is_shuffled = args.shuffle_dataset if is_online else args.train_sampling_strategy != "sequential"
    order = torch.arange(length)
    if is_shuffled and not evaluation:
        seed = args.seed if args.data_seed is None or is_online else args.data_seed
        order = torch.randperm(length, generator=torch.Generator().manual_seed(seed))
    order = order.repeat_interleave(args.num_generations if is_online else 1)
    drops = args.dataloader_drop_last and not evaluation
    batches = [part.tolist() for part in order.split(size) if len(part) == size or not drops]
    read = rows.read if isinstance(rows, PreparedRows) else lambda indices: [rows[at] for at in indices]
    own = batches[args.process_index % args._replicas :: args._replicas]
    return torch.utils.data.DataLoader(_Indexed(length, read), batch_sampler=own, **options)  # type: ignore[arg-type]
