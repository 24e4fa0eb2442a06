"""The `checkpoint-N` folders that one call of `train` writes."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from transformers import TrainerState

from burnish import _engine
from burnish.errors import BurnishError
from burnish.logs.files import writing
from burnish.models.files import read_json
from burnish.ranks.joining import Ranks
from burnish.runs.contents import MANIFEST, PREVIOUS_RUNS, checkpoints_in
from burnish.runs.folder import flaw_of, staging_for
from burnish.runs.previous import set_aside


class Checkpoints:
    """`describe` writes into a folder what the engine does not: configs, tokenizer and `trainer.state`.

    All ranks make each call. The first alone describes, and decides what is removed. The run's checkpoints
    are those that it writes and those that it resumes. A callback may save models under such names too.
    """

    def __init__(
        self,
        folder: Path,
        engine: _engine.Trainer,
        describe: Callable[[Path], None],
        ranks: Ranks,
        *,
        limit: int | None,
    ) -> None:
        self._folder, self._engine, self._describe, self._limit = folder.absolute(), engine, describe, limit
        self._ranks = ranks
        self._own = set(checkpoints_in(self._folder).values())  # Another run's are about to be set aside.

    def path(self, step: int) -> Path:
        return self._folder / f"checkpoint-{step}"

    def save(self, step: int, *, spared: list[Path], only_model: bool, wait: bool) -> None:
        """Once it is safe, the checkpoints beyond the limit go, but never one that is `spared`."""
        checkpoint = self.path(step)
        obsolete = self._ranks.on_first("saving", lambda: self._stage(checkpoint, spared))
        self._engine.save_checkpoint(
            str(staging_for(checkpoint)), str(checkpoint), obsolete, only_model, wait
        )

    def can_resume(self, step: int) -> bool:
        """Whether this run has a whole checkpoint of the step."""

        def look() -> bool:
            self._engine.finish_saving()
            return self.path(step).is_dir() and not flaw_of(self.path(step))

        return bool(self._ranks.on_first("saving", look))

    def _stage(self, checkpoint: Path, spared: list[Path]) -> list[str]:
        """Returns the checkpoints that this one makes obsolete."""
        self._engine.finish_saving()
        own = [p for p in checkpoints_in(self._folder).values() if p in self._own and (p / MANIFEST).exists()]
        if checkpoint not in own and any(checkpoint.glob("*")):
            set_aside(self._folder, [checkpoint], f"the {checkpoint.name} that this run did not write")
        self._own = {*own, checkpoint}
        staging = staging_for(checkpoint)
        try:
            with writing(checkpoint):
                staging.mkdir()
                self._describe(staging)
        except BaseException:
            shutil.rmtree(staging, ignore_errors=True)
            raise
        older = [path for path in own if path != checkpoint]
        excess = len(older) + 1 - self._limit if self._limit and self._limit > 0 else 0
        kept = {path.resolve() for path in spared}
        return [str(path) for path in older if path.resolve() not in kept][: max(excess, 0)]


def find_best(checkpoint: Path, state: TrainerState) -> Path | None:
    """The best checkpoint that a checkpoint's state names. Either may have moved, or been set aside."""
    recorded = Path(state.best_model_checkpoint or "")
    roots = [checkpoint.parent, recorded.parent]
    if checkpoint.parent.parent.name == PREVIOUS_RUNS:
        roots.append(checkpoint.parents[2])
    roots += [run for root in roots for run in sorted(root.glob(f"{PREVIOUS_RUNS}/run-*"))]
    for path in (checkpoint, *(root / recorded.name for root in roots)):
        with suppress(OSError, BurnishError, _engine.Error):
            # Another run may since have written a checkpoint of that name.
            its = read_json(path / "trainer_state.json")
            if (
                f"checkpoint-{its['global_step']}" == recorded.name
                and its["best_metric"] == state.best_metric
            ):
                _engine.verify_checkpoint(str(path))
                return path.absolute()
    return None
