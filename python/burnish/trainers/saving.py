"""Saves a trainer's models, and makes room in output_dir without losing the models that it started from."""

import dataclasses
import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from burnish.configs import OnlineConfig
from burnish.errors import BurnishError
from burnish.logs.progress import task
from burnish.models import EngineModel
from burnish.models.adapter_base import ensure_base_saved, update_peft_base_name, with_base_saved
from burnish.models.files import ModelFiles
from burnish.models.saving import save_models
from burnish.ranks.collectives import Ranks
from burnish.runs import contents
from burnish.runs.signals import defer_signals
from burnish.trainers.callbacks import TrainerAPI
from burnish.trainers.hub import HubUploader
from burnish.trainers.models import ModelSet
from burnish.trainers.outputs import OutputDir, staging_in_checkpoint


class ModelSaver:
    def __init__(
        self, trainer: TrainerAPI, ranks: Ranks, models: ModelSet, output: OutputDir, hub: HubUploader
    ) -> None:
        self._trainer, self._ranks, self._models, self._output = trainer, ranks, models, output
        self.hub = hub
        self.open_checkpoint: Path | None = None  # This is set while the `on_save` callbacks run.

    def save(self, folder: Path, *, upload: bool = False) -> None:
        """Saves the policy, any critic or process reward model, the tokenizer and the model card."""
        self.hub.wait()  # An upload may be reading the folder.
        args, output, policy = self._trainer.args, self._output, self._models.current_policy()
        subfolders = {
            contents.VALUE_MODEL: self._models.critic,
            contents.PRM_MODEL: self._models.reward_model,
        }
        models = {"": policy} | {name: model for name, model in subfolders.items() if model}
        _check_keeps_adapter_bases(models.values(), folder)
        staging = partial(
            output.staging,
            folder,
            self.input_folders(),
            overwrite=args.overwrite_output_dir and folder.resolve() == output.path.resolve(),
            is_trained_model=self._models.is_policy_trained,
        )
        merged, base_folder = args.save_merged_model, folder
        is_checkpoint = folder.resolve() == self.open_checkpoint
        if is_checkpoint and not (merged and policy.lora):
            staging, base_folder = partial(staging_in_checkpoint, folder), output.path
        with defer_signals(folder), ExitStack() as held:
            held.enter_context(task("Saving the model", wants_bar=not args.disable_tqdm))
            for model in () if merged else models.values():
                held.enter_context(with_base_saved(model, base_folder))
            save_models(models, self._trainer.processing_class, folder, staging, merged=merged)
            self.hub.write_card(folder)
        if upload and not is_checkpoint:
            self.hub.upload_if_enabled(folder)

    def input_folders(self) -> list[Path]:
        """The folders that the policy, and any reference, critic or reward model, were read from."""
        rewards = getattr(self._trainer, "reward_funcs", None)
        models = [*self._models.loaded, *(rewards if isinstance(rewards, list | tuple) else [rewards])]
        return [folder for model in models for folder in folders_of(model)]

    def check_keeps_adapter_bases(self) -> None:
        _check_keeps_adapter_bases(self._models.loaded, self._output.path)

    def check_keeps_inputs(self, resumed: Path | None) -> None:
        """Raises if saving in output_dir would fail, or would replace a model that the run starts from."""
        folder = self._output.path
        self.check_keeps_adapter_bases()
        if self._trainer.args.save_merged_model:
            self._models.policy.require_mergeable()
        is_own = self._output.holds_own_run() or (resumed and contents.is_inside(resumed, folder))
        is_input = folder.resolve() in self.input_folders() and contents.weights_in(folder)
        if is_input and not is_own and not self._trainer.args.overwrite_output_dir:
            raise BurnishError(
                f"{folder} holds a model that this run starts from, and saving would replace it: choose "
                "another output_dir, or use overwrite_output_dir to move that model to previous-runs."
            )

    def begin_run(self, resumed: Path | None, write_record: Callable[[Path], None]) -> None:
        """Archives what the run would replace. It is called once nothing can refuse the run any more."""
        folder, state = self._output.path, self._trainer.state
        models = [(model, folders_of(model)) for model in self._models.loaded]

        def make_room() -> str | None:
            is_online = isinstance(self._trainer.args, OnlineConfig)
            logs = [name for name in contents.LOGS if is_online or name != "completions.jsonl"]
            archive = self._output.make_room(
                resumed, logs, keep_model=folder.resolve() in self.input_folders()
            )
            write_record(folder)
            return str(archive) if archive else None

        self._ranks.barrier("opening output_dir")
        if archive := self._ranks.run_on_main("opening output_dir", make_room):
            for model, read_from in models:
                _point_at_archive(model, read_from, folder, Path(archive))
            best = Path(state.best_model_checkpoint or "")
            if best.parent.resolve() == folder.resolve() and best.name and not best.exists():
                state.best_model_checkpoint = str(Path(archive, best.name))
        self._output.begin_run(resumed)
        ensure_base_saved(self._models.policy, folder)  # The checkpoints of an adapter name their base.


def folders_of(model: Any) -> list[Path]:
    """The local folders that a model was read from. It is an `EngineModel`, a loaded model, or a name."""
    if isinstance(model, EngineModel):
        files = [model.source.files, model.source.adapter_files]
    elif isinstance(model, str | os.PathLike):
        files = [ModelFiles(os.fspath(model))]
    else:
        files = [ModelFiles(getattr(getattr(model, "config", None), "name_or_path", ""))]
    local = (each for each in files if each and each.is_local)
    return [Path(each.name, each.options.get("subfolder") or "").resolve() for each in local]


def _check_keeps_adapter_bases(models: Iterable[EngineModel], folder: Path) -> None:
    for model in models:
        if model.lora and model.source.files.is_local and folders_of(model)[0] == folder.resolve():
            raise BurnishError(
                f"{folder} holds the adapter's base model, which must stay: choose another folder."
            )


def _point_at_archive(model: EngineModel, read_from: list[Path], folder: Path, archive: Path) -> None:
    """Updates a model that was read from a checkpoint which has now moved from `folder` to `archive`."""
    source = model.source
    for path in read_from:
        if path.parent != folder.resolve() or not (moved := archive.resolve() / path.name).is_dir():
            continue
        if source.adapter_files and path == read_from[-1]:
            model.source = dataclasses.replace(model.source, adapter_files=ModelFiles(str(moved)))
            continue
        model.source = dataclasses.replace(model.source, files=ModelFiles(str(moved)))
        model.config.name_or_path = str(moved)
        if model.lora:
            model.lora = dataclasses.replace(model.lora, base_model_name_or_path=str(moved))
            update_peft_base_name(model)
