"""The part of a trainer that runs `train` in an output folder, and saves the model."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from transformers.trainer_utils import TrainOutput

from burnish import _engine
from burnish.models.saving import check_spares_base, make_writable, save_model
from burnish.ranks.joining import Ranks
from burnish.runs.folder import Resume
from burnish.trainers.arguments import refuse
from burnish.trainers.identity import Identity
from burnish.trainers.opening import opened, require_shared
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
        self._trained_in: Path | None = None

    def train(
        self, resume_from_checkpoint: Resume = None, *, ignore_keys_for_eval: Any = None, **lacking: Any
    ) -> TrainOutput:
        """`resume_from_checkpoint` is a checkpoint, or True for the newest. None takes the config's."""
        refuse(lacking, "train")
        if self.args.dry_run:
            self.preview()
            raise SystemExit(0)  # The rest of a script would save an untrained model.
        self._check_before_training()
        resume = (
            self.args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
        )
        overwrite = self.args.overwrite_output_dir or self._folder == self._trained_in
        with self._ranks.watching():
            with opened(self._folder, self._ranks, resume, overwrite=overwrite) as checkpoint:
                summary = self._run(checkpoint)
            self.state.total_flos = summary["total_flos"]
            self.log(summary)
            self._tell("train_end")
        metrics = summary | {"epoch": self.state.epoch or 0.0}
        return TrainOutput(self.state.global_step, summary["train_loss"], metrics)

    def save_model(self, output_dir: str | os.PathLike[str] | None = None) -> None:
        """Writes a folder that transformers loads: an adapter alone, unless `save_merged_model` is set."""
        folder = Path(output_dir or self._folder)
        self._write_model(folder)
        self._publish(folder)

    def _write_model(self, folder: Path) -> None:
        policy = self._cast.current_policy()
        save_model(policy, self.processing_class, folder, merged=self.args.save_merged_model)

    def _run(self, checkpoint: Path | None) -> dict[str, float]:
        engine = self.engine
        if self._cast.policy.engine.is_spread:
            require_shared(self._folder, self._ranks)
        self._identity = self._identify(checkpoint)
        run, self._trained_in = Run(self, self._identity, checkpoint), self._folder
        self._display.memory(self._cast.policy.engine.device, engine.memory_plan())
        if self._ranks.is_first:
            self._identity.write(self._folder, memory_plan=engine.memory_plan())  # for `burnish report`
        with self._cast.training(), self._display.training():
            for rows in self._eval_rows.values():
                engine.prepare(rows)
            return run.train(self._train_rows)

    def _identify(self, checkpoint: Path | None) -> Identity:
        rewards = self._engine_options().get("reward_names")
        identity = Identity.of(self.args, self._cast, self._train_rows, rewards)
        fingerprints = {
            "model": identity.model,
            "ref_model": identity.reference,
            "train_dataset": identity.dataset,
        }
        self._ranks.require_same(
            {f"the fingerprint of {name}": value for name, value in fingerprints.items()}
            | {"the adapter": identity.lora, "reward_funcs": rewards, "bf16": identity.options["bf16"]}
        )
        if checkpoint is None:
            return identity
        if earlier := self._identity:  # The weights have moved since this trainer began.
            identity = dataclasses.replace(identity, model=earlier.model, reference=earlier.reference)
        return identity.resuming(checkpoint)

    def _check_output_dir(self) -> None:
        """Called by the constructor before anything slow."""
        if not self.args.dry_run:
            self._ranks.on_first("opening output_dir", lambda: make_writable(self._folder))

    def _check_output_spares_models(self) -> None:
        """Called by the constructor once the models are loaded."""
        check_spares_base(self._cast.policy, self._folder)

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
        """Gives the engine what a script or a callback has changed on the trainer, its config or its model."""
        raise NotImplementedError

    def _changes_in_run(self) -> dict[str, Any]:
        """What callbacks have changed since `train` was called, as JSON values for a checkpoint."""
        raise NotImplementedError

    def _restore_changes(self, changes: Mapping[str, Any]) -> None:
        raise NotImplementedError
