"""Saves and restores the checkpoints of one call of `train`.

The engine writes the weights and the optimizer. This adds the configs, the tokenizer and the Python state.
"""

from __future__ import annotations

import json
import random
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import TrainerState

from burnish import _engine
from burnish.errors import BurnishError
from burnish.logs.files import explain_write_errors
from burnish.logs.progress import task
from burnish.models.adapter_base import ensure_base_saved
from burnish.models.files import read_json
from burnish.models.frozen import frozen_checksums
from burnish.models.manifest import update_manifest
from burnish.models.saving import save_tokenizer, write_configs
from burnish.notices import notice
from burnish.ranks.collectives import Ranks
from burnish.runs.checkpoints import CheckpointRotation
from burnish.runs.contents import PREVIOUS_RUNS
from burnish.runs.folder import checkpoint_problem, staging_dir
from burnish.runs.signals import StopSignals
from burnish.trainers.callbacks import TrainerAPI, call_event
from burnish.trainers.models import ModelSet
from burnish.trainers.optimizer import TorchOptimizer
from burnish.trainers.record import RunRecord
from burnish.trainers.saving import ModelSaver


@dataclass
class Checkpointer:
    """All ranks make each call. `extra_state` returns more JSON values to store in process.json."""

    trainer: TrainerAPI
    ranks: Ranks
    engine: _engine.Trainer
    models: ModelSet
    saver: ModelSaver
    record: RunRecord
    rotation: CheckpointRotation
    signals: StopSignals
    optimizer: TorchOptimizer
    extra_state: Callable[[], dict[str, Any]]
    saved_step: int | None = None  # This is the step of the newest checkpoint in output_dir.
    frozen: dict[str, int] | None = None  # These are the checksums of its frozen weights.

    def save_and_notify(self) -> None:
        """Saves the checkpoint that is due, and calls the `on_save` callbacks, which may write into it."""
        trainer, policy = self.trainer, self.models.policy
        has_on_save = trainer.callback_handler.listens_to("on_save")
        wait = trainer.control.should_training_stop or has_on_save
        checkpoint = self.save(only_model=trainer.args.save_only_model, wait=wait).resolve()
        self.saver.open_checkpoint = checkpoint
        try:
            call_event(trainer, "save")
        finally:
            self.saver.open_checkpoint = None
        self.ranks.barrier("saving")  # The callbacks of any rank may have written into the checkpoint.
        self.ranks.run_on_main("saving", lambda: update_manifest(checkpoint, policy) if has_on_save else None)

    def save_last_step(self, *, resumes_newest: bool) -> None:
        """Saves the step at which the run ended, since a resumed run would otherwise train again."""
        args, state = self.trainer.args, self.trainer.state
        is_early = state.global_step < state.max_steps
        is_wanted = args.save_strategy == "steps" or (args.saves_best and (is_early or resumes_newest))
        if is_wanted and state.global_step not in (0, self.saved_step):
            self.save(only_model=args.save_only_model, wait=True)

    def save_for_resuming(self) -> Path | None:
        """Returns a checkpoint of this step that can be resumed, whatever the saving options say."""
        if not (step := self.trainer.state.global_step):
            return None
        checkpoint = self.rotation.path(step)

        def can_resume() -> bool:
            self.engine.finish_saving()
            return checkpoint.is_dir() and not checkpoint_problem(checkpoint)

        if not self.ranks.run_on_main("saving", can_resume):
            self.save(only_model=False, wait=True)
        return checkpoint

    def save(self, *, only_model: bool, wait: bool) -> Path:
        state, ranks = self.trainer.state, self.ranks
        checkpoint = self.rotation.path(state.global_step)
        if self.trainer.args.metric_for_best_model and state.best_global_step == state.global_step:
            state.best_model_checkpoint = str(checkpoint)
        with self.signals.interruptible(False), task(f"Saving {checkpoint.name}"):
            ranks.barrier("saving")
            if (frozen := frozen_checksums(self.models.policy)) != self.frozen:
                ensure_base_saved(self.models.policy, checkpoint.parent)  # A callback may have edited it.
                self.frozen = frozen
            policy = self.models.policy
            takes_part = ranks.is_main_process or policy.engine.is_distributed
            write_model = policy.gather_for_saving(merged=False) if takes_part else None
            rng_states = ranks.all_gather(_rng_state(), "saving")
            obsolete = ranks.run_on_main(
                "saving", lambda: self._stage(checkpoint, rng_states, write_model, only_model)
            )
            staging = staging_dir(checkpoint)
            self.engine.save_checkpoint(str(staging), str(checkpoint), obsolete, only_model, wait)
        self.saved_step = state.global_step
        return checkpoint

    def restore(self, checkpoint: Path) -> dict[str, Any]:
        """Restores `trainer.state`, the callbacks and the random generators. Returns the extra state."""
        state, saved = self.trainer.state, TrainerState.load_from_json(str(checkpoint / "trainer_state.json"))

        def find_best() -> str | None:
            best = _find_best(checkpoint, saved)
            if best is None and self.trainer.args.load_best_model_at_end:
                raise BurnishError(
                    f"load_best_model_at_end needs {saved.best_model_checkpoint}, the best so far, "
                    f"which is missing or damaged. Put it back beside {checkpoint}, or unset the option."
                )
            return str(best) if best else None

        if saved.best_model_checkpoint:
            state.best_model_checkpoint = self.ranks.run_on_main("finding the best checkpoint", find_best)
        state.log_history = saved.log_history
        state.best_metric, state.best_global_step = saved.best_metric, saved.best_global_step
        self.trainer.callback_handler.restore(saved.stateful_callbacks)
        stored = read_json(checkpoint / "process.json")
        rng_states = [stored["generators"], *stored.get("other_generators", ())]
        _set_rng_state(rng_states[self.ranks.launch.rank % len(rng_states)])
        return stored

    def load_best(self) -> None:
        if (best := self.trainer.state.best_model_checkpoint) is None:
            notice("no step was evaluated, so load_best_model_at_end leaves the last weights")
            return
        self.models.drop_gathered_weights()
        with task(f"Loading {Path(best).name}"):
            self.engine.load_weights(best)
        notice(f"the model now has the weights of {best}, which evaluated best")

    def _stage(
        self,
        checkpoint: Path,
        rng_states: list[Any],
        write_model: Callable[[Path], None] | None,
        only_model: bool,
    ) -> list[str]:
        """Writes the Python files into the staging folder, and returns the checkpoints to delete."""
        self.engine.finish_saving()
        trainer, state, staging = self.trainer, self.trainer.state, staging_dir(checkpoint)
        best = [Path(state.best_model_checkpoint)] if state.best_model_checkpoint else []
        obsolete = self.rotation.add(checkpoint, keep=self.saver.input_folders() + best)
        try:
            with explain_write_errors(checkpoint):
                staging.mkdir()
                if write_model:
                    write_model(staging)
                else:
                    write_configs(self.models.policy, staging, "float32")
                save_tokenizer(trainer.processing_class, staging)
                state.stateful_callbacks = trainer.callback_handler.states()
                state.save_to_json(str(staging / "trainer_state.json"))
                self.record.write(staging)
                if not only_model:
                    self.optimizer.save(staging)
                stored = {
                    "generators": rng_states[0],
                    "other_generators": rng_states[1:],
                    "frozen": self.frozen,
                } | self.extra_state()
                (staging / "process.json").write_text(json.dumps(stored, default=str), encoding="utf-8")
        except BaseException:
            shutil.rmtree(staging, ignore_errors=True)
            raise
        return obsolete


def _find_best(checkpoint: Path, state: TrainerState) -> Path | None:
    """Finds the best checkpoint that a checkpoint's state names. Either may have been moved or archived."""
    recorded = Path(state.best_model_checkpoint or "")
    roots = [checkpoint.parent, recorded.parent]
    if checkpoint.parent.parent.name == PREVIOUS_RUNS:
        roots.append(checkpoint.parents[2])
    roots += [run for root in roots for run in sorted(root.glob(f"{PREVIOUS_RUNS}/run-*"))]
    for path in (checkpoint, *(root / recorded.name for root in roots)):
        with suppress(OSError, BurnishError):
            # Another run may since have written a checkpoint of that name.
            found = read_json(path / "trainer_state.json")
            is_same_step = f"checkpoint-{found['global_step']}" == recorded.name
            if is_same_step and found["best_metric"] == state.best_metric:
                _engine.verify_checkpoint(str(path))
                return path.absolute()
    return None


def _rng_state() -> dict[str, Any]:
    """The state of the random generators that reward functions and callbacks use, as JSON values."""
    name, keys, *rest = np.random.get_state(legacy=True)
    return {
        "python": random.getstate(),
        "numpy": [name, np.asarray(keys).tolist(), *rest],
        "torch": torch.get_rng_state().numpy().tobytes().hex(),
    }


def _set_rng_state(state: Mapping[str, Any]) -> None:
    version, keys, gaussian = state["python"]
    random.setstate((version, tuple(keys), gaussian))
    np.random.set_state(tuple(state["numpy"]))
    torch.set_rng_state(torch.frombuffer(bytearray.fromhex(state["torch"]), dtype=torch.uint8))
