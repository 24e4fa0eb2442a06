"""Connects the engine's loop to transformers' callbacks, and tracks `metric_for_best_model`."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn, Protocol

from transformers import EarlyStoppingCallback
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
_TIMINGS = ("runtime", "samples_per_second")
_OF_ANSWERS = ("logps/chosen", "logps/rejected", "rewards/margins", "rewards/chosen", "rewards/rejected")
# These are the metrics of the offline trainers. In RL, reward functions may log any metric.
EVAL_METRICS: dict[str, tuple[str, ...]] = {
    "sft": ("loss", "entropy", "mean_token_accuracy"),
    "reward": ("loss", "accuracy", "margin", "min_reward", "mean_reward", "max_reward"),
    "dpo": ("loss", "entropy", "mean_token_accuracy", "rewards/accuracies", *_OF_ANSWERS),
    "kto": ("loss", "entropy", "kl", *_OF_ANSWERS),
    "orpo": ("loss", "nll_loss", "log_odds_ratio", "log_odds_chosen", "rewards/accuracies", *_OF_ANSWERS),
    "cpo": ("loss", "nll_loss", "rewards/accuracies", *_OF_ANSWERS),
}


class _ReadOnlyGroup(dict[str, Any]):
    def __setitem__(self, name: str, value: Any) -> NoReturn:
        raise BurnishError(
            f"The optimizer's {name!r} cannot be set: change the option in args instead, or call "
            "trainer.create_optimizer() before training to use PyTorch's."
        )


class OptimizerView:
    """The engine's own `optimizer` and `lr_scheduler`, which report only the latest learning rate."""

    learning_rate = 0.0

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [_ReadOnlyGroup(lr=self.learning_rate)]

    def get_last_lr(self) -> list[float]:
        return [self.learning_rate]

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"The engine runs the optimizer and the schedule, so they have no {name} here. To use PyTorch's, "
            "call trainer.create_optimizer() before training."
        )


class Callbacks(CallbackHandler):
    """transformers' `CallbackHandler`, changed to build the model only if a callback will receive it."""

    def __init__(self, args: TrainingConfig, model: Callable[[], Any], tokenizer: Any) -> None:
        super().__init__([DefaultFlowCallback], None, tokenizer, None, None)
        # The engine decides when to log, evaluate and save.
        self.remove_callback(DefaultFlowCallback)
        self._get_model = model
        for tracker in _trackers(args.report_to or ()):
            self.add_callback(tracker)

    def call_event(self, event: str, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        self.model = self._get_model() if self.callbacks else None
        returned = super().call_event(event, args, state, control, **kwargs)
        self.model = None
        # A callback may return a new control object, but the trainer and the loop hold this one.
        vars(control).update(vars(returned))
        return control

    def listens_to(self, event: str) -> bool:
        methods = (getattr(callback, event) for callback in self.callbacks)
        return any(getattr(each, "__func__", each) is not getattr(TrainerCallback, event) for each in methods)

    def has_user_callbacks(self) -> bool:
        """Whether any callback comes from the user's script, and so may change the weights."""
        kinds = [type(callback) for callback in self.callbacks]
        is_ours = (kind.__module__.startswith(("transformers.", "burnish.")) for kind in kinds)
        return TrainerCallback in kinds or not all(is_ours)

    def has_stopped_early(self) -> bool:
        """Whether early stopping ended the run. One that another callback stopped can still be resumed."""
        return any(
            0 < callback.early_stopping_patience_counter >= callback.early_stopping_patience
            for callback in self.callbacks
            if isinstance(callback, EarlyStoppingCallback)
        )

    def states(self) -> Any:
        """Returns the callbacks' states in the form that transformers keeps in trainer_state.json."""
        return TrainerState(stateful_callbacks=self._stateful()).stateful_callbacks

    def restore(self, states: Any) -> None:
        """Restores the attributes of the script's callbacks. Their constructor arguments are not changed."""
        waiting = {name: list(each) if isinstance(each, list) else [each] for name, each in states.items()}
        for callback in self._stateful():
            if saved := waiting.get(type(callback).__name__):
                vars(callback).update(saved.pop(0)["attributes"])

    def _stateful(self) -> list[Any]:
        return [callback for callback in self.callbacks if isinstance(callback, ExportableState)]


class TrainerAPI(Protocol):
    """The public members of a trainer, which are all that its collaborators may use.

    They read these each time, because a script may assign the attributes and override the methods.
    """

    config_class: Any
    args: Any
    state: TrainerState
    control: TrainerControl
    callback_handler: Callbacks
    processing_class: Any
    tokenizer: Any
    data_collator: Any
    compute_loss_func: Any
    compute_metrics: Any
    preprocess_logits_for_metrics: Any
    optimizer: Any
    lr_scheduler: Any
    optimizer_cls_and_kwargs: Any
    loss_is_scaled_for_ga: bool | None
    model_accepts_loss_kwargs: bool
    router_aux_loss_coef: float

    @property
    def given_train_dataset(self) -> Any: ...
    @property
    def given_eval_dataset(self) -> Any: ...
    @property
    def aux_loss_enabled(self) -> bool: ...
    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False) -> Any: ...
    def create_optimizer_and_scheduler(self, num_training_steps: int) -> None: ...
    def get_decay_parameter_names(self, model: Any) -> list[str]: ...
    def log(self, logs: Mapping[str, Any]) -> None: ...
    def evaluate(self) -> dict[str, float]: ...


def call_event(trainer: TrainerAPI, event: str, **details: Any) -> None:
    """Calls `on_<event>` of every callback."""
    getattr(trainer.callback_handler, f"on_{event}")(trainer.args, trainer.state, trainer.control, **details)


@contextmanager
def exposing_progress(
    progress: _engine.Progress, state: TrainerState, control: TrainerControl
) -> Iterator[None]:
    """Copies the engine's progress into `state` and `control`, and afterwards copies the flags back."""
    for ours, theirs in _STATE_OF_PROGRESS.items():
        setattr(state, ours, getattr(progress, theirs))
    for flag in _FLAGS:
        setattr(control, flag, getattr(progress, flag))
    yield
    for name in ("max_steps", "logging_steps", "eval_steps", "save_steps"):
        if getattr(state, name) != getattr(progress, name):
            advice = "set control.should_training_stop" if name == "max_steps" else f"change args.{name}"
            raise BurnishError(f"A callback changed state.{name}, which is read-only: {advice} instead.")
    for flag in _FLAGS:
        setattr(progress, flag, bool(getattr(control, flag)))


def set_best_metric_defaults(args: TrainingConfig) -> None:
    if args.saves_best and args.metric_for_best_model is None:
        args.metric_for_best_model = args.usual_metric
    if args.greater_is_better is None and args.metric_for_best_model is not None:
        args.greater_is_better = not args.metric_for_best_model.endswith("loss")


def update_best_metric(
    args: TrainingConfig, state: TrainerState, metrics: Mapping[str, float]
) -> float | None:
    """Returns the evaluation's `metric_for_best_model`, and records it in `state` if it is a new best."""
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


def check_best_metric(trainer: TrainerAPI, datasets: Collection[str]) -> None:
    """Refuses, before training, a `metric_for_best_model` that no evaluation will produce.

    `datasets` are the names of the evaluation datasets, or "" if there is only one.
    """
    args = trainer.args
    is_watched = args.metric_for_best_model or args.lr_scheduler_type == "reduce_lr_on_plateau"
    if not is_watched or (args.eval_strategy == "no" and not args.eval_on_start) or _may_add_metrics(trainer):
        return
    name = "eval_" + (args.metric_for_best_model or "loss").removeprefix("eval_")
    prefixes = [f"eval_{dataset}_" if dataset else "eval_" for dataset in datasets]
    if not name.startswith(tuple(prefixes)):
        choices = " or ".join(prefix + name.removeprefix("eval_") for prefix in prefixes)
        raise BurnishError(f"metric_for_best_model is {name}, which names no eval_dataset: use {choices}.")
    known = [
        prefix + metric for prefix in prefixes for metric in (*EVAL_METRICS.get(args.kind, ()), *_TIMINGS)
    ]
    if args.kind in EVAL_METRICS and name not in known:
        raise BurnishError(f"metric_for_best_model is {name}, which is not among {', '.join(known)}.")


def _may_add_metrics(trainer: TrainerAPI) -> bool:
    """Whether any of the user's code receives an evaluation's metrics, and so could add to them."""
    if trainer.compute_metrics is not None:
        return True
    methods = [
        trainer.evaluate,
        trainer.log,
        trainer.compute_loss,
        *(c.on_evaluate for c in trainer.callback_handler.callbacks),
    ]
    packages = {str(getattr(method, "__module__", "")).partition(".")[0] for method in methods}
    is_wrapped = any(hasattr(method, "__wrapped__") for method in methods)
    return is_wrapped or not packages <= {"burnish", "transformers"}


def _trackers(names: Iterable[str]) -> list[Any]:
    if not names:
        return []
    from burnish.logs.trackers import make_trackers  # This takes a second to import.

    return make_trackers(names)
