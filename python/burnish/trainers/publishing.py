"""The part of a trainer that describes its model, and sends it to the hub."""

import shutil
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo
from transformers import TrainerCallback, TrainerControl, TrainerState

from burnish.configs import TrainingConfig
from burnish.configs.declare import Use, declarations
from burnish.errors import BurnishError
from burnish.models.card import Card
from burnish.models.hub import Repository
from burnish.notices import notice
from burnish.ranks.joining import Ranks
from burnish.trainers.cast import Cast
from burnish.trainers.manifest import update_manifest
from burnish.trainers.reporting import Config, Reporting

_RESULTS = ("loss", "reward", "accuracy", "mean_token_accuracy", "rewards/accuracies", "kl")
_ALWAYS_LISTED = ("learning_rate", "per_device_train_batch_size", "gradient_accumulation_steps", "seed")
_ONLY_FOR_RESUMING = ("state-*.safetensors", "checkpoint.json", "process.json", "trainer_state.json")


class Publishing(Reporting[Config]):
    """Uploads run one at a time, in order, beside training. Only the first rank writes a card or uploads."""

    _cast: Cast

    def __init__(self, args: Config, ranks: Ranks) -> None:
        super().__init__(args, ranks)
        self._repository: Repository | None = None
        self._uploader = ThreadPoolExecutor(1)
        self._last_upload: Future[Any] | None = None
        self._card_name: str | None = None
        self._card_datasets: list[str] = []
        self._card_tags: list[str] = []

    @property
    def hub_model_id(self) -> str | None:
        """The repository's full id, once it has been made."""
        return self._repository.name if self._repository else None

    def create_model_card(
        self,
        model_name: str | None = None,
        dataset_name: str | Sequence[str] | None = None,
        tags: str | Sequence[str] | None = None,
    ) -> None:
        """Writes README.md in output_dir. The card of every later save has these details too."""
        self._describe_as(model_name, dataset_name, tags)
        self._outputs.check_not_refused(self._folder)
        self._write_card(self._folder)

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card: Any,
    ) -> CommitInfo | Future[CommitInfo] | None:
        """Saves the model in output_dir and uploads that. `card` is as for `create_model_card`."""
        self._describe_as(**card)
        self._tell("push_begin")
        self._write_model(self._folder)
        if not self.is_world_process_zero():
            return None
        repository = self._open_repository(token, revision, private)
        self._write_card(self._folder)
        upload = self._start_upload(lambda: self._upload_model(repository, self._folder, commit_message))
        return upload.result() if blocking else upload

    def end(self) -> None:
        """Waits for any upload. TRL's scripts end with this."""
        self._finish_uploads()

    def _write_model(self, folder: Path) -> None:
        raise NotImplementedError

    def _prepare_to_publish(self) -> None:
        """A name or a token that the hub refuses is found now, and not after training."""
        if self.args.push_to_hub and not self.args.dry_run:
            if self.is_world_process_zero():
                self._open_repository()
            self.add_callback(CheckpointUploads(self))

    def _publish(self, folder: Path, message: str = "Save the model") -> None:
        """Follows a save."""
        if self.args.push_to_hub and self.is_world_process_zero():
            repository = self._repository or self._open_repository()
            self._start_upload(lambda: self._upload_model(repository, folder, message)).result()
            notice(f"the model is on the hub as {repository.name}")

    def _upload_model(self, repository: Repository, folder: Path, message: str | None) -> CommitInfo:
        return repository.upload_model(folder, message, base=self._cast.policy.source.files.name)

    def _open_repository(
        self, token: str | None = None, revision: str | None = None, private: bool | None = None
    ) -> Repository:
        args = self.args
        repository = Repository(
            args.hub_model_id or self._folder.absolute().name,
            token=token or args.hub_token,
            private=args.hub_private_repo if private is None else private,
            revision=revision or args.hub_revision,
        )
        self._repository = self._repository or repository
        return repository

    def _start_upload(self, upload: Callable[[], Any]) -> Future[Any]:
        self._last_upload = self._uploader.submit(upload)
        return self._last_upload

    def _finish_uploads(self) -> None:
        wait([self._last_upload] if self._last_upload else [])

    def _describe_as(
        self,
        model_name: str | None = None,
        dataset_name: str | Sequence[str] | None = None,
        tags: str | Sequence[str] | None = None,
    ) -> None:
        self._card_name = model_name or self._card_name
        self._card_datasets = _listed(dataset_name) or self._card_datasets
        self._card_tags = _listed(tags) or self._card_tags

    def _write_card(self, folder: Path, *, of_checkpoint: bool = False) -> None:
        if not self.is_world_process_zero():
            return
        args, policy = self.args, self._cast.policy
        files = policy.source.files
        logged = {name: value for entry in self.state.log_history for name, value in entry.items()}
        names = ["step", "epoch", *(prefix + name for prefix in ("", "eval_") for name in _RESULTS)]
        Card(
            name=self._card_name or Path(args.hub_model_id or self._folder.absolute()).name,
            repository=self.hub_model_id,
            kind=args.kind,
            base=files.name,
            base_version={
                key: str(files.options[key]) for key in ("revision", "subfolder") if files.options.get(key)
            },
            is_adapter=policy.lora is not None and (of_checkpoint or not args.save_merged_model),
            datasets=self._card_datasets,
            tags=self._card_tags,
            options=_chosen_options(args),
            results={name: logged[name] for name in names if name in logged},
        ).write(folder)


class CheckpointUploads(TrainerCallback):
    """Uploads a copy of each checkpoint, which the run may remove meanwhile. A failure is only a notice."""

    def __init__(self, trainer: Publishing[Any]) -> None:
        self._trainer = trainer

    def on_train_begin(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if state.is_world_process_zero:
            for leftover in self._trainer._folder.glob(".uploading-*"):
                shutil.rmtree(leftover)

    def on_save(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        trainer = self._trainer
        repository, last = trainer._repository, trainer._last_upload
        # The last checkpoint is never passed over, since no later one would take its place.
        must_go = args.hub_always_push or control.should_training_stop
        if not repository or args.hub_strategy == "end" or (last and not last.done() and not must_go):
            return
        checkpoint = trainer._folder / f"checkpoint-{state.global_step}"
        update_manifest(checkpoint, trainer._cast.policy)  # for what earlier callbacks wrote
        name = {"checkpoint": "last-checkpoint", "all_checkpoints": checkpoint.name}.get(args.hub_strategy)
        message = f"Train to step {state.global_step}"
        copy = Path(tempfile.mkdtemp(prefix=".uploading-", dir=trainer._folder))
        unneeded = shutil.ignore_patterns(*([] if name else _ONLY_FOR_RESUMING))
        shutil.copytree(checkpoint, copy, ignore=unneeded, dirs_exist_ok=True)
        trainer._write_card(copy, of_checkpoint=True)

        def upload() -> None:
            try:
                if name:
                    repository.upload_checkpoint(copy, name, f"{message}, with its checkpoint")
                for path in (path for pattern in _ONLY_FOR_RESUMING for path in copy.glob(pattern)):
                    path.unlink()
                trainer._upload_model(repository, copy, message)
            except BurnishError as error:
                notice(f"{checkpoint} is not on the hub. {error}")
            finally:
                shutil.rmtree(copy)

        trainer._start_upload(upload)

    def on_train_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._trainer._finish_uploads()


def _listed(names: str | Sequence[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def _chosen_options(args: TrainingConfig) -> dict[str, Any]:
    """Of those that the engine reads, none of which is a path or a token."""
    values = args.to_dict()
    return {
        name: values[name]
        for name, declared in declarations(type(args)).items()
        if declared.help.use is Use.ENGINE and (name in _ALWAYS_LISTED or values[name] != declared.default)
    }
