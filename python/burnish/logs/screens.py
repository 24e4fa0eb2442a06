"""Progress in the three places where it is read: a terminal, a notebook and a log file."""

import html
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table
from rich.text import Text

from burnish.notices import printable
from burnish.ranks import current_launch

_NOTEBOOK_SECONDS = 0.2  # between updates, since a notebook's server drops a flood of them


def open_screen(*, wants_bar: bool) -> "Log":
    console = Console(stderr=True, markup=False, highlight=False, emoji=False)
    if current_launch().rank > 0:
        return Log(Console(quiet=True, markup=False), False)
    if console.is_jupyter:
        return Notebook(console, wants_bar)
    return Terminal(console, wants_bar) if console.is_terminal else Log(console, False)


def shown(value: Any) -> str:
    return printable(f"{value:.4g}" if isinstance(value, float) else str(value))


class Log:
    """Whole lines, with no escape codes, on standard error, which leaves standard output to the script."""

    def __init__(self, console: Console, has_bar: bool) -> None:
        self._console, self.has_bar = console, has_bar

    @contextmanager
    def bar(self) -> Iterator[None]:
        yield

    def advance(self, done: int, total: int | None, remark: str) -> None:
        pass

    def say(self, line: str) -> None:
        self._console.print(line, soft_wrap=True)

    def completions(self, step: int, rows: Sequence[Mapping[str, Any]]) -> None:
        prompt = None
        for row in rows:
            if row["prompt"] != prompt:
                prompt = row["prompt"]
                self.say(f"step {step}  prompt {prompt!r}")
            facts = (f"{name} {shown(row[name])}" for name in row if name not in ("prompt", "completion"))
            self.say("  ".join(["", *facts, f"completion {row['completion']!r}"]).replace("\n", "\\n"))


class Terminal(Log):
    """A bar that stays below the lines."""

    def __init__(self, console: Console, has_bar: bool) -> None:
        super().__init__(console, has_bar)
        columns = (
            BarColumn(bar_width=20),
            MofNCompleteColumn(),
            TextColumn("{task.description}", markup=False),
        )
        # What a script prints goes above the bar, unless it is bound for a file or a pipe.
        self._progress = Progress(
            *columns, console=console, disable=not has_bar, redirect_stdout=sys.stdout.isatty()
        )
        self._task = self._progress.add_task("", total=None)

    @contextmanager
    def bar(self) -> Iterator[None]:
        self._progress.reset(self._task)
        with self._progress:
            yield

    def advance(self, done: int, total: int | None, remark: str) -> None:
        self._progress.update(self._task, completed=done, total=total, description=remark)

    def completions(self, step: int, rows: Sequence[Mapping[str, Any]]) -> None:
        self._console.print(_table(step, rows))


class Notebook(Log):
    """A bar that needs no widgets, above lines on standard output, which a notebook does not show in red."""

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

    def advance(self, done: int, total: int | None, remark: str) -> None:
        text = f"{done}/{total or '?'}  {remark}"
        extent = f' value="{done}" max="{total}"' if total else ""
        markup = f'<progress{extent}></progress> <span style="white-space: pre">{html.escape(text)}</span>'
        self._latest = {"text/plain": text, "text/html": markup}
        if time.monotonic() - self._drawn > _NOTEBOOK_SECONDS:
            self._draw()

    def say(self, line: str) -> None:
        print(line, flush=True)

    def completions(self, step: int, rows: Sequence[Mapping[str, Any]]) -> None:
        self._console.print(_table(step, rows))

    def _draw(self) -> None:
        if self._output is not None:
            self._output.update(self._latest, raw=True)
            self._drawn = time.monotonic()


def _table(step: int, rows: Sequence[Mapping[str, Any]]) -> Table:
    """The numbers share a column, which leaves room for the text however many rewards there are."""
    table = Table(title=f"Step {step}", show_lines=True)
    for name in ("prompt", "completion", "scores"):
        table.add_column(name, overflow="fold")
    for row in rows:
        facts = "\n".join(
            f"{name} {shown(row[name])}" for name in row if name not in ("prompt", "completion")
        )
        table.add_row(*(Text(shown(text)) for text in (row["prompt"], row["completion"], facts)))
    return table
