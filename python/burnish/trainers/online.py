"""The trainers that learn from their own completions: GRPO, RLOO, PPO and PRIME."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import cached_property
from typing import Any, TypeVar, Unpack

from burnish import _engine
from burnish.agents import Agent
from burnish.configs import GRPOConfig, OnlineConfig, PPOConfig, PRIMEConfig, RLOOConfig
from burnish.custom import UNDECLARED, AdvantageFunction, PolicyLoss
from burnish.errors import BurnishError
from burnish.generation import Prompt, Sampler
from burnish.models import ModelSource
from burnish.models.loading import Head
from burnish.models.tokens import extra_stop_ids
from burnish.notices import notice
from burnish.rewards.names import given_or_named
from burnish.rewards.scorer import as_list
from burnish.trainers.base import Trainer
from burnish.trainers.compatibility import CommonArguments, GenerationConfigView
from burnish.trainers.rewards import RewardWeights, TrainerRewards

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
        *,
        tools: Any = None,
        environment_factory: Any = None,
        rollout_func: Any = None,
        policy_loss: Any = None,
        **common: Unpack[CommonArguments],
    ) -> None:
        self.reward_processing_classes = as_list(reward_processing_classes)
        args = self.config_class.adopt(args)
        self._agent = agent = Agent(args, tools, environment_factory, rollout_func)
        self.reward_funcs = [*as_list(reward_funcs), *agent.reward_funcs]
        self.tools = list(agent.all_tools)
        self.environment_factory, self.rollout_func = environment_factory, agent.rollout_func
        self.policy_loss = given_or_named("policy_loss", policy_loss, args.policy_loss)
        if not isinstance(self.policy_loss, PolicyLoss | None):
            raise BurnishError(UNDECLARED)
        if train_dataset is None and agent.makes_own_prompts:
            train_dataset = _empty_prompts(args)
        elif train_dataset is None and environment_factory:
            raise BurnishError(
                "environment_factory is a dict, so it needs a train_dataset whose `environment` column "
                "chooses among its keys."
            )
        super().__init__(model, args, train_dataset, eval_dataset, processing_class, **common)

    @property
    def generation_config(self) -> GenerationConfigView:
        stops = self._data.stop_token_ids + extra_stop_ids(self.tokenizer, self.args)
        return GenerationConfigView(self.args, list(dict.fromkeys(stops)), self.tokenizer.pad_token_id)

    @property
    def environments(self) -> list[Any] | None:
        """The environment of each episode of this rank's latest rollout, or None if there has been none."""
        return self._agent.latest_environments

    @property
    def reward_weights(self) -> RewardWeights:
        return RewardWeights(self, len(self._agent.reward_funcs))

    def generate_rollouts(
        self, prompts: Sequence[Prompt | Sequence[int]], **sampling: Any
    ) -> dict[str, list[Any]]:
        """Samples one turn for each text, chat or list of token ids, as a `rollout_func` must return them."""
        return self._sampler.generate_rollouts(prompts, **sampling)

    @cached_property
    def _sampler(self) -> Sampler:
        return Sampler(self, lambda: self._models.current_policy(), lambda: self._changes.engine_options)

    def _make_rewards(self) -> TrainerRewards:
        return TrainerRewards(self, self._mesh, self._agent, self._sampler)

    def _tokenize_dataset(self, dataset: Any, *, evaluation: bool) -> _engine.Dataset:
        assert self._rewards
        stop_ids = self._changes.engine_options["stop_token_ids"]
        return self._agent.prompts(
            dataset, self.tokenizer, self.args, self._rewards.scorer, stop_ids, **self._data.options
        )

    def _load_models(self, source: ModelSource, peft_config: Any, head: Head = "language") -> None:
        self._models.functions["policy_loss"] = self.policy_loss
        self._models.load_policy(source, peft_config, head)


class GRPOTrainer(OnlineTrainer[GRPOConfig]):
    """Group relative policy optimization. A reward is a function, or a classifier or its name."""

    config_class = GRPOConfig

    @property
    def entropy_coef(self) -> float:
        """The option, or with `use_adaptive_entropy` the value that the latest step left."""
        first, adapted = self._run_logger.entropy_coefs if self._is_constructed else (None, None)
        return adapted if adapted is not None and first == self.args.entropy_coef else self.args.entropy_coef

    def _load_models(self, source: ModelSource, peft_config: Any, head: Head = "language") -> None:
        args = self.args
        sums_tokens = args.loss_type in ("bnpo", "cispo", "dapo", "dr_grpo")
        if args.importance_sampling_level == "sequence" and sums_tokens:
            notice(
                f"loss_type {args.loss_type} sums over tokens, so longer completions count for more although "
                "importance_sampling_level is sequence. For GSPO's objective, set loss_type to grpo."
            )
        trainer = weakref.proxy(self)  # A cycle would keep a deleted trainer's weights in memory.
        estimator = AdvantageFunction(
            lambda: given_or_named("adv_estimator", trainer.args.advantage_function, None)
        )
        estimator.current()  # A wrong name is reported before the model loads.
        self._models.functions["advantages"] = estimator
        super()._load_models(source, peft_config, head)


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
        **common: Any,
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

    def _load_models(self, source: ModelSource, peft_config: Any, head: Head = "language") -> None:
        self._models.load_reference(self.ref_model, source)
        if self._critic is not None:
            self._models.load_critic(self._critic)
        super()._load_models(source, peft_config, head if self._models.critic else "language_and_value")


class PRIMETrainer(OnlineTrainer[PRIMEConfig]):
    """PRIME. The process reward model starts as `prm_model`, or else as a copy of the policy."""

    config_class = PRIMEConfig

    def __init__(self, *arguments: Any, prm_model: Any = None, **keywords: Any) -> None:
        """Takes `GRPOTrainer`'s arguments too."""
        self._given_prm = prm_model
        super().__init__(*arguments, **keywords)

    def _load_models(self, source: ModelSource, peft_config: Any, head: Head = "language") -> None:
        given = _first(self._given_prm, self.args.prm_model_path)
        # PRIME's rewards are differences between nearly equal log-probabilities, which bfloat16 would round
        # away.
        load_options = dict.fromkeys(("bf16", "fp16", "bf16_stochastic_round"), False)
        load_options["use_fused_kernels"] = self.args.prm_use_fused_kernels
        self._models.load_reward_model(given, source, peft_config, **load_options)
        super()._load_models(source, peft_config)


def _empty_prompts(args: OnlineConfig) -> list[dict[str, Any]]:
    """Rows for an environment whose `reset` makes the tasks. There are enough for any rollout."""
    if args.max_steps <= 0:
        raise BurnishError("With no train_dataset there are no epochs: set max_steps.")
    batches = args.steps_per_generation or args.gradient_accumulation_steps
    completions = args.generation_batch_size or args.per_device_train_batch_size * args.world_size * batches
    return (
        [{"prompt": [{"role": "user", "content": ""}]}] * completions * getattr(args, "oversample_factor", 1)
    )


def _first(*choices: Any) -> Any:
    return next((choice for choice in choices if choice is not None), None)
