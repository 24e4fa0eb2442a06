"""Puts runs, the scripts that draw them and Plotly into one HTML file."""

import dataclasses
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from burnish.errors import BurnishError
from burnish.logs.display import MEMORY_PURPOSES
from burnish.logs.files import prepare_output, protect_other_file, write_output
from burnish.report.completions import read_sample
from burnish.report.runs import Run


def write_report(
    runs: Sequence[str | os.PathLike[str]], output_file: str | os.PathLike[str] | None = None
) -> Path:
    """Writes the page, by default as report.html in the first run's folder, and returns its path."""
    folders = list({Path(run).expanduser().resolve(): Path(run).expanduser() for run in runs}.values())
    if not folders:
        raise BurnishError("Give the folder of at least one run.")
    described = [_describe(folder, name) for folder, name in zip(folders, _names(folders), strict=True)]
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "assets"), autoescape=True)
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "default": vars}
    page = templates.get_template("page.html").render(runs=described, plotly=get_plotlyjs())
    path = prepare_output(Path(output_file or folders[0] / "report.html"))
    protect_other_file(path, "a report", _is_report)
    write_output(path, page)
    return path


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return b"<title>Burnish report</title>" in file.read(4096)


def _names(folders: Sequence[Path]) -> list[str]:
    """Names each run by its folder, or by a longer path if two folders have the same name."""
    paths = [folder.resolve() for folder in folders]
    shared = os.path.commonpath([path.parent for path in paths])
    own = [path.name for path in paths]
    return own if len(set(own)) == len(own) else [os.path.relpath(path, shared) for path in paths]


def _describe(folder: Path, name: str) -> dict[str, Any]:
    try:
        run = Run.read(folder)
        sample = read_sample(folder, run)
    except OSError as error:
        raise BurnishError(f"{error.filename} cannot be read ({error.strerror}).") from error
    options = {
        key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for key, value in run.options.items()
        if value is not None
    }
    plan = {label: run.memory_plan[key] for key, label in MEMORY_PURPOSES.items() if run.memory_plan.get(key)}
    return vars(dataclasses.replace(run, options=options, memory_plan=plan)) | vars(sample) | {"name": name}
