"""Decides which files a trainer may replace when it saves, and moves the others to previous-runs."""

import filecmp
import os
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from transformers import TrainerState

from burnish.errors import BurnishError
from burnish.logs.files import explain_write_errors, make_writable, write_results
from burnish.notices import notice
from burnish.runs import contents
from burnish.runs.archive import archive_files, archive_run, remove
from burnish.runs.folder import lock_folder
from burnish.trainers.callbacks import TrainerAPI

Stamp = tuple[int, int] | None
# The stamp of run.json for each run that this process has begun, by process id and folder.
_runs_of_process: dict[tuple[int, Path], Stamp] = {}


class OutputDir:
    """Tracks what one trainer has written. Only the main process calls the methods that change a folder."""

    def __init__(self, trainer: TrainerAPI) -> None:
        self._trainer = trainer
        self._pinned: dict[str, Path] = {}  # `train` fixes output_dir's absolute path here.
        self._locked_folder: Path | None = None
        self._was_refused = False  # `train` was called, but no run began.
        self._trained_in: dict[Path, Stamp] = {}  # This has the stamp of run.json in each folder.
        self._resumed_in: Path | None = None
        self._written: dict[Path, Stamp] = {}
        self._saved_during_training: set[Path] = set()
        # These archives belong to runs whose model stayed in place because it was in use.
        self._archives_awaiting_model: dict[Path, Path] = {}

    @property
    def path(self) -> Path:
        name = self._trainer.args.output_dir
        return self._pinned.get(name) or Path(name).absolute()

    def holds_own_run(self) -> bool:
        """Whether the run in output_dir was started by this trainer, or by another one in this process."""
        folder, stamp = self.path, _stamp(self.path / "run.json")
        is_of_process = stamp is not None and _runs_of_process.get((os.getpid(), folder.resolve())) == stamp
        return is_of_process or self.has_trained(folder)

    def has_trained(self, folder: Path | None = None) -> bool:
        """Whether this trainer has trained. Given a folder, whether the run that is now there is its own."""
        if folder is None:
            return bool(self._trained_in)
        if (folder := folder.resolve()) not in self._trained_in:
            return False
        stamp = _stamp(folder / "run.json")
        return folder == self._locked_folder or stamp in (self._trained_in[folder], None)

    def request_run(self) -> None:
        """Marks the run as not started. `begin_run` clears that once the checks have passed."""
        name = self._trainer.args.output_dir
        self._pinned = {name: Path(name).absolute()}  # A callback may change the working directory.
        self._was_refused = True

    @contextmanager
    def holding_lock(self) -> Iterator[None]:
        """Records that `train` holds the lock on output_dir, so that a save there does not ask for it."""
        self._locked_folder = self.path.resolve()
        try:
            yield
        finally:
            self._locked_folder = None

    def begin_run(self, resumed: Path | None) -> None:
        folder = self.path.resolve()
        self._trained_in[folder] = _runs_of_process[os.getpid(), folder] = _stamp(folder / "run.json")
        self._resumed_in = folder if resumed and contents.is_inside(resumed, folder) else None
        self._saved_during_training.clear()
        self._was_refused = False

    def make_room(self, resumed: Path | None, logs: Iterable[str], *, keep_model: bool) -> Path | None:
        """Archives the run that is in output_dir, and any user's files with the names in `logs`.

        With `keep_model`, the model that this run starts from stays until a save replaces it, so that a
        restart can find it.
        """
        folder = self.path
        archive = archive_run(folder, resumed, keep_model=keep_model)
        if archive and keep_model:
            self._archives_awaiting_model.setdefault(folder.resolve(), archive)
        if user_files := [folder / name for name in logs if contents.is_user_file(folder / name)]:
            _archive(folder, user_files)
        return archive

    def may_log(self) -> bool:
        """Whether metrics.jsonl may be extended. It may not if it is another run's or the user's own file."""
        if self.has_trained(folder := self.path):
            return True
        return not contents.holds_run(folder) and not contents.is_user_file(folder / "metrics.jsonl")

    def save_state(self, state: TrainerState) -> None:
        folder, path = self.path, self.path / "trainer_state.json"
        self.check_not_refused(folder)
        if contents.holds_run(folder) and not self.has_trained(folder):
            notice(f"{folder} holds another run, so this trainer's state is not saved there")
            return
        with self._replacing_results(path.name), explain_write_errors(path):
            state.save_to_json(str(path))

    def save_metrics(self, split: str, metrics: Mapping[str, Any], *, combined: bool) -> None:
        names = [f"{split}_results.json", *(["all_results.json"] if combined else [])]
        with self._replacing_results(*names):
            for index, name in enumerate(names):
                write_results(self.path / name, metrics, keep_others=index > 0)

    @contextmanager
    def _replacing_results(self, *names: str) -> Iterator[None]:
        """Archives a copy of each of these files, unless this trainer or the run that it resumed wrote it."""
        self.check_not_refused(self.path)
        folder = self.path.resolve()
        paths = [folder / name for name in names]
        others = [path for path in paths if path.is_file() and not self._is_own(path)]
        if others and not (folder == self._resumed_in and self.has_trained(folder)):
            with self._locked(folder):
                archive_files(folder, [], f"a copy of the earlier {_names(others)}", copied=others)
        yield
        self._written |= {path: _stamp(path) for path in paths}

    def check_not_refused(self, folder: Path) -> None:
        if self._was_refused and not self.has_trained(folder) and contents.holds_run(folder):
            raise BurnishError(
                f"{folder} holds another run, and this trainer's train() did not start there: "
                "save in another folder."
            )

    @contextmanager
    def staging(
        self, folder: Path, inputs: Collection[Path], *, overwrite: bool, is_trained_model: bool
    ) -> Iterator[Path]:
        """Yields an empty folder, whose files replace the model in `folder` if the block succeeds.

        `inputs` are the folders that the trainer's models were read from. The trained model overwrites what
        was saved of it during training. Any other weights are archived.
        """
        make_writable(folder)
        folder = folder.resolve()
        with self._locked(folder):
            self._check_saving(folder, overwrite=overwrite)
            with tempfile.TemporaryDirectory(dir=folder, prefix=".saving-") as staged:
                yield Path(staged)
                self._commit(
                    Path(staged), folder, inputs, self._saved_during_training if is_trained_model else set()
                )

    def _locked(self, folder: Path) -> AbstractContextManager[None]:
        return nullcontext() if folder == self._locked_folder else lock_folder(folder)

    def _check_saving(self, folder: Path, *, overwrite: bool) -> None:
        if (folder / contents.MANIFEST).exists():
            raise BurnishError(f"{folder} is a checkpoint, which saving would damage: choose another folder.")
        if self.has_trained():
            return
        self.check_not_refused(folder)
        if not all(map(self._is_own, contents.weights_in(folder))) and (self._was_refused or not overwrite):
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
            archive_run(folder)
        elif is_other_model or (weights and changes_kind):
            into = self._archives_awaiting_model.pop(folder, None)
            archive_files(folder, [*earlier, *contents.card_in(folder)], "the earlier model", into=into)
        elif kept:
            _archive(folder, kept)
        for path, source in new.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            source.replace(path)
            self._written[path] = _stamp(path)
        self._saved_during_training = (
            self._saved_during_training | new.keys()
            if self._locked_folder
            else self._saved_during_training - new.keys()
        )
        for path in earlier:
            if path not in new and self._is_own(path):
                remove(path)

    def _is_own(self, path: Path) -> bool:
        return path.exists() and self._written.get(path) == _stamp(path)


@contextmanager
def staging_in_checkpoint(checkpoint: Path) -> Iterator[Path]:
    """Stages a save into a checkpoint.

    It already has the policy, so only a critic or reward model is added.
    """
    with tempfile.TemporaryDirectory(dir=checkpoint.parent, prefix=".saving-") as staged:
        yield Path(staged)
        for path in contents.matching(Path(staged), contents.AUXILIARY_MODELS):
            shutil.copytree(path, checkpoint / path.name, dirs_exist_ok=True)


def _archive(folder: Path, paths: list[Path]) -> None:
    archive_files(folder, paths, f"the earlier {_names(paths)}")


def _names(paths: list[Path]) -> str:
    return ", ".join(path.name for path in paths)


def _stamp(path: Path) -> Stamp:
    status = path.stat() if path.exists() else None
    return (status.st_ino, status.st_mtime_ns) if status else None


def _is_same_file(one: Path, other: Path) -> bool:
    return one.is_file() and filecmp.cmp(one, other, shallow=False)
