"""The commands, from flags to an output folder, on tiny models."""

import json
import re
import shlex
from pathlib import Path

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from burnish import TrlParser, _engine
from burnish.cli import COMMANDS, main
from burnish.cli.splits import load_splits
from burnish.configs import ScriptArguments

RECIPES = sorted((Path(__file__).parents[2] / "recipes").glob("*.yaml"))
ROWS = [
    {"prompt": sentence[:12], "completion": sentence[12:], "chosen": sentence[12:], "rejected": " no"}
    for sentence in tiny.SENTENCES
]


def write_rows(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.fixture
def run(tmp_path, model_folder):
    """Runs a training command for two steps, into `tmp_path / "out"`. Later flags override earlier ones."""
    (tmp_path / "mine.py").write_text(
        "def varied(completion_ids, **_): return [ids[0] % 2 for ids in completion_ids]"
    )

    def run(command, *flags):
        words = [command, "--model_name_or_path", model_folder(), "--output_dir", tmp_path / "out"]
        words += ["--dataset_name", write_rows(tmp_path / "rows.jsonl", ROWS), "--use_cpu", "--bf16", "false"]
        words += ["--max_steps", 2, "--logging_steps", 1, "--learning_rate", 1e-3]
        if command in ("grpo", "rloo", "ppo", "prime"):
            words += ["--max_completion_length", 4, "--reward_funcs", f"{tmp_path}/mine.py:varied"]
        return main([str(word) for word in (*words, *flags)])

    return run


def logged(folder, key):
    lines = map(json.loads, (folder / "out/metrics.jsonl").read_text().splitlines())
    return {line["step"]: line[key] for line in lines if key in line}


@pytest.mark.parametrize("command", ["sft", "reward", "dpo", "grpo", "rloo", "ppo", "prime"])
def test_a_command_trains_evaluates_and_saves(command, run, tmp_path, capsys):
    assert run(command, "--eval_dataset_name", write_rows(tmp_path / "held.jsonl", ROWS[:4])) == 0
    assert list(logged(tmp_path, "loss")) == [1, 2]
    printed = capsys.readouterr().out
    assert "train_loss" in printed and "eval_" in printed
    kind = AutoModelForSequenceClassification if command == "reward" else AutoModelForCausalLM
    trained = kind.from_pretrained(tmp_path / "out")
    assert not torch.equal(trained.model.norm.weight, tiny.model().model.norm.weight)


def test_an_adapter_is_trained_and_then_replies(run, tmp_path, capsys):
    assert run("sft", "--use_peft", "--lora_r", 4, "--lora_target_modules", "all-linear") == 0
    assert json.loads((tmp_path / "out/adapter_config.json").read_text())["r"] == 4
    capsys.readouterr()
    assert (
        main(["generate", "--model", str(tmp_path / "out"), "--prompt", "Hi", "--max_new_tokens", "6"]) == 0
    )
    assert capsys.readouterr().out.strip()


def test_generate_prints_the_greedy_reply(model_folder, tokenizer, capsys):
    flags = ["--prompt", "Name a colour.", "--max_new_tokens", "8", "--use_cpu", "--bf16", "false"]
    assert main(["generate", "--model_name_or_path", model_folder(), *flags]) == 0
    chat = [{"role": "user", "content": "Name a colour."}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    reply = tiny.model().generate(**prompt, max_new_tokens=8, do_sample=False)[
        0, prompt["input_ids"].shape[1] :
    ]
    expected = tokenizer.decode(reply, skip_special_tokens=True)
    # A random model also draws control characters and broken UTF-8, which a terminal is spared.
    pieces = re.findall("[A-Za-z]+", expected)
    assert pieces and re.search(".*".join(pieces), capsys.readouterr().out, re.DOTALL)


def test_a_reply_cannot_drive_the_terminal(monkeypatch, capsys):
    monkeypatch.setattr("burnish.generation.stream_reply", lambda *_, write, **__: write("a\x1b[2J\r\nb"))
    assert main(["generate", "--model", "any", "--prompt", "Hi"]) == 0
    assert capsys.readouterr().out == "a\\x1b[2J\\r\nb\n"


def test_a_stopped_command_prints_the_one_that_resumes(run, tmp_path, capsys):
    (tmp_path / "stops.py").write_text(
        "import signal\n"
        "def reward(completion_ids, trainer_state, **_):\n"
        "    if trainer_state.global_step < 2: signal.raise_signal(signal.SIGTERM)\n"
        "    return [ids[0] % 2 for ids in completion_ids]"
    )
    flags = ["--reward_funcs", f"{tmp_path}/stops.py:reward", "--resume-from-checkpoint", "--max_steps", 3]
    status = run("grpo", *flags)
    for step in (1, 2):
        assert status == 143
        command = shlex.split(capsys.readouterr().err.splitlines()[-1])
        assert [word for word in command if "checkpoint" in word] == command[-2:]
        assert command[-2:] == ["--resume_from_checkpoint", str(tmp_path / f"out/checkpoint-{step}")]
        status = main(command[1:])
    assert (status, list(logged(tmp_path, "loss"))) == (0, [1, 2, 3])


def test_a_used_folder_is_refused_before_anything_loads(run, capsys):
    assert run("sft") == 0
    assert run("sft", "--dataset_name", "absent.jsonl") == 2
    assert "holds another run" in capsys.readouterr().err
    assert run("sft", "--resume_from_checkpoint", "true") == 0
    assert run("sft", "--overwrite_output_dir") == 0


@pytest.mark.parametrize("command", ["sft", "reward", "dpo", "grpo"])
def test_a_dry_run_shows_tokens_and_memory_and_writes_nothing(command, run, tmp_path, capsys):
    assert run(command, "--dry_run") == 0
    shown = capsys.readouterr()
    assert "Example 3" in shown.out and "Memory on cpu" in shown.err
    assert ("  trained " in shown.out) == (command in ("sft", "dpo"))
    assert not (tmp_path / "out").exists()


def test_dpo_takes_a_reference(run, model_folder, tmp_path):
    assert run("dpo", "--ref_model", model_folder(seed=1)) == 0
    # Against itself, a model's first loss is log 2.
    assert logged(tmp_path, "loss")[1] != pytest.approx(0.6931, abs=1e-3)


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_a_recipe_runs_on_local_models_and_data(recipe, tmp_path, model_folder, classifier_folder):
    command = recipe.stem.rpartition("_")[2]
    config, *_ = TrlParser(COMMANDS[command].options).parse_args_and_config(["--config", str(recipe)])
    _engine.check_options(command, json.dumps(config.engine_options()))

    rows = [{"text": sentence, "question": sentence, "answer": "#### 4"} for sentence in tiny.SENTENCES]
    write_rows(tmp_path / "data/train.jsonl", rows)
    write_rows(tmp_path / "data/test.jsonl", rows[:2])
    flags = ["--model_name_or_path", model_folder(), "--dataset_name", tmp_path / "data"]
    flags += ["--output_dir", tmp_path / "out", "--max_steps", 1, "--max_completion_length", 3, "--use_cpu"]
    flags += ["--per_device_train_batch_size", 5 if command == "grpo" else 4]
    if config.reward_label:
        flags += ["--reward_model_name_or_path", classifier_folder(num_labels=2), "--reward_label", 1]
    if getattr(config, "value_model_path", None):
        flags += ["--value_model_path", model_folder()]
    assert main([command, "--config", str(recipe), *map(str, flags)]) == 0
    assert list(logged(tmp_path, "reward")) == [1]


@pytest.mark.parametrize("streaming", [False, True])
def test_prompts_are_cut_from_a_text_column(tmp_path, streaming):
    name = write_rows(
        tmp_path / "rows.jsonl", [{"text": "a  fine\nfilm indeed", "label": 1}, {"text": "dull"}]
    )
    script = ScriptArguments(
        name, dataset_streaming=streaming, dataset_columns={"prompt": "text"}, dataset_prompt_words=3
    )
    rows, held_out = load_splits(script, evaluates=False)
    assert (list(rows), held_out) == ([{"prompt": "a fine film", "label": 1}, {"prompt": "dull"}], None)


@pytest.mark.parametrize(
    ("command", "flags", "message"),
    [
        ("sft", ["--lerning_rate", "1"], "nearest is learning_rate"),
        ("sft", ["--max_steps"], "--max_steps"),
        ("sft", ["--config", "absent.yaml"], "absent.yaml"),
        ("sft", ["--dataset_name", "absent\x1b[2J.jsonl"], r"absent\x1b[2J.jsonl"),
        ("sft", ["--model_name_or_path", "None"], "--model_name_or_path"),
        ("sft", ["--eval_strategy", "epoch"], "no split 'test'"),
        ("sft", ["--optim", "lomo"], "optim"),
        ("grpo", ["--num_generations", "3"], "num_generations"),
        ("grpo", ["--reward_funcs", "None"], "--reward_funcs"),
        ("grpo", ["--reward_funcs", "gsm8k_rewards"], "gsm8k_reward?"),
    ],
)
def test_a_mistake_is_one_message_and_status_2(run, command, flags, message, capsys, tmp_path):
    assert run(command, *flags) == 2
    error = capsys.readouterr().err
    assert error.startswith("burnish: error: ") and message in error
    assert not (tmp_path / "out").exists()
