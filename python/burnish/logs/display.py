"""Shows a run's progress in a terminal, a notebook or a log file."""

import html
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table
from rich.text import Text

from burnish.notices import notice, printable
from burnish.ranks import current_launch

# A log has dozens of metrics. The terminal shows only these, and metrics.jsonl has them all.
_MAIN_METRICS = (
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
_NOTEBOOK_SECONDS = 0.2  # A notebook's server drops updates that come too often.
_EQUAL_REWARDS = "frac_reward_zero_std"
# Each warning is shown when its metric reaches 1.
_WARNINGS = {
    "completions/clipped_ratio": "every completion was cut off at max_completion_length. "
    "If that continues, raise it, or check that the model ends its answers",
    _EQUAL_REWARDS: "every group's rewards were equal, so no completion was better than another. "
    "If that continues, check the reward function, or raise temperature or num_generations",
    "skipped_steps": "the loss or the gradient was not finite, so the update was skipped. "
    "skipped_steps counts such steps",
    "out_of_memory_retries": "memory ran out, so the work was done again in smaller parts",
}


class Display:
    def __init__(self, *, wants_bar: bool) -> None:
        self._output = create_output(wants_bar=wants_bar)
        self._started, self._first_step = time.monotonic(), 0
        self._speed: list[str] = []

    @contextmanager
    def training(self) -> Iterator[None]:
        try:
            with self._output.bar():
                yield
        finally:
            self._speed = []

    def begin(self, step: int) -> None:
        self._started, self._first_step = time.monotonic(), step

    def memory(self, device: str, plan: Mapping[str, int]) -> None:
        self._output.print_line(_memory_line(device, plan))

    def step(self, step: int, max_steps: int, metrics: Mapping[str, float]) -> None:
        speed = [f"{metrics['tokens_per_second']:,.0f} tokens/s"] if "tokens_per_second" in metrics else []
        self._speed = [*speed, _time_left(self._started, step - self._first_step, max_steps - step)]
        main = _pairs(metrics, ["reward" if "reward" in metrics else "loss"])
        self._output.advance(step, max_steps, "  ".join(main + self._speed))

    def log(self, entry: Mapping[str, Any], max_steps: int) -> None:
        # The metrics of an evaluation share a prefix, as do those of the final summary.
        prefix = next((name.removesuffix("runtime") for name in entry if name.endswith("_runtime")), "")
        if f"{prefix}loss" in entry:
            parts = _pairs(entry, [prefix + name for name in _MAIN_METRICS])
        else:
            parts = _pairs(entry, [name for name in entry if name not in ("step", "epoch")])
        speed = self._speed if "loss" in entry and not self._output.has_bar else []
        self._output.print_line("  ".join([f"step {entry['step']}/{max_steps}", *parts, *speed]))

    def completions(self, step: int, rows: Sequence[Mapping[str, Any]]) -> None:
        if rows:
            self._output.completions(step, rows)


@contextmanager
def prompt_progress(title: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yields a function that shows how many prompts are done."""
    output, started = create_output(wants_bar=True), time.monotonic()

    def show(done: int) -> None:
        description = "  ".join(
            [format_value(title), *([_time_left(started, done, total - done)] if total else [])]
        )
        output.advance(done, total, description)
        if not output.has_bar:
            output.print_line(f"prompt {done}/{total or '?'}  {description}")

    with output.bar():
        output.advance(0, total, format_value(title))
        yield show


def print_metrics(split: str, metrics: Mapping[str, Any]) -> None:
    width = max(map(len, metrics), default=0)
    print(f"{format_value(split)} metrics")
    for name in sorted(metrics):
        print(f"  {format_value(name):<{width}}  {format_value(metrics[name])}")


def _pairs(metrics: Mapping[str, Any], names: Sequence[str]) -> list[str]:
    return [f"{format_value(name)} {format_value(metrics[name])}" for name in names if name in metrics]


def _time_left(started: float, done: int, to_do: int) -> str:
    return f"{timedelta(seconds=round((time.monotonic() - started) / done * to_do))} left"


def create_output(*, wants_bar: bool) -> "PlainOutput":
    console = Console(stderr=True, markup=False, highlight=False, emoji=False)
    if current_launch().rank > 0:
        return PlainOutput(Console(quiet=True, markup=False), False)
    if console.is_jupyter:
        return NotebookOutput(console, wants_bar)
    return TerminalOutput(console, wants_bar) if console.is_terminal else PlainOutput(console, False)


def format_value(value: Any) -> str:
    return printable(f"{value:.4g}" if isinstance(value, float) else str(value))


class PlainOutput:
    """Prints lines with no escape codes on standard error, leaving standard output to the script."""

    def __init__(self, console: Console, has_bar: bool) -> None:
        self._console, self.has_bar = console, has_bar

    @contextmanager
    def bar(self) -> Iterator[None]:
        yield

    def advance(self, done: int, total: int | None, description: str) -> None:
        pass

    def print_line(self, line: str) -> None:
        self._console.print(line, soft_wrap=True)

    def completions(self, step: int, rows: Sequence[Mapping[str, Any]]) -> None:
        prompt = None
        for row in rows:
            if row["prompt"] != prompt:
                prompt = row["prompt"]
                self.print_line(f"step {step}  prompt {prompt!r}")
            scores = (
                f"{name} {format_value(row[name])}" for name in row if name not in ("prompt", "completion")
            )
            self.print_line(
                "  ".join(["", *scores, f"completion {row['completion']!r}"]).replace("\n", "\\n")
            )


class TerminalOutput(PlainOutput):
    """Draws a progress bar that stays below the printed lines."""

    def __init__(self, console: Console, has_bar: bool) -> None:
        super().__init__(console, has_bar)
        columns = (
            BarColumn(bar_width=20),
            MofNCompleteColumn(),
            TextColumn("{task.description}", markup=False),
        )
        # The script's own prints appear above the bar, unless standard output is a file or a pipe.
        self._progress = Progress(
            *columns, console=console, disable=not has_bar, redirect_stdout=sys.stdout.isatty()
        )
        self._task = self._progress.add_task("", total=None)

    @contextmanager
    def bar(self) -> Iterator[None]:
        self._progress.reset(self._task)
        with self._progress:
            yield

    def advance(self, done: int, total: int | None, description: str) -> None:
        self._progress.update(self._task, completed=done, total=total, description=description)

    def completions(self, step: int, rows: Sequence[Mapping[str, Any]]) -> None:
        self._console.print(_table(step, rows))


class NotebookOutput(PlainOutput):
    """Draws an HTML bar that needs no widgets. Lines go to standard output, which is not shown in red."""

    def __init__(self, console: Console, has_bar: bool) -> None:
        super().__init__(console, has_bar)
        self._output: Any = None
        self._latest: dict[str, str] = {}
        self._drawn = 0.0

    @contextmanager
    def bar(self) -> Iterator[None]:
        from IPython.display import display

        self._latest = {"text/plain": "", "text/html": "<progress></progress>"}
        self._output = display(self._latest, raw=True, display_id=True) if self.has_bar else None
        try:
            yield
        finally:
            self._draw()

    def advance(self, done: int, total: int | None, description: str) -> None:
        text = f"{done}/{total or '?'}  {description}"
        extent = f' value="{done}" max="{total}"' if total else ""
        markup = f'<progress{extent}></progress> <span style="white-space: pre">{html.escape(text)}</span>'
        self._latest = {"text/plain": text, "text/html": markup}
        if time.monotonic() - self._drawn > _NOTEBOOK_SECONDS:
            self._draw()

    def print_line(self, line: str) -> None:
        print(line, flush=True)

    def completions(self, step: int, rows: Sequence[Mapping[str, Any]]) -> None:
        self._console.print(_table(step, rows))

    def _draw(self) -> None:
        if self._output is not None:
            self._output.update(self._latest, raw=True)
            self._drawn = time.monotonic()


def _table(step: int, rows: Sequence[Mapping[str, Any]]) -> Table:
    """Builds the completions table. All scores share one column, which leaves room for the text."""
    table = Table(title=f"Step {step}", show_lines=True)
    for name in ("prompt", "completion", "scores"):
        table.add_column(name, overflow="fold")
    for row in rows:
        scores = "\n".join(
            f"{name} {format_value(row[name])}" for name in row if name not in ("prompt", "completion")
        )
        table.add_row(*(Text(format_value(text)) for text in (row["prompt"], row["completion"], scores)))
    return table


class MetricWarnings:
    """Warns about metrics that suggest the run is not learning. Each warning is shown only once."""

    def __init__(self, *, has_groups: bool) -> None:
        self._pending = [name for name in _WARNINGS if has_groups or name != _EQUAL_REWARDS]

    def check(self, step: int, metrics: Mapping[str, float]) -> None:
        for name in [name for name in self._pending if metrics.get(name, 0) >= 1]:
            self._pending.remove(name)
            notice(f"in step {step}, {_WARNINGS[name]}.")


def print_plan(device: str, plan: Mapping[str, int]) -> None:
    print(_memory_line(device, plan))
    print(
        f"A micro-batch has up to {plan['micro_batch_tokens']:,} tokens. A row of more than "
        f"{plan['offload_above_tokens']:,} keeps its layers' inputs on the host."
    )


def _memory_line(device: str, plan: Mapping[str, int]) -> str:
    parts = [f"{label} {plan[key] / 2**20:,.0f}" for key, label in MEMORY_PURPOSES.items() if plan[key]]
    return f"Memory on {device}, in MiB: {', '.join(parts)}"
