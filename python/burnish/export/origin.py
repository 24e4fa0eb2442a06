"""Finds the model that a run's folder stands for, and the runs and the base model that it came from."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from burnish.errors import BurnishError
from burnish.logs.files import read_lines
from burnish.models.files import ModelFiles, read_json
from burnish.models.from_run import current_checkpoint
from burnish.models.provenance import Provenance
from burnish.models.tensors import stored_tensors
from burnish.notices import notice
from burnish.runs import contents
from burnish.runs.integrity import damage
from burnish.trainers.record import layers_digest

_ONLY_IN_RUN = {"dataset": ("dataset_names", "dataset_prompt_format"), "model": ("started_from",)}


def trained_model(name: str) -> str:
    """Returns a folder with weights, or a hub id. A run with no current model gives a checkpoint."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        files = ModelFiles(name)
        try:
            files.find("adapter_config.json") or files.require("config.json", "check the name")
        except BurnishError as error:
            raise BurnishError(
                f"There is no folder {name}, so it was looked for on the hub. {error}"
            ) from error
        return name
    if contents.matching(folder, ("ctr.json", "checkpoint-*/ctr.json")):
        raise BurnishError(
            f"{name} is a click model. Export it with the options of `burnish ctr`, such as save_embeddings."
        )
    if (folder / contents.MANIFEST).is_file() and (problem := damage(folder)):
        raise BurnishError(f"{problem} To export its weights as they are, remove its {contents.MANIFEST}.")
    has_model = bool(contents.weights_in(folder))
    if checkpoint := current_checkpoint(folder):
        why = "has trained on since it saved its model" if has_model else "has no final model"
        notice(f"{name} {why}, so its {checkpoint.name} is exported")
        return str(checkpoint)
    if not has_model:
        raise BurnishError(f"{name} has no model, adapter or intact checkpoint. Give a run's output_dir.")
    return str(folder)


@dataclass(frozen=True)
class Stage:
    """One run. `record` is its run.json, and `logs` end at the model's step.

    An export, or a model that was saved outside its run, has only a `card`.
    """

    record: dict[str, Any]
    logs: list[dict[str, Any]]
    card: str = ""

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        if not (folder / "run.json").is_file() or contents.is_user_file(folder / "run.json"):
            return None
        record = read_json(folder / "run.json")
        if not (folder / contents.MANIFEST).is_file():
            lines, step = read_lines(folder / "metrics.jsonl"), contents.step_in_card(folder)
            logs = [each for each in lines if step is None or each.get("step", 0) <= step]
            return cls(record, logs, contents.own_card(folder))
        # Only the run's own record names the data and the initial model's folder.
        run = cls.read(folder.resolve().parent)
        for fingerprint, keys in _ONLY_IN_RUN.items():
            if run and run.record.get(fingerprint) == record.get(fingerprint):
                record |= {key: run.record.get(key) for key in keys}
        state = folder / "trainer_state.json"
        return cls(record, read_json(state)["log_history"] if state.is_file() else [])

    @property
    def options(self) -> dict[str, Any]:
        return self.record.get("options") or {}

    def provenance(self) -> Provenance | None:
        """A run that was resumed with a checkpoint as its model has recorded that checkpoint, so has none."""
        values = self.record.get("started_from")
        return Provenance(**values) if values and values["name"] == self.record.get("model_name") else None

    def initial_folder(self) -> Path | None:
        """Where the initial model was, if that is known to be a folder."""
        if provenance := self.provenance():
            return Path(provenance.folder) if provenance.folder else None
        files = ModelFiles(str(self.record.get("model_name") or ""))
        return Path(files.name).resolve() if files.is_local else None

    def find_initial_model(self, folder: Path, own_folder: Path) -> Path | None:
        if provenance := self.provenance():
            return provenance.find()
        # The record's own fingerprint is of the loaded model, whose names may differ from those in the files.
        # So it is consulted only if a later run has used the folder.
        other, own = folder / "run.json", own_folder / "run.json"
        is_later = other.is_file() and other.stat().st_mtime_ns > own.stat().st_mtime_ns
        return None if is_later and _layers_fingerprint(folder) != self.record.get("model") else folder


@dataclass(frozen=True)
class Origin:
    """`stages` are the runs that led to a model, the earliest first. They began with `base`.

    If `is_lost`, the base's folder no longer has that model, and nothing may be read from it.
    """

    stages: list[Stage]
    base: ModelFiles
    is_lost: bool = False

    @classmethod
    def of(cls, name: str) -> Self:
        stages, seen, base = list[Stage](), set(), ModelFiles(name)
        while base.name and (place := Path(base.name).resolve()) not in seen:
            seen.add(place)
            if stage := Stage.read(place):
                stages.insert(0, stage)
            elif card := contents.own_card(place):
                stages.insert(0, Stage({}, [], card))
            if not base.is_local and len(seen) > 1:
                break
            earlier = _started_from(base, stage)
            if stage and (folder := stage.initial_folder()):
                if found := stage.find_initial_model(folder, place):
                    earlier = ModelFiles(str(found))
                else:
                    notice(
                        f"{folder} no longer has the model that {base.name} started from, so the card may "
                        "lack earlier runs"
                    )
                    earlier = _adapter_base(base)
                    if not earlier or Path(earlier.name).resolve() == folder:
                        return cls(stages, ModelFiles(str(folder)), is_lost=True)
            if not earlier:
                break
            base = earlier
        return cls(stages, base)

    @property
    def _base_card(self) -> str:
        """Burnish's card in `base`, which is then a trained model whose own base cannot be found."""
        return contents.own_card(Path(self.base.name)) if self.base.is_local and not self.is_lost else ""

    def base_name(self) -> str:
        """The base for a card. A name that no record or config shows to be a hub id is given as a path."""
        if named := re.search(r"^A version of (.*?), trained with Burnish", self._base_card, re.MULTILINE):
            return str(Path(re.sub(r"\\(.)", r"\1", named[1])).absolute())
        provenance = self.stages[0].provenance() if self.stages else None
        is_on_hub = (provenance and not provenance.folder) or self.dtype()
        return self.base.name if is_on_hub else str(Path(self.base.name).absolute())

    def dtype(self) -> str | None:
        """The base model's dtype, or None if its config can no longer be read."""
        # Only an export has kept the dtype of the base that its card names.
        if self.is_lost or (self._base_card and "\n## Export\n" not in self._base_card):
            return None
        try:
            config = read_json(self.base.require("config.json", "it has been removed"))
        except BurnishError:
            return None
        configs = (config, config.get("text_config") or {})
        return next(
            (str(each[key]) for each in configs for key in ("dtype", "torch_dtype") if each.get(key)),
            "float32",
        )


def _started_from(files: ModelFiles, stage: Stage | None) -> ModelFiles | None:
    name = str(stage.record.get("model_name") or "") if stage else ""
    # A run records the path as it was typed, whereas an adapter has its base's absolute path and revision.
    if not ModelFiles(name).is_local and (base := _adapter_base(files)):
        return base
    if not stage and (
        found := re.search(r"^base_model: (\S+)$", contents.own_card(Path(files.name)), re.MULTILINE)
    ):
        name = found[1]
    return ModelFiles(name) if name else None


def _layers_fingerprint(folder: Path) -> str:
    """Computes run.json's `model` from a folder's files."""
    paths = [str(path) for path in contents.weights_in(folder) if path.suffix == ".safetensors"]
    tensors = stored_tensors(paths)
    shapes = {name: list(tensor.shape) for name, tensor in tensors.items()}
    return str(layers_digest(shapes, lambda name, step: tensors[name].flatten()[::step]).hexdigest())


def _adapter_base(files: ModelFiles) -> ModelFiles | None:
    if not (path := files.find("adapter_config.json")):
        return None
    adapter = read_json(path)
    place = {
        "revision": adapter.get("revision"),
        "subfolder": (adapter.get("base_model_init_kwargs") or {}).get("subfolder"),
    }
    return ModelFiles(
        adapter["base_model_name_or_path"], {key: value for key, value in place.items() if value}
    )
