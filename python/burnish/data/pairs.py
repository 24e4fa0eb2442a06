"""Rows of a chosen and a rejected answer, for DPO and for reward models."""

import math
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from burnish.data.chat import Writer
from burnish.data.messages import Content, joined, template_options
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
    token_ids,
)
from burnish.data.storage import Example, Examples, keep
from burnish.data.tokens import (
    PROMPT_CHANGES,
    Piece,
    encode_rows,
    shared_length,
    trainable,
    truncated,
    without_padding,
)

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
    writer = Writer(tokenizer, tally.add)

    def write(row: Row) -> list[Piece]:
        prompt, wholes = _read_pair(row, writer)
        if prompt is None:
            prompt = _shared_start(*wholes)
            if not prompt:
                tally.add("there is no `prompt`, and chosen and rejected do not begin alike.")
        options = template_options(row)
        return [writer.prompt(prompt, options), *(writer.whole(whole, options) for whole in wholes)]

    def examples() -> Iterator[Example]:
        for row, pieces in encode_rows(numbered(rows), tokenizer, write, tally):
            prompt, *wholes = (ids for ids, _ in pieces)
            length = min(shared_length(prompt, whole) for whole in wholes)
            if length < len(prompt) and find_column(row, "prompt"):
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
            if sides[0] == sides[1]:
                tally.add(SAME_SIDES)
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
    writer = Writer(tokenizer, tally.add)

    def write(row: Row) -> list[Piece]:
        for suffix in ("_ids", "_input_ids"):
            if find_column(row, "chosen" + suffix):
                return [(token_ids(row, side + suffix), None) for side in SIDES]
        return [writer.whole(whole, template_options(row)) for whole in _read_pair(row, writer)[1]]

    def examples() -> Iterator[Example]:
        for row, sides in encode_rows(numbered(rows), tokenizer, write, tally):
            if limit is not None and any(len(ids) > limit for ids, _ in sides):
                tally.add(f"dropped, being longer than max_length={limit} tokens.")
                continue
            if sides[0] == sides[1]:
                tally.add(SAME_SIDES)
            with blame(tally.row):
                margin = _margin(row)
            yield [(without_padding(ids, tokenizer), None) for ids, _ in sides], margin
        tally.announce()

    return Examples(keep(examples, streaming=is_stream(rows)))


def _read_pair(row: Row, writer: Writer) -> tuple[Content | None, list[Content]]:
    """The explicit prompt if there is one, and each side from its start to its end."""
    sides = [writer.read(row, side) for side in SIDES]
    joined(*sides)
    if not find_column(row, "prompt"):
        return None, sides
    prompt = writer.read(row, "prompt")
    if isinstance(prompt, str) and all(_has_user_turn(side) for side in sides):
        # As in UltraFeedback, where the prompt's text only repeats the first message of each side.
        return None, sides
    if isinstance(prompt, list):
        sides = [
            [{"role": "assistant", "content": side}] if isinstance(side, str) else side for side in sides
        ]
    return prompt, [joined(prompt, side) for side in sides]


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
