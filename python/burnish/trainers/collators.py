"""Turns the engine's examples into TRL's prepared rows and padded batches."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from burnish.data.images import ImageStore
from burnish.data.rows import Row, cell
from burnish.data.storage import Example
from burnish.data.tokenized import IGNORED_LABEL, LOSS_MASKS
from burnish.errors import BurnishError

Batch = dict[str, Any]
IMAGES_ID = "images_id"  # A prepared row with images has their id in the `ImageStore`.
_COLUMNS_OF_SIDES = tuple(
    f"{side}_{what}" for side in ("prompt", "chosen", "rejected") for what in ("input_ids", "attention_mask")
)
# These columns of a given row describe its tokens as they were before any were cut.
PER_TOKEN_COLUMNS = (
    *("attention_mask", "completion_mask", "position_ids", "token_type_ids", "prompt_ids", *LOSS_MASKS),
    "KL_completion_ids",
    *_COLUMNS_OF_SIDES,
    *(f"{what}_{side}" for side in ("chosen", "rejected") for what in ("input_ids", "attention_mask")),
)


@dataclass(frozen=True)
class RowFormat:
    """How one of TRL's trainers holds its rows and batches."""

    columns: tuple[str, ...]  # A collator gets only these, unless remove_unused_columns is off.
    to_row: Callable[[Example, Row], dict[str, Any]]  # It also gets the given row, which may be empty.
    collate: Callable[[Sequence[Row], int], Batch]  # It also gets the pad token.
    labels: str | None  # This entry of a batch is `label_ids` for compute_metrics.
    for_model: Callable[[Batch], Batch] = dict  # It makes a batch into the inputs of one forward pass.


def _sft_row(example: Example, given: Row) -> dict[str, Any]:
    sequences = example.sequences
    ids = list(chain.from_iterable(each.input_ids for each in sequences))
    # Nothing predicts a first token, so the engine's masks omit it. TRL gives it the label of its span.
    masks = [each.loss_mask or [] for each in sequences]
    trained = [bit for mask in masks for bit in (all(mask[1:2]), *mask[1:])]
    labels, given_masks = cell(given, "labels"), filter(None, (cell(given, name) for name in LOSS_MASKS))
    if isinstance(labels, list) and len(labels) == len(ids):
        trained[0] = labels[0] != IGNORED_LABEL
    elif not all(mask[0] for mask in given_masks):
        trained[0] = False
    labels = [token if bit else IGNORED_LABEL for token, bit in zip(ids, trained, strict=True)]
    row = {"input_ids": ids, "labels": labels, "seq_lengths": [len(each.input_ids) for each in sequences]}
    return row | {IMAGES_ID: sequences[0].images} if sequences[0].images else row


def _split_prompt(*sequences: Any) -> list[list[int]]:
    """Returns the prompt that the sequences share, and then the rest of each."""
    length = min([*each.loss_mask, 1].index(1) for each in sequences)
    prompt = sequences[0].input_ids[:length]
    if any(each.input_ids[:length] != prompt for each in sequences):
        raise BurnishError(
            "truncation_mode keep_end has cut the prompt of a pair differently for each side, so the pair "
            "has no prepared row. Use keep_start, or raise max_length."
        )
    return [prompt, *(each.input_ids[length:] for each in sequences)]


def _dpo_row(example: Example, _: Row) -> dict[str, Any]:
    return dict(zip(FORMATS["dpo"].columns, _split_prompt(*example.sequences), strict=True))


def _reward_row(example: Example, _: Row) -> dict[str, Any]:
    chosen, rejected = example.sequences
    return {"chosen_ids": chosen.input_ids, "rejected_ids": rejected.input_ids, "margin": example.margin}


def _kto_row(example: Example, _: Row) -> dict[str, Any]:
    prompt, completion = _split_prompt(example.sequences[0])
    mismatched = example.sequences[1].input_ids[len(prompt) :]
    return dict(
        zip(FORMATS["kto"].columns, (prompt, completion, mismatched, bool(example.margin)), strict=True)
    )


def _labelled_pair_row(example: Example, _: Row) -> dict[str, Any]:
    row = {"prompt_input_ids": _split_prompt(example.sequences[0])[0]}
    for side, sequence in zip(("chosen", "rejected"), example.sequences, strict=True):
        prompt, answer = _split_prompt(sequence)
        row |= {
            f"{side}_input_ids": prompt + answer,
            f"{side}_labels": [IGNORED_LABEL] * len(prompt) + answer,
        }
    parts = ("prompt", "chosen", "rejected")
    return row | {f"{part}_attention_mask": [1] * len(row[f"{part}_input_ids"]) for part in parts}


def _padded(rows: Iterable[Iterable[int]], value: int, side: str = "right") -> torch.Tensor:
    tensors = [torch.tensor(list(row), dtype=torch.long) for row in rows]
    return pad_sequence(tensors, batch_first=True, padding_value=value, padding_side=side)


def _with_attention(ids: Sequence[Sequence[int]], pad_token: int) -> Batch:
    return {
        "input_ids": _padded(ids, pad_token),
        "attention_mask": _padded(([1] * len(row) for row in ids), 0),
    }


def _collate_sft(rows: Sequence[Row], pad_token: int) -> Batch:
    batch = _with_attention([row["input_ids"] for row in rows], pad_token)
    batch["labels"] = _padded((row.get("labels", row["input_ids"]) for row in rows), IGNORED_LABEL)
    lengths = [row.get("seq_lengths") or [len(row["input_ids"])] for row in rows]
    if any(len(each) > 1 for each in lengths):
        # transformers separates packed sequences by their positions, but only if there is no mask or cache.
        width = batch.pop("attention_mask").shape[1]
        spans = ([*each, width - sum(each)] for each in lengths)
        batch["position_ids"] = _padded((chain.from_iterable(map(range, each)) for each in spans), 0)
        batch["labels"][batch["position_ids"] == 0] = IGNORED_LABEL
    return batch


def unpacked(row: Row) -> list[Row]:
    """Each sequence of one of SFT's packed rows, as a row of its own."""
    spans = pairwise([0, *accumulate(row.get("seq_lengths") or [len(row["input_ids"])])])
    return [{name: row[name][start:end] for name in ("input_ids", "labels")} for start, end in spans]


def _collate_answers(pairs: Sequence[tuple[list[int], list[int]]], pad_token: int) -> Batch:
    masks = ([0] * len(prompt) + [1] * len(answer) for prompt, answer in pairs)
    ids = [[*prompt, *answer] for prompt, answer in pairs]
    return _with_attention(ids, pad_token) | {"completion_mask": _padded(masks, 0)}


def _collate_dpo(rows: Sequence[Row], pad_token: int) -> Batch:
    pairs = [(row["prompt_ids"], row[side]) for side in ("chosen_ids", "rejected_ids") for row in rows]
    return _collate_answers(pairs, pad_token)


def _collate_reward(rows: Sequence[Row], pad_token: int) -> Batch:
    batch = _with_attention([row[side] for side in ("chosen_ids", "rejected_ids") for row in rows], pad_token)
    margins = torch.tensor([row.get("margin") or 0.0 for row in rows], dtype=torch.float32)
    # Scripts call `model(**inputs)`, so a batch has no margins unless the data has.
    return batch | {"margin": margins} if margins.any() else batch


def _collate_kto(rows: Sequence[Row], pad_token: int) -> Batch:
    batch: Batch = {}
    for prefix in ("", "KL_") if "KL_completion_ids" in rows[0] else ("",):
        answers = [(row["prompt_ids"], row[f"{prefix}completion_ids"]) for row in rows]
        batch |= {prefix + name: values for name, values in _collate_answers(answers, pad_token).items()}
    return batch | {"label": torch.tensor([row["label"] for row in rows])}


def _own_completions(batch: Batch) -> Batch:
    return {name: values for name, values in batch.items() if not name.startswith("KL_")}


def _collate_labelled_pairs(rows: Sequence[Row], pad_token: int) -> Batch:
    batch = {}
    for name in _LABELLED_PAIRS.columns:
        part, _, what = name.partition("_")
        value = {"input_ids": pad_token, "attention_mask": 0, "labels": IGNORED_LABEL}[what]
        batch[name] = _padded((row[name] for row in rows), value, "left" if part == "prompt" else "right")
    return batch


def _chosen_then_rejected(batch: Batch) -> Batch:
    def joined(what: str, padding: int) -> torch.Tensor:
        rows = [*batch[f"chosen_{what}"], *batch[f"rejected_{what}"]]
        return pad_sequence(rows, batch_first=True, padding_value=padding)

    paddings = {"input_ids": 0, "attention_mask": 0, "labels": IGNORED_LABEL}
    return {what: joined(what, padding) for what, padding in paddings.items()}


_LABELLED_PAIRS = RowFormat(
    (*_COLUMNS_OF_SIDES, "chosen_labels", "rejected_labels"),
    _labelled_pair_row,
    _collate_labelled_pairs,
    "labels",
    _chosen_then_rejected,
)
FORMATS = {
    "orpo": _LABELLED_PAIRS,
    "cpo": _LABELLED_PAIRS,
    "kto": RowFormat(
        ("prompt_ids", "completion_ids", "KL_completion_ids", "label"),
        _kto_row,
        _collate_kto,
        "input_ids",
        _own_completions,
    ),
    "sft": RowFormat(("input_ids", "labels", "seq_lengths", IMAGES_ID), _sft_row, _collate_sft, "labels"),
    "reward": RowFormat(("chosen_ids", "rejected_ids", "margin"), _reward_row, _collate_reward, None),
    "dpo": RowFormat(("prompt_ids", "chosen_ids", "rejected_ids"), _dpo_row, _collate_dpo, "input_ids"),
}


@dataclass
class DefaultCollator:
    """A trainer's `data_collator`, unless it was given one. The engine's own loss needs no padded batch."""

    kind: str
    tokenizer: Any

    @property
    def pad_token_id(self) -> int:
        return self.tokenizer.pad_token_id or 0

    def __call__(self, rows: Sequence[Row]) -> Any:
        return FORMATS[self.kind].collate(rows, self.pad_token_id) if self.kind in FORMATS else list(rows)


@dataclass
class ImageCollator(DefaultCollator):
    """SFT's collator for a model that reads images. It takes prepared rows, or rows as they were given."""

    images: ImageStore
    config: Any
    prepare: Callable[[Sequence[Row]], list[Row]]

    def __call__(self, rows: Sequence[Row]) -> Any:
        rows = list(rows) if all("input_ids" in row for row in rows) else self.prepare(rows)
        inputs: dict[int, dict[str, Any]] = {}
        for at, row in enumerate(rows):
            if IMAGES_ID in row:
                ids, inputs[at] = self.images.inputs(row[IMAGES_ID], row["input_ids"], self.config)
                rows[at] = {**row, "input_ids": ids}
        batch = super().__call__(rows)
        for name, first in next(iter(inputs.values()), {}).items():
            parts = {at: each[name] for at, each in inputs.items()}
            # An input with a value for each token also needs zeros for the rows that have no images.
            is_per_token = "pixel" not in name and all(
                part.shape[:2] == (1, len(rows[at]["input_ids"])) for at, part in parts.items()
            )
            if is_per_token:
                zeros = first.new_zeros(*batch["input_ids"][:1].shape, *first.shape[2:])
                parts = dict.fromkeys(range(len(rows)), zeros) | parts
            batch[name] = _concatenated(list(parts.values()))
        return batch


def _concatenated(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    """Joins tensors along their first dimension, padding the others with zeros as processors do."""
    shape = [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]
    joined = parts[0].new_zeros(sum(map(len, parts)), *shape)
    for part, place in zip(parts, joined.split(list(map(len, parts))), strict=True):
        place[tuple(map(slice, part.shape))] = part
    return joined
