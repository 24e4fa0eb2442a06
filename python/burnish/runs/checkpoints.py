"""The `checkpoint-N` folders of a run: which ones to delete, and whether a run may resume from one."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from burnish.errors import BurnishError
from burnish.notices import notice
from burnish.runs.archive import archive_files
from burnish.runs.contents import MANIFEST, checkpoints_in


class CheckpointRotation:
    """Applies `save_total_limit` to the checkpoints that a run has written or resumed.

    It never deletes another folder, such as a model that a callback saved under a checkpoint's name.
    """

    def __init__(self, folder: Path, limit: int | None) -> None:
        self._folder, self._limit = folder, limit
        self._own = set(checkpoints_in(folder).values())  # Those of another run are archived before any save.

    def path(self, step: int) -> Path:
        return self._folder / f"checkpoint-{step}"

    def add(self, checkpoint: Path, keep: Iterable[Path]) -> list[str]:
        """Makes room for a checkpoint, and returns the older ones to delete once it has been written.

        Only the main process calls this. The checkpoints in `keep` are never returned.
        """
        existing = checkpoints_in(self._folder).values()
        own = [path for path in existing if path in self._own and (path / MANIFEST).exists()]
        if checkpoint not in own and any(checkpoint.glob("*")):
            archive_files(self._folder, [checkpoint], f"the {checkpoint.name} that this run did not write")
        self._own = {*own, checkpoint}
        older = [path for path in own if path != checkpoint]
        excess = len(older) + 1 - self._limit if self._limit and self._limit > 0 else 0
        kept = {path.resolve() for path in keep}
        return [str(path) for path in older if path.resolve() not in kept][: max(excess, 0)]


def changes_between(earlier: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """Returns a description of each option whose value differs, by the option's name."""
    return {
        name: f"{name} was {earlier[name]!r}, and is now {value!r}"
        for name, value in now.items()
        if earlier.get(name, value) != value
    }


def check_same_run(checkpoint: Path, conflicts: Sequence[str], other_changes: Mapping[str, str]) -> None:
    """Refuses to resume if there are conflicts, and otherwise reports the options that have changed."""
    if conflicts:
        raise BurnishError(
            f"{checkpoint} belongs to another run: {'; '.join(conflicts)}. Undo that change to resume, "
            "or start a new run with the checkpoint as its model."
        )
    if other_changes:
        notice(f"these options differ from the checkpoint's: {'; '.join(other_changes.values())}")
