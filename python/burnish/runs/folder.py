"""Opens a run's output_dir: locks it, checks that it is free, and chooses the checkpoint to resume from."""

import contextlib
import fcntl
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from burnish.errors import BurnishError
from burnish.logs.files import explain_write_errors, make_writable, read_lines, replace_text
from burnish.notices import notice
from burnish.ranks.collectives import Ranks
from burnish.runs.archive import finish_moving
from burnish.runs.contents import checkpoints_in, final_step, holds_run, is_inside
from burnish.runs.integrity import damage

Resume = str | os.PathLike[str] | bool | None
_LAUNCH_FILE = ".launch.json"


def staging_dir(checkpoint: Path) -> Path:
    return checkpoint.with_name(f".{checkpoint.name}.partial")


def checkpoint_problem(checkpoint: Path) -> str | None:
    """Returns the reason why a checkpoint cannot be resumed, or None if it can."""
    if problem := damage(checkpoint):
        return problem
    if not any(checkpoint.glob("state-*.safetensors")) and not (checkpoint / "optimizer.pt").exists():
        return (
            f"{checkpoint} was saved with save_only_model, so it can be loaded as a model but cannot be "
            "resumed."
        )
    return None


@contextlib.contextmanager
def claim_output_dir(folder: Path, resume: Resume, *, overwrite: bool) -> Iterator[None]:
    """Locks the folder. Raises if it holds a run that is neither being resumed nor to be overwritten."""
    named = _named_checkpoint(resume)
    with lock_folder(folder):
        if not overwrite and not (named and is_inside(named, folder)):
            _check_free(folder, resumes_newest=resume is True)
        yield


@contextlib.contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Keeps other runs out, and cleans up after one that was killed. The lock ends with the process."""
    with contextlib.ExitStack() as held:
        descriptor = os.open(folder, os.O_RDONLY)
        held.callback(os.close, descriptor)
        # Forked workers of a reward function must not inherit the lock, since they may outlive the run.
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
        advice = (
            "set resume_from_checkpoint to true to continue it, set overwrite_output_dir to move it to "
            "previous-runs"
        )
    # A run that was killed before its first checkpoint can only start again.
    elif final_step(folder) is not None if resumes_newest else holds_run(folder):
        advice = "it has no checkpoint to resume, so use overwrite_output_dir to move it to previous-runs"
    else:
        return
    raise BurnishError(f"{folder} holds another run: {advice}, or choose another output_dir.")


def _clear_leftovers(folder: Path) -> None:
    """Removes what a killed run was writing or removing."""
    for replaced in folder.glob(".checkpoint-*.removing"):
        checkpoint = replaced.with_name(replaced.stem.removeprefix("."))
        # The run was killed between the two renames that replace a checkpoint with another of the same step.
        if staging_dir(checkpoint).exists() and not checkpoint.exists():
            replaced.rename(checkpoint)
    for pattern in (".checkpoint-*.partial", ".checkpoint-*.removing", ".saving-*"):
        for leftover in folder.glob(pattern):
            shutil.rmtree(leftover)


def _choose_checkpoint(folder: Path, resume: Resume) -> Path | None:
    """Returns the checkpoint that `resume` names, the newest valid one for True, or None for a new run."""
    if resume is True:
        return _newest_valid(folder)
    checkpoint = _named_checkpoint(resume)
    if checkpoint and (problem := checkpoint_problem(checkpoint)):
        raise BurnishError(f"{problem} Set resume_from_checkpoint to true for the newest valid one.")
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


def _newest_valid(folder: Path) -> Path | None:
    checkpoints = checkpoints_in(folder)
    for checkpoint in reversed(checkpoints.values()):
        if not (problem := checkpoint_problem(checkpoint)):
            return checkpoint
        notice(f"{problem} It is skipped.")
    if checkpoints:
        raise BurnishError(
            f"No checkpoint in {folder} can be resumed. To start afresh, leave out resume_from_checkpoint "
            "and set overwrite_output_dir, or choose another output_dir."
        )
    notice(f"{folder} has no checkpoint to resume, so the run starts from its first step")
    return None


@contextlib.contextmanager
def open_output_dir(folder: Path, ranks: Ranks, resume: Resume, *, overwrite: bool) -> Iterator[Path | None]:
    """Creates and locks output_dir on the main process. Yields the checkpoint to resume on all ranks."""
    operation = "opening output_dir"
    ranks.barrier(operation)
    agents = sorted(set(ranks.all_gather(elastic_agent_id(), operation)) - {None})
    with contextlib.ExitStack() as held:

        def claim() -> str | None:
            make_writable(folder)
            wanted, replaces = _adjust_for_restart(folder, agents, resume, overwrite)
            held.enter_context(claim_output_dir(folder, wanted, overwrite=replaces))
            if agents:
                _record_launch(folder, agents)
            checkpoint = _choose_checkpoint(folder, wanted)
            return str(checkpoint) if checkpoint else None

        checkpoint = ranks.run_on_main(operation, claim)
        yield Path(checkpoint) if checkpoint else None


def require_shared(folder: Path, ranks: Ranks) -> None:
    """Checks that every rank sees rank 0's folder, so that the first save does not fail."""
    operation = "looking for output_dir"
    probe = folder / ranks.run_on_main(operation, lambda: f".probe-{uuid.uuid4().hex}")

    def touch() -> None:
        with explain_write_errors(probe):
            probe.touch()

    def look() -> None:
        if not probe.exists():
            raise BurnishError(
                f"Each rank saves its shard of the model, but rank {ranks.launch.rank} does not see rank "
                f"0's {folder}. Put output_dir on a file system that all the machines share."
            )

    ranks.run_on_main(operation, touch)
    try:
        ranks.run_on_all(operation, look)
    finally:
        if ranks.is_main_process:
            probe.unlink()


def elastic_agent_id() -> str | None:
    """Identifies the torchrun agent that started this process, or returns None if it never restarts.

    torchrun's restart count is not usable, since it stays at 0 on a machine whose own ranks did not fail.
    """
    if os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") == "0":
        return None
    logs = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parent.parent.parent
    return f"{os.getppid()} {logs.name}"


def _adjust_for_restart(
    folder: Path, agents: Sequence[str], resume: Resume, overwrite: bool
) -> tuple[Resume, bool]:
    """Adjusts `resume` and `overwrite` so that a restarted launch resumes its own last checkpoint."""
    record = _read_launch_record(folder, agents)
    if not record or record["process"] == os.getpid():
        return resume, overwrite
    if record["calls"] > 1:
        raise BurnishError(
            f"torchrun has restarted a script that trained more than once in {folder}, whose checkpoints "
            "now belong to a later call of train. Give each run its own output_dir."
        )
    stamps = _stamps(folder)
    own = [path for path in stamps if record["found"].get(path.name) != stamps[path]]
    return next((path for path in reversed(own) if not checkpoint_problem(path)), resume), True


def _record_launch(folder: Path, agents: Sequence[str]) -> None:
    """Records the checkpoints that predate this launch, and how often this process has trained here."""
    record = _read_launch_record(folder, agents)
    found = record["found"] if record else {path.name: stamp for path, stamp in _stamps(folder).items()}
    calls = record["calls"] + 1 if record and record["process"] == os.getpid() else 1
    values = {"agents": list(agents), "process": os.getpid(), "calls": calls, "found": found}
    replace_text(folder / _LAUNCH_FILE, json.dumps(values))


def _read_launch_record(folder: Path, agents: Sequence[str]) -> dict[str, Any] | None:
    return next(
        (record for record in read_lines(folder / _LAUNCH_FILE) if set(agents) & set(record["agents"])), None
    )


def _stamps(folder: Path) -> dict[Path, int]:
    return {path: path.stat().st_mtime_ns for path in checkpoints_in(folder).values()}
