"""Generates and scores completions, as an RL trainer's rollouts do."""

import dataclasses
import itertools
import json
import random
from collections.abc import Iterator
from typing import Any

from transformers import TrainerState, set_seed

from burnish import _engine, data
from burnish.configs import GRPOConfig
from burnish.configs.evaluation import EvalConfig
from burnish.data.rows import Rows, enumerate_rows, evaluation_rows
from burnish.errors import BurnishError
from burnish.evaluation import gsm8k
from burnish.evaluation.results import Evaluation, PromptResult
from burnish.logs.display import prompt_progress
from burnish.models import LoadOptions, ModelSource, generation_config, load_model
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
) -> Evaluation:
    """Evaluates a model or adapter, and perhaps a `baseline`. The other arguments are as for a trainer."""
    args = args or EvalConfig()
    args.validate()
    rows = evaluation_rows(dataset)
    first = next((row for _, row in enumerate_rows(rows)), None)
    if first is None:
        raise BurnishError("The dataset has no rows.")
    functions, weights = gsm8k.with_both_scores(reward_funcs, args.reward_weights, first)
    rows = gsm8k.with_prompts(rows, first)
    config = dataclasses.replace(args.rollout_config(), reward_weights=weights)

    # The baseline is checked before any time is spent on the model's completions.
    trust_remote_code = args.trust_remote_code
    candidate = _Candidate(
        ModelSource.of(model, args.model_init_kwargs, trust_remote_code), rows, functions, config
    )
    access = {
        name: value
        for name, value in (args.model_init_kwargs or {}).items()
        if name in _HUB_ACCESS or (value is None and name in generation_config.FIELDS)
    }
    other = (
        None
        if baseline is None
        else _Candidate(ModelSource.of(baseline, access, trust_remote_code), rows, functions, config)
    )
    return Evaluation(
        args=args,
        temperature=candidate.options["temperature"],
        weights=dict(zip(candidate.scorer.names, weights or itertools.repeat(1.0), strict=False)),
        model=candidate.source.name,
        answers=candidate.generate_and_score(),
        baseline=other.source.name if other else None,
        baseline_answers=other.generate_and_score() if other else None,
    )


class _Candidate:
    """A model and the prompts as its tokenizer encodes them. It holds the weights only while it generates."""

    def __init__(self, source: ModelSource, rows: Rows, functions: list[Any], config: GRPOConfig) -> None:
        self.source, self._config = source, config
        self._images = images = load_processor(source)
        self._tokenizer = tokenizer = tokenizer_of(
            (images and images.processor) or load_tokenizer(source, config.trust_remote_code)
        )
        self._stops = stop_token_ids(tokenizer, source) + extra_stop_ids(tokenizer, config)
        self.options: dict[str, Any] = source.sampling(
            config.engine_options() | {"stop_token_ids": self._stops}
        )
        self.scorer = Scorer(functions, tokenizer, config, trainer_state=TrainerState())
        self._prompts = data.PromptDataset(
            rows,
            tokenizer,
            config,
            self.scorer,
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
        model = load_model(self.source.copied(), load_options, tokens=len(self._tokenizer)).engine
        set_seed(config.seed)  # This is for reward functions.
        # The engine's sampling noise depends on a prompt's index in the batch, so each batch needs its own
        # seed.
        seeds = random.Random(config.seed)
        answers: list[PromptResult] = []
        with prompt_progress(self.source.name, self._prompts.size()) as show:
            for rows, prompts in self._batches():
                answers += self._run_batch(model, rows, prompts, seeds.getrandbits(31))
                show(len(answers))
        return answers

    def _batches(self) -> Iterator[tuple[list[int], list[Any]]]:
        size = max(self._config.per_device_eval_batch_size // self._config.num_generations, 1)
        total = self._prompts.size()
        for start in itertools.count(0, size):
            rows = list(range(start, start + size if total is None else min(start + size, total)))
            prompts = [each.sequences[0] for each in self._prompts.fetch(rows)] if rows else []
            if prompts:
                yield rows[: len(prompts)], prompts
            if len(prompts) < size:
                return

    def _run_batch(
        self, model: _engine.Model, rows: list[int], prompts: list[Any], seed: int
    ) -> list[PromptResult]:
        completions = model.generate(
            [each.input_ids for each in prompts],
            json.dumps(self.options | {"seed": seed}),
            images=[each.images for each in prompts],
        )
        rewards = DatasetRewards(self.scorer, self._prompts).rewards(rows, completions)
        texts = self._tokenizer.batch_decode(completions, skip_special_tokens=True)
        size = self._config.num_generations
        groups = (slice(start, start + size) for start in range(0, len(completions), size))
        return [
            PromptResult(
                prompt=self._tokenizer.decode(prompt.input_ids, skip_special_tokens=True),
                completions=texts[group],
                lengths=[len(tokens) for tokens in completions[group]],
                stopped=[tokens[-1] in self._stops for tokens in completions[group]],
                rewards=dict(
                    zip(self.scorer.names, map(list, zip(*rewards[group], strict=True)), strict=True)
                ),
            )
            for prompt, group in zip(prompts, groups, strict=True)
        ]
