"""Tokenises KTO's rows, each of which is a prompt, a completion, and whether that is desirable."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from burnish.data.derived import derive
from burnish.data.pairs import SIDES, AnswerEncoder
from burnish.data.rows import (
    Row,
    RowError,
    Rows,
    batches,
    cell,
    current_epoch,
    filled_cell,
    is_stream,
    locate_row_errors,
    required_cell,
)
from burnish.data.storage import Examples, StoredExample, Tokens
from burnish.data.tokenized import read_ids
from burnish.data.tokens import TokenizerInput, common_prefix_length
from burnish.data.unsupported import refuse_random_transform
from burnish.notices import notice

# As in TRL, this many pairs give all their chosen answers, and then all their rejected ones.
UNPAIRED_AT_ONCE = 1000
# KTO's paper advises this range for the ratio of the desirable rows' total weight to the undesirable rows'.
BALANCED = (1, 4 / 3)
_LABELS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


class _Completion(NamedTuple):
    sequence: Tokens  # This is the prompt and the answer, cut to length.
    answer: list[int]  # After a shorter prompt, more of it fits.
    label: bool
    images: int
    mismatched: list[int] | None  # A prepared row brings its own completion for the KL estimate.


def unpaired_dataset(
    dataset: Any, tokenizer: Any, args: Any, *, evaluation: bool = False, **options: Any
) -> Examples:
    """Tokenises KTO's rows. A row of `chosen` and `rejected` becomes two. Training rows are shuffled once.

    An example has its prompt with its own completion, and then with that of the row before it in its batch,
    for the estimate of the KL divergence. Its `margin` is its label.
    """
    encoder = _UnpairedEncoder(dataset, tokenizer, args, **options)
    refuse_random_transform(encoder.rows)
    streaming, labels = is_stream(encoder.rows), {"desirable": 0, "undesirable": 0}
    stream_seed = args.seed if streaming and not evaluation else None
    rows = encoder.materialize(encoder.completions)
    rows = derive("Unpairing", rows, None, partial(_unpaired, labels=labels), stream_seed, counts=labels)
    seed = None
    if not streaming and not evaluation:
        _advise_weights(labels["desirable"], labels["undesirable"], args)
        seed = None if is_prepared(next(iter(encoder.rows), {})) else args.seed
    limit = min(filter(None, (args.max_length, encoder.context_length)), default=None)
    return Examples(derive("Mismatching answers", rows, seed, _with_mismatched, args.rows_in_batch, limit))


def is_prepared(row: Row) -> bool:
    """Such a row has its completion for the KL estimate, so it was shuffled before, and keeps its place."""
    return _has_ids(row) and filled_cell(row, "KL_completion_ids") is not None


class _UnpairedEncoder(AnswerEncoder):
    kind = "kto"

    def format_row(self, row: Row) -> list[TokenizerInput]:
        if _is_paired(row):
            return self.format_answers(row, SIDES)
        if not _has_ids(row) and isinstance(required_cell(row, "completion"), str):
            required_cell(row, "prompt")
        _read_label(row)
        return self.format_answers(row, ["completion"])

    def completions(self, rows: Iterable[tuple[int, Row]]) -> Iterator[list[tuple[Any, ...]]]:
        """Yields each row's one or two completions, or none if it is dropped."""
        for row, prompt, sequences in self.encode_answers(rows):
            kept: list[tuple[Any, ...]] = []
            for label, ids in zip(
                (True, False) if _is_paired(row) else [_read_label(row)], sequences, strict=True
            ):
                if not (cut := self.cut(prompt, [ids])):
                    break
                self.check_fits(len(cut[0][0]))
                self.check_length_column(row, len(cut[0][0]))
                answer = ids[common_prefix_length(prompt, ids) :][: self.args.max_length]
                kept.append(tuple(_Completion(cut[0], answer, label, self.images_id, self._mismatched(row))))
            yield kept

    def _mismatched(self, row: Row) -> list[int] | None:
        if not is_prepared(row):
            return None
        with locate_row_errors(self.warnings.row):
            return read_ids(row, "KL_completion_ids", self.vocab_size)[: self.args.max_length]


def _unpaired(rows: Rows, stream_seed: int | None, *, labels: dict[str, int]) -> Iterator[tuple[Any, ...]]:
    random = np.random.default_rng([stream_seed or 0, current_epoch.get()])
    for block in batches(rows, UNPAIRED_AT_ONCE):
        completions = [row[side] for side in range(2) for row in block if side < len(row)]
        if stream_seed is not None and any(len(row) > 1 for row in block):
            # A stream is not shuffled as a whole, so each of its batches would have only one label.
            completions = [completions[at] for at in random.permutation(len(completions))]
        for each in completions:
            labels["desirable" if _Completion(*each).label else "undesirable"] += 1
            yield each


def _with_mismatched(rows: Rows, rows_in_batch: int, limit: int | None) -> Iterator[StoredExample]:
    for stored in batches(rows, rows_in_batch):
        batch = [_Completion(*each) for each in stored]
        for own, other in zip(batch, [batch[-1], *batch], strict=False):
            ids, mask = own.sequence
            start = mask.index(1) if mask and 1 in mask else len(ids)
            mismatched = (ids[:start] + (own.mismatched or other.answer))[:limit]
            sequences = [own.sequence, (mismatched, [0] * start + [1] * (len(mismatched) - start))]
            yield sequences, float(own.label), own.images


def _is_paired(row: Row) -> bool:
    return not _has_ids(row) and all(cell(row, side) is not None for side in SIDES)


def _has_ids(row: Row) -> bool:
    return all(cell(row, name) is not None for name in ("prompt_ids", "completion_ids"))


def _read_label(row: Row) -> bool:
    name = "kto_tag" if cell(row, "kto_tag") is not None and not _has_ids(row) else "label"
    given = required_cell(row, name)
    if (label := _LABELS.get(str(given).strip().lower())) is None:
        raise RowError(f"needs true or false in `{name}`, but has {given!r:.40}.")
    return label


def _advise_weights(desirable: int, undesirable: int, args: Any) -> None:
    if desirable == undesirable:
        return
    counts = f"{desirable:,} rows are desirable and {undesirable:,} are not"
    if not (desirable and undesirable):
        notice(f"{counts}. KTO is meant for data with both labels.")
        return
    least, most = (ratio * args.undesirable_weight * undesirable / desirable for ratio in BALANCED)
    if not round(least, 2) <= round(args.desirable_weight, 2) <= round(most, 2):
        notice(f"{counts}. KTO's paper advises a desirable_weight from {least:.2f} to {most:.2f} for that.")
