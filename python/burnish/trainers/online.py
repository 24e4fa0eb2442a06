"""The trainers that learn from their own completions: GRPO, RLOO, PPO and PRIME."""

from __future__ import annotations

import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar, Unpack

from burnish import _engine, data
from burnish.configs import GRPOConfig, OnlineConfig, PPOConfig, PRIMEConfig, RLOOConfig
from burnish.errors import BurnishError
from burnish.logs.files import append_lines, cut_to, size_of
from burnish.models import Source
from burnish.models.tokens import extra_stop_ids
from burnish.rewards import Scorer
from burnish.rewards.scorer import as_list
from burnish.trainers.arguments import CommonArguments
from burnish.trainers.attributes import GenerationSettings
from burnish.trainers.base import Trainer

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
        self.reward_funcs, self.reward_processing_classes = (
            as_list(reward_funcs),
            as_list(reward_processing_classes),
        )
        # Since the last log: what the reward functions logged in each step, and the latest completions.
        self._unlogged: dict[str, list[float]] = {}
        self._unshown: list[dict[str, Any]] = []
        self._last_taken: object = None
        args = self.config_class.adopt(args)
        super().__init__(model, args, train_dataset, eval_dataset, processing_class, **common)

    @property
    def generation_config(self) -> GenerationSettings:
        return GenerationSettings(self.args)

    def _reward_names(self) -> list[str]:
        """Of `reward_funcs` as it is now, which the scorer may not have taken up yet."""
        named = as_list(self.reward_funcs)
        return [
            str(each) if isinstance(each, str | Path) else getattr(each, "__name__", type(each).__name__)
            for each in named
        ]

    def _follow_rewards(self, changed: set[str]) -> None:
        scorer = self._scorer
        scorer.trainer_state = self.state
        funcs, tokenizers = self.reward_funcs, self.reward_processing_classes
        if changed & {"reward_label", "reward_timeout"} or not scorer.has_functions(funcs, tokenizers):
            scorer.set_functions(funcs, tokenizers, self.args)
            changed.add("reward_funcs")

    def _set_up_tokens(self) -> None:
        args, tokenizer = self.args, self.processing_class
        self._scorer = Scorer(
            self.reward_funcs, tokenizer, args, self.reward_processing_classes, self.state, self._mesh
        )

    def _prepare(self, dataset: Any, *, evaluation: bool) -> _engine.Dataset:
        return data.prompt_dataset(
            dataset,
            self.processing_class,
            self.args,
            self._scorer,
            context_length=self._context_length,
            vocab_size=self._vocab_size,
            now=self._now,
        )

    def _engine_options(self) -> dict[str, Any]:
        stops = list(dict.fromkeys(self._stop_token_ids + extra_stop_ids(self.processing_class, self.args)))
        rewards = {"reward_names": self._scorer.names, "reward_model_bytes": self._scorer.model_bytes}
        return super()._engine_options() | rewards | {"stop_token_ids": stops}

    @property
    def _completions_file(self) -> Path:
        return self._folder / "completions.jsonl"

    def _begin_logs(self, unfinished: Mapping[str, Any], *, continues_files: bool) -> None:
        super()._begin_logs(unfinished, continues_files=continues_files)
        self._take_from_scorer()  # A step that failed may have left something.
        self._unlogged, self._unshown = unfinished.get("metrics", {}), unfinished.get("completions", [])
        if self._ranks.is_first:
            cut_to(self._completions_file, unfinished.get("completions_bytes", 0) if continues_files else 0)

    def _unfinished_logs(self) -> dict[str, Any]:
        written = size_of(self._completions_file)
        return {"metrics": self._unlogged, "completions": self._unshown, "completions_bytes": written}

    def _end_step(self, metrics: Mapping[str, float]) -> None:
        logged, completions = self._take_from_scorer()
        for name, value in logged.items():
            self._unlogged.setdefault(name, []).append(value)
        self._unshown = completions or self._unshown
        super()._end_step(metrics)

    def _log_training(self, metrics: dict[str, float]) -> None:
        logged, self._unlogged = self._unlogged, {}
        completions, self._unshown = self._unshown, []
        self.log(metrics | {name: statistics.fmean(values) for name, values in logged.items()})
        self._log_completions("train", completions)

    def _evaluate_rows(self, rows: _engine.Dataset) -> dict[str, float]:
        metrics = super()._evaluate_rows(rows)
        logged, completions = self._take_from_scorer()
        self._log_completions("eval", completions)
        return metrics | logged

    def _take_from_scorer(self) -> tuple[dict[str, float], list[dict[str, Any]]]:
        """The reward functions' own metrics and the completions to log, if they are new."""
        columns, rows = self._scorer.latest, []
        # One rollout may feed several steps.
        if self.args.log_completions and columns is not self._last_taken:
            rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
        self._last_taken = columns
        return self._scorer.take_metrics(), rows

    def _log_completions(self, split: str, rows: list[dict[str, Any]]) -> None:
        if rows and self._ranks.is_first:
            step = self.state.global_step
            append_lines(self._completions_file, [{"step": step, "split": split} | row for row in rows])
            self._display.completions(step, rows[: self.args.num_completions_to_print])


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
        """The separate critic, as a sequence classifier over the weights that train, or None."""
        return self._cast.second and self._cast.second.module

    def _load_models(self, source: Source, peft_config: Any) -> None:
        self._cast.load_reference(self.ref_model, source)
        if self._critic is not None:
            self._cast.load_second(self._cast.source_of(self._critic), "scores").hand_back()
        self._cast.load_policy(source, peft_config, "language" if self._cast.second else "language_and_value")


class PRIMETrainer(OnlineTrainer[PRIMEConfig]):
    """PRIME. The process reward model starts as `prm_model`, or else as a copy of the policy."""

    config_class = PRIMEConfig

    def __init__(self, *arguments: Any, prm_model: Any = None, **keywords: Any) -> None:
        """Takes `GRPOTrainer`'s arguments too."""
        self._given_prm = prm_model
        super().__init__(*arguments, **keywords)

    def _load_models(self, source: Source, peft_config: Any) -> None:
        given = _first(self._given_prm, self.args.prm_model_path)
        # Its rewards are differences between nearly equal log-probabilities, which bfloat16 would round away.
        placement = {"use_fused_kernels": self.args.prm_use_fused_kernels, "bf16": False}
        if given is None or given is source.module:
            self._cast.load_second(source.copied(), "language", peft_config, **placement)
        else:
            self._cast.load_second(self._cast.source_of(given), "language", None, **placement).hand_back()
        super()._load_models(source, peft_config)


def _first(*choices: Any) -> Any:
    return next((choice for choice in choices if choice is not None), None)
