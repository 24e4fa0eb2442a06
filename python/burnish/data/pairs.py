"""Rows of a chosen and a rejected answer, for DPO and for reward models."""

import math
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from burnish.data.chat import Writer, has_untrained_message
from burnish.data.messages import (
    CHAT_COLUMNS,
    Content,
    continues,
    joined,
    split_repeat,
    template_options,
    text_of,
    with_context,
)
from burnish.data.rows import (
    Row,
    RowError,
    Tally,
    as_rows,
    blame,
    cell,
    find_column,
    is_stream,
    numbered,
)
from burnish.data.storage import Example, Examples, Tokens, keep
from burnish.data.tokenized import read_ids
from burnish.data.tokens import (
    PROMPT_CHANGES,
    Piece,
    encode_rows,
    require_fit,
    shared_length,
    trainable,
    truncated,
    without_padding,
)
from burnish.data.unsupported import length_column, refuse_columns, refuse_random_transform, require_length

SIDES = ("chosen", "rejected")
SAME_SIDES = "nothing to learn, since the tokens of chosen and rejected are the same."


def preference_dataset(
    dataset: Any,
    tokenizer: Any,
    args: Any,
    *,
    context_length: int | None = None,
    vocab_size: int | None = None,
    now: datetime | None = None,
) -> Examples:
    """Chosen then rejected, each as the prompt followed by its answer, with the answer marked."""
    rows = as_rows(dataset)
    tally, limit = Tally(rows), args.max_length
    writer = Writer(tokenizer, tally.add, now)
    refuse_random_transform(rows)

    def write(row: Row) -> list[Piece]:
        refuse_columns(row, "dpo")
        prompt, wholes, is_started = _read_pair(row, writer)
        if prompt is None:
            prompt = _shared_start(*wholes)
            if not prompt:
                tally.add("there is no `prompt`, and chosen and rejected do not begin alike.")
        if any(has_untrained_message(whole[len(prompt) - is_started :]) for whole in wholes):
            raise RowError(
                "has a message of weight 0 in an answer, but DPO scores whole answers. Remove the weight."
            )
        options = template_options(row)
        first = writer.prompt(prompt, options, may_continue=is_started)
        return [first, *(writer.whole(whole, options) for whole in wholes)]

    def examples() -> Iterator[Example]:
        needs_end = args.max_prompt_length or (limit is not None and args.truncation_mode == "keep_end")
        needed = None if needs_end else limit or context_length
        for row, pieces in encode_rows(numbered(rows), tokenizer, write, tally, needed):
            prompt, *wholes = (ids for ids, _ in pieces)
            length = min(shared_length(prompt, whole) for whole in wholes)
            if length < min(len(prompt), needed or len(prompt)) and find_column(row, "prompt"):
                tally.add(PROMPT_CHANGES)
            if (excess := length - (args.max_prompt_length or length)) > 0:
                tally.add(f"the prompt is cut to max_prompt_length={args.max_prompt_length} tokens.")
                length, wholes = length - excess, [ids[excess:] for ids in wholes]
            if args.max_completion_length and max(map(len, wholes)) > length + args.max_completion_length:
                tally.add(f"an answer is cut to max_completion_length={args.max_completion_length} tokens.")
                wholes = [ids[: length + args.max_completion_length] for ids in wholes]
            if limit is not None and length >= limit and args.truncation_mode == "keep_start":
                tally.add(f"dropped, since the prompt alone fills max_length={limit} tokens.")
                continue
            if limit is not None and max(map(len, wholes)) > limit:
                tally.add(f"cut to max_length={limit} tokens.")
            sides = [
                trainable(
                    *truncated(ids, [0] * length + [1] * (len(ids) - length), limit, args.truncation_mode)
                )
                for ids in wholes
            ]
            _check_sides(row, sides, args, context_length, tally)
            yield sides, 0.0
        tally.announce()

    return Examples(keep(examples, streaming=is_stream(rows)))


def reward_dataset(
    dataset: Any,
    tokenizer: Any,
    args: Any,
    *,
    context_length: int | None = None,
    vocab_size: int | None = None,
    now: datetime | None = None,
) -> Examples:
    """Chosen then rejected, each ending at the token that is scored, with the row's margin."""
    rows = as_rows(dataset)
    tally, limit = Tally(rows), args.max_length
    writer = Writer(tokenizer, tally.add, now)
    refuse_random_transform(rows)

    def write(row: Row) -> list[Piece]:
        refuse_columns(row, "reward")
        for suffix in ("_ids", "_input_ids"):
            if find_column(row, "chosen" + suffix):
                has_prompt = cell(row, "prompt" + suffix) is not None
                prompt = (
                    read_ids(row, "prompt" + suffix, vocab_size, "prompt_attention_mask")
                    if has_prompt
                    else []
                )
                sides = [read_ids(row, side + suffix, vocab_size, f"{side}_attention_mask") for side in SIDES]
                start = [] if all(ids[: len(prompt)] == prompt for ids in sides) else prompt
                return [(start + ids, None) for ids in sides]
        return [writer.whole(whole, template_options(row)) for whole in _read_pair(row, writer)[1]]

    def examples() -> Iterator[Example]:
        for row, sides in encode_rows(numbered(rows), tokenizer, write, tally, limit or context_length):
            if limit is not None and any(len(ids) > limit for ids, _ in sides):
                tally.add(f"dropped, being longer than max_length={limit} tokens.")
                continue
            scored: list[Tokens] = [(without_padding(ids, tokenizer), None) for ids, _ in sides]
            _check_sides(row, scored, args, context_length, tally)
            with blame(tally.row):
                margin = _margin(row)
            yield scored, margin
        tally.announce()

    return Examples(keep(examples, streaming=is_stream(rows)))


def _check_sides(row: Row, sides: list[Tokens], args: Any, context_length: int | None, tally: Tally) -> None:
    lengths = [len(ids) for ids, _ in sides]
    require_fit(max(lengths), context_length, tally.row)
    if column := length_column(args):
        require_length(row, column, tally.row, sum(lengths))
    if sides[0] == sides[1]:
        tally.add(SAME_SIDES)


def _read_pair(row: Row, writer: Writer) -> tuple[Content | None, list[Content], bool]:
    """The explicit prompt if any, each side from start to end, and whether the prompt starts the answers."""
    sides = [writer.read(row, side) for side in SIDES]
    joined(*sides)
    prompt = _read_prompt(row, writer, sides)
    if prompt is None:
        return None, [with_context(row, side) for side in sides], False
    if isinstance(prompt, list):
        chats = [
            [{"role": "assistant", "content": side}] if isinstance(side, str) else side for side in sides
        ]
        (prompt, chosen), (_, rejected) = (split_repeat(prompt, chat) for chat in chats)
        sides = [chosen, rejected]
    elif all(isinstance(side, str) and side.startswith(prompt) for side in sides):
        sides = [side[len(prompt) :] for side in sides]
    prompt = with_context(row, prompt)
    return prompt, [joined(prompt, side) for side in sides], continues(prompt, sides[0])


def _read_prompt(row: Row, writer: Writer, sides: list[Content]) -> Content | None:
    are_whole_chats = all(map(_has_user_turn, sides))
    if not find_column(row, "prompt"):
        # ShareGPT's pairs have their prompt in `conversations`. A finished chat there is a copy of one side.
        name = next((name for name in CHAT_COLUMNS if cell(row, name)), None)
        chat = writer.read(row, name) if name and not are_whole_chats else None
        return chat if isinstance(chat, list) and chat[-1]["role"] != "assistant" else None
    prompt = writer.read(row, "prompt")
    if not (isinstance(prompt, str) and are_whole_chats):
        return prompt
    # As in UltraFeedback, where the prompt's text only repeats a message of each side.
    texts = [
        "".join(text_of(message).split()) for side in sides if isinstance(side, list) for message in side
    ]
    squeezed = "".join(prompt.split())
    if not any(squeezed in text or (text and text in squeezed) for text in texts):
        raise RowError(
            "has a `prompt` that is not part of its chosen and rejected chats. "
            "Give it as a list of messages, or remove the column."
        )
    return None


def _has_user_turn(side: Content) -> bool:
    return isinstance(side, list) and any(message["role"] == "user" for message in side)


def _shared_start(chosen: Content, rejected: Content) -> Content:
    # Each side keeps something to answer with, even where one begins with all of the other.
    length = shared_length(chosen[:-1], rejected[:-1])
    if length and chosen[length - 1] == " ":
        length -= 1
    if isinstance(chosen, list) and not length:
        raise RowError(
            "has no `prompt`, and its chosen and rejected chats do not begin alike. Add the prompt."
        )
    return chosen[:length]


def _margin(row: Row) -> float:
    given = cell(row, "margin")
    try:
        margin = 0.0 if given is None else float(given)
    except (TypeError, ValueError):
        margin = math.nan
    if not math.isfinite(margin):
        raise RowError(f"needs a number such as 0.5 in `margin`, but has {given!r:.40}.")
    return margin
