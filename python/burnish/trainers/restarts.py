"""Lets a run that torchrun has started again go on from the last checkpoint of its own launch."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from burnish.logs.files import read_lines, replace_text
from burnish.trainers.folder import Resume, checkpoints_in, flaw_of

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
    mark = next(read_lines(folder / _FILE), {})
    if not set(agents) & set(mark.get("agents", ())) or mark["process"] == os.getpid():
        return resume, overwrite
    stamps = _stamps(folder)
    own = (path for path in stamps if mark["found"].get(path.name) != stamps[path])
    return next((path for path in reversed(list(own)) if not flaw_of(path)), resume), True


def mark_launch(folder: Path, agents: Sequence[str]) -> None:
    """Notes which checkpoints were there before this launch."""
    mark = next(read_lines(folder / _FILE), {})
    if not set(agents) & set(mark.get("agents", ())) or mark["process"] == os.getpid():
        mark = {"found": {path.name: stamp for path, stamp in _stamps(folder).items()}}
    replace_text(folder / _FILE, json.dumps(mark | {"agents": list(agents), "process": os.getpid()}))


def _stamps(folder: Path) -> dict[Path, int]:
    return {path: path.stat().st_mtime_ns for path in checkpoints_in(folder).values()}
