"""Shows the progress of work that may take long, such as tokenising or saving. Quick work shows nothing."""

import io
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

from burnish.logs.outputs import COLUMNS_BESIDE_BAR, PlainOutput, create_output, format_value

Item = TypeVar("Item")

QUIET_SECONDS = 1.0  # Nothing is shown for this long.
_REDRAW_SECONDS = 0.25
# A log file gets a task's first line after this long, and its others at least this far apart.
_FIRST_LINE_SECONDS, _LINE_SECONDS = 3.0, 10.0
_SUMMARY_SECONDS = 5.0  # A task that takes longer ends with a line that gives its time.

_output: ContextVar[PlainOutput | None] = ContextVar("output", default=None)
_task: ContextVar["Task | None"] = ContextVar("task", default=None)


@dataclass
class Task:
    """The work sets `done`, and a thread shows it, so the clock also runs while the engine has control."""

    title: str
    total: int | None = None
    unit: str = "rows"
    done: int = 0
    has_subtask: bool = False
    started: float = field(default_factory=time.monotonic)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    def describe(self, *, finished: bool = False) -> str:
        if self.total and self.done and not finished:
            left = time_left(self.started, self.done, self.total - self.done)
            return self._titled(f"{self.done:,}/{self.total:,} {self.unit}  {left}")
        count = [f"{self.done:,} {self.unit}"] if self.done else []
        return self._titled("  ".join([*count, f"took {self._clock()}" if finished else self._clock()]))

    def _clock(self) -> str:
        return str(timedelta(seconds=round(self.seconds)))

    def _titled(self, state: str) -> str:
        """Shortens a long title in its middle, since a path's last part says the most."""
        title, room = format_value(self.title), max(COLUMNS_BESIDE_BAR - len(state) - 2, 24)
        if len(title) > room:
            title = f"{title[:12]}...{title[15 - room :]}"
        return f"{title}  {state}"


def time_left(started: float, done: int, to_do: int) -> str:
    return f"{timedelta(seconds=round((time.monotonic() - started) / done * to_do))} left"


@contextmanager
def showing_on(output: PlainOutput) -> Iterator[PlainOutput]:
    """Sends the block's tasks to `output`, unless an enclosing block has chosen one."""
    token = _output.set(chosen := _output.get() or output)
    try:
        yield chosen
    finally:
        _output.reset(token)


def showing(*, wants_bar: bool) -> AbstractContextManager[PlainOutput]:
    return showing_on(_output.get() or create_output(wants_bar=wants_bar))


def keep_bars_out_of_logs() -> None:
    """For commands. transformers would draw its bars, with carriage returns, even into a file."""
    if not sys.stderr.isatty():
        from transformers.utils import logging

        logging.disable_progress_bar()


def print_status(line: str) -> None:
    with showing(wants_bar=True) as output:
        output.print_line(format_value(line))


@contextmanager
def task(
    title: str, total: int | None = None, unit: str = "rows", *, wants_bar: bool = True
) -> Iterator[Task]:
    """Shows a bar on a terminal, and otherwise a line now and then. A task hides the one around it."""
    current, outer, ended = Task(title, total, unit), _task.get(), threading.Event()
    with showing(wants_bar=wants_bar) as output:
        thread = threading.Thread(target=_follow, args=(current, output, ended), daemon=True)
        token = _task.set(current)
        try:
            if outer:
                outer.has_subtask = True
            thread.start()
            yield current
        finally:
            ended.set()
            _task.reset(token)
            if outer:
                outer.has_subtask = False
            if thread.is_alive():
                thread.join()
        if current.seconds > max(_SUMMARY_SECONDS, QUIET_SECONDS):
            output.print_line(current.describe(finished=True))


def _follow(task: Task, output: PlainOutput, ended: threading.Event) -> None:
    if ended.wait(QUIET_SECONDS):
        return
    with output.task_bar() as draw:
        next_line = _FIRST_LINE_SECONDS
        while True:
            if draw:
                draw(
                    task.done, task.total if task.done else None, "" if task.has_subtask else task.describe()
                )
            elif task.seconds >= next_line and not task.has_subtask:
                output.print_line(task.describe())
                next_line = task.seconds + max(_LINE_SECONDS, task.seconds / 10)
            if ended.wait(_REDRAW_SECONDS):
                return


def counted(items: Iterable[Item], task: Task) -> Iterator[Item]:
    for item in items:
        yield item
        task.done += 1


@contextmanager
def counting_fetches(title: str, dataset: Any, output: PlainOutput) -> Iterator[Any]:
    """Yields a view of an engine's dataset that shows how far the engine has got in one pass over it."""
    with showing_on(output), task(title, dataset.size()) as current:
        view = _CountingDataset(dataset, current)
        yield view
        current.done += view.in_hand


class _CountingDataset:
    def __init__(self, dataset: Any, task: Task) -> None:
        self._dataset, self._task = dataset, task
        self.in_hand = 0  # These rows are done once the engine asks for the next.

    def fetch(self, rows: list[int]) -> Any:
        self._task.done += self.in_hand
        examples = self._dataset.fetch(rows)
        self.in_hand = len(examples)
        return examples

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dataset, name)


@contextmanager
def downloading(name: str) -> Iterator[type]:
    """Yields a `tqdm_class` for huggingface_hub, whose own bar would be missing from a log file."""
    from tqdm import tqdm  # type: ignore[import-untyped]

    class Bar(tqdm):  # type: ignore[misc]
        monitor_interval = 0

        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            keywords.pop("name", None)
            super().__init__(*arguments, **keywords | {"file": io.StringIO(), "disable": False})

        def display(self, *_: Any, **__: Any) -> None:
            # A Xet download has two bars, so the one that is further on counts.
            current.done = max(current.done, int(self.n) // 10**6)
            current.total = max(current.total or 0, int(self.total or 0) // 10**6) or None

    with task(f"Downloading {name}", unit="MB") as current:
        yield Bar
