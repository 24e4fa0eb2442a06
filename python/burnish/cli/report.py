"""The report command."""

from dataclasses import dataclass

from burnish.cli.command import Command
from burnish.configs.base import Options
from burnish.configs.declare import option
from burnish.configs.parser import positional
from burnish.notices import printable


@dataclass
class ReportArguments(Options):
    """Options of the report command."""

    runs: list[str] = positional("RUN", "The output_dir of a run, finished or not.")  # noqa: RUF009
    output_file: str | None = option(None, "The page to write. Unset: report.html in the first run's folder.")


def report(arguments: ReportArguments) -> None:
    from burnish.report import write_report

    print(printable(f"Wrote {write_report(arguments.runs, arguments.output_file)}"))


REPORT_COMMAND = Command(
    "report", "Write a page of curves, timings and completions for runs.", (ReportArguments,), report
)
