"""Finds, before the first step, a `metric_for_best_model` that no evaluation will give."""

from collections.abc import Collection
from typing import Any

from burnish.errors import BurnishError

_TIMINGS = ("runtime", "samples_per_second")
# The other trainers' reward functions may log any metric.
METRICS: dict[str, tuple[str, ...]] = {
    "sft": ("loss", "entropy", "mean_token_accuracy"),
    "reward": ("loss", "accuracy", "margin", "min_reward", "mean_reward", "max_reward"),
    "dpo": (
        *("loss", "entropy", "mean_token_accuracy", "logps/chosen", "logps/rejected"),
        *("rewards/accuracies", "rewards/margins", "rewards/chosen", "rewards/rejected"),
    ),
}


def check_best_metric(trainer: Any, datasets: Collection[str]) -> None:
    """`datasets` are the names of the evaluation datasets, or "" for the only one."""
    args = trainer.args
    is_watched = args.metric_for_best_model or args.lr_scheduler_type == "reduce_lr_on_plateau"
    if not is_watched or (args.eval_strategy == "no" and not args.eval_on_start) or _may_add_metrics(trainer):
        return
    name = "eval_" + (args.metric_for_best_model or "loss").removeprefix("eval_")
    prefixes = [f"eval_{dataset}_" if dataset else "eval_" for dataset in datasets]
    if not name.startswith(tuple(prefixes)):
        choices = " or ".join(prefix + name.removeprefix("eval_") for prefix in prefixes)
        raise BurnishError(f"metric_for_best_model is {name}, which names no eval_dataset: use {choices}.")
    known = [prefix + metric for prefix in prefixes for metric in (*METRICS.get(args.kind, ()), *_TIMINGS)]
    if args.kind in METRICS and name not in known:
        raise BurnishError(f"metric_for_best_model is {name}, which is not among {', '.join(known)}.")


def _may_add_metrics(trainer: Any) -> bool:
    """Whether any code of the script's gets hold of an evaluation's metrics."""
    methods = [trainer.evaluate, trainer.log, *(c.on_evaluate for c in trainer.callback_handler.callbacks)]
    packages = {str(getattr(method, "__module__", "")).partition(".")[0] for method in methods}
    is_wrapped = any(hasattr(method, "__wrapped__") for method in methods)
    return is_wrapped or not packages <= {"burnish", "transformers"}
