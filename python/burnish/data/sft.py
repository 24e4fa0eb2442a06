"""Rows for supervised fine-tuning: text, chats, prompts with completions, or token ids."""

from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any

from burnish.data.chat import Writer
from burnish.data.messages import CHAT_COLUMNS, joined, template_options
from burnish.data.packing import Marked, packed
from burnish.data.rows import (
    Row,
    RowError,
    Rows,
    Tally,
    as_rows,
    cell,
    column_advice,
    find_column,
    is_stream,
    numbered,
    token_ids,
)
from burnish.data.storage import Examples, keep, shuffled
from burnish.data.tokens import PROMPT_CHANGES, Piece, encode_rows, shared_length, trainable, truncated
from burnish.errors import BurnishError

IGNORED_LABEL = -100


def sft_dataset(
    dataset: Any,
    tokenizer: Any,
    args: Any,
    formatting_func: Callable[[Any], str] | None = None,
    *,
    evaluation: bool = False,
    context_length: int | None = None,
    vocab_size: int | None = None,
    now: datetime | None = None,
) -> Examples:
    rows = as_rows(dataset)
    packing = args.eval_packing if evaluation and args.eval_packing is not None else args.packing
    if packing and args.max_length is None:
        raise BurnishError("packing fills rows of max_length tokens, so max_length cannot be None.")
    reader = _Reader(rows, tokenizer, args, formatting_func, packing)
    streaming = is_stream(rows)
    if packing:
        sequences = keep(reader.sequences, streaming=streaming)
        if args.shuffle_dataset:
            sequences = shuffled(sequences, args.seed)
        examples = keep(
            lambda: packed(sequences, args.max_length, args.packing_strategy), streaming=streaming
        )
    else:
        examples = keep(
            lambda: (([trainable(*each)], 0.0) for each in reader.sequences()), streaming=streaming
        )
    return Examples(examples, args.seed if args.shuffle_dataset else None)


class _Reader:
    """Makes each row one marked sequence, cut to the length that the options allow."""

    def __init__(
        self,
        rows: Rows,
        tokenizer: Any,
        args: Any,
        formatting_func: Callable[[Any], str] | None,
        packing: bool,
    ) -> None:
        self._rows = rows
        self._tokenizer = tokenizer
        self._args = args
        self._format = formatting_func
        self._packing = packing
        self._tally = Tally(rows)
        self._writer = Writer(tokenizer, self._tally.add)

    def sequences(self) -> Iterator[Marked]:
        for _, pieces in encode_rows(numbered(self._rows), self._tokenizer, self._write, self._tally):
            (ids, marks), *prompts = pieces
            marks = marks or [1] * len(ids)
            for prompt, _ in prompts:
                length = shared_length(prompt, ids)
                if length < len(prompt):
                    self._tally.add(PROMPT_CHANGES)
                marks = [0] * length + marks[length:]
            yield from self._fitted(ids, marks)
        self._tally.announce()

    def _fitted(self, ids: list[int], marks: list[int]) -> Iterator[Marked]:
        limit = self._args.max_length
        cuts = not self._packing or self._args.packing_strategy == "bfd"
        too_long = cuts and limit is not None and len(ids) > limit
        if too_long:
            ids, marks = truncated(
                ids, marks, limit, "keep_start" if self._packing else self._args.truncation_mode
            )
        if limit is not None and not self._packing and not any(marks):
            self._tally.add(f"dropped, with nothing to learn within max_length={limit} tokens.")
            return
        if too_long:
            self._tally.add(f"cut to max_length={limit} tokens.")
        if not any(marks[1:]):
            self._tally.add("nothing to learn, since no token is trained on.")
        yield ids, marks

    def _write(self, row: Row) -> list[Piece]:
        """The whole sequence, and then its prompt if that is left out of the loss."""
        if cell(row, "input_ids") is not None:
            return [self._pretokenised(row)]
        if self._format is not None:
            return [self._whole(self._formatted(row, self._format), {})]
        if cell(row, "prompt") is not None and find_column(row, "completion"):
            return self._prompt_and_completion(row)
        for name in (*CHAT_COLUMNS, self._args.dataset_text_field):
            if cell(row, name) is not None:
                content = self._writer.read(row, name)
                return [self._whole(content, {} if isinstance(content, str) else template_options(row))]
        if find_column(row, "prompt") or find_column(row, "completion"):
            return self._prompt_and_completion(row)
        raise RowError(
            f"has nothing in `{self._args.dataset_text_field}`, `messages`, `prompt` and `completion`, or "
            f"`input_ids`. {column_advice(row)}"
        )

    def _whole(self, content: Any, options: dict[str, Any]) -> Piece:
        return self._writer.whole(content, options, mark_assistant=self._args.assistant_only_loss)

    def _prompt_and_completion(self, row: Row) -> list[Piece]:
        prompt, options = self._writer.read(row, "prompt"), template_options(row)
        whole = self._whole(joined(prompt, self._writer.read(row, "completion")), options)
        if self._args.completion_only_loss is False:
            return [whole]
        return [whole, self._writer.prompt(prompt, options, mark_assistant=self._args.assistant_only_loss)]

    def _completion_only(self, row: Row) -> bool:
        chosen = self._args.completion_only_loss
        return bool(
            find_column(row, "prompt") and find_column(row, "completion") if chosen is None else chosen
        )

    def _formatted(self, row: Row, formatting_func: Callable[[Any], str]) -> str:
        if self._completion_only(row):
            raise BurnishError(
                "formatting_func makes one text of a row, so its completion cannot be told from its prompt. "
                "Set completion_only_loss=False, or leave out formatting_func."
            )
        try:
            text = formatting_func(row)
        except Exception as error:
            raise RowError(f"made formatting_func raise {type(error).__name__}: {error}") from error
        if not isinstance(text, str):
            raise RowError(f"made formatting_func return a {type(text).__name__}. It must return one string.")
        return text

    def _pretokenised(self, row: Row) -> Marked:
        ids = token_ids(row, "input_ids")
        if (labels := _per_token(row, "labels", len(ids))) is not None:
            if any(label not in (token, IGNORED_LABEL) for token, label in zip(ids, labels, strict=True)):
                raise RowError(
                    "has `labels` that differ from its `input_ids`. Each must be its token, or -100."
                )
            masks = [[label != IGNORED_LABEL for label in labels]]
        else:
            names = ["assistant_masks", *(["completion_mask"] if self._completion_only(row) else [])]
            masks = [mask for name in names if (mask := _per_token(row, name, len(ids)))]
        return ids, [int(all(bits)) for _, *bits in zip(ids, *masks, strict=True)]


def _per_token(row: Row, name: str, length: int) -> list[Any] | None:
    values = cell(row, name)
    if values is not None and (not isinstance(values, list) or len(values) != length):
        raise RowError(f"needs one value in `{name}` for each of its {length} `input_ids`.")
    return values
