"""A resumed run equals an uninterrupted one, bit for bit, and only the same run can be resumed."""

import json
import random
import shutil
from datetime import datetime
from pathlib import Path

import datasets
import pytest
import runs
import tiny
import tool_use
import torch
import traces
import transformers
from transformers import EarlyStoppingCallback, TrainerCallback

from burnish import BurnishError

SAVING = {"max_steps": 5, "save_strategy": "steps", "save_steps": 1, "overwrite_output_dir": False}
# An epoch has two steps, or two rollouts that each feed two steps. So of the checkpoints of steps 1 to 4, one
# is in the middle of an epoch, one at its end and, where steps share a rollout, one between their updates.
SHAPES = {
    "GRPO": {"per_device_train_batch_size": 8, "num_generations": 2, "num_iterations": 2, "beta": 0.1},
    "RLOO": {"per_device_train_batch_size": 4, "num_generations": 2, "steps_per_generation": 2},
    "PPO": {"num_generations": 1, "num_ppo_epochs": 2, "num_mini_batches": 2, "disable_dropout": False},
    "PRIME": {
        "per_device_train_batch_size": 8,
        "oversample_factor": 2,
        "prm_learning_rate": 1e-3,
        "disable_dropout": False,
    },
    "Distillation": {"num_generations": 1},
}
EVALUATING = {"eval_strategy": "steps", "eval_steps": 1}
SYNCED = {"sync_ref_model": True, "ref_model_sync_steps": 2}
PLATEAU = {
    "lr_scheduler_type": "reduce_lr_on_plateau",
    "lr_scheduler_kwargs": {"patience": 1, "threshold": 0.9},
}


def assert_resumes(kind, model, folder, options=None, steps=(1, 2, 3, 4), **arguments):
    """From each of these steps, in a copy of the finished run's folder. Returns the unbroken run."""
    options = SAVING | SHAPES.get(kind, {}) | (options or {})
    whole = runs.trained(kind, model, folder / "whole", options, **arguments)
    for step in steps:
        copy = shutil.copytree(folder / "whole", folder / f"from-{step}")
        run = runs.trainer(kind, model, copy, options | {"save_strategy": "no"}, **arguments)
        run.train(resume_from_checkpoint=copy / f"checkpoint-{step}")
        assert runs.results(copy) == runs.results(folder / "whole"), step
        assert not runs.changed(runs.weights(whole), runs.weights(run)), step
        if run.args.to_dict().get("log_completions"):
            assert (copy / "completions.jsonl").read_text() == (
                folder / "whole/completions.jsonl"
            ).read_text()
    return whole


@pytest.mark.parametrize("lora", [None, runs.LORA], ids=["whole", "lora"])
@pytest.mark.parametrize("kind", runs.KINDS)
def test_a_resumed_run_equals_an_uninterrupted_one(kind, lora, model_folder, tmp_path):
    whole = assert_resumes(kind, model_folder(), tmp_path, peft_config=lora)
    logs = whole.state.log_history[:-1]
    assert [entry["step"] for entry in logs] == [1, 2, 3, 4, 5]
    assert {0.5, 1.0} <= {entry["epoch"] for entry in logs[:4]}
    assert all(entry["grad_norm"] > 0 for entry in logs[-2:])


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("SFT", {"bf16": True}),
        ("GRPO", {"bf16": True}),
        ("SFT", {"packing": True, "max_length": 24, "gradient_accumulation_steps": 2}),
        ("SFT", {"logging_steps": 3, "warmup_steps": 2, "group_by_length": True}),
        ("SFT", {"logging_strategy": "epoch", "eval_strategy": "epoch"}),
        ("SFT", PLATEAU | EVALUATING),
        ("DPO", SYNCED),
        ("DPO", {"precompute_ref_log_probs": True} | EVALUATING),
        ("GRPO", SYNCED),
        ("GRPO", {"filter_groups": True}),
        ("PPO", {"adap_kl_ctrl": True, "kl_horizon": 8}),
    ],
    ids=str,
)
def test_what_each_option_keeps_is_resumed(kind, options, model_folder, tmp_path):
    assert_resumes(kind, model_folder(), tmp_path, options, (1, 2, 3), eval_dataset=runs.rows(kind)[:4])


def test_a_separate_critic_is_resumed(model_folder, tmp_path):
    assert_resumes("PPO", model_folder(), tmp_path, steps=(1, 2), value_model=model_folder("qwen2"))


def test_a_given_reference_that_follows_the_policy_is_resumed(model_folder, tmp_path):
    assert_resumes("DPO", model_folder(), tmp_path, SYNCED, (2, 3), ref_model=model_folder(seed=1))


@pytest.mark.parametrize("kind", ["SFT", "GRPO"])
def test_a_stream_is_resumed(kind, model_folder, tmp_path):
    stream = datasets.Dataset.from_list(runs.rows(kind)).to_iterable_dataset()
    assert_resumes(kind, model_folder(), tmp_path, train_dataset=stream)


def test_completions_and_what_a_reward_draws_and_logs_are_resumed(model_folder, tmp_path):
    def reward(completions, log_metric, **_):
        log_metric("drawn", random.random())
        return [random.random() for _ in completions]

    options = {"log_completions": True, "logging_steps": 4, "eval_strategy": "steps", "eval_steps": 2}
    arguments = {"reward_funcs": reward, "eval_dataset": runs.PROMPTS[:4]}
    whole = assert_resumes("GRPO", model_folder(), tmp_path, options, **arguments)
    assert any("drawn" in entry for entry in whole.state.log_history)


def test_an_epochs_own_checkpoint_and_the_last_one_are_resumed(model_folder, tmp_path):
    options = {"save_strategy": "epoch", "eval_strategy": "epoch", "max_steps": 4}
    assert_resumes("SFT", model_folder(), tmp_path, options, (2, 4), eval_dataset=runs.TEXTS)


def test_early_stopping_and_the_best_step_are_resumed(model_folder, tmp_path):
    options = SAVING | EVALUATING | {"load_best_model_at_end": True, "greater_is_better": True}
    options |= {"per_device_train_batch_size": 8}

    def stopping(resume):
        arguments = {"eval_dataset": runs.TEXTS, "callbacks": [EarlyStoppingCallback(3)]}
        run = runs.trainer("SFT", model_folder(), tmp_path, options, **arguments)
        run.train(resume)
        return run

    whole, resumed = stopping(None), stopping(tmp_path / "checkpoint-3")
    assert (resumed.state.global_step, resumed.state.best_global_step) == (4, 1)
    assert not runs.changed(runs.weights(whole), runs.weights(resumed))


@pytest.mark.parametrize("lora", [None, runs.LORA], ids=["whole", "lora"])
@pytest.mark.parametrize("kind", ["Reward", "DPO", "PPO", "PRIME"])
def test_the_checkpoint_may_be_given_as_the_model(kind, lora, model_folder, tmp_path):
    options = SAVING | {"max_steps": 3}
    whole = runs.trained(kind, model_folder(), tmp_path, options, peft_config=lora)
    run = runs.trainer(kind, tmp_path / "checkpoint-1", tmp_path, options)
    run.train(tmp_path / "checkpoint-1")
    assert not runs.changed(runs.weights(whole), runs.weights(run))
    runs.trainer(kind, model_folder(), tmp_path, options, peft_config=lora).train(tmp_path / "checkpoint-2")


def test_a_model_and_a_checkpoint_may_move(model_folder, tokenizer, tmp_path):
    whole = runs.trained("SFT", model_folder(), tmp_path / "first", SAVING)
    moved = (tmp_path / "first/checkpoint-2").rename(tmp_path / "kept")
    run = runs.trainer("SFT", tiny.model(), tmp_path / "second", SAVING, processing_class=tokenizer)
    run.train(str(moved))
    assert not runs.changed(runs.weights(whole), runs.weights(run))
    assert runs.results(tmp_path / "second") == runs.results(tmp_path / "first")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "the model was .* has other weights"),
        ({"kind": "Reward"}, "its trainer was dpo, and is now reward"),
        ({"train_dataset": runs.PAIRS[::-1]}, "the dataset has other rows"),
        ({"peft_config": None}, "it trained with LoRA"),
        ({"peft_config": runs.LORA | {"lora_alpha": 3}}, "LoRA's lora_alpha was 8, and is now 3"),
        ({"peft_config": runs.LORA | {"target_modules": ["q_proj"]}}, "LoRA's modules was"),
        ({"options": {"per_device_train_batch_size": 2}}, "per_device_train_batch_size was 4, and is now 2"),
        ({"ref_model": tiny.model(seed=1)}, "ref_model is not the same"),
    ],
)
def test_another_run_is_refused_with_what_changed(change, message, model_folder, tmp_path):
    runs.trained("DPO", model_folder(), tmp_path, SAVING | {"max_steps": 1}, peft_config=runs.LORA)
    logs, arguments = (tmp_path / "metrics.jsonl").read_text(), {"peft_config": runs.LORA} | change
    kind, model = arguments.pop("kind", "DPO"), model_folder(seed=arguments.pop("seed", 0))
    with pytest.raises(BurnishError, match=message):
        runs.trainer(kind, model, tmp_path, **arguments).train(True)
    assert (tmp_path / "metrics.jsonl").read_text() == logs


def test_a_finished_run_continues_with_other_options_and_a_notice(model_folder, tmp_path, caplog):
    runs.trained("SFT", model_folder(), tmp_path, SAVING | {"max_steps": 1})
    runs.trained("SFT", model_folder(), tmp_path, SAVING | {"max_steps": 3, "resume_from_checkpoint": True})
    assert "differ from the checkpoint's: max_steps was 1, and is now 3\n" in caplog.text
    assert [entry["step"] for entry in runs.results(tmp_path)] == [1, 2, 3, 3]


class Steps(TrainerCallback):
    """Lists the steps that train, and stops the run after one."""

    def __init__(self, stop_at=None):
        self.taken, self._stop_at = [], stop_at

    def on_step_end(self, args, state, control, **_):
        self.taken.append(state.global_step)
        control.should_training_stop |= state.global_step == self._stop_at


BEST = EVALUATING | {
    "load_best_model_at_end": True,
    "greater_is_better": True,
    "per_device_train_batch_size": 8,
}


@pytest.mark.parametrize(
    ("kind", "options", "patience"),
    [
        ("SFT", {"save_steps": 2}, None),
        ("SFT", {"save_strategy": "epoch"}, None),
        ("SFT", BEST | {"save_strategy": "best"}, None),
        ("GRPO", {"num_iterations": 2}, None),
        ("SFT", BEST | {"save_steps": 2}, 2),
        ("SFT", BEST | {"save_strategy": "best"}, 2),
        ("SFT", BEST | {"save_strategy": "epoch", "eval_strategy": "epoch"}, 2),
    ],
    ids=str,
)
def test_a_finished_run_is_not_trained_again(kind, options, patience, model_folder, tmp_path):
    def run():
        callbacks = [steps := Steps(), *([EarlyStoppingCallback(patience)] if patience else [])]
        arguments = {"eval_dataset": runs.rows(kind), "callbacks": callbacks}
        trainer = runs.trainer(kind, model_folder(), tmp_path, SAVING | options, **arguments)
        step = trainer.train(True).global_step
        trainer.save_model()
        return steps.taken, (step, runs.results(tmp_path), (tmp_path / "model.safetensors").read_bytes())

    (first, expected), (second, found) = run(), run()
    assert (len(first), second) == (3 if patience else 5, [])
    assert found == expected and not (tmp_path / "previous-runs").exists()


def test_a_run_that_a_callback_stopped_resumes_from_that_step(model_folder, tmp_path):
    for steps in (Steps(stop_at=3), Steps()):
        runs.trainer("SFT", model_folder(), tmp_path, SAVING | {"save_steps": 2}, callbacks=[steps]).train(
            True
        )
    assert steps.taken == [4, 5]


@pytest.mark.parametrize("damage", [shutil.rmtree, lambda path: (path / "model.safetensors").unlink()])
def test_a_lost_best_checkpoint_is_found_before_the_first_step(damage, model_folder, tmp_path):
    def resume(options):
        options = SAVING | BEST | options
        runs.trainer(
            "SFT", model_folder(), tmp_path, options, eval_dataset=runs.TEXTS, callbacks=[steps]
        ).train(True)

    steps = Steps()
    resume({"max_steps": 2})
    damage(tmp_path / "checkpoint-1")
    with pytest.raises(BurnishError, match="checkpoint-1, the best so far, which is missing or damaged"):
        resume({})
    assert steps.taken == [1, 2]
    resume({"load_best_model_at_end": False})
    assert steps.taken == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("kind", ["SFT", "GRPO"])
def test_a_template_that_writes_the_date_is_resumed_on_another_day(kind, model_folder, tmp_path, monkeypatch):
    def trainer(day, folder):
        clock = type("Clock", (datetime,), {"now": classmethod(lambda _: datetime(2030, 1, day))})
        monkeypatch.setattr("burnish.trainers.base.datetime", clock)
        tokenizer = tiny.tokenizer()
        tokenizer.chat_template = "{{ strftime_now('%d %b') }}" + tiny.CHAT_TEMPLATE
        column = "messages" if kind == "SFT" else "prompt"
        rows = [{column: [{"role": "user", "content": text}]} for text in tiny.SENTENCES]
        return runs.trainer(
            kind, model_folder(), folder, SAVING, processing_class=tokenizer, train_dataset=rows
        )

    whole, resumed = trainer(1, tmp_path / "whole"), trainer(2, tmp_path / "resumed")
    whole.train()
    assert resumed._data.train.fingerprint() != whole._data.train.fingerprint()
    resumed.train(tmp_path / "whole/checkpoint-2")
    assert not runs.changed(runs.weights(whole), runs.weights(resumed))
    trainer(3, tmp_path / "resumed").train(tmp_path / "resumed/checkpoint-4")


@pytest.mark.parametrize(("kind", "options"), [("SFT", {}), ("DPO", {"precompute_ref_log_probs": True})])
def test_other_rows_are_resumed_only_when_allowed(kind, options, model_folder, tmp_path):
    """Only rows that the first step does not read are changed, so the result is known."""
    options = SAVING | options | {"max_steps": 2, "train_sampling_strategy": "sequential"}
    rows = runs.rows(kind)[:4] + [
        {name: text + "!" for name, text in row.items()} for row in runs.rows(kind)[4:]
    ]
    runs.trained(kind, model_folder(), tmp_path, options)
    run = runs.trainer(kind, model_folder(), tmp_path, options, train_dataset=rows)
    with pytest.raises(BurnishError, match=r"other rows, or .* another way\. Set allow_dataset_change"):
        run.train(tmp_path / "checkpoint-1")
    run.args.allow_dataset_change = True
    run.train(tmp_path / "checkpoint-1")
    whole = runs.trained(kind, model_folder(), tmp_path / "whole", options, train_dataset=rows)
    assert not runs.changed(runs.weights(whole), runs.weights(run))


def test_a_version_1_checkpoint_with_other_tokens_says_why(tmp_path):
    checkpoint = Path(__file__).parent / "fixtures/version-1/checkpoint-1"
    run = runs.trainer("SFT", checkpoint, tmp_path, SAVING, train_dataset=runs.TEXTS[::-1])
    with pytest.raises(BurnishError, match=r"corrected how some rows become tokens.*allow_dataset_change"):
        run.train(checkpoint)


@pytest.mark.parametrize("kind", ["SFT", "GRPO"])
def test_the_last_steps_are_logged(kind, model_folder, tmp_path):
    options = {"max_steps": 3} | ({"log_completions": True} if kind == "GRPO" else {})
    each = runs.trained(kind, model_folder(), tmp_path / "each", options)
    runs.trained(kind, model_folder(), tmp_path, options | {"logging_steps": 2})
    losses = {entry["step"]: entry["loss"] for entry in runs.results(tmp_path) if "loss" in entry}
    assert list(losses) == [2, 3] and losses[3] == each.state.log_history[2]["loss"]
    if kind == "GRPO":
        assert {row["step"] for row in runs.read_lines(tmp_path / "completions.jsonl")} == {2, 3}


@pytest.mark.parametrize("version", [1, 2])
def test_a_checkpoint_of_each_version_resumes(version, tmp_path):
    """The fixture stays as it was written: it stands for the checkpoints that users have on their disks."""
    fixture = Path(__file__).parent / "fixtures" / f"version-{version}"
    checkpoint = fixture / "checkpoint-1"
    runs.trainer("SFT", checkpoint, tmp_path, SAVING).train(checkpoint)
    losses = [entry["loss"] for entry in runs.results(tmp_path)[:-1]]
    assert losses == pytest.approx(json.loads((fixture / "losses.json").read_text()), rel=1e-5)


@pytest.mark.parametrize("version", [1, 2])
def test_a_saved_rollout_of_each_version_is_trained_on(version, tmp_path):
    """Release 0.1.0 wrote version 1. Version 2 has episodes with tool results. Neither is written again."""
    fixture = Path(__file__).parent / "fixtures" / f"rollout-{version}"
    checkpoint, options, given = (
        fixture / "checkpoint-1",
        {"num_iterations": 2},
        {"reward_funcs": traces.varied},
    )
    if version == 2:
        options["max_completion_length"] = 100
        given |= {"tools": [tool_use.add], "train_dataset": tool_use.PROMPTS}
    runs.trainer("GRPO", checkpoint, tmp_path, options, **given).train(checkpoint)
    expected = json.loads((fixture / "second_step.json").read_text())
    assert json.loads((checkpoint / "checkpoint.json").read_text())["version"] == version
    assert {name: runs.results(tmp_path)[1][name] for name in expected} == pytest.approx(expected, rel=1e-4)


class ScaleFrozenWeights(transformers.TrainerCallback):
    def __init__(self, when):
        self.when = when

    def on_train_begin(self, args, state, control, model, **_):
        if self.when == "at the start":
            self.scale(model)

    def on_step_end(self, args, state, control, model, **_):
        if self.when == "in mid-run" and state.global_step == 1:
            self.scale(model)

    def scale(self, model):
        for name, parameter in model.named_parameters():
            if not parameter.requires_grad and "layers.0.mlp" in name:
                parameter.data.mul_(1.5)


@pytest.mark.parametrize("when", ["at the start", "in mid-run"])
@pytest.mark.parametrize("lora", [None, runs.LORA], ids=["frozen layer", "LoRA"])
def test_frozen_weights_that_a_callback_edited_are_resumed(lora, when, model_folder, tokenizer, tmp_path):
    def make(folder):
        model = transformers.AutoModelForCausalLM.from_pretrained(model_folder())
        model.model.layers[0].requires_grad_(False)
        options = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2}
        arguments = {
            "peft_config": lora,
            "processing_class": tokenizer,
            "callbacks": [ScaleFrozenWeights(when)],
        }
        return runs.trainer("SFT", model, folder, options, **arguments)

    whole, resumed = make(tmp_path / "whole"), make(tmp_path / "resumed")
    whole.train()
    resumed.train(tmp_path / "whole/checkpoint-2")
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    runs.assert_computes_as(runs.trainer("SFT", tmp_path / "whole/checkpoint-4", tmp_path / "x").model, whole)
