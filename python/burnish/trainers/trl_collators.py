"""TRL's collator classes, for scripts that wrap or extend one. A trainer that is given none is faster."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch

from burnish.data.rows import Row
from burnish.data.tokenized import IGNORED_LABEL
from burnish.errors import BurnishError
from burnish.notices import notice
from burnish.trainers.collators import FORMATS, Batch, DefaultCollator


@dataclass
class _PaddingCollator:
    pad_token_id: int
    _: KW_ONLY
    pad_to_multiple_of: int | None = None
    return_tensors: str = "pt"

    def __call__(self, rows: Sequence[Row]) -> Batch:
        if self.return_tensors != "pt":
            raise BurnishError(f"return_tensors must be 'pt', but is {self.return_tensors!r}.")
        return self.torch_call(rows)

    def torch_call(self, examples: Sequence[Row]) -> Batch:
        batch = self._collate(examples)
        return batch | {name: self._widened(name, each) for name, each in batch.items() if each.dim() == 2}

    def _widened(self, name: str, values: torch.Tensor) -> torch.Tensor:
        padding = {"input_ids": self.pad_token_id, "labels": IGNORED_LABEL}.get(name.removeprefix("KL_"), 0)
        more = -values.shape[1] % (self.pad_to_multiple_of or 1)
        return torch.nn.functional.pad(values, (0, more), value=padding)

    def _collate(self, rows: Sequence[Row]) -> Batch:
        raise NotImplementedError


@dataclass(kw_only=True)
class DataCollatorForLanguageModeling(_PaddingCollator):
    """Pads SFT's `input_ids`, and its `labels`, which default to those."""

    padding_free: bool = False

    def __post_init__(self) -> None:
        if self.padding_free:
            raise BurnishError("For batches with no padding, give no data_collator. The engine never pads.")

    def _collate(self, rows: Sequence[Row]) -> Batch:
        return FORMATS["sft"].collate(rows, self.pad_token_id)


@dataclass(kw_only=True)
class DataCollatorForPreference(_PaddingCollator):
    """Pads the pairs of DPO, which have `prompt_ids`, or those of a reward model."""

    max_length: int | None = None
    truncation_mode: str = "keep_start"

    def __post_init__(self) -> None:
        if self.truncation_mode not in ("keep_start", "keep_end"):
            raise BurnishError(f"truncation_mode is keep_start or keep_end, not {self.truncation_mode!r}.")

    def _collate(self, rows: Sequence[Row]) -> Batch:
        batch = FORMATS["dpo" if "prompt_ids" in rows[0] else "reward"].collate(rows, self.pad_token_id)
        if not self.max_length:
            return batch
        excess = (batch["attention_mask"].sum(1, keepdim=True) - self.max_length).clamp(min=0)
        kept = torch.arange(min(self.max_length, batch["input_ids"].shape[1]))
        kept = kept + excess * (self.truncation_mode == "keep_end")
        return batch | {name: values.gather(1, kept) for name, values in batch.items() if values.dim() == 2}


@dataclass(kw_only=True)
class DataCollatorForUnpairedPreference(_PaddingCollator):
    """Pads KTO's rows. Their `KL_completion_ids` give the batch a second set of entries, prefixed `KL_`."""

    max_length: int | None = None

    def _collate(self, rows: Sequence[Row]) -> Batch:
        batch = FORMATS["kto"].collate(rows, self.pad_token_id)
        return batch | {name: each[:, : self.max_length] for name, each in batch.items() if each.dim() == 2}


@dataclass
class DataCollatorForCompletionOnlyLM:
    """Trains on what follows the last `response_template`.

    With an `instruction_template`, it trains on each response up to the next instruction.
    """

    response_template: str | list[int]
    instruction_template: str | list[int] | None = None
    tokenizer: Any = None
    mlm: bool = False

    def __post_init__(self) -> None:
        if self.tokenizer is None or self.mlm:
            raise BurnishError("DataCollatorForCompletionOnlyLM needs a tokenizer, and mlm must be False.")

    def __call__(self, rows: Sequence[Row]) -> Batch:
        labelled = [{"input_ids": row["input_ids"], "labels": self._labels(row["input_ids"])} for row in rows]
        return DefaultCollator("sft", self.tokenizer)(labelled)  # type: ignore[no-any-return]

    def _labels(self, ids: list[int]) -> list[int]:
        labels = [IGNORED_LABEL] * len(ids)
        starts = [end for _, end in self._find(self.response_template, ids)]
        if not starts:
            notice(f"a row does not have the tokens of {self.response_template!r}, so it is not trained on")
        instructions = [start for start, _ in self._find(self.instruction_template, ids)]
        for start in starts if self.instruction_template else starts[-1:]:
            end = next((each for each in instructions if each >= start), len(ids))
            labels[start:end] = ids[start:end]
        return labels

    def _find(self, template: str | list[int] | None, ids: list[int]) -> list[tuple[int, int]]:
        wanted = (
            self.tokenizer.encode(template, add_special_tokens=False)
            if isinstance(template, str)
            else template
        )
        spans = ((start, start + len(wanted)) for start in range(len(ids))) if wanted else ()
        return [(start, end) for start, end in spans if list(ids[start:end]) == wanted]
