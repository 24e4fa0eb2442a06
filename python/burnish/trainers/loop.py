"""One call of `train`: opens output_dir, starts the engine's loop, and handles each of its events."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from signal import SIGTERM

from transformers.trainer_utils import TrainOutput

from burnish import _engine
from burnish.errors import BurnishError, Stopped
from burnish.logs.display import MetricWarnings
from burnish.mesh import Mesh, check_options_match
from burnish.models.frozen import restore_frozen
from burnish.notices import notice
from burnish.runs.checkpoints import CheckpointRotation
from burnish.runs.contents import MANIFEST, is_inside
from burnish.runs.folder import Resume, open_output_dir, require_shared
from burnish.runs.signals import StopSignals, Terminated
from burnish.trainers.callbacks import (
    TrainerAPI,
    call_event,
    check_best_metric,
    exposing_progress,
    update_best_metric,
)
from burnish.trainers.changes import ChangeTracker
from burnish.trainers.checkpoints import Checkpointer
from burnish.trainers.compatibility import refuse_overrides
from burnish.trainers.custom_loss import CustomLoss, check_custom_loss
from burnish.trainers.datasets import PreparedData, check_datasets
from burnish.trainers.logger import RunLogger
from burnish.trainers.models import ModelSet
from burnish.trainers.optimizer import TorchOptimizer
from burnish.trainers.outputs import OutputDir
from burnish.trainers.record import RunRecorder
from burnish.trainers.rewards import TrainerRewards
from burnish.trainers.saving import ModelSaver, folders_of

# A stop signal takes effect at these events: no step is under way, and what comes next may take long.
_STOP_EVENTS = ("step_begin", "evaluate", "train_end")
_PRECOMPUTING = "Reference log-probabilities"
_NOT_IN_SUMMARY = re.compile(
    r"loss|grad_norm|learning_rate|epoch|step|step_time|tokens_per_second|gemm_share|state_bytes|(time|memory)/.*"
)


@dataclass
class TrainingLoop:
    trainer: TrainerAPI
    mesh: Mesh
    models: ModelSet
    data: PreparedData
    changes: ChangeTracker
    output: OutputDir
    saver: ModelSaver
    recorder: RunRecorder
    logger: RunLogger
    rewards: TrainerRewards | None
    optimizer: TorchOptimizer
    custom_loss: CustomLoss

    def run(self, resume: Resume, save: Callable[[TrainOutput], None] | None) -> TrainOutput:
        """Trains and then calls `save`. A stop signal cannot end the process between the two."""
        trainer, ranks, output = self.trainer, self.mesh.ranks, self.output
        output.request_run()
        self._check_before_training()
        resume = trainer.args.resume_from_checkpoint if resume is None else resume
        overwrite = trainer.args.overwrite_output_dir or output.holds_own_run()
        self._signals, self._resumes_newest = StopSignals(), resume is True
        self._late_metrics: dict[str, float] = {}
        with ranks.propagate_errors(), ExitStack() as held:
            self._resumed = held.enter_context(
                open_output_dir(output.path, ranks, resume, overwrite=overwrite)
            )
            ranks.run_on_main("opening output_dir", lambda: self.saver.check_keeps_inputs(self._resumed))
            held.enter_context(output.holding_lock())
            engine = self._prepare_run()
            with self.models.training(), self.optimizer.training(), self.logger.display.training():
                self._precompute(engine)
                held.enter_context(self._signals.handling())
                summary = self._train(engine)
            trainer.state.total_flos = summary["total_flos"]
            trainer.log(self._late_metrics | summary)
            call_event(trainer, "train_end")
            metrics = summary | {"epoch": trainer.state.epoch or 0.0}
            result = TrainOutput(trainer.state.global_step, summary["train_loss"], metrics)
            if save:
                save(result)
            signal = self._signal_on_any_rank()
            if signal and not save:  # The loop is over, so no checkpoint would keep these weights.
                self.saver.save(output.path)
        if signal:
            raise Stopped(signal, saved_model=output.path)
        return result

    def _check_before_training(self) -> None:
        trainer = self.trainer
        refuse_overrides(type(trainer))
        self.changes.sync()
        check_datasets(trainer.args, trainer.given_train_dataset, trainer.given_eval_dataset)
        check_custom_loss(trainer, is_distributed=self.models.current_policy().engine.is_distributed)
        self.optimizer.check()
        check_options_match(self.mesh.ranks, trainer.args, self.mesh.layout)
        self.changes.begin_run()
        check_best_metric(trainer, self.data.eval)
        self.saver.hub.wait()  # An upload may be reading output_dir.

    def _prepare_run(self) -> _engine.Trainer:
        args, ranks = self.trainer.args, self.mesh.ranks
        models, changes, logger = self.models, self.changes, self.logger
        engine = changes.engine()
        if models.policy.engine.is_distributed:
            require_shared(self.output.path, ranks)
        self._checkpointer = Checkpointer(
            self.trainer,
            ranks,
            engine,
            models,
            self.saver,
            self.recorder.begin_run(self._resumed),
            CheckpointRotation(self.output.path, args.save_total_limit),
            self._signals,
            self.optimizer,
            extra_state=lambda: {"logs": logger.state_dict(), "changes": changes.state_dict()},
        )
        self._warnings = MetricWarnings(has_groups=getattr(args, "num_generations", 1) > 1)
        self._saved_after_error: Path | Exception | None = None  # This is the checkpoint, or why it failed.
        logger.display.memory(models.policy.engine.device, engine.memory_plan())
        return engine

    def _precompute(self, engine: _engine.Trainer) -> None:
        """Lets the engine compute what needs the untrained model, such as reference log-probabilities."""
        for rows in self.data.eval.values():
            with self.logger.display.counting(_PRECOMPUTING, rows) as counted:
                engine.prepare(counted)
        is_from_checkpoint = any((path / MANIFEST).exists() for path in folders_of(self.models.policy))
        is_untrained = not is_from_checkpoint and not self.output.has_trained()
        if self._resumed and self.trainer.args.allow_dataset_change and is_untrained:
            with self.logger.display.counting(_PRECOMPUTING, self.data.train) as counted:
                engine.prepare(counted)  # The checkpoint has nothing precomputed for new rows.

    def _train(self, engine: _engine.Trainer) -> dict[str, float]:
        rows, checkpoint = self.data.train, str(self._resumed) if self._resumed else None
        rewards = self.rewards.for_dataset(rows) if self.rewards else None
        precomputes = self.changes.engine_options.get("precompute_ref_log_probs")
        title = "Resuming" if checkpoint else _PRECOMPUTING if precomputes else "Preparing to train"
        batching = self.custom_loss.over(engine, rows, self.trainer.given_train_dataset, evaluation=False)
        try:
            with batching as rows, self._signals.interruptible():
                rows = self.logger.display.counting_until_begin(title, rows)
                summary = engine.train(rows, rewards, self._on_event, checkpoint)
        except Terminated as interruption:
            step, saved = self.trainer.state.global_step, self._saved_after_error
            if isinstance(saved, Path) or not step:
                raise Stopped(SIGTERM, step, saved if isinstance(saved, Path) else None) from interruption
            notice("the step that was interrupted could not be undone, so resume an earlier checkpoint")
            raise SystemExit(128 + SIGTERM) from interruption
        except Exception as error:
            self._add_resume_advice(engine, error)
            raise
        if self.trainer.args.load_best_model_at_end:
            self._checkpointer.load_best()
        return summary

    def _on_event(
        self, event: _engine.Event, progress: _engine.Progress, metrics: dict[str, float]
    ) -> float | None:
        trainer = self.trainer
        self.optimizer.follow(event, progress.learning_rate, metrics)
        with exposing_progress(progress, trainer.state, trainer.control):
            if event in _STOP_EVENTS and (signal := self._signal_on_any_rank()):
                raise Stopped(signal, trainer.state.global_step, self._checkpointer.save_for_resuming())
            match event:
                case "train_begin":
                    self._on_train_begin()
                case "epoch_begin":
                    # transformers clears this flag here, but a resumed epoch may have been told to end.
                    call_event(trainer, event)
                    trainer.control.should_epoch_stop |= progress.should_epoch_stop
                case "step_begin":
                    call_event(trainer, event)
                    self.changes.apply_before_step()
                case "pre_optimizer_step" if self._callbacks_need_gradients():
                    with self.models.exposing_gradients():
                        call_event(trainer, event)
                case "optimizer_step":
                    self.models.drop_gathered_weights()
                    call_event(trainer, event)
                case "step_end":
                    self._warnings.check(progress.step, metrics)
                    self.logger.end_step(metrics)
                    call_event(trainer, event)
                case "log":
                    self._log(metrics)
                case "evaluate":
                    return self._evaluate()
                case "save":
                    self._checkpointer.save_and_notify()
                case "fault":
                    self._save_after_error()
                case "train_end":
                    # Callbacks get this event after the summary is logged, as trackers expect.
                    self._checkpointer.save_last_step(resumes_newest=self._resumes_newest)
                case _:
                    call_event(trainer, event)
        return None

    def _on_train_begin(self) -> None:
        trainer, state, resumed, checkpointer = (
            self.trainer,
            self.trainer.state,
            self._resumed,
            self._checkpointer,
        )
        self.mesh.ranks.run_on_all(
            "making the optimizer", lambda: self.optimizer.begin_run(state.max_steps, resumed)
        )
        state.best_metric = state.best_global_step = state.best_model_checkpoint = None
        if self.output.has_trained():
            state.log_history = []
        stored = {}
        if resumed:
            notice(f"resuming from {resumed}, after step {state.global_step}")
            stored = checkpointer.restore(resumed)
        resumes_in_place = resumed is not None and is_inside(resumed, self.output.path)
        checkpointer.saved_step = state.global_step if resumes_in_place else None
        with self._signals.interruptible(False):
            plan = self.changes.engine().memory_plan()  # `burnish report` shows it.
            more = {"memory_plan": plan, **self.saver.hub.card_details}
            self.saver.begin_run(resumed, lambda folder: checkpointer.record.write(folder, **more))
        self.logger.begin_run(stored.get("logs", {}), resumes_in_place=resumes_in_place)
        stopped_early = resumed and trainer.callback_handler.has_stopped_early()
        has_ended = trainer.control.should_training_stop or stopped_early
        call_event(trainer, "train_begin")  # transformers clears should_training_stop here.
        if resumed:  # The stored changes were made after the callbacks' `on_train_begin`.
            self.changes.restore(stored.get("changes", {}))
            restore_frozen(self.models.policy, resumed, stored.get("frozen", {}))
        if has_ended:
            notice(f"the run had already ended at step {state.global_step}, so nothing is trained")
            trainer.control.should_training_stop = True

    def _log(self, metrics: dict[str, float]) -> None:
        args, state = self.trainer.args, self.trainer.state
        self.logger.log_training(metrics)
        # TRL does not log the steps after the last full interval, and adds their metrics to the summary.
        is_late = args.logging_strategy == "steps" and state.global_step % state.logging_steps
        entry = state.log_history[-1] if is_late and state.log_history else {}
        self._late_metrics = {name: entry[name] for name in entry if not _NOT_IN_SUMMARY.fullmatch(name)}

    def _evaluate(self) -> float | None:
        trainer, state = self.trainer, self.trainer.state
        value = update_best_metric(trainer.args, state, trainer.evaluate())
        self.optimizer.observe(value)
        if trainer.args.saves_best and state.best_global_step == state.global_step:
            trainer.control.should_save = True
        return value

    def _callbacks_need_gradients(self) -> bool:
        # No rank of a sharded or pipelined model has a whole gradient to show.
        listens = self.trainer.callback_handler.listens_to("on_pre_optimizer_step")
        return listens and not self.models.policy.engine.is_distributed

    def _signal_on_any_rank(self) -> int:
        """Returns a stop signal or 0. A signal may reach the ranks at different times, or reach only one."""
        return int(max(self.mesh.ranks.all_gather(self._signals.received or 0, "checking for a stop signal")))

    def _save_after_error(self) -> None:
        if self._signals.is_urgent:
            return
        try:
            self._saved_after_error = self._checkpointer.save_for_resuming()
        except Exception as failure:  # This must not replace the error that ends the run.
            self._saved_after_error = failure

    def _add_resume_advice(self, engine: _engine.Trainer, error: Exception) -> None:
        try:
            engine.finish_saving()
        except _engine.Error as failure:
            _append_to_error(error, str(failure))
        step, saved = self.trainer.state.global_step, self._saved_after_error
        if isinstance(saved, Path):
            _append_to_error(
                error, f"Step {step} is saved in {saved}: resume_from_checkpoint continues from it."
            )
        elif saved is not None:
            _append_to_error(error, f"Step {step} could not be saved.")
            error.add_note(str(saved))


def _append_to_error(error: Exception, text: str) -> None:
    """Extends the message of a `BurnishError`, which is shown alone. Any other error gets a note."""
    if isinstance(error, BurnishError):
        error.args = (f"{error}\n{text}",)
    else:
        error.add_note(text)
