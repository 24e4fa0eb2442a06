"""A run on the terminal: a progress bar where one can be drawn, and plain lines anywhere."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table
from rich.text import Text

from burnish.notices import printable

# A training log has dozens of metrics. Its line shows these, and metrics.jsonl has all.
_HEADLINES = ("loss", "reward", "accuracy", "rewards/accuracies", "kl", "grad_norm", "learning_rate")
_MEMORY = {
    "budget_bytes": "budget",
    "weight_bytes": "weights",
    "gradient_bytes": "gradients",
    "optimizer_bytes": "optimizer",
    "most_activation_bytes": "activations up to",
    "most_cache_bytes": "KV cache up to",
    "most_tape_bytes": "kept rollout up to",
}


class Display:
    """Writes to standard error, which leaves standard output to the script."""

    def __init__(self, *, wants_bar: bool) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._bar = Progress(
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            disable=not (wants_bar and (self._console.is_terminal or self._console.is_jupyter)),
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("", total=None)
        self._started, self._first_step = time.monotonic(), 0
        self._pace: list[str] = []

    @contextmanager
    def training(self) -> Iterator[None]:
        self._bar.reset(self._task)
        try:
            with self._bar:
                yield
        finally:
            self._pace = []

    def begin(self, step: int) -> None:
        self._started, self._first_step = time.monotonic(), step

    def memory(self, device: str, plan: Mapping[str, int]) -> None:
        parts = [f"{label} {plan[key] / 2**20:,.0f}" for key, label in _MEMORY.items() if plan[key]]
        self._say(f"Memory on {device}, in MiB: {', '.join(parts)}")

    def step(self, step: int, max_steps: int, metrics: Mapping[str, float]) -> None:
        left = (time.monotonic() - self._started) / (step - self._first_step) * (max_steps - step)
        speed = [f"{metrics['tokens_per_second']:,.0f} tokens/s"] if "tokens_per_second" in metrics else []
        self._pace = [*speed, f"{timedelta(seconds=round(left))} left"]
        main = _pairs(metrics, ["reward" if "reward" in metrics else "loss"])
        self._bar.update(
            self._task, completed=step, total=max_steps, description="  ".join(main + self._pace)
        )

    def log(self, entry: Mapping[str, Any], max_steps: int) -> None:
        others = [name for name in entry if name not in ("step", "epoch")]
        parts = _pairs(entry, _HEADLINES) + self._pace if "loss" in entry else _pairs(entry, others)
        self._say("  ".join([f"step {entry['step']}/{max_steps}", *parts]))

    def completions(self, step: int, rows: Sequence[Mapping[str, Any]]) -> None:
        if not rows:
            return
        table = Table(title=f"Step {step}", show_lines=True)
        for name in rows[0]:
            table.add_column(Text(_shown(name)), overflow="fold")
        for row in rows:
            table.add_row(*(Text(_shown(value)) for value in row.values()))
        self._console.print(table)

    def _say(self, line: str) -> None:
        self._console.print(line, soft_wrap=True)


def print_metrics(split: str, metrics: Mapping[str, Any]) -> None:
    width = max(map(len, metrics), default=0)
    print(f"{_shown(split)} metrics")
    for name in sorted(metrics):
        print(f"  {_shown(name):<{width}}  {_shown(metrics[name])}")


def _pairs(metrics: Mapping[str, Any], names: Sequence[str]) -> list[str]:
    return [f"{_shown(name)} {_shown(metrics[name])}" for name in names if name in metrics]


def _shown(value: Any) -> str:
    return printable(f"{value:.4g}" if isinstance(value, float) else str(value))
