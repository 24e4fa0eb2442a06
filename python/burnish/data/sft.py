"""Tokenises and packs rows for SFT: text, chats, prompts with completions, or token ids."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, starmap
from typing import Any

from burnish.data.chat import has_untrained_message
from burnish.data.context import template_options, with_context
from burnish.data.derived import derive
from burnish.data.encoder import RowEncoder
from burnish.data.messages import CHAT_COLUMNS, Content, continues, joined, split_chat, split_text
from burnish.data.rows import (
    Row,
    RowError,
    batches,
    cell,
    column_advice,
    enumerate_rows,
    find_column,
    is_stream,
    locate_row_errors,
)
from burnish.data.storage import (
    DiskList,
    Examples,
    LazyList,
    MaskedTokens,
    StoredExample,
    Tokens,
    stored_example,
)
from burnish.data.tokenized import has_loss_mask, read_sequences
from burnish.data.tokens import (
    PROMPT_CHANGES,
    TokenizerInput,
    common_prefix_length,
    mask_first_token,
    truncated,
)
from burnish.data.unsupported import refuse_random_transform
from burnish.errors import BurnishError
from burnish.logs.progress import counted, task

# TRL packs this many rows at a time, and the rows that share a bin depend on it.
PACKING_ROWS = 1000


def sft_dataset(
    dataset: Any,
    tokenizer: Any,
    args: Any,
    formatting_func: Callable[[Any], str] | None = None,
    *,
    evaluation: bool = False,
    **options: Any,
) -> Examples:
    """Builds the SFT dataset. `options` are those of `RowEncoder`."""
    encoder = _SFTEncoder(dataset, tokenizer, args, formatting_func, evaluation, options)
    if encoder.unprepared and not is_stream(encoder.rows):
        return _LazyExamples(encoder)
    refuse_random_transform(encoder.rows, ', or set dataset_kwargs={"skip_prepare_dataset": True}')
    if encoder.packing:
        sequences = encoder.materialize(lambda rows: chain.from_iterable(encoder.read(rows)))
        settings = (args.max_length, args.packing_strategy, encoder.context_length)
        examples = derive(
            "Packing", sequences, args.seed if args.shuffle_dataset else None, _packed, *settings
        )
    else:
        examples = encoder.materialize(encoder.examples)
    return Examples(examples, args.seed if args.shuffle_dataset and not encoder.unprepared else None)


class _LazyExamples(Examples):
    """Reads a row each time it is used, for skip_prepare_dataset, so that a transform can augment it."""

    def __init__(self, encoder: "_SFTEncoder") -> None:
        rows, checked = encoder.rows, encoder.materialize(encoder.examples)
        encoder.formatted_texts = None
        super().__init__(checked)
        self._items = LazyList(
            range(len(rows)), lambda at: encoder.example(next(encoder.read([(at, rows[at])])))
        )
        # Rows that differ on each read can be fingerprinted only by their number.
        if not checked.file.is_reopened or encoder.has_formatting_func:
            with task("Checking whether the rows are random", len(rows)) as progress:
                again = encoder.examples(counted(enumerate_rows(rows), progress))
                if any(example != checked[at] for at, example in enumerate(again)):
                    self._fingerprint = f"{len(rows)} random rows"


class _SFTEncoder(RowEncoder):
    """Turns each row into token sequences with loss masks, truncated as the options say."""

    kind = "sft"
    not_in_key = (*RowEncoder.not_in_key, "_format")  # `formatted_texts` stands for it.

    def __init__(
        self, dataset: Any, tokenizer: Any, args: Any, formatting_func: Any, evaluation: bool, options: Any
    ) -> None:
        super().__init__(dataset, tokenizer, args, **options)
        self.unprepared = bool((args.dataset_kwargs or {}).get("skip_prepare_dataset"))
        packing = args.eval_packing if evaluation and args.eval_packing is not None else args.packing
        self.packing = packing and not self.unprepared
        if self.packing and args.max_length is None:
            raise BurnishError("packing fills rows of max_length tokens, so max_length cannot be None.")
        self._format, self.has_formatting_func = formatting_func, formatting_func is not None
        self.formatted_texts: DiskList[str | None] | None = None
        self._cuts = not self.packing or args.packing_strategy == "bfd"
        self._mode = "keep_start" if self.packing else args.truncation_mode

    def example(self, sequences: list[MaskedTokens]) -> StoredExample:
        """Takes what `read` last yielded."""
        return stored_example(
            [mask_first_token(ids, self.formatter.trained(ids, mask)) for ids, mask in sequences],
            self.images_id,
        )

    def examples(self, rows: Iterable[tuple[int, Row]]) -> Iterator[StoredExample]:
        return map(self.example, self.read(rows))

    def call_user_code(self) -> None:
        def text_of(index: int, row: Row) -> str | None:
            with locate_row_errors(index):
                return (
                    self._formatted(self.formatter.text_row(row)) if cell(row, "input_ids") is None else None
                )

        if self.has_formatting_func:
            with task("Calling formatting_func", len(self.rows)) as progress:
                self.formatted_texts = DiskList(
                    starmap(text_of, counted(enumerate_rows(self.rows), progress))
                )

    def read(self, rows: Iterable[tuple[int, Row]]) -> Iterator[list[MaskedTokens]]:
        limit = self.args.max_length
        needs_end = not self._cuts or (limit is not None and self._mode == "keep_end")
        needed = None if needs_end else limit or self.context_length
        for row, pieces in self.encode(rows, needed):
            is_tokenized = cell(row, "input_ids") is not None
            texts = pieces if is_tokenized else pieces[:1]
            whole = [(ids, loss_mask or [1] * len(ids)) for ids, loss_mask in texts]
            for prompt, _ in pieces[len(whole) :]:
                ids, loss_mask = whole[0]
                length = common_prefix_length(prompt, ids)
                if length < min(len(prompt), needed or len(prompt)):
                    self.warnings.add(PROMPT_CHANGES)
                loss_mask[:length] = [0] * length
            sequences = self._truncate(whole, None if self.unprepared and is_tokenized else limit)
            if sequences:
                self.check_length_column(row, _length(sequences), _length(whole))
                yield sequences

    def _truncate(self, sequences: list[MaskedTokens], limit: int | None) -> list[MaskedTokens]:
        if self.packing and self.images_id:
            raise self.error("has images, which cannot be packed. Turn off packing.")
        if self.packing:
            kept = [truncated(*each, limit, self._mode) for each in sequences] if self._cuts else sequences
        else:
            kept = _cut(sequences, limit, self._mode)
        if self.cuts_images(kept[0][0]):
            self.warnings.drop(f"since max_length={limit} would cut its images")
            return []
        may_drop = limit is not None and not self.packing and not self.unprepared
        if may_drop and not any(any(loss_mask) for _, loss_mask in kept):
            self.warnings.drop(f"with nothing to learn within max_length={limit} tokens")
            return []
        if kept != sequences:
            self.warnings.add(f"cut to max_length={limit} tokens.")
        if not any(any(loss_mask[1:]) for _, loss_mask in kept):
            self.warnings.add("nothing to learn, since no token is trained on.")
        if self._cuts:
            self.check_fits(max(len(ids) for ids, _ in kept))
        return kept

    def format_row(self, row: Row) -> list[TokenizerInput]:
        """Returns a tokenised row's sequences, or the full text and any prompt that is not trained on."""
        args = self.args
        if cell(row, "input_ids") is not None:
            return list(self._tokenized(row))
        if self._format is not None:
            stored = self.formatted_texts
            text = self._formatted(row) if stored is None else str(stored[self.warnings.row])
            return [self.formatter.format_complete(text, {}, assistant_only=args.assistant_only_loss)]
        name = self._column(row)
        content = self.formatter.read(row, name)
        if name == "prompt" != args.dataset_text_field:
            content, answer = self._with_completion(row, content)
            content = with_context(row, content)
            whole = joined(content, answer)
        else:
            answer, whole = None, with_context(row, content)
        options = (getattr(args, "chat_template_kwargs", None) or {}) | template_options(row, whole)
        with_mask = args.assistant_only_loss or has_untrained_message(whole)
        assistant_only = args.assistant_only_loss
        full = self.formatter.format_complete(
            whole, options, assistant_only=assistant_only, with_mask=with_mask
        )
        if answer is None or args.completion_only_loss is False:
            return [full]
        is_open = continues(content, answer)
        return [
            full,
            self.formatter.format_prompt(content, options, may_continue=is_open, with_mask=with_mask),
        ]

    def _with_completion(self, row: Row, prompt: Content) -> tuple[Content, Content]:
        if isinstance(prompt, list):
            answer = self.formatter.read_answer(row, "completion", prompt)
            return split_chat(prompt, answer) if isinstance(answer, list) else (prompt, answer)
        answer = self.formatter.read(row, "completion")
        if isinstance(answer, str):
            prompt, [answer] = split_text(prompt, [answer], self.formatter.bos_token)
            if prompt.strip() and answer.startswith(prompt):
                self.warnings.add("the completion begins with its prompt, so the model learns to repeat it.")
        return prompt, answer

    def _column(self, row: Row) -> str:
        """Returns the column to train on, or `prompt` for a prompt with its completion."""
        field = self.args.dataset_text_field
        if field not in ("text", "") and not find_column(row, field):
            raise RowError(f"has no `{field}`, which dataset_text_field names. {column_advice(row)}")
        if field != "text" and cell(row, field) is not None:
            return str(field)
        if cell(row, "prompt") is not None and find_column(row, "completion"):
            return "prompt"
        order = (
            (*CHAT_COLUMNS, field) if self.args.assistant_only_loss else ("messages", field, "conversations")
        )
        for name in order:
            if cell(row, name) is not None:
                return str(name)
        if find_column(row, "prompt") or find_column(row, "completion"):
            return "prompt"
        raise RowError(
            f"has nothing in `{field}`, `messages`, `prompt` and `completion`, or `input_ids`. "
            f"{column_advice(row)}"
        )

    def _formatted(self, row: Row) -> str:
        chosen = self.args.completion_only_loss
        if find_column(row, "prompt") and find_column(row, "completion") if chosen is None else chosen:
            raise BurnishError(
                "formatting_func makes one text of a row, so its completion cannot be separated from its "
                "prompt. Set completion_only_loss=False, or leave out formatting_func."
            )
        try:
            text = self._format(row)
        except Exception as error:
            raise RowError(f"made formatting_func raise {type(error).__name__}: {error}") from error
        if not isinstance(text, str):
            raise RowError(f"made formatting_func return a {type(text).__name__}. It must return one string.")
        return "".join([text])  # A subclass of str, such as numpy's, cannot be stored.

    def _tokenized(self, row: Row) -> list[MaskedTokens]:
        if self._format is not None:
            raise RowError("has `input_ids`, so formatting_func would not be used. Remove one of them.")
        if self.args.assistant_only_loss and not has_loss_mask(row):
            raise RowError(
                "has `input_ids` but no `assistant_masks` or `labels`, which assistant_only_loss needs."
            )
        return read_sequences(
            row, self.vocab_size, completion_mask=self.args.completion_only_loss is not False
        )


def _length(sequences: list[MaskedTokens]) -> int:
    return sum(len(ids) for ids, _ in sequences)


def _cut(sequences: list[MaskedTokens], limit: int | None, mode: str) -> list[MaskedTokens]:
    """Keeps the first or the last `limit` tokens of a row's sequences."""
    if limit is None or _length(sequences) <= limit:
        return sequences
    step, kept = -1 if mode == "keep_end" else 1, []
    for sequence in sequences[::step]:
        if limit > 0:
            kept.append(truncated(*sequence, limit, mode))
            limit -= len(sequence[0])
    return kept[::step]


def _packed(
    sequences: Iterable[MaskedTokens], capacity: int, strategy: str, context_length: int | None
) -> Iterator[StoredExample]:
    for batch in batches(sequences, PACKING_ROWS):
        bins = _wrapped(batch, capacity) if strategy == "wrapped" else _best_fit(batch, capacity)
        if context_length and any(len(ids) > context_length for contents in bins for ids, _ in contents):
            raise BurnishError(
                f"Packing makes sequences longer than the model's {context_length:,} positions. "
                f"Set max_length to {context_length} or less."
            )
        yield from ((contents, 0.0) for contents in bins)


def _split(ids: list[int], loss_mask: list[int], capacity: int) -> list[Tokens]:
    parts = (slice(start, start + capacity) for start in range(0, len(ids), capacity))
    return [mask_first_token(ids[part], loss_mask[part]) for part in parts]


def _wrapped(batch: list[MaskedTokens], capacity: int) -> list[list[Tokens]]:
    ids, loss_mask = (list(chain.from_iterable(column)) for column in zip(*batch, strict=True))
    return [[part] for part in _split(ids, loss_mask, capacity)]


def _best_fit(batch: list[MaskedTokens], capacity: int) -> list[list[Tokens]]:
    from burnish import _engine

    parts = [part for ids, loss_mask in batch for part in _split(ids, loss_mask, capacity)]
    bins = _engine.best_fit_bins([len(ids) for ids, _ in parts], capacity)
    return [[parts[index] for index in indices] for indices in bins]
