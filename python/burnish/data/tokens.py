"""Tokenises rows in batches, and cuts sequences to length."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from burnish.data.limits import MAX_ROW_CHARACTERS, TOO_LONG
from burnish.data.rows import Row, RowError, Tally, batches
from burnish.data.storage import Tokens

BATCH_ROWS = 256
PROMPT_CHANGES = (
    "the prompt's last tokens change when the answer follows, so they are trained as part of the answer. "
    "A space at the end of a prompt belongs at the start of the answer."
)


@dataclass(slots=True)
class Text:
    """Text to encode. If it has `spans` of characters, the tokens that overlap them are marked."""

    text: str
    special_tokens: bool = True
    spans: Sequence[tuple[int, int]] | None = None

    def __post_init__(self) -> None:
        if len(self.text) > MAX_ROW_CHARACTERS:
            raise RowError(f"is {TOO_LONG}")
        try:
            self.text.encode()
        except UnicodeEncodeError as error:
            raise RowError(
                f"has half of a character, {self.text[error.start]!a}, such as a cut emoji. Remove it."
            ) from None


Piece: TypeAlias = Text | Tokens


def encode_rows(
    rows: Iterable[tuple[int, Row]], tokenizer: Any, write: Callable[[Row], Sequence[Piece]], tally: Tally
) -> Iterator[tuple[Row, list[Tokens]]]:
    """Each row, and the tokens of each piece that `write` makes of it. `tally.row` follows along."""
    for batch in batches(rows, BATCH_ROWS):
        written = []
        for index, row in batch:
            tally.row = index
            try:
                written.append(write(row))
            except RowError as error:
                raise error.in_row(index) from error.__cause__
        encoded = iter(encode([piece for pieces in written for piece in pieces], tokenizer))
        for (index, row), pieces in zip(batch, written, strict=True):
            tally.row = index
            yield row, [next(encoded) for _ in pieces]


def encode(pieces: Sequence[Piece], tokenizer: Any) -> list[Tokens]:
    texts = [piece for piece in pieces if isinstance(piece, Text)]
    encoded = {
        special: _encode_alike([text for text in texts if text.special_tokens == special], tokenizer)
        for special in (False, True)
    }
    return [next(encoded[piece.special_tokens]) if isinstance(piece, Text) else piece for piece in pieces]


def _encode_alike(texts: list[Text], tokenizer: Any) -> Iterator[Tokens]:
    encoded = tokenizer(
        [text.text for text in texts],
        add_special_tokens=texts[0].special_tokens,
        return_attention_mask=False,
        return_offsets_mapping=any(text.spans for text in texts),
        verbose=False,
    )
    for index, text in enumerate(texts):
        marks = _overlaps(encoded["offset_mapping"][index], text.spans) if text.spans else None
        yield encoded["input_ids"][index], marks


def _overlaps(offsets: list[tuple[int, int]], spans: Sequence[tuple[int, int]]) -> list[int]:
    return [int(any(first < end and last > start for start, end in spans)) for first, last in offsets]


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    shorter = min(len(first), len(second))
    if first[:shorter] == second[:shorter]:
        return shorter
    return next(at for at in range(shorter) if first[at] != second[at])


def truncated(
    ids: list[int], marks: list[int], max_length: int | None, mode: str
) -> tuple[list[int], list[int]]:
    kept = slice(-max_length, None) if max_length and mode == "keep_end" else slice(max_length)
    return ids[kept], marks[kept]


def trainable(ids: list[int], marks: list[int]) -> Tokens:
    """Nothing comes before a sequence's first token, so it cannot be predicted."""
    return ids, [0, *marks[1:]]


def without_padding(ids: list[int], tokenizer: Any) -> list[int]:
    """transformers scores a sequence at its last token that is not the pad token (often the EOS too)."""
    padding = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    end = len(ids)
    while end > 1 and ids[end - 1] == padding:
        end -= 1
    return ids[:end]
