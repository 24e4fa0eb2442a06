"""Formats a log entry in 80 columns: the reward or loss, its trend and the time left, then what else fits."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from datetime import timedelta
from statistics import fmean
from typing import Any

from burnish.logs.outputs import COLUMNS, format_value

TREND_STEPS = 10
# A log has dozens of metrics, and metrics.jsonl has them all. These are labelled, in order of priority.
_BEFORE_SPEED = {"tools/turns": "turns", "completions/mean_length": "length"}
_AFTER_SPEED = {"kl": "kl", "grad_norm": "grad_norm", "learning_rate": "lr"}
_ACCURACIES = ("rewards/accuracies", "accuracy", "mean_token_accuracy")


class Trend:
    """Follows the leading metric.

    Prints its latest steps' mean less that of as many before, as " (+0.03)".
    """

    def __init__(self) -> None:
        self.latest: dict[str, float] = {}
        self._values: deque[float] = deque(maxlen=2 * TREND_STEPS)

    def add(self, metrics: Mapping[str, float]) -> None:
        """A step that reuses a rollout has no reward, and then the last one stands."""
        name = leading_metric({**self.latest, **metrics})
        if name is None or name not in metrics:
            return
        if name not in self.latest:
            self._values.clear()
        self.latest = {name: metrics[name]}
        if math.isfinite(metrics[name]):
            self._values.append(metrics[name])

    def __str__(self) -> str:
        values, count = list(self._values), len(self._values) // 2
        if not count:
            return ""
        change = fmean(values[-count:]) - fmean(values[-2 * count : -count])
        return f" ({float(f'{change:.2g}'):+g})"


def leading_metric(metrics: Mapping[str, Any], prefix: str = "") -> str | None:
    return next((prefix + name for name in ("reward", "loss") if prefix + name in metrics), None)


def log_lines(entry: Mapping[str, Any], max_steps: int, trend: str = "", time_left: str = "") -> list[str]:
    """Returns one line for a step, an evaluation or the summary. Any other entry is shown whole."""
    start = f"step {entry['step']}/{max_steps}"
    # The metrics of an evaluation share a prefix, as do those of the final summary.
    prefix = next((name.removesuffix("runtime") for name in entry if name.endswith("_runtime")), "")
    if not (lead := leading_metric(entry, prefix)):
        return _wrapped(start, [_pair(name, entry[name]) for name in entry if name not in ("step", "epoch")])
    accuracy = [name for name in _ACCURACIES if prefix + name in entry][:1]
    labels = dict.fromkeys(accuracy, "accuracy") | _BEFORE_SPEED
    if prefix:
        seconds = entry[f"{prefix}runtime"]
        is_time = isinstance(seconds, int | float) and 0 <= seconds < 1e9  # A script may log anything.
        runtime = f"took {timedelta(seconds=round(seconds))}" if is_time else ""
        return [fitted([start, _pair(lead, entry[lead]), *_labelled(entry, labels, prefix), runtime])]
    rest = [*_labelled(entry, labels), *speed(entry), *_labelled(entry, _AFTER_SPEED)]
    return [fitted([start, _pair(lead, entry[lead]) + trend, time_left, *rest])]


def speed(metrics: Mapping[str, Any]) -> list[str]:
    return [f"{_rounded(metrics['tokens_per_second'])} tokens/s"] if "tokens_per_second" in metrics else []


def fitted(parts: Sequence[str], columns: int = COLUMNS) -> str:
    """Joins the parts up to the first that does not fit. The first two are always kept."""
    kept = [part for part in parts if part]
    while len(kept) > 2 and len("  ".join(kept)) > columns:
        kept.pop()
    return "  ".join(kept)


def _wrapped(start: str, parts: Sequence[str]) -> list[str]:
    lines = [start]
    for part in parts:
        if len(lines[-1]) + 2 + len(part) > COLUMNS and lines[-1] != start:
            lines.append("")
        lines[-1] += f"  {part}"
    return lines


def _pair(name: str, value: Any) -> str:
    return f"{format_value(name)} {format_value(value)}"


def _labelled(entry: Mapping[str, Any], labels: Mapping[str, str], prefix: str = "") -> list[str]:
    return [
        f"{label} {_rounded(entry[prefix + name])}"
        for name, label in labels.items()
        if prefix + name in entry
    ]


def _rounded(value: Any) -> str:
    """Formats a number briefly, as in 0.57, 117 or 12k."""
    if not isinstance(value, int | float) or not math.isfinite(value):
        return format_value(value)
    if 1e3 <= abs(value) < 1e9:
        return f"{_rounded(value / 1e6)}M" if abs(value) >= 1e6 else f"{_rounded(value / 1e3)}k"
    return f"{value:.0f}" if 10 <= abs(value) < 1e3 else f"{value:.2g}"
