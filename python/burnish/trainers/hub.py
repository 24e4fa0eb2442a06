"""Writes a trainer's model card, and uploads its models and checkpoints to the Hugging Face Hub."""

import dataclasses
import math
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo
from transformers import TrainerCallback, TrainerControl, TrainerState

from burnish.configs import TrainingConfig
from burnish.configs.declare import Use, declarations
from burnish.errors import BurnishError
from burnish.models import ModelSource
from burnish.models.hub import ModelCard, Repository
from burnish.models.manifest import update_manifest
from burnish.models.provenance import Provenance
from burnish.notices import notice
from burnish.ranks.collectives import Ranks
from burnish.redaction import redacted
from burnish.rewards.scorer import as_list
from burnish.trainers.callbacks import TrainerAPI
from burnish.trainers.models import ModelSet
from burnish.trainers.outputs import OutputDir

_CARD_METRICS = ("loss", "reward", "accuracy", "mean_token_accuracy", "rewards/accuracies", "kl")
_ALWAYS_LISTED = ("learning_rate", "per_device_train_batch_size", "gradient_accumulation_steps", "seed")
_ONLY_FOR_RESUMING = (
    *("state-*.safetensors", "optimizer.pt", "checkpoint.json", "process.json", "trainer_state.json"),
)


class HubUploader:
    """Uploads run in order on one background thread. Only the main process writes a card or uploads."""

    def __init__(
        self, trainer: TrainerAPI, ranks: Ranks, models: ModelSet, output: OutputDir, source: ModelSource
    ) -> None:
        self._trainer, self._ranks, self._models, self._output = trainer, ranks, models, output
        self._repository: Repository | None = None
        self._thread = ThreadPoolExecutor(1)
        self._last_upload: Future[Any] | None = None
        self._card_name: str | None = None
        self._card_datasets: list[str] = []
        self._card_tags: list[str] = []
        self.prompt_format: str | None = None
        # These are found now, since the working directory and the model's folder may change.
        self._provenance = Provenance.of(source)
        self._base_paths = {source.files.name: _absolute(source.files.name)}

    @property
    def repository_id(self) -> str | None:
        return self._repository.name if self._repository else None

    @property
    def card_details(self) -> dict[str, Any]:
        """For run.json, from which an export writes its card. A URL's query may hold a credential."""
        return {
            "dataset_names": [redacted(name).partition("?")[0] for name in self._card_datasets],
            "dataset_prompt_format": self.prompt_format,
            "started_from": dataclasses.asdict(self._provenance),
        }

    def connect(self) -> TrainerCallback | None:
        """With `push_to_hub`, returns the callback that uploads checkpoints.

        It also creates the repository, so that a bad name or token fails now and not after training.
        """
        if not self._trainer.args.push_to_hub or self._trainer.args.dry_run:
            return None
        if self._ranks.is_main_process:
            self._open_repository()
        return CheckpointUploads(self, self._output)

    def push(
        self, message: str | None, token: str | None, revision: str | None, private: bool | None
    ) -> Future[CommitInfo] | None:
        """Starts to upload the model in output_dir."""
        if not self._ranks.is_main_process:
            return None
        repository, folder = self._open_repository(token, revision, private), self._output.path
        self.write_card(folder)
        return self._submit(lambda: self._upload_model(repository, folder, message))

    def upload_if_enabled(self, folder: Path, message: str = "Save the model") -> None:
        if self._trainer.args.push_to_hub and self._ranks.is_main_process:
            repository = self._repository or self._open_repository()
            self._submit(lambda: self._upload_model(repository, folder, message)).result()
            notice(f"the model is on the hub as {repository.name}")

    def upload_checkpoint(self, step: int, *, skip_if_busy: bool) -> None:
        """Uploads a copy, since the run may delete the checkpoint meanwhile. A failure is only a warning."""
        repository, strategy = self._repository, self._trainer.args.hub_strategy
        is_busy = self._last_upload and not self._last_upload.done()
        if not repository or strategy == "end" or (is_busy and skip_if_busy):
            return
        checkpoint = self._output.path / f"checkpoint-{step}"
        update_manifest(checkpoint, self._models.policy)  # Earlier callbacks may have written into it.
        name = {"checkpoint": "last-checkpoint", "all_checkpoints": checkpoint.name}.get(strategy)
        message = f"Train to step {step}"
        copy = Path(tempfile.mkdtemp(prefix=".uploading-", dir=self._output.path))
        unneeded = shutil.ignore_patterns(*([] if name else _ONLY_FOR_RESUMING))
        shutil.copytree(checkpoint, copy, ignore=unneeded, dirs_exist_ok=True)
        self.write_card(copy, of_checkpoint=True)

        def upload() -> None:
            try:
                if name:
                    repository.upload_checkpoint(copy, name, f"{message}, with its checkpoint")
                for path in (path for pattern in _ONLY_FOR_RESUMING for path in copy.glob(pattern)):
                    path.unlink()
                self._upload_model(repository, copy, message)
            except BurnishError as error:
                notice(f"{checkpoint} is not on the hub. {error}")
            finally:
                shutil.rmtree(copy)

        self._submit(upload)

    def wait(self) -> None:
        wait([self._last_upload] if self._last_upload else [])

    def set_card_details(
        self,
        model_name: str | None = None,
        dataset_name: str | Sequence[str] | None = None,
        tags: str | Sequence[str] | None = None,
    ) -> None:
        self._card_name = model_name or self._card_name
        self._card_datasets = [_absolute(str(name)) for name in as_list(dataset_name)] or self._card_datasets
        self._card_tags = as_list(tags) or self._card_tags

    def write_card(self, folder: Path, *, of_checkpoint: bool = False) -> None:
        if not self._ranks.is_main_process:
            return
        args, policy = self._trainer.args, self._models.policy
        files, state = policy.source.files, self._trainer.state
        has_best = (
            args.load_best_model_at_end and state.best_model_checkpoint and not self._models.is_training
        )
        step = (has_best and state.best_global_step) or math.inf
        ModelCard(
            name=self._card_name or Path(args.hub_model_id or self._output.path).name,
            repository=self.repository_id,
            kind=args.kind,
            base=self._base_paths.get(files.name, files.name),
            base_version={
                key: str(files.options[key]) for key in ("revision", "subfolder") if files.options.get(key)
            },
            is_adapter=policy.lora is not None and (of_checkpoint or not args.save_merged_model),
            datasets=self._card_datasets,
            tags=self._card_tags,
            options=card_options(type(args), args.to_dict()),
            results=card_results(each for each in state.log_history if each.get("step", 0) <= step),
            is_chat=bool(self._trainer.tokenizer.chat_template),
            prompt_format=self.prompt_format,
        ).write(folder)

    def _open_repository(
        self, token: str | None = None, revision: str | None = None, private: bool | None = None
    ) -> Repository:
        args = self._trainer.args
        repository = Repository(
            args.hub_model_id or self._output.path.name,
            token=token or args.hub_token,
            private=args.hub_private_repo if private is None else private,
            revision=revision or args.hub_revision,
        )
        self._repository = self._repository or repository
        return repository

    def _upload_model(self, repository: Repository, folder: Path, message: str | None) -> CommitInfo:
        return repository.upload_model(folder, message, base=self._models.policy.source.files.name)

    def _submit(self, upload: Callable[[], Any]) -> Future[Any]:
        self._last_upload = self._thread.submit(upload)
        return self._last_upload


class CheckpointUploads(TrainerCallback):
    def __init__(self, hub: HubUploader, output: OutputDir) -> None:
        self._hub, self._output = hub, output

    def on_train_begin(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if state.is_world_process_zero:
            for leftover in self._output.path.glob(".uploading-*"):
                shutil.rmtree(leftover)

    def on_save(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # The last checkpoint is never skipped, since no later one would replace it.
        must_upload = args.hub_always_push or control.should_training_stop
        self._hub.upload_checkpoint(state.global_step, skip_if_busy=not must_upload)

    def on_train_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._hub.wait()


def _absolute(name: str) -> str:
    """A relative path would pass for a hub id in another working directory."""
    return os.path.abspath(name) if os.path.exists(name) else name


def card_options(config: type[TrainingConfig], values: Mapping[str, Any]) -> dict[str, Any]:
    """The engine's options that are not at their defaults. None of these is a path or a token."""
    return {
        name: values[name]
        for name, declared in declarations(config).items()
        if declared.help.use is Use.ENGINE
        and name in values
        and (name in _ALWAYS_LISTED or values[name] != declared.default)
    }


def card_results(history: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    logged = {name: value for entry in history for name, value in entry.items()}
    names = ["step", "epoch", *(prefix + name for prefix in ("", "eval_") for name in _CARD_METRICS)]
    return {name: logged[name] for name in names if name in logged}
