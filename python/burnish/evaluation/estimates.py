"""Means with confidence intervals. The unit is a prompt, since its completions are not independent."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from scipy import special


@dataclass(frozen=True)
class Estimate:
    """A mean and its interval. A single value has no interval, unless it is 0 or 1."""

    mean: float
    low: float | None
    high: float | None
    prompts: int


@dataclass(frozen=True)
class Difference(Estimate):
    """A paired difference. `better` and `worse` count prompts, and `p_value` is two-sided."""

    better: int
    worse: int
    p_value: float


def pass_at(k: int, passed: int, samples: int) -> float:
    """Returns the probability that k of the samples, drawn without replacement, include one that passed."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def estimate(values: Sequence[float], confidence: float, *, is_share: bool = False) -> Estimate:
    """Uses Wilson's interval for zeros and ones, and else Student's, clipped to [0, 1] for a fraction."""
    count, mean = len(values), statistics.fmean(values)
    if set(values) <= {0, 1}:
        z = _normal_width(confidence)
        centre = (count * mean + z**2 / 2) / (count + z**2)
        half = z * math.sqrt(count * mean * (1 - mean) + z**2 / 4) / (count + z**2)
        return Estimate(mean, max(min(centre - half, mean), 0), min(max(centre + half, mean), 1), count)
    if count == 1:
        return Estimate(mean, None, None, count)
    half = _student_width(confidence, count - 1) * _standard_error(values)
    least, most = (0, 1) if is_share else (-math.inf, math.inf)
    return Estimate(mean, max(mean - half, least), min(mean + half, most), count)


def compare(values: Sequence[float], baseline: Sequence[float], confidence: float) -> Difference:
    """Uses Agresti and Min's interval and McNemar's exact test for zeros and ones, else the paired t test."""
    changes = [ours - theirs for ours, theirs in zip(values, baseline, strict=True)]
    count, mean = len(changes), statistics.fmean(changes)
    better, worse = sum(change > 0 for change in changes), sum(change < 0 for change in changes)
    p_value = _sign_test(better, worse)
    if {*values, *baseline} <= {0, 1}:
        # Half a prompt is added to each of the four outcomes.
        centre = (better - worse) / (count + 2)
        half = _normal_width(confidence) * math.sqrt(
            ((better + worse + 1) / (count + 2) - centre**2) / (count + 2)
        )
        return Difference(mean, max(centre - half, -1), min(centre + half, 1), count, better, worse, p_value)
    if count == 1:
        return Difference(mean, None, None, count, better, worse, p_value)
    error = _standard_error(changes)
    if error > 0:
        p_value = float(2 * special.stdtr(count - 1, -abs(mean) / error))
    half = _student_width(confidence, count - 1) * error
    return Difference(mean, mean - half, mean + half, count, better, worse, p_value)


def weighted_estimate(values: Sequence[float], weights: Sequence[int], confidence: float) -> Estimate:
    """A weighted mean, with Student's interval by the delta method for a ratio of sums."""
    count, mean = len(values), statistics.fmean(values, weights)
    if count == 1:
        return Estimate(mean, None, None, count)
    half = _student_width(confidence, count - 1) * _weighted_error(values, weights)
    return Estimate(mean, mean - half, mean + half, count)


def compare_losses(
    values: Sequence[float], baseline: Sequence[float], weights: Sequence[int], confidence: float
) -> Difference:
    """A paired t test of two weighted means, in which lower is better."""
    changes = [ours - theirs for ours, theirs in zip(values, baseline, strict=True)]
    change = weighted_estimate(changes, weights, confidence)
    better, worse = sum(each < 0 for each in changes), sum(each > 0 for each in changes)
    p_value = _sign_test(better, worse)
    if len(changes) > 1 and (error := _weighted_error(changes, weights)) > 0:
        p_value = float(2 * special.stdtr(len(changes) - 1, -abs(change.mean) / error))
    return Difference(**vars(change), better=better, worse=worse, p_value=p_value)


def _weighted_error(values: Sequence[float], weights: Sequence[int]) -> float:
    mean, usual = statistics.fmean(values, weights), statistics.fmean(weights)
    return _standard_error(
        [(value - mean) * weight / usual for value, weight in zip(values, weights, strict=True)]
    )


def _standard_error(values: Sequence[float]) -> float:
    return statistics.stdev(values) / math.sqrt(len(values))


def _sign_test(better: int, worse: int) -> float:
    changed, ways, tail = better + worse, 1, 1
    for fewer in range(min(better, worse)):
        ways = ways * (changed - fewer) // (fewer + 1)
        tail += ways
    return min(2 * tail / (1 << changed), 1.0)


def _normal_width(confidence: float) -> float:
    return statistics.NormalDist().inv_cdf((1 + confidence) / 2)


def _student_width(confidence: float, degrees: int) -> float:
    return float(special.stdtrit(degrees, (1 + confidence) / 2))
