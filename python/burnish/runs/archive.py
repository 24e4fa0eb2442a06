"""Moves what a run or a save would replace into `previous-runs/run-N`. The caller holds the folder's lock."""

import json
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from burnish.logs.files import explain_write_errors, read_lines, replace_text
from burnish.notices import notice
from burnish.runs import contents
from burnish.runs.contents import PREVIOUS_RUNS

# This file lists the moves in progress, so that the next process can finish them if this one is killed.
_JOURNAL = ".moving.json"


def archive_run(
    folder: Path, resumed: Path | None = None, *, also: Sequence[Path] = (), keep_model: bool = False
) -> Path | None:
    """Makes room for a run that starts afresh or from `resumed`. Returns the archive, if one was needed.

    When the folder's own run is resumed, only what came after that checkpoint moves, with a copy of the logs.
    `also` lists more files of the run that is replaced.
    """
    checkpoints, logs = contents.checkpoints_in(folder), contents.matching(folder, contents.LOGS)
    logs = [path for path in logs if path.name != "completions.jsonl" or not contents.is_user_file(path)]
    rest = [*contents.matching(folder, contents.RESULTS), *also]
    if contents.weights_in(folder) and not keep_model:
        rest += [*contents.model_files_in(folder), *contents.card_in(folder)]
    own = [step for step, path in checkpoints.items() if resumed and path.resolve() == resumed.resolve()]
    if not own:
        if not contents.holds_run(folder):
            return None
        return archive_files(folder, [*checkpoints.values(), *logs, *rest], "the earlier run")
    later = [path for step, path in checkpoints.items() if step > own[0]]
    if not later and not also and (contents.final_step(folder) or 0) <= own[0]:
        return None
    return archive_files(folder, [*later, *rest], f"what the run saved after step {own[0]}", copied=logs)


def archive_files(
    folder: Path, paths: Sequence[Path], what: str, *, copied: Sequence[Path] = (), into: Path | None = None
) -> Path:
    """Moves `paths`, and copies `copied`, into a new archive, or into the existing archive `into`."""
    names = [str(path.relative_to(folder)) for path in paths]
    if into is None or any((into / name).exists() for name in names):
        found = (re.fullmatch(r"run-(\d+)", path.name) for path in folder.glob(f"{PREVIOUS_RUNS}/*"))
        into = folder / PREVIOUS_RUNS / f"run-{max((int(each[1]) for each in found if each), default=0) + 1}"
    with explain_write_errors(into):
        into.mkdir(parents=True, exist_ok=True)
        for path in copied:
            shutil.copy2(path, into)
    replace_text(folder / _JOURNAL, json.dumps({"run": into.name, "names": names}))
    finish_moving(folder)
    notice(f"{what} is now in {into}")
    return into


def finish_moving(folder: Path) -> None:
    for journal in read_lines(folder / _JOURNAL):
        into = folder / PREVIOUS_RUNS / Path(journal["run"]).name
        with explain_write_errors(into):
            for name in journal["names"]:
                if os.path.lexists(folder / name) and not os.path.lexists(into / name):
                    _move(folder / name, into / name)
            _update_best_checkpoint_path(into)
    (folder / _JOURNAL).unlink(missing_ok=True)


def remove(path: Path) -> None:
    """Removes a model's file, and the subfolders that it leaves empty."""
    path.unlink()
    _prune(path.parent)


def _move(path: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if path.is_symlink() and path.readlink().parts[0] == "..":  # A relative link would break when moved.
        target.symlink_to(path.resolve())
        path.unlink()
    else:
        shutil.move(path, target)
    _prune(path.parent)


def _prune(folder: Path) -> None:
    is_ours = folder.name in (*contents.AUXILIARY_MODELS, "additional_chat_templates")
    if is_ours and not folder.is_symlink() and not any(folder.iterdir()):
        folder.rmdir()
        _prune(folder.parent)


def _update_best_checkpoint_path(run: Path) -> None:
    """Fixes the archived trainer_state.json. The copies inside checkpoints have checksums, so they stay."""
    path = run / "trainer_state.json"
    try:
        state = json.loads(path.read_bytes())
        best = run / Path(state["best_model_checkpoint"]).name
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return
    if best.is_dir():
        replace_text(path, json.dumps(state | {"best_model_checkpoint": str(best)}, indent=2) + "\n")
