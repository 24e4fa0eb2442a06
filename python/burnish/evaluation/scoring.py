"""Generates and scores completions, as an RL trainer's rollouts do."""

import dataclasses
import random
from collections.abc import Iterator
from typing import Any

from transformers import TrainerState, set_seed

from burnish.agents import Agent
from burnish.configs import GRPOConfig
from burnish.configs.evaluation import EvalConfig
from burnish.data.rows import Row, Rows, cell, enumerate_rows, evaluation_rows
from burnish.errors import BurnishError
from burnish.evaluation import gsm8k
from burnish.evaluation.losses import fetch_batches, is_sft_row, loss_meters, with_losses
from burnish.evaluation.results import Evaluation, PromptResult
from burnish.generation import Rollouts
from burnish.logs.display import prompt_progress
from burnish.models import LoadOptions, ModelSource, generation_config, load_model
from burnish.models.from_run import model_or_checkpoint
from burnish.models.provenance import Provenance
from burnish.models.tokens import extra_stop_ids, load_processor, load_tokenizer, stop_token_ids, tokenizer_of
from burnish.rewards import DatasetRewards, Scorer

_HUB_ACCESS = ("token", "cache_dir", "local_files_only")


def evaluate(
    model: Any,
    dataset: Any,
    reward_funcs: Any = None,
    args: EvalConfig | None = None,
    *,
    baseline: Any = None,
    **agent_arguments: Any,
) -> Evaluation:
    """Evaluates a model or adapter, and perhaps a `baseline`.

    The other arguments are as for a trainer, including `tools`, `environment_factory` and `rollout_func`.
    """
    args = args or EvalConfig()
    args.validate()
    rows = evaluation_rows(dataset)
    first = next((row for _, row in enumerate_rows(rows)), None)
    if first is None:
        raise BurnishError("The dataset has no rows.")
    agent = Agent(args.rollout_config(), **agent_arguments)
    has_rewards = bool(reward_funcs or agent.reward_funcs) or gsm8k.is_gsm8k(first)
    has_loss = _computes_loss(args, first, has_rewards=has_rewards)
    rows = gsm8k.with_prompts(rows, first)

    # The baseline and the data are checked before any time is spent on the model.
    named = [(model, args.model_init_kwargs)]
    if baseline is not None:
        named.append((baseline, _baseline_kwargs(args)))
    sources = [
        ModelSource.of(model_or_checkpoint(each, kwargs), kwargs, args.trust_remote_code)
        for each, kwargs in named
    ]
    meters = loss_meters(sources, rows, args.sft_config()) if has_loss else []
    result = Evaluation(args, 0.0, {}, sources[0].name, [], None if baseline is None else sources[1].name)
    if sources[0].module is None:  # A loaded model may differ from its files.
        result = dataclasses.replace(result, model_fingerprint=Provenance.of(sources[0]).fingerprint)
    if has_rewards:
        functions, weights = list[Any](), args.reward_weights
        if reward_funcs or not agent.reward_funcs:
            functions, weights = gsm8k.with_both_scores(reward_funcs, weights, first)
        config = dataclasses.replace(args.rollout_config(), reward_weights=weights)
        candidate, *others = (_Candidate(source, rows, functions, config, agent) for source in sources)
        result = dataclasses.replace(
            result,
            temperature=candidate.options["temperature"],
            weights=dict(zip(candidate.scorer.names, candidate.scorer.weights(weights), strict=True)),
            answers=candidate.generate_and_score(),
            baseline_answers=others[0].generate_and_score() if others else None,
        )
    return with_losses(result, meters) if meters else result


def _computes_loss(args: EvalConfig, first: Row, *, has_rewards: bool) -> bool:
    """Beside a reward, a chat or a text may be only a prompt, so the default then needs a `completion`."""
    usual = (
        cell(first, "completion") is not None if has_rewards else is_sft_row(first, args.dataset_text_field)
    )
    has_loss = usual if args.compute_loss is None else args.compute_loss
    if not has_loss and not has_rewards:
        raise BurnishError(
            "Give a reward, as reward_funcs. Only GSM8K's rows need none, and rows for SFT, for their loss. "
            f"These rows have the columns {', '.join(first)}. If they are for SFT, name their roles in "
            "dataset_columns, as in prompt=question completion=answer."
        )
    return has_loss


def _baseline_kwargs(args: EvalConfig) -> dict[str, Any]:
    return {
        name: value
        for name, value in (args.model_init_kwargs or {}).items()
        if name in _HUB_ACCESS or (value is None and name in generation_config.FIELDS)
    }


class _Candidate:
    """A model and the prompts as its tokenizer encodes them. It holds the weights only while it generates."""

    def __init__(
        self, source: ModelSource, rows: Rows, functions: list[Any], config: GRPOConfig, agent: Agent
    ) -> None:
        self.source, self._config, self._agent = source, config, agent
        self._images = images = load_processor(source)
        self._tokenizer = tokenizer = tokenizer_of(
            (images and images.processor) or load_tokenizer(source, config.trust_remote_code)
        )
        self._stops = stop_token_ids(tokenizer, source) + extra_stop_ids(tokenizer, config)
        self.options: dict[str, Any] = source.sampling(
            config.engine_options() | {"stop_token_ids": self._stops}
        )
        self.scorer = Scorer(
            functions, tokenizer, config, trainer_state=TrainerState(), environment_funcs=agent.reward_funcs
        )
        self._prompts = agent.prompts(
            rows,
            tokenizer,
            config,
            self.scorer,
            self._stops,
            context_length=source.context_length,
            vocab_size=max(source.text_config.vocab_size, len(tokenizer)),
            images=self._images,
        )

    def generate_and_score(self) -> list[PromptResult]:
        config = self._config
        load_options = LoadOptions(
            use_cpu=config.use_cpu,
            bf16=config.bf16,
            use_fused_kernels=config.use_fused_kernels,
            trainable=False,
            images=self._images,
        )
        model = load_model(self.source.copied(), load_options, tokens=len(self._tokenizer))
        rollouts = Rollouts(self._agent, model, self._prompts, config, self.scorer, self.options)
        set_seed(config.seed)  # This is for reward functions.
        # The engine's sampling noise depends on a prompt's index in the batch, so each batch needs its own
        # seed.
        seeds = random.Random(config.seed)
        answers: list[PromptResult] = []
        with prompt_progress(self.source.name, self._prompts.size()) as show:
            for rows, prompts in self._batches():
                answers += self._run_batch(rollouts, rows, prompts, seeds.getrandbits(31))
                show(len(answers))
        return answers

    def _batches(self) -> Iterator[tuple[list[int], list[Any]]]:
        size = max(self._config.per_device_eval_batch_size // self._config.num_generations, 1)
        for rows, examples in fetch_batches(self._prompts, size):
            yield rows, [each.sequences[0] for each in examples]

    def _run_batch(
        self, rollouts: Rollouts, rows: list[int], prompts: list[Any], seed: int
    ) -> list[PromptResult]:
        episodes = rollouts.run(rows, seed)
        completions = [episode.ids for episode in episodes]
        rewards = DatasetRewards(self.scorer, self._prompts, rollouts.environment).rewards(rows, completions)
        texts = self._tokenizer.batch_decode(completions, skip_special_tokens=True)
        size = self._config.num_generations
        groups = (slice(start, start + size) for start in range(0, len(completions), size))
        return [
            PromptResult(
                prompt=self._tokenizer.decode(prompt.input_ids, skip_special_tokens=True),
                completions=texts[group],
                lengths=[episode.sampled_tokens for episode in episodes[group]],
                stopped=[episode.stopped for episode in episodes[group]],
                rewards=dict(
                    zip(self.scorer.names, map(list, zip(*rewards[group], strict=True)), strict=True)
                ),
            )
            for prompt, group in zip(prompts, groups, strict=True)
        ]
