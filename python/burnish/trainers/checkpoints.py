"""The `checkpoint-N` folders that one call of `train` writes, and those that they replace."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from pathlib import Path

from burnish import _engine
from burnish.logs.files import writing
from burnish.notices import notice
from burnish.ranks.joining import Ranks
from burnish.runs.folder import checkpoints_in, flaw_of, is_inside, staging_for


class Checkpoints:
    """`describe` writes into a folder what the engine does not: configs, tokenizer and `trainer.state`.

    All ranks make each call. The first alone describes, and decides what is removed.
    """

    def __init__(
        self,
        folder: Path,
        engine: _engine.Trainer,
        describe: Callable[[Path], None],
        ranks: Ranks,
        *,
        resumed: Path | None,
        limit: int | None,
    ) -> None:
        self._folder, self._engine, self._describe, self._limit = folder, engine, describe, limit
        self._ranks = ranks
        found = list(checkpoints_in(folder).values())
        self._own: list[Path] = []  # the oldest first
        self._of_replaced_run: list[Path] = []
        if resumed is None or not is_inside(resumed, folder):
            self._of_replaced_run = found
        elif folder / resumed.name in found:
            self._own = found[: found.index(folder / resumed.name) + 1]
        if self._of_replaced_run:
            notice(f"the earlier run's checkpoints in {folder} are removed once this run has saved one")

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
            return self.path(step) in self._own and not flaw_of(self.path(step))

        return bool(self._ranks.on_first("saving", look))

    def _stage(self, checkpoint: Path, spared: list[Path]) -> list[str]:
        """Returns the checkpoints that this one makes obsolete."""
        self._engine.finish_saving()
        staging = staging_for(checkpoint)
        try:
            with writing(checkpoint):
                staging.mkdir()
                self._describe(staging)
        except BaseException:
            shutil.rmtree(staging, ignore_errors=True)
            raise
        self._own = [*(path for path in self._own if path != checkpoint and path.exists()), checkpoint]
        self._of_replaced_run = [path for path in self._of_replaced_run if path != checkpoint]
        return [str(path) for path in self._obsolete({path.resolve() for path in spared})]

    def _obsolete(self, spared: set[Path]) -> list[Path]:
        excess = len(self._own) - self._limit if self._limit and self._limit > 0 else 0
        older = [path for path in self._own[:-1] if path.resolve() not in spared]
        replaced = [path for path in self._of_replaced_run if path.resolve() not in spared]
        return older[: max(excess, 0)] + replaced
