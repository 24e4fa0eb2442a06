"""The trainers that learn from their own completions: GRPO, RLOO, PPO and PRIME."""

from __future__ import annotations

from typing import Any, TypeVar, Unpack

from burnish import _engine, data
from burnish.configs import GRPOConfig, OnlineConfig, PPOConfig, PRIMEConfig, RLOOConfig
from burnish.errors import BurnishError
from burnish.models import ModelSource
from burnish.rewards.scorer import as_list
from burnish.trainers.base import Trainer
from burnish.trainers.compatibility import CommonArguments, GenerationConfigView
from burnish.trainers.rewards import TrainerRewards

Config = TypeVar("Config", bound=OnlineConfig)


class OnlineTrainer(Trainer[Config]):
    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Config | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        **common: Unpack[CommonArguments],
    ) -> None:
        self.reward_funcs = as_list(reward_funcs)
        self.reward_processing_classes = as_list(reward_processing_classes)
        args = self.config_class.adopt(args)
        super().__init__(model, args, train_dataset, eval_dataset, processing_class, **common)

    @property
    def generation_config(self) -> GenerationConfigView:
        return GenerationConfigView(self.args)

    def _make_rewards(self) -> TrainerRewards:
        return TrainerRewards(self, self._mesh)

    def _tokenize_dataset(self, dataset: Any, *, evaluation: bool) -> _engine.Dataset:
        assert self._rewards
        scorer = self._rewards.scorer
        return data.PromptDataset(dataset, self.tokenizer, self.args, scorer, **self._data.options)


class GRPOTrainer(OnlineTrainer[GRPOConfig]):
    """Group relative policy optimization. A reward is a function, or a classifier or its name."""

    config_class = GRPOConfig


class RLOOTrainer(OnlineTrainer[RLOOConfig]):
    """REINFORCE, with the mean reward of a prompt's other completions as the baseline."""

    config_class = RLOOConfig


class PPOTrainer(OnlineTrainer[PPOConfig]):
    """Proximal policy optimization. The critic is a head on the policy, unless `value_model` is given."""

    config_class = PPOConfig

    def __init__(
        self,
        model: Any = None,
        reward_funcs: Any = None,
        args: PPOConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        *,
        ref_model: Any = None,
        value_model: Any = None,
        reward_model: Any = None,
        **common: Unpack[CommonArguments],
    ) -> None:
        args = PPOConfig.adopt(args)
        if reward_funcs is not None and reward_model is not None:
            raise BurnishError(
                "Both reward_funcs and reward_model are given: list the model in reward_funcs."
            )
        self.ref_model, self._critic = ref_model, _first(value_model, args.value_model_path)
        model = _first(model, args.sft_model_path)
        rewards = _first(reward_funcs, reward_model, args.reward_model_path)
        super().__init__(
            model,
            rewards,
            args,
            train_dataset,
            eval_dataset,
            processing_class,
            reward_processing_classes,
            **common,
        )

    @property
    def value_model(self) -> Any:
        """The separate critic, as a sequence classifier that shares the trained weights, or None."""
        return self._models.critic and self._models.critic.module

    def _load_models(self, source: ModelSource, peft_config: Any) -> None:
        self._models.load_reference(self.ref_model, source)
        if self._critic is not None:
            self._models.load_critic(self._critic)
        self._models.load_policy(
            source, peft_config, "language" if self._models.critic else "language_and_value"
        )


class PRIMETrainer(OnlineTrainer[PRIMEConfig]):
    """PRIME. The process reward model starts as `prm_model`, or else as a copy of the policy."""

    config_class = PRIMEConfig

    def __init__(self, *arguments: Any, prm_model: Any = None, **keywords: Any) -> None:
        """Takes `GRPOTrainer`'s arguments too."""
        self._given_prm = prm_model
        super().__init__(*arguments, **keywords)

    def _load_models(self, source: ModelSource, peft_config: Any) -> None:
        given = _first(self._given_prm, self.args.prm_model_path)
        # PRIME's rewards are differences between nearly equal log-probabilities, which bfloat16 would round
        # away.
        load_options = dict.fromkeys(("bf16", "fp16", "bf16_stochastic_round"), False)
        load_options["use_fused_kernels"] = self.args.prm_use_fused_kernels
        self._models.load_reward_model(given, source, peft_config, **load_options)
        super()._load_models(source, peft_config)


def _first(*choices: Any) -> Any:
    return next((choice for choice in choices if choice is not None), None)
