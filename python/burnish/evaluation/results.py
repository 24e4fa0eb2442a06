"""The results of an evaluation, as estimates, as a table and as JSON."""

import json
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from burnish.configs.evaluation import EvalConfig
from burnish.evaluation.estimates import Difference, Estimate, compare, estimate, pass_at
from burnish.evaluation.gsm8k import TITLES
from burnish.notices import printable

_SMALLEST_P = 0.0001


@dataclass(frozen=True)
class PromptResult:
    """A prompt's completions. `rewards` has each function's values, with NaN where it returned None."""

    prompt: str
    completions: list[str]
    lengths: list[int]
    stopped: list[bool]
    rewards: dict[str, list[float]]


@dataclass(frozen=True)
class Score:
    """One metric for the model, the baseline and their difference. Each is None if no prompt has a reward."""

    model: Estimate | None
    baseline: Estimate | None
    difference: Difference | None


@dataclass(frozen=True)
class Evaluation:
    """`scores` has `reward`, `pass@K`, and each function's `rewards/NAME/mean` and `rewards/NAME/pass@K`."""

    args: EvalConfig
    temperature: float
    weights: dict[str, float]
    model: str
    answers: list[PromptResult]
    baseline: str | None = None
    baseline_answers: list[PromptResult] | None = None

    @cached_property
    def scores(self) -> dict[str, Score]:
        scores = {}
        for name in (None, *self.weights):
            models = [[self._rewards(each, name) for each in side] for side in self._by_model().values()]
            for k in (None, *self.args.pass_at_values):
                scores[_key(name, k)] = self._score(models, k)
        return scores

    def to_json_string(self) -> str:
        described = {
            "options": self.args.to_dict() | {"temperature": self.temperature, "model_init_kwargs": None},
            "reward_weights": self.weights,
            "model": self.model,
            "baseline": self.baseline,
            "scores": {name: asdict(score) for name, score in self.scores.items()},
            "answers": {role: [_as_json(each) for each in side] for role, side in self._by_model().items()},
        }
        return json.dumps(described, indent=1)

    def __str__(self) -> str:
        size, confidence = self.args.num_generations, self.args.confidence
        sampling = f"at temperature {self.temperature:g}" if self.temperature else "greedy"
        names = {"model": self.model, "baseline": self.baseline}
        lines = [f"{role + ':':9} {names[role]}, {_lengths(side)}" for role, side in self._by_model().items()]
        lines.append(
            f"{len(self.answers):,} prompts, {size} completion{'s' * (size > 1)} of each, {sampling}. "
            f"Intervals are {100 * confidence:g}%.\n"
        )
        rows = [
            [
                "",
                *self._by_model(),
                *(["difference", "better", "worse", "p"] if self.baseline_answers else []),
            ]
        ]
        rows += [[title, *self._cells(self.scores[key])] for title, key in self._titles()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return printable("\n".join(lines))

    def _by_model(self) -> dict[str, list[PromptResult]]:
        return {"model": self.answers} | (
            {"baseline": self.baseline_answers} if self.baseline_answers else {}
        )

    def _rewards(self, answers: PromptResult, name: str | None) -> list[float]:
        """Returns one function's rewards, or the weighted sums for None, without unscored completions."""
        weights = self.weights if name is None else {name: 1.0}
        columns = ([weight * value for value in answers.rewards[each]] for each, weight in weights.items())
        parts = ([part for part in row if not math.isnan(part)] for row in zip(*columns, strict=True))
        return [math.fsum(known) for known in parts if known]

    def _score(self, models: Sequence[Sequence[list[float]]], k: int | None) -> Score:
        """Estimates the mean reward, or pass@k. A prompt with too few rewards for that is left out."""

        def value(rewards: list[float]) -> float:
            if k is None:
                return statistics.fmean(rewards)
            return pass_at(k, sum(reward >= self.args.pass_threshold for reward in rewards), len(rewards))

        confidence = self.args.confidence
        is_share = k is not None or all(0 <= each <= 1 for side in models for group in side for each in group)
        values = [
            {at: value(each) for at, each in enumerate(side) if len(each) >= (k or 1)} for side in models
        ]
        ours, theirs = (*values, {})[:2]
        model, baseline = (
            estimate(list(side.values()), confidence, is_share=is_share) if side else None
            for side in (ours, theirs)
        )
        shared = [at for at in ours if at in theirs]
        paired = [ours[at] for at in shared], [theirs[at] for at in shared]
        return Score(model, baseline, compare(*paired, confidence) if shared else None)

    def _titles(self) -> Iterator[tuple[str, str]]:
        """Yields the title and key of each row of the table, skipping rows that would repeat another."""
        total = self.scores["reward"]
        is_repeat = any(self.scores[_key(name, None)] == total for name in self.weights)
        for name in self.weights if is_repeat else (None, *self.weights):
            yield "weighted reward" if name is None else TITLES.get(name, name), _key(name, None)
            for k in self.args.pass_at_values:
                if k > 1 or self.scores[_key(name, k)] != self.scores[_key(name, None)]:
                    yield f"  pass@{k}", _key(name, k)

    def _cells(self, score: Score) -> list[str]:
        total = len(self.answers)
        if not self.baseline_answers:
            return [_format_estimate(score.model, total)]
        cells = [
            _format_estimate(score.model, total),
            _format_estimate(score.baseline, total),
            _format_estimate(score.difference, total, "+"),
        ]
        if (change := score.difference) is None:
            return [*cells, "", "", ""]
        p_value = f"<{_SMALLEST_P}" if change.p_value < _SMALLEST_P else f"{change.p_value:.2g}"
        return [*cells, str(change.better), str(change.worse), p_value]


def _key(name: str | None, k: int | None) -> str:
    if name is None:
        return "reward" if k is None else f"pass@{k}"
    return f"rewards/{name}/{'mean' if k is None else f'pass@{k}'}"


def _format_estimate(value: Estimate | None, prompts: int, sign: str = "") -> str:
    if value is None:
        return "no rewards"
    interval = "" if value.low is None else f" [{value.low:{sign}.3f}, {value.high:{sign}.3f}]"
    return f"{value.mean:{sign}.3f}{interval}" + (f" of {value.prompts:,}" if value.prompts < prompts else "")


def _lengths(side: Sequence[PromptResult]) -> str:
    length = statistics.fmean(length for each in side for length in each.lengths)
    cut = statistics.fmean(not stopped for each in side for stopped in each.stopped)
    return f"{length:.1f} tokens a completion, {cut:.0%} cut off at the limit"


def _as_json(answers: PromptResult) -> Mapping[str, Any]:
    rewards = {
        name: [None if math.isnan(each) else each for each in values]
        for name, values in answers.rewards.items()
    }
    return vars(answers) | {"rewards": rewards}
