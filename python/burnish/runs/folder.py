"""A run's output folder: who may write there, and which checkpoint a run goes on from."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from burnish import _engine
from burnish.errors import BurnishError
from burnish.notices import notice
from burnish.runs.contents import checkpoints_in, final_step, holds_run, is_inside
from burnish.runs.previous import finish_moving

Resume = str | os.PathLike[str] | bool | None


def staging_for(checkpoint: Path) -> Path:
    return checkpoint.with_name(f".{checkpoint.name}.partial")


def flaw_of(checkpoint: Path) -> str | None:
    """Why a run cannot go on from it, if it cannot."""
    try:
        _engine.verify_checkpoint(str(checkpoint))
    except _engine.Error as error:
        return str(error)
    if not any(checkpoint.glob("state-*.safetensors")):
        return f"{checkpoint} was saved with save_only_model, so it can be a model but cannot be resumed."
    return None


@contextlib.contextmanager
def claimed(folder: Path, resume: Resume, *, overwrite: bool) -> Iterator[None]:
    """Holds the folder. Raises if that would replace a run which is neither resumed nor to be overwritten."""
    named = _named_checkpoint(resume)
    with locked(folder):
        if not overwrite and not (named and is_inside(named, folder)):
            _check_free(folder, resumes_newest=resume is True)
        yield


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other runs out, and tidies up after one that was killed. The lock ends with the process."""
    with contextlib.ExitStack() as held:
        descriptor = os.open(folder, os.O_RDONLY)
        held.callback(os.close, descriptor)
        # A reward function's worker processes may outlive a run that is killed.
        os.register_at_fork(after_in_child=held.close)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BurnishError(
                f"{folder} is in use by a run that is still training: choose another output_dir."
            ) from None
        except OSError as error:
            notice(f"{folder} cannot be locked ({error.strerror}), so nothing keeps a second run out of it")
        finish_moving(folder)
        _clear_leftovers(folder)
        yield


def _check_free(folder: Path, *, resumes_newest: bool) -> None:
    if checkpoints_in(folder):
        if resumes_newest:
            return
        mend = "set resume_from_checkpoint to true to go on with it, overwrite_output_dir to set it aside"
    # A run that was killed before its first checkpoint can only start again.
    elif final_step(folder) is not None if resumes_newest else holds_run(folder):
        mend = "it has no checkpoint to go on from, so use overwrite_output_dir to set it aside"
    else:
        return
    raise BurnishError(f"{folder} holds another run: {mend}, or choose another output_dir.")


def _clear_leftovers(folder: Path) -> None:
    """Removes what a killed run was writing or removing."""
    for replaced in folder.glob(".checkpoint-*.removing"):
        checkpoint = replaced.with_name(replaced.stem.removeprefix("."))
        # The kill fell between the two renames that replace a checkpoint with another of its step.
        if staging_for(checkpoint).exists() and not checkpoint.exists():
            replaced.rename(checkpoint)
    for pattern in (".checkpoint-*.partial", ".checkpoint-*.removing", ".saving-*"):
        for leftover in folder.glob(pattern):
            shutil.rmtree(leftover)


def choose_checkpoint(folder: Path, resume: Resume) -> Path | None:
    """The whole checkpoint that `resume` names or, for True, the newest. None starts a new run."""
    if resume is True:
        return _newest_whole(folder)
    checkpoint = _named_checkpoint(resume)
    if checkpoint and (flaw := flaw_of(checkpoint)):
        raise BurnishError(f"{flaw} Set resume_from_checkpoint to true for the newest whole one.")
    return checkpoint


def _named_checkpoint(resume: Resume) -> Path | None:
    if not resume or resume is True:
        return None
    checkpoint = Path(resume).expanduser()
    if not checkpoint.is_dir() or checkpoints_in(checkpoint):
        raise BurnishError(
            f"resume_from_checkpoint is {checkpoint}, which is not a checkpoint: "
            "name a checkpoint-N folder, or set it to true for the newest in output_dir."
        )
    return checkpoint


def _newest_whole(folder: Path) -> Path | None:
    checkpoints = checkpoints_in(folder)
    for checkpoint in reversed(checkpoints.values()):
        if not (flaw := flaw_of(checkpoint)):
            return checkpoint
        notice(f"{flaw} It is passed over.")
    if checkpoints:
        raise BurnishError(
            f"No checkpoint in {folder} can be resumed. To start afresh, leave out resume_from_checkpoint "
            "and set overwrite_output_dir, or choose another output_dir."
        )
    notice(f"{folder} has no checkpoint to resume, so the run starts from its first step")
    return None
