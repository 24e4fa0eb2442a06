"""Reads rows that already hold token ids, with the masks and boundaries that other tools give them."""

from itertools import accumulate, compress, pairwise
from typing import Any

from burnish.data.rows import Row, RowError, cell, token_ids
from burnish.data.storage import MaskedTokens

IGNORED_LABEL = -100
LOSS_MASKS = ("assistant_masks", "loss_mask", "response_mask")


def read_ids(row: Row, name: str, vocab_size: int | None, mask: str = "attention_mask") -> list[int]:
    """Returns one sequence of ids without its padding."""
    ids, kept = _ids_and_attention(row, name, vocab_size, mask)
    if name == "input_ids" and len(_starts(row, kept)) > 1:
        raise RowError(
            "holds several sequences, by its `seq_lengths` or `position_ids`. Give each its own row."
        )
    return list(compress(ids, kept))


def read_sequences(row: Row, vocab_size: int | None, *, completion_mask: bool) -> list[MaskedTokens]:
    """Returns the unpadded sequences in `input_ids`.

    A token is trained on unless a mask or label says not.
    """
    ids, kept = _ids_and_attention(row, "input_ids", vocab_size, "attention_mask")
    names = (*LOSS_MASKS, *["completion_mask"] * completion_mask)
    masks = [mask for name in names if (mask := _mask(row, name, len(ids)))]
    if (labels := _per_token(row, "labels", len(ids))) is not None:
        if any(label not in (token, IGNORED_LABEL) for token, label in zip(ids, labels, strict=True)):
            raise RowError("has `labels` that differ from its `input_ids`. Each must be its token, or -100.")
        masks.append([label != IGNORED_LABEL for label in labels])
    loss_mask = [int(all(bits)) for bits in zip(kept, *masks, strict=True)]
    parts = [slice(*pair) for pair in pairwise([*_starts(row, kept), len(ids)])]
    sequences = [(list(compress(ids[at], kept[at])), list(compress(loss_mask[at], kept[at]))) for at in parts]
    return [sequence for sequence in sequences if sequence[0]]


def has_loss_mask(row: Row) -> bool:
    return any(cell(row, name) is not None for name in ("labels", "completion_mask", *LOSS_MASKS))


def _ids_and_attention(row: Row, name: str, vocab_size: int | None, mask: str) -> tuple[list[int], list[int]]:
    ids = token_ids(row, name)
    if vocab_size is not None and max(ids) >= vocab_size:
        raise RowError(
            f"has the id {max(ids)} in `{name}`, but the model's vocabulary has {vocab_size:,} tokens. "
            "Tokenise the rows with this model's tokenizer."
        )
    kept = _mask(row, mask, len(ids)) or [1] * len(ids)
    if not any(kept):
        raise RowError(f"is all padding, by its `{mask}`. Remove the row.")
    if name == "input_ids" and any(_per_token(row, "token_type_ids", len(ids)) or ()):
        raise RowError("has `token_type_ids` other than 0, which Burnish cannot use. Remove the column.")
    return ids, kept


def _starts(row: Row, kept: list[int]) -> list[int]:
    """Returns the index at which each sequence of a packed row begins."""
    starts = [0]
    if (lengths := cell(row, "seq_lengths")) is not None:
        are_counts = isinstance(lengths, list) and all(type(each) is int and each >= 0 for each in lengths)
        if not are_counts or not (sum(lengths) <= len(kept) and not any(kept[sum(lengths) :])):
            raise RowError(
                f"needs `seq_lengths` that add up to its {len(kept)} `input_ids`, but has {lengths!r:.60}."
            )
        starts = [0, *accumulate(lengths[:-1])]
    if (positions := _per_token(row, "position_ids", len(kept))) is not None:
        places = list(compress(range(len(kept)), kept))
        if (
            any(positions[at] not in (0, positions[last] + 1) for last, at in pairwise(places))
            or positions[places[0]]
        ):
            raise RowError(
                "needs `position_ids` that count up from 0 in each of its sequences. Remove the column."
            )
        starts += [at for at in places[1:] if positions[at] == 0]
    return sorted(set(starts))


def _mask(row: Row, name: str, length: int) -> list[int] | None:
    values = _per_token(row, name, length)
    if values is not None and any(value not in (0, 1) for value in values):
        raise RowError(f"has values other than 0 and 1 in `{name}`.")
    return values


def _per_token(row: Row, name: str, length: int) -> list[Any] | None:
    values = cell(row, name)
    if values is not None and (not isinstance(values, list) or len(values) != length):
        raise RowError(f"needs one value in `{name}` for each of its {length} token ids.")
    return values
