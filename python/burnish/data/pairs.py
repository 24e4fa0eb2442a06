"""Tokenises pairs of a chosen and a rejected answer, for DPO and for reward models."""

import math
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from burnish.data.chat import ChatFormatter, has_untrained_message
from burnish.data.context import has_lines, template_options, with_context
from burnish.data.messages import (
    CHAT_COLUMNS,
    Content,
    Message,
    continues,
    ends_in_answer,
    joined,
    roles_and_texts,
    split_chat,
    split_text,
    text_of,
)
from burnish.data.rows import (
    Row,
    RowError,
    RowWarnings,
    as_rows,
    cell,
    enumerate_rows,
    filled_cell,
    find_column,
    is_from_arrow,
    is_stream,
    locate_row_errors,
)
from burnish.data.storage import Example, Examples, Tokens, materialize
from burnish.data.tokenized import read_ids
from burnish.data.tokens import (
    PROMPT_CHANGES,
    TokenizerInput,
    common_prefix_length,
    encode_rows,
    mask_first_token,
    require_fit,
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
    """Tokenises DPO pairs: chosen then rejected, each as the prompt and its answer with a loss mask."""
    rows = as_rows(dataset)
    row_warnings, limit = RowWarnings(rows), args.max_length
    formatter = ChatFormatter(tokenizer, row_warnings.add, now, from_arrow=is_from_arrow(rows))
    refuse_random_transform(rows)

    def write(row: Row) -> list[TokenizerInput]:
        refuse_columns(row, "dpo")
        prompt, wholes, continues_answer = _read_pair(row, formatter)
        if prompt is None:
            prompt = _shared_start(*wholes)
            if not prompt:
                row_warnings.add("there is no `prompt`, and chosen and rejected do not begin alike.")
        if any(has_untrained_message(whole[len(prompt) - continues_answer :]) for whole in wholes):
            raise RowError(
                "has a message of weight 0 in an answer, but DPO scores whole answers. Remove the weight."
            )
        options = template_options(row, prompt)
        first = formatter.format_prompt(prompt, options, may_continue=continues_answer)
        return [first, *(formatter.format_complete(whole, options) for whole in wholes)]

    def examples() -> Iterator[Example]:
        needs_end = args.max_prompt_length or (limit is not None and args.truncation_mode == "keep_end")
        needed = None if needs_end else limit or context_length
        for row, pieces in encode_rows(enumerate_rows(rows), tokenizer, write, row_warnings, needed):
            prompt, *wholes = (ids for ids, _ in pieces)
            length = min(common_prefix_length(prompt, whole) for whole in wholes)
            if length < min(len(prompt), needed or len(prompt)) and find_column(row, "prompt"):
                row_warnings.add(PROMPT_CHANGES)
            if (excess := length - (args.max_prompt_length or length)) > 0:
                row_warnings.add(f"the prompt is cut to max_prompt_length={args.max_prompt_length} tokens.")
                length, wholes = length - excess, [ids[excess:] for ids in wholes]
            if args.max_completion_length and max(map(len, wholes)) > length + args.max_completion_length:
                row_warnings.add(
                    f"an answer is cut to max_completion_length={args.max_completion_length} tokens."
                )
                wholes = [ids[: length + args.max_completion_length] for ids in wholes]
            if limit is not None and length >= limit and args.truncation_mode == "keep_start":
                row_warnings.drop(f"since the prompt alone fills max_length={limit} tokens")
                continue
            if limit is not None and max(map(len, wholes)) > limit:
                row_warnings.add(f"cut to max_length={limit} tokens.")
            sides = [
                mask_first_token(
                    *truncated(ids, [0] * length + [1] * (len(ids) - length), limit, args.truncation_mode)
                )
                for ids in wholes
            ]
            _check_sides(row, sides, args, context_length, row_warnings)
            yield sides, 0.0
        row_warnings.report()

    return Examples(materialize(examples, streaming=is_stream(rows)))


def reward_dataset(
    dataset: Any,
    tokenizer: Any,
    args: Any,
    *,
    context_length: int | None = None,
    vocab_size: int | None = None,
    now: datetime | None = None,
) -> Examples:
    """Tokenises reward pairs: chosen then rejected, each ending at the scored token, and the margin."""
    rows = as_rows(dataset)
    row_warnings, limit = RowWarnings(rows), args.max_length
    formatter = ChatFormatter(tokenizer, row_warnings.add, now, from_arrow=is_from_arrow(rows))
    refuse_random_transform(rows)

    def write(row: Row) -> list[TokenizerInput]:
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
        return [
            formatter.format_complete(whole, template_options(row, whole))
            for whole in _read_pair(row, formatter)[1]
        ]

    def examples() -> Iterator[Example]:
        for row, sides in encode_rows(
            enumerate_rows(rows), tokenizer, write, row_warnings, limit or context_length
        ):
            if limit is not None and any(len(ids) > limit for ids, _ in sides):
                row_warnings.drop(f"being longer than max_length={limit} tokens")
                continue
            scored: list[Tokens] = [(without_padding(ids, tokenizer), None) for ids, _ in sides]
            _check_sides(row, scored, args, context_length, row_warnings)
            with locate_row_errors(row_warnings.row):
                margin = _margin(row)
            yield scored, margin
        row_warnings.report()

    return Examples(materialize(examples, streaming=is_stream(rows)))


def _check_sides(
    row: Row, sides: list[Tokens], args: Any, context_length: int | None, row_warnings: RowWarnings
) -> None:
    lengths = [len(ids) for ids, _ in sides]
    require_fit(max(lengths), context_length, row_warnings.row)
    if column := length_column(args):
        require_length(row, column, row_warnings.row, sum(lengths))
    if sides[0] == sides[1]:
        row_warnings.add(SAME_SIDES)


def _read_pair(row: Row, formatter: ChatFormatter) -> tuple[Content | None, list[Content], bool]:
    """Returns any explicit prompt, both full sequences, and whether the prompt starts the answers."""
    prompt = formatter.read(row, "prompt") if find_column(row, "prompt") else None
    sides = [formatter.read_answer(row, side, prompt) for side in SIDES]
    joined(*sides)
    prompt = (
        _chat_as_prompt(row, formatter, sides) if prompt is None else _drop_repeated_prompt(prompt, sides)
    )
    if prompt is None:
        return None, [with_context(row, side) for side in sides], False
    if isinstance(prompt, list):
        (first, chosen), (second, rejected) = (split_chat(prompt, _as_answer(side)) for side in sides)
        if prompt not in (first, second) and roles_and_texts(first) != roles_and_texts(second):
            raise RowError(
                "has different turns before the answer in `chosen` and in `rejected`. Make them the same."
            )
        prompt, sides = second if first == prompt else first, [chosen, rejected]
    elif isinstance(sides[0], str):
        prompt, texts = split_text(prompt, list(map(str, sides)), formatter.bos_token)
        sides = [*texts]
    prompt = with_context(row, prompt)
    return prompt, [joined(prompt, side) for side in sides], continues(prompt, sides[0])


def _as_answer(side: Content) -> list[Message]:
    return [{"role": "assistant", "content": side}] if isinstance(side, str) else side


def _chat_as_prompt(row: Row, formatter: ChatFormatter, sides: list[Content]) -> Content | None:
    """Reads the prompt of a ShareGPT pair from `conversations`, which may end in a copy of one answer."""
    name = next((name for name in CHAT_COLUMNS if filled_cell(row, name)), None)
    if not name or all(map(_has_user_turn, sides)):
        return None
    chat = formatter.read(row, name)
    if isinstance(chat, str) or not ends_in_answer(chat):
        return chat
    for answer in map(_as_answer, sides):
        if len(chat) > len(answer) and roles_and_texts(chat[-len(answer) :]) == roles_and_texts(answer):
            return chat[: -len(answer)]
    questions = [text_of(message) for message in chat if message["role"] == "user"]
    if all(isinstance(side, str) and has_lines(side, text) for side in sides for text in questions):
        return None
    raise RowError(
        f"has no `prompt`, and its `{name}` ends in an answer that is neither chosen nor rejected. "
        "Remove that answer, or add a `prompt`."
    )


def _drop_repeated_prompt(prompt: Content, sides: list[Content]) -> Content | None:
    if not (isinstance(prompt, str) and all(map(_has_user_turn, sides))):
        return prompt
    # In UltraFeedback, the prompt's text only repeats a message that both chats have.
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
    # Each side keeps at least one item as its answer, even if it is a prefix of the other.
    length = common_prefix_length(chosen[:-1], rejected[:-1])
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
