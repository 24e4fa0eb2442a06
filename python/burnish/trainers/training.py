"""The part of a trainer that runs `train` in an output folder, and saves the model."""

from __future__ import annotations

import dataclasses
import os
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from transformers.trainer_utils import TrainOutput

from burnish import _engine
from burnish.configs import OnlineConfig
from burnish.errors import BurnishError, Stopped
from burnish.models import LiveModel
from burnish.models.adapter_base import base_kept, keep_base
from burnish.models.saving import make_writable, save_models
from burnish.ranks.joining import Ranks
from burnish.runs import contents
from burnish.runs.folder import Resume
from burnish.runs.stops import Stops, saving
from burnish.trainers.arguments import refuse
from burnish.trainers.best_metric import check_best_metric
from burnish.trainers.identity import Identity
from burnish.trainers.opening import opened, require_shared
from burnish.trainers.outputs import (
    check_spares_adapters,
    folders_of,
    follow_move,
    is_run_of_this_process,
    staging_in_checkpoint,
)
from burnish.trainers.publishing import Publishing
from burnish.trainers.reporting import Config
from burnish.trainers.run import Run


class Training(Publishing[Config]):
    """`Trainer` supplies the models, the rows and the engine."""

    processing_class: Any
    _now: datetime  # the date that chat templates write; the rows are tokenised again when it changes

    def __init__(self, args: Config, ranks: Ranks) -> None:
        super().__init__(args, ranks)
        self._identity: Identity | None = None  # of the latest call of `train`
        self._trained_policy: Callable[[], LiveModel | None] = lambda: None  # likewise
        self._new_checkpoint: Path | None = None  # while callbacks are told of it

    def train(
        self, resume_from_checkpoint: Resume = None, *, ignore_keys_for_eval: Any = None, **lacking: Any
    ) -> TrainOutput:
        """`resume_from_checkpoint` is a checkpoint, or True for the newest. None takes the config's."""
        refuse(lacking, "train")
        if self.args.dry_run:
            self.preview()
            raise SystemExit(0)  # The rest of a script would save an untrained model.
        return self._train(resume_from_checkpoint)

    def save_model(
        self, output_dir: str | os.PathLike[str] | None = None, _internal_call: bool = False
    ) -> None:
        """Writes a folder that transformers loads: an adapter alone, unless `save_merged_model` is set.

        Another model that is there is set aside first. `_internal_call` skips the upload to the hub.
        """
        folder = Path(output_dir or self._folder)
        self._write_model(folder)
        if not _internal_call and folder.resolve() != self._new_checkpoint:
            self._publish(folder)

    def _train(self, resume: Resume, save: Callable[[TrainOutput], None] | None = None) -> TrainOutput:
        """`save` follows the training with no moment between them at which a signal ends the process."""
        self._absolute_folders = {self.args.output_dir: Path(self.args.output_dir).absolute()}
        folder, outputs, stops = self._folder, self._outputs, Stops()
        outputs.was_refused = True  # until the run begins
        self._check_before_training()
        check_best_metric(self, self._eval_rows)
        self._finish_uploads()  # One of them may be reading the folder.
        resume = self.args.resume_from_checkpoint if resume is None else resume
        overwrite = (
            self.args.overwrite_output_dir or outputs.has_trained(folder) or is_run_of_this_process(folder)
        )
        with self._ranks.watching(), ExitStack() as held:
            checkpoint = held.enter_context(opened(folder, self._ranks, resume, overwrite=overwrite))
            self._ranks.on_first("opening output_dir", lambda: self._check_spares_inputs(checkpoint))
            held.enter_context(outputs.holding(folder))
            summary = self._run(checkpoint, stops, held, restarts=resume is True)
            self.state.total_flos = summary["total_flos"]
            self.log(summary)
            self._tell("train_end")
            metrics = summary | {"epoch": self.state.epoch or 0.0}
            output = TrainOutput(self.state.global_step, summary["train_loss"], metrics)
            if save:
                save(output)
            signal = max(self._ranks.gather(stops.asked or 0, "looking for a signal to stop"))
            if signal and not save:  # The loop is over, so no checkpoint can keep the weights any more.
                self._write_model(folder)
        if signal:
            raise Stopped(signal, saved_model=folder)
        return output

    def _write_model(self, folder: Path) -> None:
        self._finish_uploads()  # One of them may be reading the folder.
        models = {"": self._cast.current_policy()}
        if second := self._cast.second:
            models[contents.VALUE_MODEL if second.is_classifier else contents.PRM_MODEL] = second
        check_spares_adapters(models.values(), folder)
        overwrite = self.args.overwrite_output_dir and folder.resolve() == self._folder.resolve()
        is_trained_model = self._trained_policy() is models[""]
        staging = partial(
            self._outputs.staging,
            folder,
            self._input_folders(),
            overwrite=overwrite,
            is_trained_model=is_trained_model,
        )
        merged, home = self.args.save_merged_model, folder
        if folder.resolve() == self._new_checkpoint and not (merged and models[""].lora):
            staging, home = partial(staging_in_checkpoint, folder), self._folder
        with saving(folder), ExitStack() as held:
            for model in () if merged else models.values():
                held.enter_context(base_kept(model, home))
            save_models(models, self.processing_class, folder, staging, merged=merged)
            self._write_card(folder)

    def _run(
        self, checkpoint: Path | None, stops: Stops, held: ExitStack, *, restarts: bool
    ) -> dict[str, float]:
        """Signals are put off from the first step until `held` closes."""
        engine = self.engine
        if self._cast.policy.engine.is_spread:
            require_shared(self._folder, self._ranks)
        self._identity = self._identify(checkpoint)
        self._trained_policy = weakref.ref(self._cast.policy)
        run = Run(self, self._identity, checkpoint, stops, restarts=restarts)
        self._display.memory(self._cast.policy.engine.device, engine.memory_plan())
        with self._cast.training(), self._display.training():
            for rows in self._eval_rows.values():
                engine.prepare(rows)
            if checkpoint and self.args.allow_dataset_change and self._has_first_weights():
                engine.prepare(self._train_rows)  # The checkpoint has nothing precomputed for new rows.
            held.enter_context(stops.listening())
            return run.train(self._train_rows)

    def _has_first_weights(self) -> bool:
        from_checkpoint = any((path / "checkpoint.json").exists() for path in folders_of(self._cast.policy))
        return not from_checkpoint and not self._outputs.has_trained()

    def _take_folder(self, resumed: Path | None, identity: Identity) -> None:
        """Sets aside what the run would replace. Nothing can refuse the run any more."""
        folder, models = self._folder, [(model, folders_of(model)) for model in self._live_models()]

        def take() -> str | None:
            keep_model = folder.resolve() in self._input_folders()
            logs = [
                name
                for name in contents.LOGS
                if name != "completions.jsonl" or isinstance(self.args, OnlineConfig)
            ]
            previous = self._outputs.make_room(folder, resumed, logs, keep_model=keep_model)
            identity.write(folder, memory_plan=self.engine.memory_plan())  # for `burnish report`
            return str(previous) if previous else None

        self._ranks.meet("opening output_dir")
        if previous := self._ranks.on_first("opening output_dir", take):
            for model, read_from in models:
                follow_move(model, read_from, folder, Path(previous))
            best = Path(self.state.best_model_checkpoint or "")
            if best.parent.resolve() == folder.resolve() and best.name and not best.exists():
                self.state.best_model_checkpoint = str(Path(previous, best.name))
        self._outputs.begin_run(folder, resumed)
        keep_base(self._cast.policy, folder)  # for the checkpoints

    def _live_models(self) -> list[LiveModel]:
        return [model for model in (self._cast.policy, self._cast.reference, self._cast.second) if model]

    def _input_folders(self) -> list[Path]:
        """Those that the policy, and any reference, critic or reward model, were read from."""
        rewards = getattr(self, "reward_funcs", None)
        models = [*self._live_models(), *(rewards if isinstance(rewards, list | tuple) else [rewards])]
        return [folder for model in models for folder in folders_of(model)]

    def _check_spares_inputs(self, resumed: Path | None) -> None:
        folder = self._folder
        check_spares_adapters(self._live_models(), folder)
        is_own = (
            self._outputs.has_trained(folder)
            or is_run_of_this_process(folder)
            or (resumed and contents.is_inside(resumed, folder))
        )
        is_input = folder.resolve() in self._input_folders() and contents.weights_in(folder)
        if is_input and not is_own and not self.args.overwrite_output_dir:
            raise BurnishError(
                f"{folder} holds a model that this run starts from, and saving would replace it: "
                "choose another output_dir, or use overwrite_output_dir to set that model aside."
            )

    def _identify(self, checkpoint: Path | None) -> Identity:
        if checkpoint:
            self._restore_template_time(Identity.read(checkpoint))
        rewards = self._engine_options().get("reward_names")
        identity = Identity.of(self.args, self._cast, self._train_rows, rewards, self._now)
        fingerprints = {
            "model": identity.model,
            "ref_model": identity.reference,
            "train_dataset": identity.dataset,
        }
        self._ranks.require_same(
            {f"the fingerprint of {name}": value for name, value in fingerprints.items()}
            | {"the adapter": identity.lora, "reward_funcs": rewards, "bf16": identity.options["bf16"]}
        )
        earlier = self._identity
        if earlier and self._trained_policy() is self._cast.policy:
            identity = dataclasses.replace(identity, loaded_model=earlier.loaded_model or earlier.model)
        if checkpoint is None:
            return identity
        if earlier:  # The weights have moved since this trainer began.
            identity = dataclasses.replace(identity, model=earlier.model, reference=earlier.reference)
        return identity.resuming(checkpoint, allow_dataset_change=self.args.allow_dataset_change)

    def _restore_template_time(self, earlier: Identity) -> None:
        """Some chat templates write today's date. Changing the time tokenises the rows again."""
        writes_date = "strftime_now" in str(self.processing_class.chat_template)
        rows: Any = self._train_rows
        if writes_date and earlier.template_time and rows.fingerprint() != earlier.dataset:
            self._now = datetime.fromisoformat(earlier.template_time)

    def _check_output_dir(self) -> None:
        """Called by the constructor before anything slow, and before any row is tokenised."""
        self._now = datetime.fromisoformat(self._ranks.on_first("agreeing on the time", self._now.isoformat))
        if not self.args.dry_run:
            self._ranks.on_first("opening output_dir", lambda: make_writable(self._folder))

    def _check_output_spares_models(self) -> None:
        """Called by the constructor once the models are loaded."""
        check_spares_adapters(self._live_models(), self._folder)

    @property
    def engine(self) -> _engine.Trainer:
        raise NotImplementedError

    @property
    def _train_rows(self) -> _engine.Dataset:
        raise NotImplementedError

    @property
    def _eval_rows(self) -> dict[str, _engine.Dataset]:
        raise NotImplementedError

    def preview(self) -> None:
        raise NotImplementedError

    def evaluate(self) -> dict[str, float]:
        raise NotImplementedError

    def _engine_options(self) -> dict[str, Any]:
        raise NotImplementedError

    def _check_before_training(self) -> None:
        raise NotImplementedError

    def _apply_changes(self) -> None:
        """Gives the engine what a script or a callback has changed on the trainer, config or model."""
        raise NotImplementedError

    def _changes_in_run(self) -> dict[str, Any]:
        """What callbacks have changed since `train` was called, as JSON values for a checkpoint."""
        raise NotImplementedError

    def _restore_changes(self, changes: Mapping[str, Any]) -> None:
        raise NotImplementedError
