"""Lets a run that torchrun has started again go on from the last checkpoint of its own launch."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from burnish.errors import BurnishError
from burnish.logs.files import read_lines, replace_text
from burnish.runs.contents import checkpoints_in
from burnish.runs.folder import Resume, flaw_of

_FILE = ".launch.json"


def own_agent() -> str | None:
    """Names the torchrun that started this process, if it would do so again.

    Its count of restarts will not do, as that stays at 0 on a machine whose own ranks did not fail.
    """
    if os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") == "0":
        return None
    logs = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parent.parent.parent
    return f"{os.getppid()} {logs.name}"


def after_restart(
    folder: Path, agents: Sequence[str], resume: Resume, overwrite: bool
) -> tuple[Resume, bool]:
    """`resume` and `overwrite`, changed if an earlier process of these agents trained in the folder."""
    mark = _mark_of(folder, agents)
    if not mark or mark["process"] == os.getpid():
        return resume, overwrite
    if mark["calls"] > 1:
        raise BurnishError(
            f"torchrun has restarted a script that trained more than once in {folder}, whose checkpoints are "
            "now of a later run than this. Give each run its own output_dir."
        )
    stamps = _stamps(folder)
    own = [path for path in stamps if mark["found"].get(path.name) != stamps[path]]
    return next((path for path in reversed(own) if not flaw_of(path)), resume), True


def mark_launch(folder: Path, agents: Sequence[str]) -> None:
    """Notes which checkpoints were there before this launch, and how often this process has trained there."""
    mark = _mark_of(folder, agents)
    found = mark["found"] if mark else {path.name: stamp for path, stamp in _stamps(folder).items()}
    calls = mark["calls"] + 1 if mark and mark["process"] == os.getpid() else 1
    values = {"agents": list(agents), "process": os.getpid(), "calls": calls, "found": found}
    replace_text(folder / _FILE, json.dumps(values))


def _mark_of(folder: Path, agents: Sequence[str]) -> dict[str, Any] | None:
    return next((mark for mark in read_lines(folder / _FILE) if set(agents) & set(mark["agents"])), None)


def _stamps(folder: Path) -> dict[Path, int]:
    return {path: path.stat().st_mtime_ns for path in checkpoints_in(folder).values()}
