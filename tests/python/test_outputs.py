"""Callbacks, later trainers and the user share output_dir with a run, and nothing of theirs is lost."""

import json
import os
import shutil

import pytest
import runs
import tiny
from transformers import AutoModelForCausalLM, TrainerCallback

import burnish
from burnish import BurnishError, _engine
from burnish.trainers.callbacks import EVAL_METRICS

SAVING = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1, "overwrite_output_dir": False}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def make(model_folder, out):
    def make(options=None, kind="SFT", model=None, folder=out, **arguments):
        return runs.trainer(kind, model or model_folder(), folder, SAVING | (options or {}), **arguments)

    return make


def write_everything(run, folder):
    run.processing_class.padding_side = "left"
    run.processing_class.save_pretrained(folder)
    run.model.save_pretrained(folder)
    run.state.save_to_json(f"{folder}/trainer_state.json")
    run.save_model(folder)


@pytest.mark.parametrize(
    ("kind", "lora", "options"),
    [
        ("SFT", None, {}),
        ("SFT", runs.LORA | {"modules_to_save": ["embed_tokens", "lm_head"]}, {}),
        ("SFT", runs.LORA, {"bf16": True}),
        ("Reward", runs.LORA, {}),
        ("PPO", None, {}),
    ],
)
def test_on_save_may_write_the_model_and_tokenizer_again(kind, lora, options, make, out):
    whole = make(options, kind, peft_config=lora)
    whole.add_callback(runs.at("save", 1, lambda: write_everything(whole, out / "checkpoint-1")))
    whole.train()
    resumed = make(options, kind, peft_config=lora)
    resumed.train(out / "checkpoint-1")
    assert not runs.changed(runs.weights(whole), runs.weights(resumed))
    (out / "checkpoint-1/tokenizer_config.json").write_text("{}")
    with pytest.raises(_engine.Error, match="tokenizer_config"):
        _engine.verify_checkpoint(str(out / "checkpoint-1"))


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: tiny.model().save_pretrained(folder),
        lambda folder: os.truncate(folder / "model.safetensors", 100),
        lambda folder: os.remove(folder / "state-00001-of-00001.safetensors"),
        lambda folder: (folder / "run.json").write_text("{}"),
        lambda folder: (folder / "trainer_state.json").write_text("{"),
    ],
)
def test_damage_by_on_save_ends_the_run_at_that_save(damage, make, out):
    run = make(callbacks=[runs.at("save", 1, lambda: damage(out / "checkpoint-1"))])
    with pytest.raises(BurnishError, match=r"on_save callback damaged .*checkpoint-1"):
        run.train()
    assert run.state.global_step == 1


def test_on_save_may_remove_the_checkpoint(make, out):
    make(callbacks=[runs.at("save", 1, lambda: shutil.rmtree(out / "checkpoint-1"))]).train()
    assert runs.checkpoints(out) == [2]


def test_only_the_runs_own_checkpoints_are_rotated_or_replaced(make, out):
    run = make({"max_steps": 6, "save_steps": 2, "save_total_limit": 1})
    for step in (1, 4):
        run.add_callback(runs.at("step_end", step, lambda n=step: run.save_model(out / f"checkpoint-{n}")))
    run.add_callback(runs.at("save", 2, lambda: shutil.copytree(out / "checkpoint-2", out / "checkpoint-0")))
    run.train()
    assert (runs.checkpoints(out), runs.checkpoints(out / "previous-runs/run-1")) == ([0, 1, 6], [4])


def test_a_trainer_that_only_evaluates_leaves_a_run_as_it_is(make, out):
    first = make()
    first.train()
    first.save_state()
    first.save_metrics("eval", {"eval_loss": 1.0})
    before = {name: (out / name).read_bytes() for name in ("trainer_state.json", "metrics.jsonl")}
    second = make(model=out / "checkpoint-1", eval_dataset=runs.TEXTS)
    metrics = second.evaluate()
    for _ in range(2):
        second.save_metrics("eval", metrics)
    second.save_state()
    assert {name: (out / name).read_bytes() for name in before} == before
    assert json.loads((out / "eval_results.json").read_text()) == metrics
    (kept,) = out.glob("previous-runs/*/eval_results.json")
    assert json.loads(kept.read_text()) == {"eval_loss": 1.0}


@pytest.mark.parametrize("change", ["train", "replace", "edit"])
def test_a_second_save_archives_the_first_model(change, make, out):
    run = make({"save_strategy": "no"})
    run.train()
    run.save_model(out / "final")
    first = (out / "final/model.safetensors").read_bytes()
    if change == "train":
        run.train()
    elif change == "replace":
        run.model = tiny.model()
    else:
        run.model.model.norm.weight.data.mul_(2)
    run.save_model(out / "final")
    assert (out / "final/previous-runs/run-1/model.safetensors").read_bytes() == first
    runs.assert_computes_as(AutoModelForCausalLM.from_pretrained(out / "final"), run)


@pytest.mark.parametrize("kind", ["SFT", "GRPO"])
def test_the_users_files_with_the_names_of_logs_are_kept(kind, make, out):
    out.mkdir()
    mine = dict.fromkeys(
        ["run.json", "metrics.jsonl", "completions.jsonl", "train_results.json"], '{"a": 1}\n'
    )
    for name, text in mine.items():
        (out / name).write_text(text)
    run = make({"max_steps": 1}, kind)
    run.evaluate(runs.rows(kind))
    for _ in range(2):
        run.save_metrics("train", run.train().metrics)
    kept = {path.name: path for path in out.rglob("*.json*") if path.read_text() == '{"a": 1}\n'}
    assert kept.keys() == mine.keys()
    assert (kept["completions.jsonl"].parent == out) == (kind == "SFT")


def test_a_run_of_this_process_is_archived_and_anothers_is_refused(make, out):
    first = make()
    first.train()
    make({"max_steps": 1}).train()
    assert (runs.checkpoints(out), runs.checkpoints(out / "previous-runs/run-1")) == ([1], [1, 2])
    runs.as_if_by_another_process(out)
    for run in (first, make()):
        with pytest.raises(BurnishError, match="holds another run"):
            run.train()


def test_save_model_may_be_overridden_as_in_transformers(model_folder, out):
    class Saving(burnish.SFTTrainer):
        def save_model(self, output_dir=None, _internal_call=False):
            super().save_model(output_dir, _internal_call)

    run = Saving(model_folder(), burnish.SFTConfig(out, use_cpu=True, bf16=False), train_dataset=runs.TEXTS)
    run.save_model()
    runs.assert_computes_as(AutoModelForCausalLM.from_pretrained(out), run)


def test_a_run_stays_in_its_folder_when_the_working_folder_changes(make, out, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "elsewhere").mkdir()
    options = {"max_steps": 3, "eval_strategy": "steps", "load_best_model_at_end": True}
    leave = runs.at("step_end", 2, lambda: os.chdir("elsewhere"))
    run = make(
        options | {"greater_is_better": True}, folder="out", eval_dataset=runs.TEXTS, callbacks=[leave]
    )
    run.train()
    run.save_model()
    assert runs.checkpoints(out) == [1, 2, 3] and runs.results(out)[-1]["step"] == 3
    assert not os.listdir()


@pytest.mark.parametrize(
    ("kind", "metric", "names", "message"),
    [
        ("SFT", "accuracy", None, "not among eval_loss"),
        ("SFT", None, "ab", "use eval_a_loss or eval_b_loss"),
        ("DPO", "a_accuracy", "ab", "not among eval_a_loss"),
        ("GRPO", "reward", "ab", "use eval_a_reward or eval_b_reward"),
    ],
)
def test_a_best_metric_that_cannot_come_is_refused_at_once(kind, metric, names, message, make):
    options = {"eval_strategy": "steps", "save_strategy": "best", "metric_for_best_model": metric}
    rows = runs.rows(kind)
    run = make(options, kind, eval_dataset=dict.fromkeys(names, rows) if names else rows)
    with pytest.raises(BurnishError, match=message):
        run.train()
    assert run.state.global_step == 0


@pytest.mark.parametrize("way", ["callback", "evaluate"])
def test_a_script_may_add_the_best_metric(way, make):
    class Adds(TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, **_):
            metrics["eval_mine"] = 7.0

    run = make({"eval_strategy": "steps", "metric_for_best_model": "mine"}, eval_dataset={"a": runs.TEXTS})
    if way == "callback":
        run.add_callback(Adds)
    else:
        run.evaluate = lambda: {"eval_mine": 7.0}
    run.train()
    assert run.state.best_metric == 7.0


@pytest.mark.parametrize("kind", ["SFT", "Reward", "DPO"])
def test_the_listed_metrics_are_those_of_an_evaluation(kind, make):
    found = {name.removeprefix("eval_") for name in make(kind=kind).evaluate(runs.rows(kind))}
    assert found - {"epoch", "runtime", "samples_per_second"} == set(EVAL_METRICS[kind.lower()])
