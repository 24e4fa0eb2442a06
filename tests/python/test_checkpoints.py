"""What a checkpoint holds, which ones are kept, and whose folder it is."""

import json
import os

import peft
import pytest
import runs
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from burnish import BurnishError, _engine

pytestmark = pytest.mark.every_device

SAVING = {"max_steps": 3, "save_strategy": "steps", "save_steps": 1, "overwrite_output_dir": False}
# The loss falls, so the first evaluation stays the best.
FIRST_IS_BEST = {"eval_strategy": "steps", "greater_is_better": True, "per_device_train_batch_size": 8}


@pytest.fixture
def sft(model_folder, tmp_path):
    def sft(callbacks=None, **options):
        arguments = {"eval_dataset": runs.TEXTS, "callbacks": callbacks}
        return runs.trainer("SFT", model_folder(), tmp_path, SAVING | options, **arguments)

    return sft


@pytest.mark.parametrize("lora", [None, runs.LORA], ids=["whole", "lora"])
@pytest.mark.parametrize("kind", ["SFT", "Reward", "PPO"])
def test_a_checkpoint_loads_in_transformers_or_peft(kind, lora, model_folder, tmp_path):
    options = SAVING | {"max_steps": 1, "model_init_kwargs": {"dtype": "bfloat16", "token": "a-secret"}}
    run = runs.trained(kind, model_folder(), tmp_path, options, peft_config=lora)
    checkpoint, scores = tmp_path / "checkpoint-1", kind == "Reward"
    if lora:
        module = peft.PeftModel.from_pretrained(
            tiny.model() if not scores else _classifier(model_folder()), checkpoint
        )
    else:
        module = (AutoModelForSequenceClassification if scores else AutoModelForCausalLM).from_pretrained(
            checkpoint
        )
    assert module.dtype == torch.float32
    runs.assert_computes_as(module, run)
    assert AutoTokenizer.from_pretrained(checkpoint).chat_template == tiny.CHAT_TEMPLATE
    assert json.loads((checkpoint / "trainer_state.json").read_text())["global_step"] == 1
    assert not any("a-secret" in path.read_text() for path in checkpoint.glob("*.json"))


def _classifier(folder):
    return AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1)


def test_the_limit_counts_the_whole_run(sft, tmp_path):
    sft(max_steps=11, save_steps=3, save_total_limit=3).train()
    assert runs.checkpoints(tmp_path) == [6, 9, 11]
    sft(max_steps=12, save_steps=3, save_total_limit=2).train(True)
    assert runs.checkpoints(tmp_path) == [11, 12]
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize(("limit", "kept"), [(1, [1, 4]), (2, [1, 4]), (3, [1, 3, 4])])
def test_the_best_checkpoint_is_kept_and_loaded(limit, kept, sft, tmp_path):
    run = sft(max_steps=4, save_total_limit=limit, load_best_model_at_end=True, **FIRST_IS_BEST)
    run.train()
    assert runs.checkpoints(tmp_path) == kept
    assert run.state.best_model_checkpoint == str(tmp_path / "checkpoint-1")
    assert run.evaluate()["eval_loss"] == run.state.best_metric


@pytest.mark.parametrize(("greater_is_better", "saved"), [(True, [1]), (False, [1, 2, 3])])
def test_the_best_strategy_saves_each_improvement(greater_is_better, saved, sft, tmp_path):
    sft(
        save_strategy="best", eval_on_start=True, **FIRST_IS_BEST | {"greater_is_better": greater_is_better}
    ).train()
    assert runs.checkpoints(tmp_path) == saved


def test_an_rl_trainers_best_is_its_highest_reward(model_folder, tmp_path):
    options = {"max_steps": 4, "eval_strategy": "steps", "load_best_model_at_end": True}
    run = runs.trained("GRPO", model_folder(), tmp_path, options, eval_dataset=runs.PROMPTS)
    assert run.state.best_metric == max(entry.get("eval_reward", 0) for entry in run.state.log_history)


@pytest.mark.parametrize("options", [{"save_strategy": "best"}, {"load_best_model_at_end": True}])
def test_a_best_checkpoint_needs_evaluations(options, sft):
    with pytest.raises(BurnishError, match="set eval_strategy"):
        sft(**options)


def test_a_checkpoint_of_the_model_alone(sft, tmp_path):
    run = sft(save_only_model=True)
    run.train()
    runs.assert_computes_as(AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-3"), run)
    with pytest.raises(BurnishError, match="save_only_model"):
        sft().train(tmp_path / "checkpoint-3")


def test_on_save_finds_the_checkpoint_complete(sft, tmp_path):
    verified = []
    verify = runs.at(
        "save", 1, lambda: verified.append(_engine.verify_checkpoint(f"{tmp_path}/checkpoint-1"))
    )
    sft([verify]).train()
    assert verified


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("model.safetensors", flip_a_bit),
        ("state-00001-of-00001.safetensors", lambda path: os.truncate(path, 100)),
        ("trainer_state.json", os.remove),
        ("run.json", flip_a_bit),
        ("checkpoint.json", lambda path: os.truncate(path, 100)),
        ("checkpoint.json", os.remove),
    ],
)
def test_a_damaged_checkpoint_is_named_and_skipped(name, damage, sft, tmp_path, caplog):
    whole, run = sft(), sft()
    whole.train()
    damage(tmp_path / "checkpoint-3" / name)
    with pytest.raises(BurnishError, match=f"checkpoint-3 .*{name}"):
        run.train(tmp_path / "checkpoint-3")
    run.train(True)
    assert "It is skipped" in caplog.text and "checkpoint-2, after step 2" in caplog.text
    assert not runs.changed(runs.weights(whole), runs.weights(run))
    _engine.verify_checkpoint(str(tmp_path / "checkpoint-3"))


def test_a_run_with_only_damaged_checkpoints_does_not_start_afresh(sft, tmp_path):
    sft(max_steps=1).train()
    flip_a_bit(tmp_path / "checkpoint-1/model.safetensors")
    with pytest.raises(BurnishError, match="No checkpoint in"):
        sft().train(True)


@pytest.mark.parametrize("name", ["absent", "."])
def test_a_folder_that_is_not_a_checkpoint_is_refused(name, sft, tmp_path):
    sft(max_steps=1).train()
    with pytest.raises(BurnishError, match="not a checkpoint"):
        sft().train(tmp_path / name)


def test_a_checkpoint_survives_a_kill_during_its_replacement(sft, tmp_path, caplog):
    sft(max_steps=1).train()
    (tmp_path / "checkpoint-1").rename(tmp_path / ".checkpoint-1.removing")
    (tmp_path / ".checkpoint-1.partial").mkdir()
    sft(overwrite_output_dir=False).train(True)
    assert "after step 1" in caplog.text
    assert not list(tmp_path.glob(".*"))


def test_resume_true_starts_afresh_unless_a_finished_run_would_be_lost(sft, tmp_path, caplog):
    with pytest.raises(ZeroDivisionError):
        sft([runs.at("step_begin", 0, lambda: 1 / 0)]).train()
    (tmp_path / "metrics.jsonl").write_text('{"loss": 1.0, "step": 1}\n{"lo')
    sft(save_strategy="no").train(True)
    assert "has no checkpoint to resume" in caplog.text
    assert [entry["step"] for entry in runs.results(tmp_path)] == [1, 2, 3, 3]
    runs.as_if_by_another_process(tmp_path)
    with pytest.raises(BurnishError, match="holds another run"):
        sft().train(True)


@pytest.mark.parametrize("strategy", ["no", "steps"])
def test_another_run_is_archived_only_when_asked(strategy, sft, tmp_path):
    sft(save_strategy=strategy).train()
    logs = runs.results(tmp_path)
    runs.as_if_by_another_process(tmp_path)
    with pytest.raises(BurnishError, match=r"holds another run.*overwrite_output_dir"):
        sft().train()
    assert runs.results(tmp_path) == logs
    seen = []
    look = runs.at("step_end", 1, lambda: seen.extend(runs.checkpoints(tmp_path)))
    sft([look], max_steps=2, save_steps=2, overwrite_output_dir=True).train()
    assert (seen, runs.checkpoints(tmp_path)) == ([], [2])
    assert runs.checkpoints(tmp_path / "previous-runs/run-1") == ([1, 2, 3] if strategy == "steps" else [])
    assert runs.results(tmp_path / "previous-runs/run-1") == logs


def test_a_live_run_is_never_overwritten(sft):
    def intrude():
        with pytest.raises(BurnishError, match="still training") as refusal:
            sft(overwrite_output_dir=True).train(True)
        refusals.append(refusal)

    refusals = []
    assert sft([runs.at("step_end", 2, intrude)]).train().global_step == 3
    assert refusals


def test_a_run_that_failed_before_its_first_step_does_not_count_and_a_trainer_trains_twice(sft):
    with pytest.raises(ZeroDivisionError):
        sft([runs.at("step_begin", 0, lambda: 1 / 0)], eval_on_start=True).train()
    run = sft()
    assert run.train().training_loss > run.train().training_loss


def test_a_dry_run_ends_the_script_and_marks_the_trained_tokens(model_folder, tmp_path, capsys):
    rows = [{"prompt": "The sky", "completion": " is\x1b"}]
    run = runs.trainer("SFT", model_folder(), tmp_path / "out", {"dry_run": True}, train_dataset=rows)
    with pytest.raises(SystemExit, match="0"):
        run.train()
    assert capsys.readouterr().out.splitlines() == [
        "Example 1: 5 tokens, 3 trained",
        "  read    'The' ' sky'",
        "  trained ' is' '\\x1b' '<|end|>'",
    ]
    assert not (tmp_path / "out").exists()
