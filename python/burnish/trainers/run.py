"""One call of `train`: follows the engine's loop, and saves when that is due or the run must stop."""

from __future__ import annotations

import json
from pathlib import Path
from signal import SIGTERM
from typing import TYPE_CHECKING, Any

from transformers import EarlyStoppingCallback, TrainerState

from burnish import _engine
from burnish.errors import BurnishError, Stopped
from burnish.logs.omens import Omens
from burnish.models.compatibility import save_tokenizer
from burnish.models.files import read_json
from burnish.models.saving import describe_model
from burnish.notices import notice
from burnish.runs.contents import is_inside
from burnish.runs.stops import Stops, Terminated
from burnish.trainers.checkpoints import Checkpoints, find_best
from burnish.trainers.events import mirroring, watch_metric
from burnish.trainers.generators import generator_states, restore_generators
from burnish.trainers.identity import Identity
from burnish.trainers.manifest import update_manifest

if TYPE_CHECKING:
    from burnish.trainers.training import Training

# At these events no step is under way, and what comes next may take long.
_PLACES_TO_STOP = ("step_begin", "evaluate", "train_end")


class Run:
    """`resumed` is the checkpoint that it goes on from, which `identity` has already been checked against."""

    def __init__(
        self,
        trainer: Training[Any],
        identity: Identity,
        resumed: Path | None,
        stops: Stops,
        *,
        restarts: bool,
    ) -> None:
        """`restarts` says that the same call, made again, would resume the newest checkpoint."""
        self._trainer, self._identity, self._resumed = trainer, identity, resumed
        self._args, self._state, self._engine = trainer.args, trainer.state, trainer.engine
        folder, limit = trainer._folder, self._args.save_total_limit
        self._ranks = ranks = trainer._ranks
        self._checkpoints = Checkpoints(folder, self._engine, self._describe, ranks, limit=limit)
        self._saved_step: int | None = None
        self._generators: list[dict[str, Any]] = []  # by rank, for the checkpoint that is being saved
        self._stops, self._restarts = stops, restarts
        self._omens = Omens(has_groups=getattr(self._args, "num_generations", 1) > 1)
        self._after_fault: Path | Exception | None = None  # the checkpoint, or why there is none

    def train(self, rows: _engine.Dataset) -> dict[str, float]:
        """Returns the engine's summary."""
        checkpoint = str(self._resumed) if self._resumed else None
        try:
            with self._stops.interruptible():
                summary = self._engine.train(rows, self._observe, checkpoint)
        except Terminated as interruption:
            if isinstance(self._after_fault, Path) or not self._state.global_step:
                saved = self._after_fault if isinstance(self._after_fault, Path) else None
                raise Stopped(SIGTERM, self._state.global_step, saved) from interruption
            notice("the step that was interrupted could not be undone, so resume an earlier checkpoint")
            raise SystemExit(128 + SIGTERM) from interruption
        except Exception as error:
            self._explain(error)
            raise
        if self._args.load_best_model_at_end:
            self._load_best()
        return summary

    def _observe(
        self, event: _engine.Event, progress: _engine.Progress, metrics: dict[str, float]
    ) -> float | None:
        trainer = self._trainer
        trainer.callback_handler.optimizer.learning_rate = progress.learning_rate
        with mirroring(progress, self._state, trainer.control):
            if event in _PLACES_TO_STOP and (signal := self._agree_on_stop()):
                raise Stopped(signal, self._state.global_step, self._rescue())
            match event:
                case "train_begin":
                    self._begin()
                case "epoch_begin":
                    # transformers clears the flag here, but a resumed epoch may have been told to end.
                    trainer._tell(event)
                    trainer.control.should_epoch_stop |= progress.should_epoch_stop
                case "step_begin":
                    trainer._tell(event)
                    trainer._apply_changes()
                case "step_end":
                    self._omens.read(progress.step, metrics)
                    trainer._end_step(metrics)
                case "log":
                    trainer._log_training(metrics)
                case "evaluate":
                    return self._evaluate()
                case "save":
                    self._save_as_due()
                case "fault":
                    self._save_after_fault()
                case "pre_optimizer_step" if self._may_use_gradients():
                    with trainer._cast.showing_gradients():
                        trainer._tell(event)
                case "optimizer_step":
                    trainer._cast.withhold()
                    trainer._tell(event)
                case "train_end":
                    # The trainer tells this after it has logged the summary, as trackers expect.
                    self._save_last_step()
                case _:
                    trainer._tell(event)
        return None

    def _may_use_gradients(self) -> bool:
        """A sharded or pipelined model has no whole gradient to show."""
        trainer = self._trainer
        listens = trainer.callback_handler.listens_to("on_pre_optimizer_step")
        return listens and not trainer._cast.policy.engine.is_spread

    def _agree_on_stop(self) -> int:
        """A signal may reach the ranks at different times, or only one."""
        return int(max(self._ranks.gather(self._stops.asked or 0, "looking for a signal to stop")))

    def _begin(self) -> None:
        trainer, state, carried = self._trainer, self._state, {}
        state.best_metric = state.best_global_step = state.best_model_checkpoint = None
        if trainer._outputs.has_trained():
            state.log_history = []
        if self._resumed:
            notice(f"resuming from {self._resumed}, after step {state.global_step}")
            self._restore_state(self._resumed)
            carried = read_json(self._resumed / "process.json")
            by_rank = [carried["generators"], *carried.get("other_generators", ())]
            restore_generators(by_rank[self._ranks.launch.rank % len(by_rank)])
        is_at_home = self._resumed is not None and is_inside(self._resumed, trainer._folder)
        self._saved_step = state.global_step if is_at_home else None
        with self._stops.interruptible(False):
            trainer._take_folder(self._resumed, self._identity)
        trainer._begin_logs(carried.get("logs", {}), continues_files=is_at_home)
        has_ended = trainer.control.should_training_stop or (
            bool(self._resumed) and self._has_stopped_early()
        )
        trainer._tell("train_begin")  # transformers clears the flag here.
        if self._resumed:  # These came after what callbacks do when training begins.
            trainer._restore_changes(carried.get("changes", {}))
        if has_ended:
            notice(f"the run had already ended at step {state.global_step}, so nothing is trained")
            trainer.control.should_training_stop = True

    def _has_stopped_early(self) -> bool:
        """A run that any other callback stopped, as at a time limit, goes on."""
        return any(
            0 < callback.early_stopping_patience_counter >= callback.early_stopping_patience
            for callback in self._trainer.callback_handler.callbacks
            if isinstance(callback, EarlyStoppingCallback)
        )

    def _restore_state(self, checkpoint: Path) -> None:
        """What the engine's progress does not hold."""
        state, saved = self._state, TrainerState.load_from_json(str(checkpoint / "trainer_state.json"))

        def look_for_best() -> str | None:
            best = find_best(checkpoint, saved)
            if best is None and self._args.load_best_model_at_end:
                raise BurnishError(
                    f"load_best_model_at_end needs {saved.best_model_checkpoint}, the best so far, "
                    f"which is missing or damaged. Put it back beside {checkpoint}, or unset the option."
                )
            return str(best) if best else None

        if saved.best_model_checkpoint:
            state.best_model_checkpoint = self._ranks.on_first("finding the best checkpoint", look_for_best)
        state.log_history = saved.log_history
        state.best_metric, state.best_global_step = saved.best_metric, saved.best_global_step
        self._trainer.callback_handler.restore(saved.stateful_callbacks)

    def _evaluate(self) -> float | None:
        args, state = self._args, self._state
        watched = watch_metric(args, state, self._trainer.evaluate())
        if args.saves_best and state.best_global_step == state.global_step:
            self._trainer.control.should_save = True
        return watched

    def _save_as_due(self) -> None:
        trainer = self._trainer
        has_on_save = trainer.callback_handler.listens_to("on_save")
        wait = trainer.control.should_training_stop or has_on_save
        self._save(only_model=self._args.save_only_model, wait=wait)
        checkpoint = trainer._new_checkpoint = self._checkpoints.path(self._state.global_step).resolve()
        try:
            trainer._tell("save")
        finally:
            trainer._new_checkpoint = None
        self._ranks.meet("saving")  # The callbacks of any rank may have written into the checkpoint.
        policy = trainer._cast.policy
        self._ranks.on_first("saving", lambda: update_manifest(checkpoint, policy) if has_on_save else None)

    def _save_last_step(self) -> None:
        """Without a checkpoint of the step at which it ended, a resumed run would train again."""
        args, state = self._args, self._state
        is_early = state.global_step < state.max_steps
        is_wanted = args.save_strategy == "steps" or (args.saves_best and (is_early or self._restarts))
        if is_wanted and state.global_step not in (0, self._saved_step):
            self._save(only_model=args.save_only_model, wait=True)

    def _save(self, *, only_model: bool, wait: bool) -> None:
        state, step = self._state, self._state.global_step
        if self._args.metric_for_best_model and state.best_global_step == step:
            state.best_model_checkpoint = str(self._checkpoints.path(step))
        spared = self._trainer._input_folders()
        spared += [Path(state.best_model_checkpoint)] if state.best_model_checkpoint else []
        with self._stops.interruptible(False):
            self._ranks.meet("saving")
            self._generators = self._ranks.gather(generator_states(), "saving")
            self._checkpoints.save(step, spared=spared, only_model=only_model, wait=wait)
        self._saved_step = step

    def _describe(self, folder: Path) -> None:
        trainer = self._trainer
        describe_model(trainer._cast.policy, folder, "float32")
        save_tokenizer(trainer.processing_class, folder)
        self._state.stateful_callbacks = trainer.callback_handler.states()
        self._state.save_to_json(str(folder / "trainer_state.json"))
        self._identity.write(folder)
        first, *others = self._generators
        carried = {"generators": first, "other_generators": others, "logs": trainer._unfinished_logs()}
        carried["changes"] = trainer._changes_in_run()
        (folder / "process.json").write_text(json.dumps(carried, default=str), encoding="utf-8")

    def _rescue(self) -> Path | None:
        """A checkpoint of this step that can be resumed, whatever the options say of saving."""
        step = self._state.global_step
        if step and not self._checkpoints.can_resume(step):
            self._save(only_model=False, wait=True)
        return self._checkpoints.path(step) if step else None

    def _save_after_fault(self) -> None:
        if self._stops.is_urgent:
            return
        try:
            self._after_fault = self._rescue()
        except Exception as failure:  # It must not take the place of the error that ends the run.
            self._after_fault = failure

    def _explain(self, error: Exception) -> None:
        try:
            self._engine.finish_saving()
        except _engine.Error as failure:
            _add_to(error, str(failure))
        step, outcome = self._state.global_step, self._after_fault
        if isinstance(outcome, Path):
            _add_to(error, f"Step {step} is saved in {outcome}: resume_from_checkpoint goes on from it.")
        elif outcome is not None:
            _add_to(error, f"Step {step} could not be saved.")
            error.add_note(str(outcome))

    def _load_best(self) -> None:
        state = self._state
        if state.best_model_checkpoint is None:
            notice("no step was evaluated, so load_best_model_at_end leaves the last weights")
            return
        self._trainer._cast.withhold()
        self._engine.load_weights(state.best_model_checkpoint)
        notice(f"the model is now that of {state.best_model_checkpoint}, which evaluated best")


def _add_to(error: Exception, words: str) -> None:
    """Our own errors are shown as their message alone. Any other stays as it was raised, with a note."""
    if isinstance(error, BurnishError):
        error.args = (f"{error}\n{words}",)
    else:
        error.add_note(words)
