"""The `checkpoint-N` folders of a run."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class Checkpoints:
    """Keeps the latest `limit` that this run wrote. Those of other runs are not its to remove."""

    def __init__(self, folder: Path, limit: int | None) -> None:
        self._folder, self._limit = folder, limit
        self._written: list[Path] = []

    @contextmanager
    def writing(self, step: int) -> Iterator[Path]:
        """Gives a folder to fill, which takes its name only once it is whole."""
        final = self._folder / f"checkpoint-{step}"
        partial = self._folder / f".{final.name}.partial"
        shutil.rmtree(partial, ignore_errors=True)
        try:
            yield partial
            shutil.rmtree(final, ignore_errors=True)
            partial.rename(final)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        self._written = [*(path for path in self._written if path != final), final]
        while self._limit and len(self._written) > self._limit > 0:
            shutil.rmtree(self._written.pop(0), ignore_errors=True)
