"""What a run says as it goes: a line for each log, and a progress bar where one can be drawn."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from burnish.logs.screens import open_screen, shown

# A log has dozens of metrics. Its line shows these, and metrics.jsonl has all.
_HEADLINES = (
    *("loss", "reward", "accuracy", "mean_token_accuracy", "rewards/accuracies"),
    *("kl", "grad_norm", "learning_rate", "runtime"),
)
MEMORY_PURPOSES = {
    "budget_bytes": "budget",
    "weight_bytes": "weights",
    "gradient_bytes": "gradients",
    "optimizer_bytes": "optimizer",
    "reward_model_bytes": "reward models",
    "most_activation_bytes": "activations up to",
    "most_cache_bytes": "KV cache up to",
    "most_tape_bytes": "kept rollout up to",
}


class Display:
    def __init__(self, *, wants_bar: bool) -> None:
        self._screen = open_screen(wants_bar=wants_bar)
        self._started, self._first_step = time.monotonic(), 0
        self._pace: list[str] = []

    @contextmanager
    def training(self) -> Iterator[None]:
        try:
            with self._screen.bar():
                yield
        finally:
            self._pace = []

    def begin(self, step: int) -> None:
        self._started, self._first_step = time.monotonic(), step

    def memory(self, device: str, plan: Mapping[str, int]) -> None:
        parts = [f"{label} {plan[key] / 2**20:,.0f}" for key, label in MEMORY_PURPOSES.items() if plan[key]]
        self._screen.say(f"Memory on {device}, in MiB: {', '.join(parts)}")

    def step(self, step: int, max_steps: int, metrics: Mapping[str, float]) -> None:
        speed = [f"{metrics['tokens_per_second']:,.0f} tokens/s"] if "tokens_per_second" in metrics else []
        self._pace = [*speed, _time_left(self._started, step - self._first_step, max_steps - step)]
        main = _pairs(metrics, ["reward" if "reward" in metrics else "loss"])
        self._screen.advance(step, max_steps, "  ".join(main + self._pace))

    def log(self, entry: Mapping[str, Any], max_steps: int) -> None:
        # An evaluation's names, and those of the run's summary, start alike.
        prefix = next((name.removesuffix("runtime") for name in entry if name.endswith("_runtime")), "")
        if f"{prefix}loss" in entry:
            parts = _pairs(entry, [prefix + name for name in _HEADLINES])
        else:
            parts = _pairs(entry, [name for name in entry if name not in ("step", "epoch")])
        pace = self._pace if "loss" in entry and not self._screen.has_bar else []
        self._screen.say("  ".join([f"step {entry['step']}/{max_steps}", *parts, *pace]))

    def completions(self, step: int, rows: Sequence[Mapping[str, Any]]) -> None:
        if rows:
            self._screen.completions(step, rows)


@contextmanager
def counting(title: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Gives a function that shows how many prompts are done."""
    screen, started = open_screen(wants_bar=True), time.monotonic()

    def show(done: int) -> None:
        remark = "  ".join([shown(title), *([_time_left(started, done, total - done)] if total else [])])
        screen.advance(done, total, remark)
        if not screen.has_bar:
            screen.say(f"prompt {done}/{total or '?'}  {remark}")

    with screen.bar():
        screen.advance(0, total, shown(title))
        yield show


def print_metrics(split: str, metrics: Mapping[str, Any]) -> None:
    width = max(map(len, metrics), default=0)
    print(f"{shown(split)} metrics")
    for name in sorted(metrics):
        print(f"  {shown(name):<{width}}  {shown(metrics[name])}")


def _pairs(metrics: Mapping[str, Any], names: Sequence[str]) -> list[str]:
    return [f"{shown(name)} {shown(metrics[name])}" for name in names if name in metrics]


def _time_left(started: float, done: int, to_do: int) -> str:
    return f"{timedelta(seconds=round((time.monotonic() - started) / done * to_do))} left"
