"""transformers' callbacks see a run as they see its own Trainer's, and can steer it."""

import pytest
import runs
from transformers import EarlyStoppingCallback, TrainerCallback, TrainerControl, TrainerState
from transformers.integrations import integration_utils

from burnish import BurnishError


class Recorder(TrainerCallback):
    def __init__(self):
        self.events = []
        for name in vars(TrainerCallback):
            if name.startswith("on_") and name not in ("on_substep_end", "on_prediction_step"):
                setattr(self, name, self._recording(name))

    def _recording(self, name):
        def record(args, state, control, **details):
            assert isinstance(state, TrainerState)
            assert isinstance(control, TrainerControl)
            self.events.append((name, state.global_step, state.max_steps, state.epoch))
            self.details = details

        return record


class Raises(TrainerCallback):
    """Raises control flags after one step."""

    def __init__(self, step, *flags):
        self.step, self.flags = step, flags

    def on_step_end(self, args, state, control, **_):
        return TrainerControl(**dict.fromkeys(self.flags, True)) if state.global_step == self.step else None


def test_events_come_as_in_trl(model_folder, tmp_path):
    import datasets
    import trl

    options = {"max_steps": 3, "eval_strategy": "epoch", "save_strategy": "steps", "save_steps": 2}
    options |= {"logging_steps": 2, "per_device_train_batch_size": 4, "use_cpu": True, "bf16": False}
    ours, theirs, rows = Recorder(), Recorder(), datasets.Dataset.from_list(runs.TEXTS)
    run = runs.trained("SFT", model_folder(), tmp_path, options, eval_dataset=rows, callbacks=[ours])
    config = trl.SFTConfig(tmp_path / "trl", **options)
    trl.SFTTrainer(model_folder(), config, train_dataset=rows, eval_dataset=rows, callbacks=[theirs]).train()
    ours.events.remove(("on_log", 3, 3, 1.5))  # TRL never logs the third step.
    assert ours.events == theirs.events
    assert ours.details["model"] is run.model
    assert ours.details["processing_class"] is run.processing_class


def test_a_callback_stops_evaluates_and_saves(model_folder, tmp_path):
    run = runs.trainer("SFT", model_folder(), tmp_path, {"max_steps": 9}, eval_dataset=runs.TEXTS)
    run.add_callback(Raises(3, "should_training_stop", "should_evaluate", "should_save"))
    assert run.train().global_step == 3
    assert [entry["step"] for entry in run.state.log_history if "eval_loss" in entry] == [3]
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-3"]


def test_a_removed_callback_is_not_called(model_folder, tmp_path):
    run = runs.trainer("SFT", model_folder(), tmp_path, callbacks=[Raises(1, "should_training_stop")])
    run.remove_callback(Raises)
    assert run.train().global_step == 2


@pytest.mark.parametrize(("greater_is_better", "steps", "best"), [(None, 6, 6), (True, 3, 1)])
def test_early_stopping(greater_is_better, steps, best, model_folder, tmp_path):
    options = {"max_steps": 6, "eval_strategy": "steps", "per_device_train_batch_size": 8}
    options |= {"metric_for_best_model": "loss", "greater_is_better": greater_is_better}
    stopper = EarlyStoppingCallback(early_stopping_patience=2)
    run = runs.trained("SFT", model_folder(), tmp_path, options, eval_dataset=runs.TEXTS, callbacks=[stopper])
    assert (run.state.global_step, run.state.best_global_step) == (steps, best)


def test_a_metric_that_evaluation_lacks_is_named(model_folder, tmp_path):
    options = {"eval_strategy": "steps", "metric_for_best_model": "bleu"}
    with pytest.raises(BurnishError, match=r"eval_bleu.*eval_loss"):
        runs.trained("SFT", model_folder(), tmp_path, options, eval_dataset=runs.TEXTS)


@pytest.mark.parametrize("kind", ["SFT", "GRPO"])
def test_generating_and_evaluating_in_a_callback_change_nothing(kind, model_folder, tmp_path):
    class Samples(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            texts.extend(run.generate(["The sky"], max_new_tokens=3))
            run.evaluate(runs.rows(kind))

    texts = []
    run = runs.trainer(kind, model_folder(), tmp_path, callbacks=[Samples])
    run.train()
    assert len(texts) == 2
    assert not runs.changed(runs.weights(runs.trained(kind, model_folder(), tmp_path)), runs.weights(run))


def test_an_interrupted_run_can_still_be_saved(model_folder, tmp_path):
    class Interrupts(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            raise KeyboardInterrupt

    run = runs.trainer("SFT", model_folder(), tmp_path, callbacks=[Interrupts])
    with pytest.raises(KeyboardInterrupt):
        run.train()
    run.save_model()
    assert not runs.changed(runs.weights(run), runs.weights(runs.trainer("SFT", tmp_path, tmp_path)))


def test_report_to_uses_transformers_callbacks(model_folder, tmp_path, monkeypatch):
    monkeypatch.setitem(integration_utils.INTEGRATION_TO_CALLBACK, "tensorboard", Recorder)
    run = runs.trained("SFT", model_folder(), tmp_path, {"report_to": "tensorboard"})
    assert [step for name, step, *_ in run.pop_callback(Recorder).events if name == "on_log"] == [1, 2, 2]
