"""Sends a trainer's metrics and completions to its history, its log files, the terminal and its callbacks."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from burnish.logs.display import Display
from burnish.logs.files import append_lines, replace_lines, size_of, truncate_file
from burnish.ranks.collectives import Ranks
from burnish.trainers.callbacks import TrainerAPI, call_event
from burnish.trainers.outputs import OutputDir
from burnish.trainers.rewards import Rows, TrainerRewards


class RunLogger:
    """Every rank keeps the history and calls its callbacks. Only the main process writes or prints."""

    def __init__(
        self, trainer: TrainerAPI, ranks: Ranks, output: OutputDir, rewards: TrainerRewards | None
    ) -> None:
        self._trainer, self._ranks, self._output, self._rewards = trainer, ranks, output, rewards
        self.display = Display(wants_bar=not trainer.args.disable_tqdm)
        # These are the option, and the value that use_adaptive_entropy has since made of it.
        self.entropy_coefs: Sequence[float | None] = (None, None)

    def log(self, logs: Mapping[str, Any]) -> None:
        state = self._trainer.state
        logs = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in logs.items()}
        logs["epoch"] = state.epoch
        entry = {**logs, "step": state.global_step}
        state.log_history.append(entry)
        if self._ranks.is_main_process and self._output.may_log():
            append_lines(self._output.path / "metrics.jsonl", [entry])
        self.display.log(entry, max(state.max_steps, state.global_step))
        call_event(self._trainer, "log", logs=logs)

    def begin_run(self, saved: Mapping[str, Any], *, resumes_in_place: bool) -> None:
        """Cuts the log files back to this step. `saved` is a checkpoint's `state_dict`, or is empty.

        Unless the run `resumes_in_place`, the files in output_dir are not those that `saved` describes.
        """
        state = self._trainer.state
        if self._ranks.is_main_process:
            replace_lines(self._output.path / "metrics.jsonl", state.log_history)
        self.display.begin(state.global_step)
        self.entropy_coefs = saved.get("entropy_coefs", (None, None))
        if rewards := self._rewards:
            rewards.take_new()  # A step that failed may have left something.
            rewards.pending_metrics = saved.get("metrics", {})
            rewards.pending_completions = saved.get("completions", [])
            if self._ranks.is_main_process:
                size = saved.get("completions_bytes", 0) if resumes_in_place else 0
                truncate_file(self._completions_file, size)

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint must store so that the first log after resuming is unchanged."""
        if not (rewards := self._rewards):
            return {}
        pending = {"metrics": rewards.pending_metrics, "completions": rewards.pending_completions}
        return pending | {
            "completions_bytes": size_of(self._completions_file),
            "entropy_coefs": self.entropy_coefs,
        }

    def end_step(self, metrics: Mapping[str, float]) -> None:
        if self._rewards:
            self._rewards.end_step()
        if "entropy_coef" in metrics and (args := self._trainer.args).use_adaptive_entropy:
            self.entropy_coefs = args.entropy_coef, metrics["entropy_coef"]
        state, logged = self._trainer.state, self._trainer.control.should_log
        self.display.step(state.global_step, state.max_steps, metrics, logged)

    def log_training(self, metrics: dict[str, float]) -> None:
        reward_metrics, completions = self._rewards.take_pending() if self._rewards else ({}, [])
        self._trainer.log(metrics | reward_metrics)  # A subclass may override this.
        self._log_completions("train", completions)

    def end_evaluation(self) -> dict[str, float]:
        """Logs an evaluation's completions, and returns the metrics that its reward functions logged."""
        reward_metrics, completions = self._rewards.take_new() if self._rewards else ({}, [])
        self._log_completions("eval", completions)
        return reward_metrics

    @property
    def _completions_file(self) -> Path:
        return self._output.path / "completions.jsonl"

    def _log_completions(self, split: str, rows: Rows) -> None:
        if rows and self._ranks.is_main_process:
            step = self._trainer.state.global_step
            append_lines(self._completions_file, [{"step": step, "split": split} | row for row in rows])
            self.display.completions(step, rows[: self._trainer.args.num_completions_to_print])
