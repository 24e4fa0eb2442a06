"""The half of a trainer that tells what happened: its state, logs and callbacks."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar

from transformers.trainer_callback import TrainerCallback, TrainerControl, TrainerState

from burnish.configs import TrainingConfig
from burnish.logs.display import Display, print_metrics
from burnish.logs.files import append_lines, replace_lines, write_results, writing
from burnish.ranks.joining import Ranks
from burnish.trainers.events import Callbacks
from burnish.trainers.habits import Process
from burnish.trainers.outputs import Outputs

Config = TypeVar("Config", bound=TrainingConfig)


class Reporting(Generic[Config]):
    """Every rank has the same state and calls its callbacks. Only the first writes or shows anything."""

    callback_handler: Callbacks

    def __init__(self, args: Config, ranks: Ranks) -> None:
        self.args, self._ranks = args, ranks
        if args.saves_best and args.metric_for_best_model is None:
            args.metric_for_best_model = args.usual_metric
        if args.greater_is_better is None and args.metric_for_best_model is not None:
            args.greater_is_better = not args.metric_for_best_model.endswith("loss")
        self.accelerator = Process(ranks)
        self.state = TrainerState(
            train_batch_size=args.per_device_train_batch_size,
            is_world_process_zero=self.accelerator.is_main_process,
            is_local_process_zero=self.accelerator.is_local_main_process,
        )
        self.control = TrainerControl()
        self._display = Display(wants_bar=not args.disable_tqdm)
        self._outputs = Outputs()
        self._absolute_folders: dict[str, Path] = {}  # by output_dir, as it was when `train` was called

    @property
    def _folder(self) -> Path:
        return self._absolute_folders.get(self.args.output_dir) or Path(self.args.output_dir).absolute()

    def log(self, logs: Mapping[str, Any], start_time: float | None = None) -> None:
        """Sends metrics to the history, metrics.jsonl, the terminal and the callbacks."""
        logs = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in logs.items()}
        logs["epoch"] = self.state.epoch
        entry = {**logs, "step": self.state.global_step}
        self.state.log_history.append(entry)
        if self._ranks.is_first and self._outputs.may_log(self._folder):
            append_lines(self._folder / "metrics.jsonl", [entry])
        self._display.log(entry, max(self.state.max_steps, self.state.global_step))
        self._tell("log", logs=logs)

    def log_metrics(self, split: str, metrics: Mapping[str, Any]) -> None:
        if self._ranks.is_first:
            print_metrics(split, metrics)

    def save_metrics(self, split: str, metrics: Mapping[str, Any], combined: bool = True) -> None:
        """Writes `<split>_results.json` and, if `combined`, adds to `all_results.json`."""
        if not self._ranks.is_first:
            return
        names = [f"{split}_results.json", *(["all_results.json"] if combined else [])]
        with self._outputs.replacing_results(self._folder, *names):
            for index, name in enumerate(names):
                write_results(self._folder / name, metrics, keep_others=index > 0)

    def save_state(self) -> None:
        if self._ranks.is_first and self._outputs.may_save_state(self._folder):
            path = self._folder / "trainer_state.json"
            with self._outputs.replacing_results(self._folder, path.name), writing(path):
                self.state.save_to_json(str(path))

    def add_callback(self, callback: TrainerCallback | type[TrainerCallback]) -> None:
        self.callback_handler.add_callback(callback)

    def pop_callback(self, callback: TrainerCallback | type[TrainerCallback]) -> Any:
        return self.callback_handler.pop_callback(callback)

    def remove_callback(self, callback: TrainerCallback | type[TrainerCallback]) -> None:
        self.callback_handler.remove_callback(callback)

    def is_world_process_zero(self) -> bool:
        return self.accelerator.is_main_process

    def is_local_process_zero(self) -> bool:
        return self.accelerator.is_local_main_process

    def _tell(self, event: str, **details: Any) -> None:
        getattr(self.callback_handler, f"on_{event}")(self.args, self.state, self.control, **details)

    def _begin_logs(self, unfinished: Mapping[str, Any], *, continues_files: bool) -> None:
        """Leaves in the files only what led to this step. `unfinished` is from a checkpoint, or empty.

        Unless it `continues_files`, those in the folder are not the ones that it speaks of.
        """
        if self._ranks.is_first:
            replace_lines(self._folder / "metrics.jsonl", self.state.log_history)
        self._display.begin(self.state.global_step)

    def _unfinished_logs(self) -> dict[str, Any]:
        """What a checkpoint must keep for the next log to be as it would have been."""
        return {}

    def _end_step(self, metrics: Mapping[str, float]) -> None:
        self._display.step(self.state.global_step, self.state.max_steps, metrics)
        self._tell("step_end")

    def _log_training(self, metrics: dict[str, float]) -> None:
        self.log(metrics)
