"""Turns a padded batch back into the engine's examples, so that the engine can compute its loss on them."""

import re
from collections.abc import Collection, Sequence
from itertools import compress
from typing import Any

from burnish.data.storage import Example, TokenSequence
from burnish.data.tokenized import IGNORED_LABEL
from burnish.data.tokens import mask_first_token
from burnish.errors import BurnishError
from burnish.trainers.collators import Batch

_PADDED = ("input_ids", "attention_mask")
_MASKED = (*_PADDED, "completion_mask")
_LABELLED = (*_PADDED, "labels")
# Each of these would change TRL's loss.
_UNREAD = re.compile(
    r"(chosen_|rejected_|prompt_|KL_)?(pixel_values|position_ids|inputs_embeds)|ref_\w*logps"
)


def examples_of(batch: Batch, args: Any) -> list[Example]:
    if args.kind == "kto":
        return _unpaired(batch, estimates_kl=args.loss_type == "kto")
    if args.kind in ("orpo", "cpo"):
        return _labelled_pairs(batch)
    return _pairs(batch, _MASKED if args.kind == "dpo" else _PADDED)


def _pairs(batch: Batch, names: Sequence[str]) -> list[Example]:
    """The batch's first half is the chosen sequences, and its second half is the rejected ones."""
    _require_entries(batch, names)
    sequences = _sequences(batch, names)
    if len(sequences) % 2:
        raise BurnishError(f"The batch has {len(sequences)} sequences, but needs two for each pair.")
    count = len(sequences) // 2
    margins = batch["margin"].tolist() if "margin" in batch else [0.0] * count
    return [Example([sequences[at], sequences[count + at]], margins[at]) for at in range(count)]


def _unpaired(batch: Batch, *, estimates_kl: bool) -> list[Example]:
    mismatched = [f"KL_{name}" for name in _MASKED] if estimates_kl else _MASKED
    _require_entries(batch, dict.fromkeys([*_MASKED, "label", *mismatched]))
    labels = list(map(float, batch["label"]))
    if not set(labels) <= {0, 1}:
        raise BurnishError(f"Each label must be true or false, but the batch has {labels}.")
    rows = _by_row(_sequences(batch, _MASKED), _sequences(batch, mismatched), labels)
    return [Example([own, other], label) for own, other, label in rows]


def _labelled_pairs(batch: Batch) -> list[Example]:
    chosen, rejected = ([f"{side}_{name}" for name in _LABELLED] for side in ("chosen", "rejected"))
    _require_entries(batch, chosen + rejected)
    return [Example(list(pair)) for pair in _by_row(_labelled(batch, chosen), _labelled(batch, rejected))]


def _labelled(batch: Batch, names: Sequence[str]) -> list[TokenSequence]:
    rows, sequences = _without_padding(batch, names), []
    labels_padding = (batch[names[2]][batch[names[1]] == 0] != IGNORED_LABEL).any()
    for ids, labels in rows:
        start = labels.count(IGNORED_LABEL)
        if labels[start:] != ids[start:] or labels_padding:
            raise BurnishError(
                f"The trainer's own loss needs {names[2]} that are {IGNORED_LABEL} on the prompt and on "
                f"padding, and equal {names[0]} elsewhere."
            )
        sequences.append(TokenSequence(*mask_first_token(ids, [int(at >= start) for at in range(len(ids))])))
    return sequences


def _sequences(batch: Batch, names: Sequence[str]) -> list[TokenSequence]:
    return [
        TokenSequence(*mask_first_token(ids, *mask)) if mask else TokenSequence(ids)
        for ids, *mask in _without_padding(batch, names)
    ]


def _without_padding(batch: Batch, names: Sequence[str]) -> list[list[list[int]]]:
    """The second name is the attention mask. Returns each row's values of the others."""
    if len({batch[name].shape for name in names}) > 1:
        shapes = ", ".join(f"{name} is {list(batch[name].shape)}" for name in names)
        raise BurnishError(f"These entries of the batch must have one shape, but {shapes}.")
    rows = []
    for ids, kept, *others in zip(*(batch[name].tolist() for name in names), strict=True):
        if 1 in kept and 0 in kept[kept.index(1) :][: sum(kept)]:
            raise BurnishError(
                f"{names[1]} has a 0 between tokens, but the trainer's own loss takes it only for padding."
            )
        rows.append([list(compress(values, kept)) for values in (ids, *others)])
    return rows


def _by_row(*columns: Sequence[Any]) -> list[tuple[Any, ...]]:
    if len(counts := sorted(set(map(len, columns)))) > 1:
        raise BurnishError(f"Some entries of the batch have {counts[0]} rows, but others have {counts[-1]}.")
    return list(zip(*columns, strict=True))


def _require_entries(batch: Batch, needed: Collection[str]) -> None:
    if missing := [name for name in needed if name not in batch]:
        raise BurnishError(f"The batch has no {', '.join(missing)}. Have data_collator return {[*needed]}.")
    if others := sorted(filter(_UNREAD.fullmatch, batch)):
        raise BurnishError(
            f"The batch has {', '.join(others)}, but the trainer's own loss reads only {[*needed]}. "
            "Override compute_loss with a loss that uses them."
        )
