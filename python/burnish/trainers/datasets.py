"""A trainer's tokenised datasets, which follow the script's changes to the datasets and the tokenizer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby
from typing import Any, Protocol

from burnish import _engine
from burnish.configs import TrainingConfig
from burnish.data.images import ImageStore
from burnish.data.rows import Rows, evaluation_rows, training_rows
from burnish.errors import BurnishError, BurnishTypeError
from burnish.models import EngineModel, ModelSource
from burnish.models.tokens import align_special_tokens, stop_token_ids
from burnish.trainers.callbacks import TrainerAPI

_PREVIEW_ROWS = 3


class Tokenize(Protocol):
    def __call__(self, dataset: Any, *, evaluation: bool) -> _engine.Dataset: ...


@dataclass
class _Entry:
    dataset: Any
    rows: Rows  # A generator can be read only once, so its rows are kept for tokenising them again.
    version: object = None
    tokenized: _engine.Dataset | None = None


# Entries by the name of the evaluation dataset. The training dataset is under None.
_Cache = dict[str | None, _Entry]


class PreparedData:
    """Tokenises a dataset when it is first needed, and again if it or a setting has changed."""

    def __init__(
        self,
        trainer: TrainerAPI,
        source: ModelSource,
        tokenize: Tokenize,
        now: datetime,
        images: ImageStore | None,
    ) -> None:
        self._trainer, self._tokenize, self._images = trainer, tokenize, images
        self._cache: _Cache = {}
        self._settings_version = 0
        self._context_length = source.context_length
        self._vocab_size = max(source.text_config.vocab_size, len(trainer.tokenizer))
        self.template_time = now  # Some chat templates write today's date.
        self._read_special_tokens(source)

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments that all the dataset functions of `burnish.data` take."""
        sizes = {"context_length": self._context_length, "vocab_size": self._vocab_size}
        return {**sizes, "now": self.template_time, "images": self._images}

    @property
    def train(self) -> _engine.Dataset:
        dataset, max_steps = self._trainer.given_train_dataset, self._trainer.args.max_steps
        return self._get(self._cache, None, dataset, lambda given: training_rows(given, max_steps))

    @property
    def eval(self) -> dict[str, _engine.Dataset]:
        """The evaluation datasets by name. The name is empty for one that is not in a mapping."""
        return self._get_all(self._cache, self._trainer.given_eval_dataset)

    def to_evaluate(self, wanted: Any) -> dict[str, _engine.Dataset]:
        """The datasets that `evaluate` was asked for: all of the trainer's, one by name, or new ones."""
        if wanted is not None and not isinstance(wanted, str):
            return self._get_all({}, wanted)
        if not (own := self.eval):
            raise BurnishError("There is no eval_dataset: give one to the trainer or to evaluate.")
        if wanted is not None and wanted not in own:
            raise BurnishError(f"eval_dataset has no {wanted!r}: choose from {list(own)}.")
        return own if wanted is None else {"": own[wanted]}

    def prepare(self) -> None:
        """Tokenises all the datasets now, so that a bad row is found before training."""
        streams = [rows for rows in (self.train, *self.eval.values()) if rows.size() is None]
        if streams and getattr(self._trainer.args, "precompute_ref_log_probs", False):
            raise BurnishError(
                "precompute_ref_log_probs is not supported with IterableDataset or any other stream, since "
                "it scores every row before training. Unset it, or load train_dataset and eval_dataset whole."
            )

    def invalidate(self) -> None:
        self._settings_version += 1

    def limit_context(self, context_length: int) -> None:
        """Rows must also fit a reference, critic or reward model whose context is shorter."""
        if context_length < self._context_length:
            self._context_length = context_length
            self.invalidate()
            self.prepare()

    def sync_tokenizer(self, policy: EngineModel, *, is_training: bool) -> str | None:
        """Applies a script's changes to the tokenizer or the stop tokens, and names the one that changed."""
        now, earlier = self._token_settings(policy.source), self._synced_token_settings
        if now == earlier:
            return None
        has_new_tokenizer = now[0] != earlier[0]
        if is_training and has_new_tokenizer:
            raise BurnishError(
                "The tokenizer cannot change during training: stop the run, and call train again."
            )
        self._read_special_tokens(policy.source)
        self._vocab_size = policy.engine.vocab_size
        return "processing_class" if has_new_tokenizer else "stop_token_ids"

    def _read_special_tokens(self, source: ModelSource) -> None:
        align_special_tokens(self._trainer.tokenizer, source)
        self.stop_token_ids = stop_token_ids(self._trainer.tokenizer, source)
        self._synced_token_settings = self._token_settings(source)

    def _token_settings(self, source: ModelSource) -> tuple[str, str]:
        tokenizer = self._trainer.tokenizer
        tokens = (tokenizer.chat_template, len(tokenizer.added_tokens_decoder), tokenizer.special_tokens_map)
        return repr(tokens), repr(source.generation_config.eos_token_id)

    def _get_all(self, cache: _Cache, datasets: Any) -> dict[str, _engine.Dataset]:
        named = datasets if isinstance(datasets, Mapping) else {} if datasets is None else {"": datasets}
        return {name: self._get(cache, name, dataset, evaluation_rows) for name, dataset in named.items()}

    def _get(
        self, cache: _Cache, name: str | None, dataset: Any, read: Callable[[Any], Rows]
    ) -> _engine.Dataset:
        entry = cache.get(name)
        if entry is None or entry.dataset is not dataset:
            given = next((other.rows for other in cache.values() if other.dataset is dataset), dataset)
            entry = cache[name] = _Entry(dataset, read(given))
        version = (dataset_version(dataset), _cells_hash(dataset), self.template_time, self._settings_version)
        if entry.tokenized is None or entry.version != version:
            entry.tokenized, entry.version = self._tokenize(entry.rows, evaluation=name is not None), version
        return entry.tokenized


def check_datasets(args: TrainingConfig, train_dataset: Any, eval_dataset: Any) -> None:
    if train_dataset is None:
        raise BurnishError("train_dataset is missing: give the rows to train on.")
    if isinstance(train_dataset, Mapping):
        raise BurnishTypeError(
            f"train_dataset is a mapping with the keys {', '.join(map(str, train_dataset))}, but rows are "
            "needed. Pass one split, as in dataset['train'], or a list of dicts."
        )
    if eval_dataset is None and (args.eval_strategy != "no" or args.eval_on_start):
        raise BurnishError("There is no eval_dataset: give one, or unset eval_strategy and eval_on_start.")
    if args.saves_best and args.eval_strategy == "no":
        option = "load_best_model_at_end" if args.load_best_model_at_end else "save_strategy best"
        raise BurnishError(f"{option} needs evaluations to compare: set eval_strategy to steps or epoch.")


def dataset_version(dataset: Any) -> object:
    """A value that changes when a dataset is replaced, gains or loses rows, or gets a transform in place."""
    length = len(dataset) if isinstance(dataset, Sized) else None
    return id(dataset), length, getattr(dataset, "_fingerprint", None)


def _cells_hash(dataset: Any) -> int | None:
    """A value that changes when the rows of a list, or their cells, are replaced in place."""
    if not isinstance(dataset, list):
        return None
    cells = (row.values() if isinstance(row, dict) else [row] for row in dataset)
    return hash(tuple(hash(cell) if isinstance(cell, str) else id(cell) for row in cells for cell in row))


def print_rows(rows: _engine.Dataset, tokenizer: Any, *, kind: str) -> None:
    """Prints the first rows for `dry_run`, with a line for each span that is trained on or only read."""
    first_rows = list(range(min(rows.size() or _PREVIEW_ROWS, _PREVIEW_ROWS)))
    for index, example in enumerate(rows.fetch(first_rows)):
        # KTO's second sequence is not trained on.
        sequences = example.sequences[:1] if kind == "kto" else example.sequences
        label = (", desirable" if example.margin else ", undesirable") if kind == "kto" else ""
        for place, sequence in enumerate(sequences):
            ids, loss_mask = sequence.input_ids, sequence.loss_mask
            part = ("chosen", "rejected")[place] if kind != "sft" else f"sequence {place + 1}"
            title = f"Example {index + 1}, {part}" if len(sequences) > 1 else f"Example {index + 1}{label}"
            trained = "" if loss_mask is None else f", {sum(loss_mask)} trained"
            print(f"{title}: {len(ids)} tokens{trained}")
            pairs = zip(ids, loss_mask or [0] * len(ids), strict=True)
            for is_trained, span in groupby(pairs, key=lambda pair: pair[1]):
                # `repr` shows spaces and escapes control characters.
                tokens = (repr(tokenizer.decode([token])) for token, _ in span)
                print(f"  {'trained' if is_trained else 'read':7}", *tokens)
