"""Prints lines, progress bars and completions to a terminal, a notebook or a log file."""

import html
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column, Table
from rich.text import Text

from burnish.notices import printable
from burnish.ranks import current_launch

COLUMNS = 80
_BAR_COLUMNS = 12
COLUMNS_BESIDE_BAR = COLUMNS - _BAR_COLUMNS - 1
_NOTEBOOK_SECONDS = 0.2  # A notebook's server drops updates that come too often.

# This takes the amount done, the total and the text. An empty text hides the bar.
Draw: TypeAlias = Callable[[int, int | None, str], None]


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

    @contextmanager
    def task_bar(self) -> Iterator[Draw | None]:
        """Yields a function that draws a temporary bar, or None if this output cannot show one."""
        yield None

    def print_line(self, line: str) -> None:
        self._console.print(line, soft_wrap=True)

    def completions(self, step: int, rows: Sequence[Mapping[str, Any]]) -> None:
        prompt = None
        for row in rows:
            if row["prompt"] != prompt:
                prompt = row["prompt"]
                self.print_line(f"step {step}  prompt {prompt!r}")
            self.print_line(
                "  ".join(["", *_scores(row), f"completion {row['completion']!r}"]).replace("\n", "\\n")
            )


class TerminalOutput(PlainOutput):
    """Draws progress bars that stay below the printed lines."""

    def __init__(self, console: Console, has_bar: bool) -> None:
        super().__init__(console, has_bar)
        text = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True))
        # The script's own prints appear above the bar, unless standard output is a file or a pipe.
        self._progress = Progress(
            BarColumn(bar_width=_BAR_COLUMNS),
            text,
            console=console,
            disable=not has_bar,
            refresh_per_second=4,
            redirect_stdout=sys.stdout.isatty(),
        )
        self._task = self._progress.add_task("", total=None, visible=False)
        self._lock, self._users = threading.Lock(), 0

    @contextmanager
    def bar(self) -> Iterator[None]:
        self._progress.reset(self._task, visible=False)
        try:
            with self._live():
                yield
        finally:
            self._progress.update(self._task, visible=False)

    def advance(self, done: int, total: int | None, description: str) -> None:
        text = f"{done}/{total or '?'}  {description}"
        self._progress.update(self._task, completed=done, total=total, description=text, visible=True)

    @contextmanager
    def task_bar(self) -> Iterator[Draw | None]:
        def draw(done: int, total: int | None, text: str) -> None:
            self._progress.update(task, completed=done, total=total, description=text, visible=bool(text))

        with self._live():
            task = self._progress.add_task("", total=None, visible=False)
            try:
                yield draw if self.has_bar else None
            finally:
                self._progress.remove_task(task)

    def print_line(self, line: str) -> None:
        self._console.print(line)  # The terminal would wrap a long line in the middle of a number.

    def completions(self, step: int, rows: Sequence[Mapping[str, Any]]) -> None:
        self._console.print(_table(step, rows))

    @contextmanager
    def _live(self) -> Iterator[None]:
        """Keeps the bars on the screen for as long as any thread has one."""
        with self._lock:
            self._users += 1
            self._progress.start()
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users and self.has_bar:
                    self._progress.stop()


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
        scores = "\n".join(_scores(row))
        table.add_row(*(Text(format_value(text)) for text in (row["prompt"], row["completion"], scores)))
    return table


def _scores(row: Mapping[str, Any]) -> list[str]:
    texts = ("prompt", "completion", "segments")
    return [f"{name} {format_value(row[name])}" for name in row if name not in texts]
