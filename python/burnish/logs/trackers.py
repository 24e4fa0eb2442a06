"""Creates transformers' callbacks for `report_to`, adjusting three that would not work with Burnish."""

import copy
import tempfile
from collections.abc import Iterable
from typing import Any

from transformers.integrations import integration_utils as integrations

from burnish.errors import BurnishError


def make_trackers(names: Iterable[str]) -> list[Any]:
    adjusted = {each.__base__: each for each in (WandbCallback, MLflowCallback, TrackioCallback)}
    try:
        classes = [each for name in names for each in integrations.get_reporting_integration_callbacks(name)]
        return [adjusted.get(each, each)() for each in classes]
    except (ValueError, RuntimeError, ImportError) as error:
        raise BurnishError(f"report_to: {error}") from error


class WandbCallback(integrations.WandbCallback):
    """Saves the model directly for WANDB_LOG_MODEL. The base class would build a transformers Trainer."""

    def on_train_end(self, args: Any, state: Any, control: Any, *_: Any, **details: Any) -> None:
        model = details["model"]
        if not (self._log_model.is_enabled and state.is_world_process_zero and model is not None):
            return
        run = self._wandb.run
        name = run.id if args.run_name in (None, args.output_dir) else run.name
        artifact = self._wandb.Artifact(f"model-{name}", type="model", metadata={"final_model": True})
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            details["processing_class"].save_pretrained(folder)
            artifact.add_dir(folder)
            run.log_artifact(artifact, aliases=["final_model"])


class MLflowCallback(integrations.MLflowCallback):
    """Logs an evaluation after training to the run that just ended, instead of starting a new run."""

    _ended: str | None = None

    def on_train_end(self, args: Any, state: Any, control: Any, **details: Any) -> None:
        if self._auto_end_run and (run := self._ml_flow.active_run()):
            self._ended = run.info.run_id
        super().on_train_end(args, state, control, **details)

    def on_log(self, args: Any, state: Any, control: Any, *_: Any, **details: Any) -> None:
        if self._ended is None or self._ml_flow.active_run():
            super().on_log(args, state, control, **details)
            return
        with self._ml_flow.start_run(run_id=self._ended):
            super().on_log(args, state, control, **details)


class TrackioCallback(integrations.TrackioCallback):
    """Logs an evaluation after training under the name that Trackio generated for the run."""

    _name: str | None = None

    def setup(self, args: Any, state: Any, model: Any, **details: Any) -> None:
        named = copy.copy(args)
        named.run_name = args.run_name or self._name
        super().setup(named, state, model, **details)
        if run := self._trackio.context_vars.current_run.get():
            self._name = run.name
