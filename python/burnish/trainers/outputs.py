"""Decides what a trainer may replace in the folders that it writes to, and sets aside the rest."""

import dataclasses
import filecmp
import os
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from burnish.errors import BurnishError
from burnish.models import LiveModel
from burnish.models.files import Files
from burnish.models.saving import make_writable
from burnish.runs import contents
from burnish.runs.folder import locked
from burnish.runs.previous import remove, set_aside, set_aside_run


class Outputs:
    """What one trainer has written. Only the first rank calls the methods that change a folder."""

    def __init__(self) -> None:
        self._held: Path | None = None
        self.was_refused = False  # whether `train` was called and no run began
        self._trained_in: set[Path] = set()
        self._written: dict[Path, tuple[int, int]] = {}
        self._awaiting_model: dict[Path, Path] = {}  # a run that was set aside while its model was in use

    def has_trained(self, folder: Path | None = None) -> bool:
        return folder.resolve() in self._trained_in if folder else bool(self._trained_in)

    @contextmanager
    def holding(self, folder: Path) -> Iterator[None]:
        """While `train` has the folder's lock, a save there must not ask for it."""
        self._held = folder.resolve()
        try:
            yield
        finally:
            self._held = None

    def begin_run(self, folder: Path) -> None:
        self._trained_in.add(folder.resolve())
        self.was_refused = False

    def make_room(self, folder: Path, resumed: Path | None, *, keep_model: bool) -> Path | None:
        """A model that the run started from stays until a save replaces it, so that a restart finds it."""
        previous = set_aside_run(folder, resumed, keep_model=keep_model)
        if previous and keep_model:
            self._awaiting_model.setdefault(folder.resolve(), previous)
        return previous

    def check_not_refused(self, folder: Path) -> None:
        if self.was_refused and not self.has_trained(folder) and contents.holds_run(folder):
            raise BurnishError(
                f"{folder} holds another run, and this trainer's train() did not start there: "
                "save in another folder."
            )

    @contextmanager
    def staging(self, folder: Path, inputs: Collection[Path], *, overwrite: bool) -> Iterator[Path]:
        """Gives an empty folder, whose files replace the model in `folder` unless the block fails.

        `inputs` are the folders that the trainer's models were read from.
        """
        make_writable(folder)
        folder = folder.resolve()
        with nullcontext() if folder == self._held else locked(folder):
            self._check_saving(folder, overwrite=overwrite)
            with tempfile.TemporaryDirectory(dir=folder, prefix=".saving-") as staged:
                yield Path(staged)
                self._commit(Path(staged), folder, inputs)

    def _check_saving(self, folder: Path, *, overwrite: bool) -> None:
        if (folder / "checkpoint.json").exists():
            raise BurnishError(f"{folder} is a checkpoint, which saving would damage: choose another folder.")
        if self.has_trained():
            return
        self.check_not_refused(folder)
        if not all(map(self._is_own, contents.weights_in(folder))) and (self.was_refused or not overwrite):
            raise BurnishError(
                f"{folder} holds another model, and this trainer has trained nothing to replace it with: "
                "save in another folder."
            )

    def _commit(self, staged: Path, folder: Path, inputs: Collection[Path]) -> None:
        new = {folder / path.relative_to(staged): path for path in staged.rglob("*") if path.is_file()}
        earlier = sorted({*contents.model_files_in(folder), *filter(os.path.lexists, new)})
        kept = [
            path
            for path in earlier
            if not self._is_own(path) and not (path in new and _is_same_file(path, new[path]))
        ]
        weights = contents.weights_in(folder)
        is_other_model = any(path in kept for path in weights)
        changes_kind = (folder / "adapter_config.json").exists() != (staged / "adapter_config.json").exists()
        keeps_checkpoints = self.has_trained(folder) or any(path.parent == folder for path in inputs)
        if is_other_model and contents.holds_run(folder) and not keeps_checkpoints:
            set_aside_run(folder)
        elif is_other_model or (weights and changes_kind):
            into = self._awaiting_model.pop(folder, None)
            set_aside(folder, [*earlier, *contents.card_in(folder)], "the earlier model", into=into)
        elif kept:
            set_aside(folder, kept, f"the earlier {', '.join(path.name for path in kept)}")
        for path, source in new.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            source.replace(path)
            self._written[path] = _stamp(path)
        for path in earlier:
            if path not in new and self._is_own(path):
                remove(path)

    def _is_own(self, path: Path) -> bool:
        return path.exists() and self._written.get(path) == _stamp(path)


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_ino, status.st_mtime_ns


def _is_same_file(one: Path, other: Path) -> bool:
    return one.is_file() and filecmp.cmp(one, other, shallow=False)


def folders_of(model: Any) -> list[Path]:
    """The folders on this disk that a model was read from: a `LiveModel`, a loaded model, or a name."""
    if isinstance(model, LiveModel):
        files = [model.source.files, model.source.adapter_files]
    elif isinstance(model, str | os.PathLike):
        files = [Files(os.fspath(model))]
    else:
        files = [Files(getattr(getattr(model, "config", None), "name_or_path", ""))]
    local = (each for each in files if each and each.is_local)
    return [Path(each.name, each.options.get("subfolder") or "").resolve() for each in local]


def check_spares_adapters(models: Iterable[LiveModel], folder: Path) -> None:
    for model in models:
        if model.lora and model.source.files.is_local and folders_of(model)[0] == folder.resolve():
            raise BurnishError(
                f"{folder} holds the adapter's base model, which must stay: choose another folder."
            )


def follow_move(model: LiveModel, read_from: list[Path], folder: Path, previous: Path) -> None:
    """Points a model at the new place of a checkpoint that it came from. `read_from` is its `folders_of`."""
    source = model.source
    for path in read_from:
        if path.parent != folder.resolve() or not (moved := previous.resolve() / path.name).is_dir():
            continue
        if source.adapter_files and path == read_from[-1]:
            model.source = dataclasses.replace(model.source, adapter_files=Files(str(moved)))
            continue
        model.source = dataclasses.replace(model.source, files=Files(str(moved)))
        model.config.name_or_path = str(moved)
        if model.lora:
            model.lora = dataclasses.replace(model.lora, base_model_name_or_path=str(moved))
            for settings in getattr(model._module, "peft_config", {}).values():
                settings.base_model_name_or_path = str(moved)
