"""Measures a model's loss on each row of an SFT dataset, as an SFT trainer's evaluation does."""

import dataclasses
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

from burnish import data
from burnish.configs import SFTConfig
from burnish.data.messages import CHAT_COLUMNS
from burnish.data.rows import Row, Rows, cell
from burnish.errors import BurnishError
from burnish.evaluation.results import Evaluation, RowLoss
from burnish.logs.display import prompt_progress
from burnish.models import LoadOptions, ModelSource, load_model
from burnish.models.tokens import load_processor, load_tokenizer, tokenizer_of
from burnish.notices import notice


def is_sft_row(row: Row, text_field: str) -> bool:
    return any(cell(row, name) is not None for name in ("completion", *CHAT_COLUMNS, text_field, "input_ids"))


class LossMeter:
    """A model and the rows as its tokenizer encodes them. It holds the weights only while it measures.

    `chat_template` serves a model that has none, such as the base of a chat model.
    """

    def __init__(
        self, source: ModelSource, rows: Rows, config: SFTConfig, chat_template: str | None = None
    ) -> None:
        self._source, self._config = source, config
        self._images = images = load_processor(source)
        self.tokenizer = tokenizer = tokenizer_of(
            (images and images.processor) or load_tokenizer(source, config.trust_remote_code)
        )
        if chat_template and not tokenizer.chat_template:
            notice(f"{source.name!r} has no chat template, so its loss on chats uses the other model's")
            tokenizer.chat_template = chat_template
        self.rows = data.sft_dataset(
            rows,
            tokenizer,
            config,
            evaluation=True,
            context_length=source.context_length,
            vocab_size=max(source.text_config.vocab_size, len(tokenizer)),
            images=images,
        )

    def measure(self) -> list[RowLoss]:
        config = self._config
        load_options = LoadOptions(
            use_cpu=config.use_cpu,
            bf16=config.bf16,
            use_fused_kernels=config.use_fused_kernels,
            trainable=False,
            router_aux_loss_coef=0,
            images=self._images,
        )
        model = load_model(self._source.copied(), load_options, tokens=len(self.tokenizer))
        options, size = json.dumps(config.engine_options()), config.per_device_eval_batch_size
        losses: list[RowLoss] = []
        with prompt_progress(self._source.name, self.rows.size()) as show:
            for _, examples in fetch_batches(self.rows, size):
                sequences = [each for row in examples for each in row.sequences]
                counts = [sum(sum(each.loss_mask[1:]) for each in row.sequences) for row in examples]
                log_probs = model.engine.log_probs(sequences, options).cpu().double()
                if not log_probs.isfinite().all():
                    raise BurnishError(f"The loss of {self._source.name!r} is not finite. Check its weights.")
                losses += [
                    RowLoss(-row.mean().item() if len(row) else 0, len(row))
                    for row in log_probs.split(counts)
                ]
                show(len(losses))
        return losses


def loss_meters(sources: Sequence[ModelSource], rows: Rows, config: SFTConfig) -> list[LossMeter]:
    first = LossMeter(sources[0], rows, config)
    return [first, *(LossMeter(each, rows, config, first.tokenizer.chat_template) for each in sources[1:])]


def with_losses(result: Evaluation, meters: Sequence[LossMeter]) -> Evaluation:
    """`meters` are the model's, and any baseline's."""
    losses, *others = (meter.measure() for meter in meters)
    if not others:
        return dataclasses.replace(result, losses=losses)
    is_same = meters[0].rows.fingerprint() == meters[1].rows.fingerprint()
    is_same &= [row.tokens for row in losses] == [row.tokens for row in others[0]]
    if not is_same:
        notice("the two models turn the rows into different tokens, so their losses cannot be compared")
    return dataclasses.replace(result, losses=losses, baseline_losses=others[0], has_same_tokens=is_same)


def fetch_batches(dataset: Any, size: int) -> Iterator[tuple[list[int], list[Any]]]:
    """Yields the numbers and the examples of all the rows of one of the engine's datasets."""
    total = dataset.size()
    for start in itertools.count(0, size):
        rows = list(range(start, start + size if total is None else min(start + size, total)))
        examples = list(dataset.fetch(rows)) if rows else []
        if examples:
            yield rows[: len(examples)], examples
        if len(examples) < size:
            return
