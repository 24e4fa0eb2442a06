"""The reward functions of an RL trainer, and what they have logged since the last log."""

import statistics
from pathlib import Path
from typing import Any

from burnish.mesh import Mesh
from burnish.rewards.scorer import DatasetRewards, Scorer, as_list

Rows = list[dict[str, Any]]


class TrainerRewards:
    """Keeps a `Scorer` in step with `trainer.reward_funcs`, which a script or a callback may replace."""

    def __init__(self, trainer: Any, mesh: Mesh) -> None:
        self._trainer = trainer
        self.scorer = Scorer(
            trainer.reward_funcs,
            trainer.tokenizer,
            trainer.args,
            trainer.reward_processing_classes,
            trainer.state,
            mesh,
        )
        self.pending_metrics: dict[str, list[float]] = {}  # Each has a value for every step since the log.
        self.pending_completions: Rows = []
        self._last_taken: object = None

    def for_dataset(self, dataset: Any) -> DatasetRewards:
        return DatasetRewards(self.scorer, dataset)

    def function_names(self) -> list[str]:
        """The names of `trainer.reward_funcs` as it is now, which `sync` may not have applied yet."""
        return [
            str(each) if isinstance(each, str | Path) else getattr(each, "__name__", type(each).__name__)
            for each in as_list(self._trainer.reward_funcs)
        ]

    def sync(self, changed_options: set[str]) -> bool:
        """Gives the scorer the trainer's present functions, and returns whether it had to reload them."""
        trainer, scorer = self._trainer, self.scorer
        scorer.trainer_state = trainer.state
        funcs, tokenizers = trainer.reward_funcs, trainer.reward_processing_classes
        has_new_options = changed_options & {"reward_label", "reward_timeout"}
        if not has_new_options and scorer.has_functions(funcs, tokenizers):
            return False
        scorer.set_functions(funcs, tokenizers, trainer.args)
        return True

    def take_new(self) -> tuple[dict[str, float], Rows]:
        """Returns the metrics that the functions logged since the last call, and any new completions."""
        columns, rows = self.scorer.last_batch, []
        # One rollout may feed several steps.
        if self._trainer.args.log_completions and columns is not self._last_taken:
            rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
        self._last_taken = columns
        return self.scorer.take_metrics(), rows

    def end_step(self) -> None:
        metrics, completions = self.take_new()
        for name, value in metrics.items():
            self.pending_metrics.setdefault(name, []).append(value)
        self.pending_completions = completions or self.pending_completions

    def take_pending(self) -> tuple[dict[str, float], Rows]:
        """Returns the mean of each metric over the steps since the last log, and the latest completions."""
        means = {name: statistics.fmean(values) for name, values in self.pending_metrics.items()}
        completions, self.pending_metrics, self.pending_completions = self.pending_completions, {}, []
        return means, completions
