"""Finds a run's best and final checkpoints from its log, so that a resumed run needs no other record."""

import math
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from burnish.configs.ctr import CTRConfig
from burnish.errors import BurnishError
from burnish.logs.files import read_lines
from burnish.runs.contents import checkpoints_in

BEST_STEP = "best_step"  # With load_best_model_at_end, the log of a run's end has this key.


class BestMetric:
    """A run logs its `key` at each evaluation that is the best so far, and saves that step."""

    def __init__(self, args: CTRConfig) -> None:
        self.name = "eval_auc" if args.metric_for_best_model.endswith("auc") else "eval_logloss"
        self.key = f"best_{self.name}"
        is_greater = self.name == "eval_auc" if args.greater_is_better is None else args.greater_is_better
        self._sign = -1 if is_greater else 1

    def best_step(self, history: Iterable[Mapping[str, Any]], saved: Collection[int]) -> int | None:
        """Returns the earliest of the `saved` steps that evaluated best. An undefined AUC does not count."""
        scores = [
            (self._sign * entry[self.key], entry["step"])
            for entry in history
            if entry["step"] in saved and math.isfinite(entry.get(self.key, math.nan))
        ]
        return int(min(scores)[1]) if scores else None


def saved_model(folder: Path) -> Path:
    """Resolves a run's folder to the checkpoint whose weights the run ended with, or else to its newest."""
    if not folder.is_dir():
        raise BurnishError(
            f"There is no folder {folder}. Give a saved model's folder, or lr, fm, dnn, deepfm or dcnv2."
        )
    checkpoints, logs = checkpoints_in(folder), list(read_lines(folder / "metrics.jsonl"))
    # A run that resumed an earlier checkpoint may have ended at a lower step than the abandoned ones.
    last = max((entry.get("step", 0) for entry in logs), default=0)
    ends = [entry for entry in logs if entry.get("step") == last and "train_runtime" in entry]
    if ends and (best := ends[-1].get(BEST_STEP)):
        if best not in checkpoints:
            raise BurnishError(
                f"The best model of {folder} was checkpoint-{best}, which is gone. Name another checkpoint."
            )
        return checkpoints[best]
    if ends and last in checkpoints:
        return checkpoints[last]
    return next(reversed(checkpoints.values()), folder)
