"""The trainers that learn from a fixed dataset: SFT, reward models and DPO."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, Unpack

from burnish import _engine, data
from burnish.configs import DPOConfig, OfflineConfig, RewardConfig, SFTConfig
from burnish.models import ModelSource
from burnish.models.tokens import set_chat_template, token_id, tokenizer_of
from burnish.trainers.base import Trainer
from burnish.trainers.compatibility import CommonArguments, refuse_arguments

Config = TypeVar("Config", bound=OfflineConfig)


class OfflineTrainer(Trainer[Config]):
    def __init__(
        self,
        model: Any,
        args: Config | None = None,
        data_collator: None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        **common: Unpack[CommonArguments],
    ) -> None:
        refuse_arguments({"data_collator": data_collator}, type(self).__name__)
        args = self.config_class.adopt(args)
        super().__init__(model, args, train_dataset, eval_dataset, processing_class, **common)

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
        data_collator: None = None,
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
        tokenizer = self.tokenizer
        return data.sft_dataset(
            dataset, tokenizer, self.args, self._formatting_func, evaluation=evaluation, **self._data.options
        )


class RewardTrainer(OfflineTrainer[RewardConfig]):
    """Trains a sequence classifier to score the chosen side of each pair above the rejected."""

    config_class = RewardConfig

    def _tokenize_dataset(self, dataset: Any, *, evaluation: bool) -> _engine.Dataset:
        return data.reward_dataset(dataset, self.tokenizer, self.args, **self._data.options)

    def _load_models(self, source: ModelSource, peft_config: Any) -> None:
        self._models.load_policy(source, peft_config, "scores")


class DPOTrainer(OfflineTrainer[DPOConfig]):
    """Direct preference optimization. Without `ref_model`, the reference is the initial model."""

    config_class = DPOConfig

    def __init__(
        self,
        model: Any,
        ref_model: Any = None,
        args: DPOConfig | None = None,
        data_collator: None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        **common: Unpack[CommonArguments],
    ) -> None:
        self.ref_model = ref_model
        super().__init__(model, args, data_collator, train_dataset, eval_dataset, processing_class, **common)

    def _tokenize_dataset(self, dataset: Any, *, evaluation: bool) -> _engine.Dataset:
        return data.preference_dataset(dataset, self.tokenizer, self.args, **self._data.options)

    def _load_models(self, source: ModelSource, peft_config: Any) -> None:
        self._models.load_reference(self.ref_model, source)
        super()._load_models(source, peft_config)
