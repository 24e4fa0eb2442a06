"""The trainers, as scripts use them."""

import json
import math

import pytest
import runs
import tiny
import torch

import burnish
from burnish import BurnishError


@pytest.mark.parametrize("kind", runs.KINDS)
def test_every_trainer_trains_logs_and_evaluates(kind, model_folder, tmp_path):
    run = runs.trainer(kind, model_folder(), tmp_path, eval_dataset=runs.rows(kind))
    before = runs.weights(run)
    result = run.train()
    assert result.global_step == run.state.global_step == 2
    assert math.isfinite(result.metrics["train_loss"])
    assert "model.layers.0.mlp.up_proj.weight" in runs.changed(before, runs.weights(run))
    assert math.isfinite(run.evaluate()["eval_loss"])
    history = run.state.log_history
    assert [entry["step"] for entry in history] == [1, 2, 2, 2]
    assert {"loss", "grad_norm", "learning_rate", "epoch"} <= history[0].keys()
    assert runs.read_lines(tmp_path / "metrics.jsonl") == history
    runs.assert_computes_as(run.model, run)


def test_without_args(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = burnish.SFTTrainer(model_folder(), train_dataset=runs.TEXTS)
    assert run.train().global_step == 3
    assert (tmp_path / run.args.output_dir / "checkpoint-3" / "model.safetensors").exists()


def test_a_loaded_model_receives_the_training(family, model_folder, tokenizer, tmp_path):
    module = tiny.model(family)
    run = runs.trained("SFT", module, tmp_path, tokenizer=tokenizer)
    assert run.model is module
    assert run.processing_class is tokenizer
    by_name = runs.trained("SFT", model_folder(family), tmp_path)
    assert not runs.changed(runs.weights(by_name), dict(module.named_parameters()))


@pytest.mark.parametrize("when", ["before the trainer", "through trainer.model"])
def test_frozen_parameters_stay(when, model_folder, tokenizer, tmp_path):
    def freeze(module):
        module.model.layers[0].requires_grad_(False)
        module.model.layers[1].self_attn.k_proj.requires_grad_(False)
        return module

    model = freeze(tiny.model()) if when == "before the trainer" else model_folder()
    run = runs.trainer("SFT", model, tmp_path, {"weight_decay": 0.1}, processing_class=tokenizer)
    module = freeze(run.model)
    run.train()
    thawed = {name for name, value in module.named_parameters() if value.requires_grad}
    assert runs.changed(tiny.model().state_dict(), module.state_dict()) == thawed
    assert len(thawed) == 11
    runs.assert_computes_as(module, run)


def test_a_model_with_nothing_to_train(model_folder, tmp_path):
    run = runs.trainer("SFT", model_folder(), tmp_path)
    run.model.requires_grad_(False)
    with pytest.raises(ValueError, match="No parameter"):
        run.train()


@pytest.mark.parametrize("bf16", [False, True])
def test_weights_edited_through_the_model_are_trained_on(bf16, model_folder, tmp_path):
    run = runs.trainer("SFT", model_folder(), tmp_path, {"bf16": bf16})
    run.model.load_state_dict(tiny.model(seed=3).state_dict())
    run.train()
    expected = runs.trained("SFT", model_folder(seed=3), tmp_path, {"bf16": bf16})
    assert not runs.changed(runs.weights(expected), runs.weights(run))


def test_options_changed_before_training_count(model_folder, tmp_path):
    run = runs.trainer("SFT", model_folder(), tmp_path)
    run.args.max_steps = 3
    assert run.train().global_step == 3


def test_the_end_token_learns_when_it_also_pads(tokenizer, tmp_path):
    tokenizer.pad_token = None
    module = tiny.model(pad_token_id=None)
    before = module.get_input_embeddings().weight[tokenizer.eos_token_id].clone()
    chats = [{"messages": [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]}] * 4
    runs.trained("SFT", module, tmp_path, processing_class=tokenizer, train_dataset=chats)
    assert not torch.equal(module.get_input_embeddings().weight[tokenizer.eos_token_id], before)


def test_the_models_own_dropout_is_off_with_a_notice(model_folder, tmp_path, caplog):
    plain = runs.trained("SFT", model_folder("gpt2"), tmp_path)
    assert "dropout" not in caplog.text
    run = runs.trained("SFT", model_folder("gpt2"), tmp_path, {"model_init_kwargs": {"resid_pdrop": 0.5}})
    assert "dropout" in caplog.text
    assert not runs.changed(runs.weights(plain), runs.weights(run))


def test_named_evaluation_sets(model_folder, tmp_path):
    sets = {"first": runs.TEXTS[:4], "last": runs.TEXTS[4:]}
    run = runs.trainer("SFT", model_folder(), tmp_path, eval_dataset=sets)
    metrics = run.evaluate()
    assert metrics["eval_first_loss"] == run.evaluate("first")["eval_loss"] != metrics["eval_last_loss"]
    assert run.evaluate(runs.TEXTS[4:], metric_key_prefix="test")["test_loss"] == metrics["eval_last_loss"]
    with pytest.raises(BurnishError, match="'middle'"):
        run.evaluate("middle")


def test_a_new_run_replaces_the_logs_and_only_its_own_evaluation_adds_to_them(model_folder, tmp_path):
    runs.trained("SFT", model_folder(), tmp_path)
    runs.trained("SFT", model_folder(), tmp_path).evaluate(runs.TEXTS)
    runs.trainer("SFT", model_folder(), tmp_path).evaluate(runs.TEXTS)
    assert [entry["step"] for entry in runs.read_lines(tmp_path / "metrics.jsonl")] == [1, 2, 2, 2]


def test_what_scripts_call_between_training_and_saving(model_folder, tmp_path, capsys):
    run = runs.trainer("SFT", model_folder(), tmp_path)
    metrics = run.train().metrics
    run.log({"tensor": torch.tensor(2.0), "undefined": math.nan})
    run.log_metrics("train", metrics)
    run.save_metrics("train", metrics)
    run.save_metrics("eval", {"eval_rows": 3})
    assert run.accelerator.is_main_process
    assert "train_runtime" in capsys.readouterr().out
    assert json.loads((tmp_path / "train_results.json").read_text()) == metrics
    assert json.loads((tmp_path / "all_results.json").read_text()) == metrics | {"eval_rows": 3}
    logged = runs.read_lines(tmp_path / "metrics.jsonl")[-1]
    assert (logged["tensor"], logged["undefined"]) == (2.0, None)
    run.save_state()
    assert json.loads((tmp_path / "trainer_state.json").read_text())["global_step"] == 2


@pytest.mark.parametrize(("terminal", "disabled"), [(False, False), (True, False), (True, True)])
def test_progress_is_a_bar_only_on_a_terminal(
    terminal, disabled, model_folder, tmp_path, capsys, monkeypatch
):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(terminal)))
    monkeypatch.setenv("TERM", "xterm")
    runs.trained("SFT", model_folder(), tmp_path, {"disable_tqdm": disabled})
    shown = capsys.readouterr().err
    assert all(part in shown for part in ("Memory on cpu", "step 2/2  loss", "tokens/s", "0:00:00 left"))
    assert ("\x1b[" in shown) == (terminal and not disabled)


def test_completions_and_the_rewards_own_metrics_are_logged(model_folder, tmp_path, capsys, monkeypatch):
    def reward(completion_ids, trainer_state, log_metric, log_extra, **_):
        log_metric("seen_step", trainer_state.global_step)
        log_extra("note", ["[red]\x1b[2J"] * len(completion_ids))
        return runs.even(completion_ids)

    monkeypatch.setenv("COLUMNS", "200")
    run = runs.trained("GRPO", model_folder(), tmp_path, {"log_completions": True}, reward_funcs=reward)
    assert [entry["seen_step"] for entry in run.state.log_history[:2]] == [0, 1]
    rows = runs.read_lines(tmp_path / "completions.jsonl")
    assert [row["step"] for row in rows] == [1] * 4 + [2] * 4
    assert sum(row["reward"] for row in rows[:4]) / 4 == run.state.log_history[0]["rewards/reward/mean"]
    assert rows[0]["note"] == "[red]\x1b[2J"
    shown = capsys.readouterr().err
    assert "[red]\\x1b[2J" in shown
    assert "\x1b" not in shown


@pytest.mark.parametrize("where", ["generation config", "stop_token", "stop_token_id"])
def test_each_kind_of_stop_token_ends_a_completion(where, tokenizer, tmp_path):
    module, seen = tiny.model(), []
    stop = tiny.greedy(module, tokenizer(runs.PROMPTS[0]["prompt"])["input_ids"], 1)[0]
    options = {"stop_token": tokenizer.convert_ids_to_tokens(stop), "stop_token_id": stop}
    if where == "generation config":
        module.generation_config.eos_token_id = [stop]

    def reward(completion_ids, **_):
        seen.extend(completion_ids)
        return runs.even(completion_ids)

    options = {"top_k": 1, "max_steps": 1} | ({where: options[where]} if where in options else {})
    arguments = {"reward_funcs": reward, "train_dataset": runs.PROMPTS[:1], "processing_class": tokenizer}
    runs.trained("PPO", module, tmp_path, options, **arguments)
    assert seen == [[stop]] * 4


def test_a_given_reference_is_used_and_left_alone(model_folder, tmp_path):
    def first_loss(reference):
        return runs.trained("DPO", model_folder(), tmp_path, ref_model=reference).state.log_history[0]["loss"]

    other = tiny.model(seed=1)
    assert first_loss(None) == pytest.approx(math.log(2)) == first_loss(model_folder())
    assert first_loss(other) != pytest.approx(math.log(2))
    assert not runs.changed(tiny.model(seed=1).state_dict(), other.state_dict())


def test_a_precomputed_reference_also_serves_evaluation(model_folder, tmp_path):
    def loss(precompute):
        sets = {"train_dataset": runs.PAIRS[:4], "eval_dataset": runs.PAIRS[4:]}
        options = {"precompute_ref_log_probs": precompute, "learning_rate": 1e-3}
        return runs.trained("DPO", model_folder(), tmp_path, options, **sets).evaluate()["eval_loss"]

    assert loss(True) == pytest.approx(loss(False), rel=1e-4)


def test_ppo_with_a_loaded_critic_and_a_reward_model(model_folder, classifier_folder, tmp_path):
    critic = tiny.classifier(seed=1)
    models = {"value_model": critic, "reward_model": classifier_folder(), "ref_model": model_folder()}
    run = runs.trained("PPO", model_folder(), tmp_path, reward_funcs=None, **models)
    assert run.value_model is critic
    assert "score.weight" in runs.changed(tiny.classifier(seed=1).state_dict(), critic.state_dict())


def test_ppo_takes_its_models_from_the_config(model_folder, classifier_folder, tmp_path):
    paths = {"sft_model_path": model_folder(), "value_model_path": model_folder("qwen2")}
    run = runs.trained(
        "PPO", None, tmp_path, paths | {"reward_model_path": classifier_folder()}, reward_funcs=None
    )
    assert type(run.value_model).__name__ == "Qwen2ForSequenceClassification"


def test_prime_trains_a_given_process_reward_model(model_folder, tmp_path):
    prm = tiny.model("qwen2")
    runs.trained("PRIME", model_folder(), tmp_path, {"prm_learning_rate": 1e-2}, prm_model=prm)
    assert runs.changed(tiny.model("qwen2").state_dict(), prm.state_dict())


def test_profile_writes_a_trace(model_folder, tmp_path):
    runs.trained("SFT", model_folder(), tmp_path, {"profile": True})
    assert json.loads((tmp_path / "trace.json").read_text())


@pytest.mark.parametrize(
    ("kind", "options", "arguments", "message"),
    [
        ("GRPO", {}, {"compute_metrics": print}, "compute_metrics needs the logits"),
        ("SFT", {}, {"optimizers": (1, None)}, "must be a PyTorch optimizer"),
        ("SFT", {}, {"model_init": print, "trial": 1}, "(?s)model_init.*trial"),
        ("GRPO", {}, {"tools": [print]}, "The tool print needs type hints"),
        ("DPO", {}, {"calbacks": []}, "nearest is callbacks"),
        ("SFT", {}, {"processing_class": "gpt2"}, "must be a tokenizer"),
        ("SFT", {}, {"train_dataset": None}, "train_dataset"),
        ("SFT", {"eval_strategy": "steps"}, {}, "eval_dataset"),
        ("SFT", {"eos_token": "<|never|>"}, {}, "eos_token"),
        ("SFT", {"chat_template_path": "absent.jinja"}, {}, "chat_template_path"),
        ("SFT", {"report_to": "nowhere"}, {}, "report_to: nowhere"),
        ("PPO", {}, {"reward_model": "another"}, "reward_funcs and reward_model"),
    ],
)
def test_bad_arguments_are_named(kind, options, arguments, message, model_folder, tmp_path):
    with pytest.raises(BurnishError, match=message):
        runs.trainer(kind, model_folder(), tmp_path, options, **arguments)


def test_trls_defaults_for_arguments_that_we_lack_pass(model_folder, tmp_path):
    run = runs.trainer("SFT", model_folder(), tmp_path, optimizers=(None, None), quantization_config=None)
    with pytest.raises(BurnishError, match="trial"):
        run.train(trial=1)
    assert run.train(resume_from_checkpoint=None, trial=None).global_step == 2


def test_a_reward_model_needs_one_label(classifier_folder, tmp_path):
    with pytest.raises(BurnishError, match="has 3 labels"):
        runs.trainer("Reward", classifier_folder("llama", 3), tmp_path)


def test_a_model_with_no_tokenizer(tmp_path):
    with pytest.raises(BurnishError, match="processing_class"):
        runs.trainer("SFT", tiny.model(), tmp_path)
    tiny.model().save_pretrained(tmp_path / "bare")
    with pytest.raises(BurnishError, match="processing_class"):
        runs.trainer("SFT", tmp_path / "bare", tmp_path)


def test_an_output_folder_that_cannot_be_written_is_found_at_once(model_folder, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(BurnishError, match="cannot be written"):
        runs.trainer("SFT", model_folder(), tmp_path / "file" / "run")
