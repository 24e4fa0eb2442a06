"""The trainers that learn from a fixed dataset: SFT, reward models and preferences."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, Unpack

from burnish import _engine, data
from burnish.configs import (
    CPOConfig,
    DPOConfig,
    KTOConfig,
    OfflineConfig,
    ORPOConfig,
    RewardConfig,
    SFTConfig,
)
from burnish.configs.offline import ReferenceConfig
from burnish.data.images import ImageStore
from burnish.data.rows import Row
from burnish.data.storage import Stream
from burnish.errors import BurnishError
from burnish.models import ModelSource
from burnish.models.tokens import set_chat_template, token_id, tokenizer_of
from burnish.trainers.base import Trainer
from burnish.trainers.collators import DefaultCollator, ImageCollator
from burnish.trainers.compatibility import CommonArguments
from burnish.trainers.prepared import PreparedRows

Config = TypeVar("Config", bound=OfflineConfig)
WithReference = TypeVar("WithReference", bound=ReferenceConfig)


class OfflineTrainer(Trainer[Config]):
    def __init__(
        self,
        model: Any,
        args: Config | None = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        **common: Unpack[CommonArguments],
    ) -> None:
        args = self.config_class.adopt(args)
        super().__init__(
            model, args, train_dataset, eval_dataset, processing_class, data_collator=data_collator, **common
        )

    def _load_tokenizer(self, source: ModelSource, given: Any) -> Any:
        processing_class = super()._load_tokenizer(source, given)
        tokenizer = tokenizer_of(processing_class)
        if self.args.chat_template_path is not None:
            set_chat_template(tokenizer, self.args.chat_template_path)
            processing_class.chat_template = tokenizer.chat_template
        for option in ("eos_token", "pad_token"):
            if (token := getattr(self.args, option)) is not None:
                token_id(tokenizer, token, option)
                setattr(tokenizer, option, token)
        return processing_class


class SFTTrainer(OfflineTrainer[SFTConfig]):
    """Supervised fine-tuning on texts, chats, or prompts with completions."""

    config_class = SFTConfig

    def __init__(
        self,
        model: Any,
        args: SFTConfig | None = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        formatting_func: Callable[[Any], Any] | None = None,
        **common: Unpack[CommonArguments],
    ) -> None:
        self._formatting_func = formatting_func
        super().__init__(model, args, data_collator, train_dataset, eval_dataset, processing_class, **common)

    def _tokenize_dataset(self, dataset: Any, *, evaluation: bool) -> _engine.Dataset:
        formatting = None if self._views.is_derived(dataset) else self._formatting_func
        return data.sft_dataset(
            dataset, self.tokenizer, self.args, formatting, evaluation=evaluation, **self._data.options
        )

    def _default_collator(self, source: ModelSource, images: ImageStore | None) -> DefaultCollator:
        def prepare(rows: Sequence[Row]) -> list[Row]:
            # The images of a stream go to a file, whereas those of a list would keep it in memory.
            tokenized = self._tokenize_dataset(Stream(lambda: rows), evaluation=True)
            return list(PreparedRows(self.args, tokenized, None, evaluation=True))

        if images is None:
            return super()._default_collator(source, images)
        return ImageCollator("sft", self.tokenizer, images, source.config, prepare)


class RewardTrainer(OfflineTrainer[RewardConfig]):
    """Trains a sequence classifier to score the chosen side of each pair above the rejected."""

    config_class = RewardConfig

    def _tokenize_dataset(self, dataset: Any, *, evaluation: bool) -> _engine.Dataset:
        return data.reward_dataset(dataset, self.tokenizer, self.args, **self._data.options)

    def _load_models(self, source: ModelSource, peft_config: Any) -> None:
        self._models.load_policy(source, peft_config, "scores")


class PreferenceTrainer(OfflineTrainer[Config]):
    def _tokenize_dataset(self, dataset: Any, *, evaluation: bool) -> _engine.Dataset:
        return data.preference_dataset(dataset, self.tokenizer, self.args, **self._data.options)


class ReferenceTrainer(PreferenceTrainer[WithReference]):
    """Without `ref_model`, the reference is the initial model."""

    def __init__(
        self,
        model: Any,
        ref_model: Any = None,
        args: WithReference | None = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        **common: Unpack[CommonArguments],
    ) -> None:
        self.ref_model = ref_model
        super().__init__(model, args, data_collator, train_dataset, eval_dataset, processing_class, **common)

    def _load_models(self, source: ModelSource, peft_config: Any) -> None:
        init_kwargs = self.args.ref_model_init_kwargs
        if init_kwargs and not isinstance(self.ref_model, str | os.PathLike):
            raise BurnishError(
                "ref_model_init_kwargs needs a `ref_model` that is a name or a folder. Give one, or unset it."
            )
        self._models.load_reference(self.ref_model, source, init_kwargs)
        super()._load_models(source, peft_config)


class DPOTrainer(ReferenceTrainer[DPOConfig]):
    """Direct preference optimization. Without `ref_model`, the reference is the initial model."""

    config_class = DPOConfig


class KTOTrainer(ReferenceTrainer[KTOConfig]):
    """Kahneman-Tversky optimization, on completions that are each labelled as desirable or not."""

    config_class = KTOConfig

    def _tokenize_dataset(self, dataset: Any, *, evaluation: bool) -> _engine.Dataset:
        return data.unpaired_dataset(
            dataset, self.tokenizer, self.args, evaluation=evaluation, **self._data.options
        )


class ORPOTrainer(PreferenceTrainer[ORPOConfig]):
    """Odds ratio preference optimization, which needs no reference."""

    config_class = ORPOConfig


class CPOTrainer(PreferenceTrainer[CPOConfig]):
    """Contrastive preference optimization, SimPO and AlphaPO, which need no reference."""

    config_class = CPOConfig
