"""Tokenises rows in batches, and cuts sequences to length."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from burnish.data.files import MAX_ROW_CHARACTERS, TOO_LONG
from burnish.data.rows import RowError
from burnish.data.storage import Tokens

# A longer text is tokenised in windows, which overlap by OVERLAP_TOKENS.
WINDOW_CHARACTERS = 1 << 16
OVERLAP_TOKENS = 256
PROMPT_CHANGES = (
    "the prompt's last tokens change when the answer follows, so they are trained as part of the answer. "
    "A space at the end of a prompt belongs at the start of the answer."
)

Span: TypeAlias = tuple[int, int]


@dataclass(slots=True)
class Text:
    """Text to encode between the ids `prefix` and `suffix`.

    If it has `spans`, which are ordered character ranges, the tokens that overlap them get a loss mask of 1.
    """

    text: str
    prefix: Sequence[int] = ()
    suffix: Sequence[int] = ()
    spans: Sequence[Span] | None = None

    def __post_init__(self) -> None:
        if len(self.text) > MAX_ROW_CHARACTERS:
            raise RowError(f"is {TOO_LONG}")
        try:
            self.text.encode()
        except UnicodeEncodeError as error:
            raise RowError(
                f"has half of a character, {self.text[error.start]!a}, such as a cut emoji. Remove it."
            ) from None


TokenizerInput: TypeAlias = Text | Tokens


def encode(pieces: Sequence[TokenizerInput], tokenizer: Any, limit: int | None = None) -> list[Tokens]:
    """Tokenises the inputs. A long text may be cut short, but only once it has more than `limit` tokens."""

    def is_short(text: Text) -> bool:
        return len(text.text) <= WINDOW_CHARACTERS or not tokenizer.is_fast

    short = [piece for piece in pieces if isinstance(piece, Text) and is_short(piece)]
    offsets = any(text.spans is not None for text in short)
    batch = iter(_tokenize(tokenizer, [text.text for text in short], offsets) if short else ())

    def tokens(text: Text) -> Tokens:
        ids: list[int] = []
        loss_mask: list[int] = []
        spans = iter(text.spans or ())
        start, end = next(spans, (0, 0))
        for part, places in [next(batch)] if is_short(text) else _windows(tokenizer, text.text):
            ids += part
            for first, last in places if text.spans is not None else ():
                while end <= first and (following := next(spans, None)):
                    start, end = following
                loss_mask.append(int(first < end and last > start))
            if limit is not None and len(ids) > limit:
                break
        ids[:0] = text.prefix
        ids += text.suffix
        return ids, None if text.spans is None else loss_mask

    return [tokens(piece) if isinstance(piece, Text) else piece for piece in pieces]


def _tokenize(tokenizer: Any, texts: list[str], offsets: bool) -> list[tuple[list[int], list[Span]]]:
    if not offsets and _is_plain_backend(type(tokenizer)):
        # This bypasses transformers, which always computes offsets. The empty call first resets the backend's
        # truncation and padding.
        tokenizer("")
        encodings = tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [(encoding.ids, []) for encoding in encodings]
    encoded = tokenizer(
        texts,
        add_special_tokens=False,
        return_attention_mask=False,
        return_offsets_mapping=offsets,
        verbose=False,
    )
    places = encoded["offset_mapping"] if offsets else [[]] * len(texts)
    return list(zip(encoded["input_ids"], places, strict=True))


def _is_plain_backend(kind: type) -> bool:
    """Whether this class encodes with the tokenizers library and adds no step of its own."""
    from transformers import PreTrainedTokenizerFast

    steps = ("__call__", "_encode_plus")
    return all(getattr(kind, step, None) is getattr(PreTrainedTokenizerFast, step) for step in steps)


def _windows(tokenizer: Any, text: str) -> Iterator[tuple[list[int], list[Span]]]:
    """Yields a long text's ids and their offsets, one window at a time.

    The tokens near a window's edges may be wrong. So two windows are joined in the middle of their overlap,
    and only if they agree there. If they do not, the first is made larger.
    """
    shared: dict[int, int] = {}  # Equal ids share one object, which saves three quarters of their memory.

    def window(start: int, size: int) -> tuple[list[int], list[Span]]:
        [(ids, places)] = _tokenize(tokenizer, [text[start : start + size]], True)
        return list(map(shared.setdefault, ids, ids)), [
            (start + first, start + last) for first, last in places
        ]

    start, size, done = 0, WINDOW_CHARACTERS, 0
    ids, places = window(start, size)
    while start + size < len(text):
        join_at, compared = len(ids) - 2 * OVERLAP_TOKENS, OVERLAP_TOKENS
        if join_at - OVERLAP_TOKENS > done:
            # The bytes of one character may be several tokens with the same offsets.
            join_at = places.index(places[join_at], done)
            next_start = places[max(join_at - OVERLAP_TOKENS, 0)][0]
            next_ids, next_places = window(next_start, WINDOW_CHARACTERS)
            at = next_places.index(places[join_at]) if places[join_at] in next_places else len(next_ids)
            if next_ids[at : at + compared] == ids[join_at : join_at + compared]:
                yield ids[done:join_at], places[done:join_at]
                start, size, done, ids, places = next_start, WINDOW_CHARACTERS, at, next_ids, next_places
                continue
        size *= 2
        ids, places = window(start, size)
    yield ids[done:], places[done:]


def special_token_ids(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Returns the ids that the tokenizer adds before and after a text."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    ids, special = encoded["input_ids"], encoded["special_tokens_mask"]
    own = [at for at, is_special in enumerate(special) if not is_special] or [len(ids)]
    return ids[: own[0]], ids[own[-1] + 1 :]


def common_prefix_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    shorter = min(len(first), len(second))
    if first[:shorter] == second[:shorter]:
        return shorter
    return next(at for at in range(shorter) if first[at] != second[at])


def truncated(
    ids: list[int], loss_mask: list[int], max_length: int | None, mode: str
) -> tuple[list[int], list[int]]:
    kept = slice(-max_length, None) if max_length and mode == "keep_end" else slice(max_length)
    return ids[kept], loss_mask[kept]


def mask_first_token(ids: list[int], loss_mask: list[int]) -> Tokens:
    """Excludes a sequence's first token from the loss, since nothing comes before it."""
    return ids, [0, *loss_mask[1:]]


def without_padding(ids: list[int], tokenizer: Any) -> list[int]:
    """Strips trailing pad tokens (often the EOS too), since transformers scores the token before them."""
    padding = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    end = len(ids)
    while end > 1 and ids[end - 1] == padding:
        end -= 1
    return ids[:end]
