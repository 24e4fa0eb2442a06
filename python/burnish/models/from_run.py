"""Finds the weights that a run's folder stands for, which after a stop are those of a checkpoint."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from burnish.errors import BurnishError
from burnish.models.files import read_json
from burnish.notices import notice
from burnish.runs import contents
from burnish.runs.integrity import damage, file_checksum


def model_or_checkpoint(model: Any, init_kwargs: Mapping[str, Any] | None) -> Any:
    """Returns `model`, unless it names a run that has only checkpoints."""
    if not isinstance(model, str | os.PathLike) or (init_kwargs or {}).get("subfolder"):
        return model
    folder = Path(model).expanduser()
    if contents.weights_in(folder):
        _require_intact_weights(folder)
        if checkpoint := current_checkpoint(folder):
            notice(f"{model} has trained on since it saved this model. For its result, name {checkpoint}")
    elif checkpoint := current_checkpoint(folder):
        notice(f"{model} has no final model, so its {checkpoint.name} is used")
        return str(checkpoint)
    elif contents.checkpoints_in(folder):
        raise BurnishError(f"{model} has no model, adapter or intact checkpoint.")
    return model


def current_checkpoint(folder: Path) -> Path | None:
    """The newest intact checkpoint, or the best, unless the run has saved its model since."""
    for checkpoint in _checkpoints_after_model(folder):
        if not (problem := damage(checkpoint)):
            return _best_instead_of(checkpoint)
        notice(problem)
    return None


def _require_intact_weights(folder: Path) -> None:
    """People delete a checkpoint's optimizer and edit its configs, so its other files are not checked."""
    manifest = folder / contents.MANIFEST
    listed = read_json(manifest).get("files", {}) if manifest.is_file() else {}
    for path in contents.weights_in(folder):
        if path.name in listed and file_checksum(path) != listed[path.name]["crc32"]:
            raise BurnishError(
                f"{path} has changed since it was written. To use it as it is, remove {manifest}."
            )


def _checkpoints_after_model(folder: Path) -> list[Path]:
    """The newest is first. Copying may change the times, and the logs may miss a step, so both count."""
    checkpoints = contents.checkpoints_in(folder)
    if checkpoints and (weights := contents.weights_in(folder)):
        time = max(path.stat().st_mtime_ns for path in weights)
        saved_step = contents.step_in_card(folder) or contents.final_step(folder) or 0
        checkpoints = {
            step: path
            for step, path in checkpoints.items()
            if step > saved_step and path.stat().st_mtime_ns > time
        }
    return [*reversed(checkpoints.values())]


def _best_instead_of(checkpoint: Path) -> Path:
    """A run with load_best_model_at_end stands for the checkpoint that evaluated best."""
    record, state = checkpoint / "run.json", checkpoint / "trainer_state.json"
    if not (record.is_file() and state.is_file()):
        return checkpoint
    if not (read_json(record).get("options") or {}).get("load_best_model_at_end"):
        return checkpoint
    best = checkpoint.with_name(Path(read_json(state).get("best_model_checkpoint") or checkpoint).name)
    if problem := damage(best):
        raise BurnishError(f"The run's best checkpoint cannot be used, so name another. {problem}")
    return best
