"""Writes one self-contained HTML page about training runs, finished or not."""

from burnish.report.page import write_report

__all__ = ["write_report"]
