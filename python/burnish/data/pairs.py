"""Tokenises pairs of a chosen and a rejected answer, for DPO, ORPO, CPO and reward models."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from burnish.data.chat import ChatFormatter, has_untrained_message
from burnish.data.context import has_lines, template_options, with_context
from burnish.data.encoder import RowEncoder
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
    cell,
    filled_cell,
    find_column,
    locate_row_errors,
    required_cell,
)
from burnish.data.storage import Examples, StoredExample, Tokens, stored_example
from burnish.data.tokenized import IGNORED_LABEL, read_ids
from burnish.data.tokens import (
    PROMPT_CHANGES,
    TokenizerInput,
    common_prefix_length,
    mask_first_token,
    truncated,
    without_padding,
)
from burnish.data.unsupported import refuse_random_transform

SIDES = ("chosen", "rejected")
# TRL has had these names for the ids of a reward pair's side, and for their attention mask.
_TOKENIZED_COLUMNS = {
    "{}_ids": "{}_attention_mask",
    "{}_input_ids": "{}_attention_mask",
    "input_ids_{}": "attention_mask_{}",
}


def preference_dataset(dataset: Any, tokenizer: Any, args: Any, **options: Any) -> Examples:
    """Tokenises pairs: chosen then rejected, each as the prompt and its answer with a loss mask."""
    return _PreferenceEncoder(dataset, tokenizer, args, **options).build()


def reward_dataset(dataset: Any, tokenizer: Any, args: Any, **options: Any) -> Examples:
    """Tokenises reward pairs: chosen then rejected, each ending at the scored token, and the margin."""
    return _RewardEncoder(dataset, tokenizer, args, **options).build()


class _PairEncoder(RowEncoder):
    def build(self) -> Examples:
        refuse_random_transform(self.rows)
        return Examples(self.materialize(self.examples))

    def examples(self, rows: Iterable[tuple[int, Row]]) -> Iterator[StoredExample]:
        raise NotImplementedError

    def check_pair(self, row: Row, sides: list[Tokens]) -> None:
        lengths = [len(ids) for ids, _ in sides]
        self.check_fits(max(lengths))
        self.check_length_column(row, sum(lengths))
        if sides[0] == sides[1]:
            self.warnings.add("nothing to learn, since the tokens of chosen and rejected are the same.")


class AnswerEncoder(RowEncoder):
    """Tokenises rows of a prompt and some answers to it, and cuts them to length."""

    def format_answers(self, row: Row, columns: Sequence[str]) -> list[TokenizerInput]:
        if cell(row, "prompt_ids") is not None and cell(row, f"{columns[0]}_ids") is not None:
            start = read_ids(row, "prompt_ids", self.vocab_size) if cell(row, "prompt_ids") else []
            answers = [read_ids(row, f"{column}_ids", self.vocab_size) for column in columns]
            return [(start + answer, None) for answer in ([], *answers)]
        prompt, sequences, continues_answer = _read_answers(row, self.formatter, columns)
        if prompt is None:
            prompt = _shared_start(sequences[0], sequences[-1])
            if not prompt:
                self.warnings.add("there is no `prompt`, and chosen and rejected do not begin alike.")
        if any(has_untrained_message(each[len(prompt) - continues_answer :]) for each in sequences):
            raise RowError(
                f"has a message of weight 0 in an answer, but {self.args.kind.upper()} scores whole answers. "
                "Remove the weight."
            )
        options = template_options(row, prompt)
        first = self.formatter.format_prompt(prompt, options, may_continue=continues_answer)
        return [first, *(self.formatter.format_complete(each, options) for each in sequences)]

    def encode_answers(
        self, rows: Iterable[tuple[int, Row]]
    ) -> Iterator[tuple[Row, list[int], list[list[int]]]]:
        """Yields each row with the ids of its prompt, and of that prompt followed by each answer."""
        limit = self.args.max_length
        needs_end = self.args.max_prompt_length or (
            limit is not None and self.args.truncation_mode == "keep_end"
        )
        needed = None if needs_end else limit or self.context_length
        for row, encoded in self.encode(rows, needed):
            prompt, *sequences = (ids for ids, _ in encoded)
            length = min(common_prefix_length(prompt, ids) for ids in sequences)
            if length < min(len(prompt), needed or len(prompt)) and find_column(row, "prompt"):
                self.warnings.add(PROMPT_CHANGES)
            yield row, prompt, sequences

    def cut(self, prompt: list[int], sequences: list[list[int]]) -> list[Tokens] | None:
        """Returns the sequences within the limits, with masks of their answers, or None to drop the row."""
        warn, limit, mode = self.warnings.add, self.args.max_length, self.args.truncation_mode
        max_prompt, max_answer = self.args.max_prompt_length, self.args.max_completion_length
        if self.args.kind != "dpo":
            is_too_long = limit is not None and max(map(len, sequences)) > limit
            max_prompt, max_answer = max_prompt if is_too_long else None, None
        length = min(common_prefix_length(prompt, ids) for ids in sequences)
        if (excess := length - (max_prompt or length)) > 0:
            warn(f"the prompt is cut to max_prompt_length={max_prompt} tokens.")
            length, sequences = length - excess, [ids[excess:] for ids in sequences]
        if max_answer and max(map(len, sequences)) > length + max_answer:
            warn(f"an answer is cut to max_completion_length={max_answer} tokens.")
            sequences = [ids[: length + max_answer] for ids in sequences]
        if limit is not None and length >= limit and mode == "keep_start":
            self.warnings.drop(f"since the prompt alone fills max_length={limit} tokens")
            return None
        if limit is not None and max(map(len, sequences)) > limit:
            warn(f"cut to max_length={limit} tokens.")
        masked = [(ids, [0] * length + [1] * (len(ids) - length)) for ids in sequences]
        sides = [mask_first_token(*truncated(*each, limit, mode)) for each in masked]
        if self.cuts_images(*(ids for ids, _ in sides)):
            self.warnings.drop("since max_length or max_prompt_length would cut its images")
            return None
        return sides


class _PreferenceEncoder(_PairEncoder, AnswerEncoder):
    kind = "dpo"

    def format_row(self, row: Row) -> list[TokenizerInput]:
        if self.args.kind != "dpo" and cell(row, "chosen_labels") is not None:
            return _read_labelled_pair(row, self.vocab_size)
        return self.format_answers(row, SIDES)

    def examples(self, rows: Iterable[tuple[int, Row]]) -> Iterator[StoredExample]:
        for row, prompt, sequences in self.encode_answers(rows):
            if self.images_id and self.args.kind == "orpo":
                raise self.error("has images, but ORPO's loss covers the prompt's tokens. Use CPO or DPO.")
            if sides := self.cut(prompt, sequences):
                self.check_pair(row, sides)
                yield stored_example(sides, self.images_id)


class _RewardEncoder(_PairEncoder):
    kind = "reward"

    def format_row(self, row: Row) -> list[TokenizerInput]:
        for column, mask in _TOKENIZED_COLUMNS.items():
            if find_column(row, column.format("chosen")):
                names = ("prompt", *SIDES) if cell(row, column.format("prompt")) is not None else SIDES
                ids = {
                    name: read_ids(row, column.format(name), self.vocab_size, mask.format(name))
                    for name in names
                }
                prompt = ids.pop("prompt", [])
                start = [] if all(each[: len(prompt)] == prompt for each in ids.values()) else prompt
                return [(start + each, None) for each in ids.values()]
        _, sequences, _ = _read_answers(row, self.formatter, SIDES)
        return [self.formatter.format_complete(each, template_options(row, each)) for each in sequences]

    def examples(self, rows: Iterable[tuple[int, Row]]) -> Iterator[StoredExample]:
        limit = self.args.max_length
        for row, sides in self.encode(rows, limit or self.context_length):
            if limit is not None and any(len(ids) > limit for ids, _ in sides):
                self.warnings.drop(f"being longer than max_length={limit} tokens")
                continue
            scored: list[Tokens] = [(without_padding(ids, self.tokenizer), None) for ids, _ in sides]
            self.check_pair(row, scored)
            with locate_row_errors(self.warnings.row):
                margin = _margin(row)
            yield scored, margin


def _read_labelled_pair(row: Row, vocab_size: int | None) -> list[TokenizerInput]:
    """Reads a prepared row of ORPO's or CPO's, whose labels say where its prompt ends."""
    sides = [read_ids(row, f"{side}_input_ids", vocab_size, f"{side}_attention_mask") for side in SIDES]
    labels = [list(required_cell(row, f"{side}_labels")) for side in SIDES]
    prompt = sides[0][: labels[0].count(IGNORED_LABEL)]
    for ids, given in zip(sides, labels, strict=True):
        if ids[: len(prompt)] != prompt or given != [IGNORED_LABEL] * len(prompt) + ids[len(prompt) :]:
            raise RowError(
                f"needs `chosen_labels` and `rejected_labels` that are {IGNORED_LABEL} on a prompt that both "
                "sides share, and equal the input ids after it. truncation_mode keep_end may have cut the "
                "prompt differently for each side. Give the pair as text instead."
            )
    return [(ids, None) for ids in (prompt, *sides)]


def _read_answers(
    row: Row, formatter: ChatFormatter, columns: Sequence[str]
) -> tuple[Content | None, list[Content], bool]:
    """Returns any explicit prompt, each full sequence, and whether the prompt starts the answers."""
    prompt = formatter.read(row, "prompt") if find_column(row, "prompt") else None
    sides = [formatter.read_answer(row, side, prompt) for side in columns]
    joined(sides[0], sides[-1])
    prompt = (
        _chat_as_prompt(row, formatter, sides) if prompt is None else _drop_repeated_prompt(prompt, sides)
    )
    if prompt is None:
        return None, [with_context(row, side) for side in sides], False
    if isinstance(prompt, list):
        splits = [split_chat(prompt, _as_answer(side)) for side in sides]
        first, second = splits[0][0], splits[-1][0]
        if prompt not in (first, second) and roles_and_texts(first) != roles_and_texts(second):
            raise RowError(
                "has different turns before the answer in `chosen` and in `rejected`. Make them the same."
            )
        prompt, sides = second if first == prompt else first, [answer for _, answer in splits]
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
    compact = "".join(prompt.split())
    if not any(compact in text or (text and text in compact) for text in texts):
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
