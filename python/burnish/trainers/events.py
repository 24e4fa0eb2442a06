"""Carries the events of the engine's loop to transformers' callbacks, and their wishes back."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from transformers.trainer_callback import (
    CallbackHandler,
    DefaultFlowCallback,
    ExportableState,
    TrainerCallback,
    TrainerControl,
    TrainerState,
)

from burnish import _engine
from burnish.configs import TrainingConfig
from burnish.errors import BurnishError
from burnish.trainers.optimizer import OptimizerView

_FLAGS = ("should_log", "should_evaluate", "should_save", "should_epoch_stop", "should_training_stop")
_STATE_OF_PROGRESS = {
    "global_step": "step",
    "max_steps": "max_steps",
    "epoch": "epoch",
    "num_train_epochs": "epochs",
    "num_input_tokens_seen": "tokens",
    "logging_steps": "logging_steps",
    "eval_steps": "eval_steps",
    "save_steps": "save_steps",
}


class Callbacks(CallbackHandler):
    """transformers' handler, which here asks for the model only when a callback is there to receive it."""

    def __init__(self, args: TrainingConfig, model: Callable[[], Any], tokenizer: Any) -> None:
        super().__init__([DefaultFlowCallback], None, tokenizer, view := OptimizerView(), view)
        # The engine decides when to log, evaluate and save.
        self.remove_callback(DefaultFlowCallback)
        self._get_model = model
        for tracker in _trackers(args.report_to or ()):
            self.add_callback(tracker)

    def call_event(self, event: str, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        self.model = self._get_model() if self.callbacks else None
        returned = super().call_event(event, args, state, control, **kwargs)
        self.model = None
        # A callback may answer with a new object, and everyone else holds this one.
        vars(control).update(vars(returned))
        return control

    def listens_to(self, event: str) -> bool:
        methods = (getattr(callback, event) for callback in self.callbacks)
        return any(getattr(each, "__func__", each) is not getattr(TrainerCallback, event) for each in methods)

    def has_own_callbacks(self) -> bool:
        """Whether any is the script's, and so may change the weights."""
        kinds = [type(callback) for callback in self.callbacks]
        is_ours = (kind.__module__.startswith(("transformers.", "burnish.")) for kind in kinds)
        return TrainerCallback in kinds or not all(is_ours)

    def states(self) -> Any:
        """Of the callbacks that have one, as transformers keeps them in trainer_state.json."""
        return TrainerState(stateful_callbacks=self._stateful()).stateful_callbacks

    def restore(self, states: Any) -> None:
        """Gives the script's own objects their attributes back. Their arguments stay as it chose them."""
        waiting = {name: list(each) if isinstance(each, list) else [each] for name, each in states.items()}
        for callback in self._stateful():
            if saved := waiting.get(type(callback).__name__):
                vars(callback).update(saved.pop(0)["attributes"])

    def _stateful(self) -> list[Any]:
        return [callback for callback in self.callbacks if isinstance(callback, ExportableState)]


@contextmanager
def mirroring(progress: _engine.Progress, state: TrainerState, control: TrainerControl) -> Iterator[None]:
    """Shows the engine's progress in `state` and `control`, and afterwards hands it the flags."""
    for ours, theirs in _STATE_OF_PROGRESS.items():
        setattr(state, ours, getattr(progress, theirs))
    for flag in _FLAGS:
        setattr(control, flag, getattr(progress, flag))
    yield
    for name in ("max_steps", "logging_steps", "eval_steps", "save_steps"):
        if getattr(state, name) != getattr(progress, name):
            mend = "set control.should_training_stop" if name == "max_steps" else f"change args.{name}"
            raise BurnishError(f"A callback changed state.{name}, which only reports: {mend} instead.")
    for flag in _FLAGS:
        setattr(progress, flag, bool(getattr(control, flag)))


def watch_metric(args: TrainingConfig, state: TrainerState, metrics: Mapping[str, float]) -> float | None:
    """The evaluation's `metric_for_best_model`, whose best value so far `state` keeps."""
    name = "eval_" + (args.metric_for_best_model or "loss").removeprefix("eval_")
    if name not in metrics:
        if args.metric_for_best_model is None and args.lr_scheduler_type != "reduce_lr_on_plateau":
            return None
        raise BurnishError(f"metric_for_best_model is {name}, which is not among {', '.join(metrics)}.")
    value, best = metrics[name], state.best_metric
    is_better = best is None or (value > best if args.greater_is_better else value < best)
    if is_better and state.global_step > 0 and not math.isnan(value):
        state.best_metric, state.best_global_step = value, state.global_step
    return value


def _trackers(names: Iterable[str]) -> list[Any]:
    if not names:
        return []
    from burnish.logs.trackers import make_trackers  # transformers' integrations take a second to import

    return make_trackers(names)
