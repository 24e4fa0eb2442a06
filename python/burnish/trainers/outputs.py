"""Decides what a trainer may replace in the folders that it writes to, and sets aside the rest."""

import dataclasses
import filecmp
import os
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from burnish.errors import BurnishError
from burnish.models import LiveModel
from burnish.models.adapter_base import name_base_in_module
from burnish.models.files import Files
from burnish.models.saving import make_writable
from burnish.notices import notice
from burnish.runs import contents
from burnish.runs.folder import locked
from burnish.runs.previous import remove, set_aside, set_aside_run

Stamp = tuple[int, int] | None
# The runs that this process has begun, by its id and their folder, with the stamp of each one's run.json.
_runs_of_process: dict[tuple[int, Path], Stamp] = {}


def is_run_of_this_process(folder: Path) -> bool:
    stamp = _stamp(folder / "run.json")
    return stamp is not None and _runs_of_process.get((os.getpid(), folder.resolve())) == stamp


class Outputs:
    """What one trainer has written. Only the first rank calls the methods that change a folder."""

    def __init__(self) -> None:
        self._held: Path | None = None
        self.was_refused = False  # whether `train` was called and no run began
        self._trained_in: dict[Path, Stamp] = {}  # with the stamp of run.json
        self._resumed_in: Path | None = None
        self._written: dict[Path, Stamp] = {}
        self._unfinished: set[Path] = set()  # files that were saved during the latest call of `train`
        self._awaiting_model: dict[Path, Path] = {}  # a run that was set aside while its model was in use

    def has_trained(self, folder: Path | None = None) -> bool:
        """With a folder, whether the run that is there now is this trainer's."""
        if folder is None:
            return bool(self._trained_in)
        if (folder := folder.resolve()) not in self._trained_in:
            return False
        return folder == self._held or _stamp(folder / "run.json") in (self._trained_in[folder], None)

    @contextmanager
    def holding(self, folder: Path) -> Iterator[None]:
        """While `train` has the folder's lock, a save there must not ask for it."""
        self._held = folder.resolve()
        try:
            yield
        finally:
            self._held = None

    def begin_run(self, folder: Path, resumed: Path | None) -> None:
        folder = folder.resolve()
        self._trained_in[folder] = _runs_of_process[os.getpid(), folder] = _stamp(folder / "run.json")
        self._resumed_in = folder if resumed and contents.is_inside(resumed, folder) else None
        self._unfinished.clear()
        self.was_refused = False

    def make_room(
        self, folder: Path, resumed: Path | None, logs: Iterable[str], *, keep_model: bool
    ) -> Path | None:
        """A model that the run started from stays until a save replaces it, so that a restart finds it.

        `logs` are the names of the files that the run will write.
        """
        previous = set_aside_run(folder, resumed, keep_model=keep_model)
        if previous and keep_model:
            self._awaiting_model.setdefault(folder.resolve(), previous)
        if users := [folder / name for name in logs if contents.is_users(folder / name)]:
            _set_aside_files(folder, users)
        return previous

    def may_log(self, folder: Path) -> bool:
        """A trainer that only evaluates adds no line to another run's metrics.jsonl, or to the user's."""
        if self.has_trained(folder):
            return True
        return not contents.holds_run(folder) and not contents.is_users(folder / "metrics.jsonl")

    def may_save_state(self, folder: Path) -> bool:
        self.check_not_refused(folder)
        if contents.holds_run(folder) and not self.has_trained(folder):
            notice(f"{folder} holds another run, so this trainer's state is not saved there")
            return False
        return True

    @contextmanager
    def replacing_results(self, folder: Path, *names: str) -> Iterator[None]:
        """Keeps a copy of each of these files, unless this trainer or the run that it resumed wrote it."""
        self.check_not_refused(folder)
        folder = folder.resolve()
        paths = [folder / name for name in names]
        others = [path for path in paths if path.is_file() and not self._is_own(path)]
        if others and not (folder == self._resumed_in and self.has_trained(folder)):
            with self._locked(folder):
                set_aside(folder, [], f"a copy of the earlier {_names(others)}", copied=others)
        yield
        self._written |= {path: _stamp(path) for path in paths}

    def check_not_refused(self, folder: Path) -> None:
        if self.was_refused and not self.has_trained(folder) and contents.holds_run(folder):
            raise BurnishError(
                f"{folder} holds another run, and this trainer's train() did not start there: "
                "save in another folder."
            )

    @contextmanager
    def staging(
        self, folder: Path, inputs: Collection[Path], *, overwrite: bool, is_trained_model: bool
    ) -> Iterator[Path]:
        """Gives an empty folder, whose files replace the model in `folder` unless the block fails.

        `inputs` are the folders that the trainer's models were read from. The model that was last trained
        replaces what was saved of it during training. Any other weights are set aside.
        """
        make_writable(folder)
        folder = folder.resolve()
        with self._locked(folder):
            self._check_saving(folder, overwrite=overwrite)
            with tempfile.TemporaryDirectory(dir=folder, prefix=".saving-") as staged:
                yield Path(staged)
                self._commit(Path(staged), folder, inputs, self._unfinished if is_trained_model else set())

    def _locked(self, folder: Path) -> AbstractContextManager[None]:
        return nullcontext() if folder == self._held else locked(folder)

    def _check_saving(self, folder: Path, *, overwrite: bool) -> None:
        if (folder / contents.MANIFEST).exists():
            raise BurnishError(f"{folder} is a checkpoint, which saving would damage: choose another folder.")
        if self.has_trained():
            return
        self.check_not_refused(folder)
        if not all(map(self._is_own, contents.weights_in(folder))) and (self.was_refused or not overwrite):
            raise BurnishError(
                f"{folder} holds another model, and this trainer has trained nothing to replace it with: "
                "save in another folder."
            )

    def _commit(self, staged: Path, folder: Path, inputs: Collection[Path], outdated: set[Path]) -> None:
        new = {folder / path.relative_to(staged): path for path in staged.rglob("*") if path.is_file()}
        earlier = sorted({*contents.model_files_in(folder), *filter(os.path.lexists, new)})
        kept = [
            path
            for path in earlier
            if not (self._is_own(path) and (path in outdated or path.suffix != ".safetensors"))
            and not (path in new and _is_same_file(path, new[path]))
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
            _set_aside_files(folder, kept)
        for path, source in new.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            source.replace(path)
            self._written[path] = _stamp(path)
        self._unfinished = self._unfinished | new.keys() if self._held else self._unfinished - new.keys()
        for path in earlier:
            if path not in new and self._is_own(path):
                remove(path)

    def _is_own(self, path: Path) -> bool:
        return path.exists() and self._written.get(path) == _stamp(path)


@contextmanager
def staging_in_checkpoint(checkpoint: Path) -> Iterator[Path]:
    """The checkpoint has the policy already, so only a critic or a reward model is added to it."""
    with tempfile.TemporaryDirectory(dir=checkpoint.parent, prefix=".saving-") as staged:
        yield Path(staged)
        for path in contents.matching(Path(staged), contents.TRAINED_BESIDE):
            shutil.copytree(path, checkpoint / path.name, dirs_exist_ok=True)


def _set_aside_files(folder: Path, paths: list[Path]) -> None:
    set_aside(folder, paths, f"the earlier {_names(paths)}")


def _names(paths: list[Path]) -> str:
    return ", ".join(path.name for path in paths)


def _stamp(path: Path) -> Stamp:
    status = path.stat() if path.exists() else None
    return (status.st_ino, status.st_mtime_ns) if status else None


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
            name_base_in_module(model)
