"""Shows a run's memory plan, steps, evaluations and warnings."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from burnish.logs.lines import Trend, fitted, log_lines, speed
from burnish.logs.outputs import COLUMNS_BESIDE_BAR, create_output, format_value
from burnish.logs.progress import counting_fetches, showing_on, time_left
from burnish.notices import notice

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
_SILENT_SECONDS = 30.0  # With no bar, a step that is not logged gets a line after this long.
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
        self._output, self._wants_bar = create_output(wants_bar=wants_bar), wants_bar
        self._before_first_step = ExitStack()
        self.begin(0)

    @contextmanager
    def training(self) -> Iterator[None]:
        try:
            with showing_on(self._output), self._output.bar(), self._before_first_step:
                yield
        finally:
            self._trend, self._time_left = Trend(), ""

    def counting(self, title: str, rows: Any) -> AbstractContextManager[Any]:
        """Yields the engine's dataset `rows`, and shows how many of them the engine has worked through."""
        return counting_fetches(title, rows, self._output)

    def counting_until_begin(self, title: str, rows: Any) -> Any:
        """Like `counting`, for the work that the engine does before training begins."""
        return self._before_first_step.enter_context(self.counting(title, rows))

    def begin(self, step: int) -> None:
        self._before_first_step.close()
        self._started = self._printed = time.monotonic()
        self._first_step, self._trend, self._time_left = step, Trend(), ""

    def memory(self, device: str, plan: Mapping[str, int]) -> None:
        self._output.print_line(_memory_line(device, plan))

    def step(self, step: int, max_steps: int, metrics: Mapping[str, float], logged: bool = True) -> None:
        """Updates the bar. `logged` says whether `log` will be called for this step."""
        self._time_left = time_left(self._started, step - self._first_step, max_steps - step)
        self._trend.add(metrics)
        lead = [f"{name} {format_value(value)}{self._trend}" for name, value in self._trend.latest.items()]
        columns = COLUMNS_BESIDE_BAR - len(f"{step}/{max_steps}  ")
        self._output.advance(step, max_steps, fitted([*lead, self._time_left, *speed(metrics)], columns))
        is_overdue = step < max_steps and time.monotonic() - self._printed > _SILENT_SECONDS
        if is_overdue and not logged and self._wants_bar and not self._output.has_bar:
            self.log({**metrics, "step": step}, max_steps)

    def log(self, entry: Mapping[str, Any], max_steps: int) -> None:
        self._printed = time.monotonic()
        if "loss" in entry:
            entry = {**self._trend.latest, **entry}
        for line in log_lines(entry, max_steps, str(self._trend), self._time_left):
            self._output.print_line(line)

    def completions(self, step: int, rows: Sequence[Mapping[str, Any]]) -> None:
        if rows:
            self._output.completions(step, rows)


@contextmanager
def prompt_progress(title: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yields a function that shows how many prompts are done."""
    output, started = create_output(wants_bar=True), time.monotonic()

    def show(done: int) -> None:
        description = "  ".join(
            [format_value(title), *([time_left(started, done, total - done)] if total else [])]
        )
        output.advance(done, total, description)
        if not output.has_bar:
            output.print_line(f"prompt {done}/{total or '?'}  {description}")

    with showing_on(output), output.bar():
        output.advance(0, total, format_value(title))
        yield show


def print_metrics(split: str, metrics: Mapping[str, Any]) -> None:
    width = max(map(len, metrics), default=0)
    print(f"{format_value(split)} metrics")
    for name in sorted(metrics):
        print(f"  {format_value(name):<{width}}  {format_value(metrics[name])}")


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
