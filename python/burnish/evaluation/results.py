"""The results of an evaluation, as estimates, as a table and as JSON."""

import json
import math
import os
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from burnish.configs.evaluation import EvalConfig
from burnish.errors import BurnishError
from burnish.evaluation.estimates import (
    Difference,
    Estimate,
    compare,
    compare_losses,
    estimate,
    pass_at,
    weighted_estimate,
)
from burnish.evaluation.gsm8k import TITLES
from burnish.notices import printable

VERSION = 2  # Files of version 1 have no `version` and no losses.
_SMALLEST_P = 0.0001
_LARGEST_EXPONENT = 700
_LOSSES = ("loss", "perplexity")


@dataclass(frozen=True)
class PromptResult:
    """A prompt's completions. `rewards` has each function's values, with NaN where it returned None."""

    prompt: str
    completions: list[str]
    lengths: list[int]
    stopped: list[bool]
    rewards: dict[str, list[float]]


@dataclass(frozen=True)
class RowLoss:
    """The mean negative log-likelihood of a row's tokens that SFT would train on, and their number."""

    loss: float
    tokens: int


@dataclass(frozen=True)
class Score:
    """One metric for the model, the baseline and their difference. Each is None if no prompt has a reward."""

    model: Estimate | None
    baseline: Estimate | None
    difference: Difference | None


@dataclass(frozen=True)
class Evaluation:
    """`scores` has `reward`, `pass@K`, and each function's `rewards/NAME/mean` and `rewards/NAME/pass@K`.

    With `losses`, it has `loss` and `perplexity`. Losses are compared only if `has_same_tokens`.
    """

    args: EvalConfig
    temperature: float
    weights: dict[str, float]
    model: str
    answers: list[PromptResult]
    baseline: str | None = None
    baseline_answers: list[PromptResult] | None = None
    losses: list[RowLoss] | None = None
    baseline_losses: list[RowLoss] | None = None
    has_same_tokens: bool = False
    model_fingerprint: str | None = None  # This identifies the weights of a model in a folder.

    @classmethod
    def read(cls, file: str | os.PathLike[str]) -> Self:
        """Reads what `to_json_string` or `--output_file` wrote."""
        try:
            values = json.loads(Path(file).expanduser().read_bytes())
            if (version := values.get("version", 1)) not in range(1, VERSION + 1):
                raise BurnishError(f"{file} has version {version}, and this Burnish reads up to {VERSION}.")
            answers = {role: list(map(_from_json, side)) for role, side in values["answers"].items()}
            losses = {
                role: [RowLoss(**each) for each in side] for role, side in values.get("losses", {}).items()
            }
            return cls(
                args=EvalConfig(**values["options"]),
                temperature=values["options"]["temperature"],
                weights=values["reward_weights"],
                model=values["model"],
                answers=answers["model"],
                baseline=values["baseline"],
                baseline_answers=answers.get("baseline"),
                losses=losses.get("model"),
                baseline_losses=losses.get("baseline"),
                has_same_tokens=values.get("has_same_tokens", False),
                model_fingerprint=values.get("model_fingerprint"),
            )
        except OSError as error:
            raise BurnishError(f"{file} cannot be read ({error.strerror}).") from None
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise BurnishError(f"{file} is not the output_file of `burnish eval` ({error!r}).") from None

    @cached_property
    def scores(self) -> dict[str, Score]:
        scores = self._loss_scores(self.losses) if self.losses else {}
        for name in (None, *self.weights) if self.answers else ():
            models = [[self._rewards(each, name) for each in side] for side in self._by_model().values()]
            for k in (None, *self.args.pass_at_values):
                scores[_key(name, k)] = self._score(models, k)
        return scores

    def to_json_string(self) -> str:
        losses = {"model": self.losses, "baseline": self.baseline_losses}
        described = {
            "version": VERSION,
            "options": self.args.to_dict() | {"temperature": self.temperature, "model_init_kwargs": None},
            "reward_weights": self.weights,
            "model": self.model,
            "baseline": self.baseline,
            "scores": {name: asdict(score) for name, score in self.scores.items()},
            "answers": {role: [_as_json(each) for each in side] for role, side in self._by_model().items()},
            "losses": {role: list(map(vars, side)) for role, side in losses.items() if side},
            "has_same_tokens": self.has_same_tokens,
        }
        if self.model_fingerprint:
            described["model_fingerprint"] = self.model_fingerprint
        return json.dumps(described, indent=1)

    def table(self) -> list[list[str]]:
        """The cells of the printed table, with its headings first."""
        compared = ["baseline", "difference", "better", "worse", "p"] if self.baseline is not None else []
        return [["", "model", *compared], *([title, *self._cells(key)] for title, key in self._titles())]

    def summary(self) -> str:
        """Says what was measured, and how."""
        size, sentences = self.args.num_generations, []
        if self.losses:
            tokens = sum(row.tokens for row in self.losses)
            sentences.append(f"The loss is over {tokens:,} tokens in {len(self.losses):,} rows.")
        if self.answers:
            sampling = f"at temperature {self.temperature:g}" if self.temperature else "greedy"
            sentences.append(
                f"{len(self.answers):,} prompts, {size} completion{'s' * (size > 1)} of each, {sampling}."
            )
        return " ".join([*sentences, f"Intervals are {100 * self.args.confidence:g}%."])

    def __str__(self) -> str:
        sides = {"model": (self.model, self.answers), "baseline": (self.baseline, self.baseline_answers)}
        lines = [
            f"{role + ':':9} {name}" + (f", {_lengths(side)}" if side else "")
            for role, (name, side) in sides.items()
            if name is not None
        ]
        rows = self.table()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines += [self.summary(), "", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)]
        return printable("\n".join(lines))

    def _loss_scores(self, losses: Sequence[RowLoss]) -> dict[str, Score]:
        """Each token has the same weight, as in a trainer's `eval_loss`."""
        confidence, sides = self.args.confidence, (losses, self.baseline_losses or ())
        values = [[row.loss for row in side if row.tokens] for side in sides]
        tokens = [[row.tokens for row in side if row.tokens] for side in sides]
        model, baseline = (
            weighted_estimate(side, counts, confidence) if side else None
            for side, counts in zip(values, tokens, strict=True)
        )
        is_paired = self.has_same_tokens and model is not None
        change = compare_losses(values[0], values[1], tokens[0], confidence) if is_paired else None
        return {
            "loss": Score(model, baseline, change),
            "perplexity": Score(_exponential(model), _exponential(baseline), None),
        }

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
        yield from ((name, name) for name in _LOSSES if name in self.scores)
        if not self.answers:
            return
        total = self.scores["reward"]
        is_repeat = any(self.scores[_key(name, None)] == total for name in self.weights)
        for name in self.weights if is_repeat else (None, *self.weights):
            yield "weighted reward" if name is None else TITLES.get(name, name), _key(name, None)
            for k in self.args.pass_at_values:
                if k > 1 or self.scores[_key(name, k)] != self.scores[_key(name, None)]:
                    yield f"  pass@{k}", _key(name, k)

    def _cells(self, key: str) -> list[str]:
        score = self.scores[key]
        total, missing = (0, "") if key in _LOSSES else (len(self.answers), "no rewards")
        signs = [(score.model, ""), (score.baseline, ""), (score.difference, "+")]
        cells = [_format_estimate(value, total, sign) if value else missing for value, sign in signs]
        if self.baseline is None:
            return cells[:1]
        if (change := score.difference) is None:
            return [*cells, "", "", ""]
        p_value = f"<{_SMALLEST_P}" if change.p_value < _SMALLEST_P else f"{change.p_value:.2g}"
        return [*cells, str(change.better), str(change.worse), p_value]


def _key(name: str | None, k: int | None) -> str:
    if name is None:
        return "reward" if k is None else f"pass@{k}"
    return f"rewards/{name}/{'mean' if k is None else f'pass@{k}'}"


def _exponential(loss: Estimate | None) -> Estimate | None:
    if loss is None:
        return None
    if loss.low is None or loss.high is None:
        return Estimate(math.exp(min(loss.mean, _LARGEST_EXPONENT)), None, None, loss.prompts)
    mean, low, high = (math.exp(min(each, _LARGEST_EXPONENT)) for each in (loss.mean, loss.low, loss.high))
    return Estimate(mean, low, high, loss.prompts)


def _format_estimate(value: Estimate, prompts: int, sign: str) -> str:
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


def _from_json(answers: Mapping[str, Any]) -> PromptResult:
    rewards = {
        name: [math.nan if each is None else each for each in values]
        for name, values in answers["rewards"].items()
    }
    return PromptResult(**{**answers, "rewards": rewards})
